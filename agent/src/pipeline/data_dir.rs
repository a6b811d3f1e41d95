//! The data directory, with its two spools open. The main spool's lock is the lock on all of it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::DeadLetters;
use crate::config::Config;
use crate::disk;
use crate::observe::metrics;
use crate::route::Router;
use crate::spool::Spool;

pub struct DataDir {
    pub path: PathBuf,
    pub spool: Spool,
    pub dead: Spool,
    pub letters: DeadLetters,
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
        let spool = Spool::open("spool", &path.join("spool"), config.spool.limits(&path, config.central.is_some()))?;
        let dead = Spool::open("dead letters", &path.join("dead-letters"), config.spool.dead_letter_limits())?;
        Ok(DataDir { path, letters: DeadLetters::new(&spool, &dead), spool, dead })
    }

    pub fn router(&self) -> Result<Router> {
        Router::open(&self.path.join("routes"), self.spool.clone(), self.dead.clone(), metrics::INHERITED.with(&[]))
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

pub fn plugin_cache(data_dir: &Path) -> PathBuf {
    data_dir.join("plugins")
}
