//! The data directory, locked, with its two spools open.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::DeadLetters;
use crate::config::Config;
use crate::disk;
use crate::spool::Spool;

pub struct DataDir {
    pub path: PathBuf,
    pub spool: Spool,
    pub dead: Spool,
    pub letters: DeadLetters,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path, config: &Config) -> Result<DataDir> {
        let path = path.to_owned();
        disk::make_private_dir(&path)?;
        if let Some((owner, _)) = foreign_owner(&path) {
            bail!(
                "{} belongs to user {owner}, who could not read what root adds; run as that user, or give this run its own `data_dir`",
                path.display()
            );
        }
        let lock = lock(&path)?;
        let spool = Spool::open("spool", &path.join("spool"), config.spool.limits(&path, config.central.is_some()))?;
        let dead = Spool::open("dead letters", &path.join("dead-letters"), config.spool.dead_letter_limits())?;
        Ok(DataDir { path, letters: DeadLetters::new(&spool, &dead), spool, dead, _lock: lock })
    }

    pub fn plugin_cache(&self) -> PathBuf {
        self.path.join("plugins")
    }

    pub fn close(&self) {
        self.spool.close();
        self.dead.close();
    }
}

/// The user and group that the state belongs to, if this is root and they are not.
pub fn foreign_owner(data_dir: &Path) -> Option<(u32, u32)> {
    let found = data_dir.join("spool").metadata().ok()?;
    (rustix::process::geteuid().is_root() && found.uid() != 0).then(|| (found.uid(), found.gid()))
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
