//! The data directory, locked, with its two spools open.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::config::Config;
use crate::disk;
use crate::spool::Spool;

pub struct DataDir {
    pub path: PathBuf,
    pub spool: Spool,
    pub dead: Spool,
    _lock: File,
}

impl DataDir {
    pub fn open(config: &Config) -> Result<DataDir> {
        let path = config.data_dir()?;
        disk::make_private_dir(&path)?;
        let lock = lock(&path)?;
        let spool = Spool::open("spool", &path.join("spool"), config.spool.limits(&path, config.central.is_some()))?;
        let dead = Spool::open("dead letters", &path.join("dead-letters"), config.spool.dead_letter_limits())?;
        Ok(DataDir { path, spool, dead, _lock: lock })
    }

    pub fn plugin_cache(&self) -> PathBuf {
        self.path.join("plugins")
    }

    pub fn close(&self) {
        self.spool.close();
        self.dead.close();
    }
}

/// Locks the directory itself, so that there is no lock file to lose.
fn lock(path: &Path) -> Result<File> {
    /// A process that was just killed lets go a moment later.
    const PATIENCE: Duration = Duration::from_secs(1);
    let (dir, began) = (File::open(path).with_context(|| format!("cannot open {}", path.display()))?, Instant::now());
    loop {
        match dir.try_lock() {
            Ok(()) => return Ok(dir),
            Err(TryLockError::WouldBlock) if began.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(10))
            }
            Err(TryLockError::WouldBlock) => {
                bail!("another edge-agent is using {}; stop it, or give this one its own `data_dir`", path.display())
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
    }
}
