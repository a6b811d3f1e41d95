//! `file`: writes each event to a local file exactly once, through any crash.
//!
//! Parcels are written in rounds. A round sorts its events into one pile per file, syncs its
//! intent (which bytes go where) to a ledger, writes, syncs the files, and only then confirms.
//! After a crash the same parcels come again from the spool, and the store compares the files
//! with the intent and completes them. It never cuts bytes that are not its own.
//!
//! No file stays open between rounds, so a category costs no descriptor.

mod clock;
mod executor;
mod format;
mod layout;
mod ledger;
mod naming;
mod output;
mod planner;
mod publish;
mod recovery;
mod retention;
mod round;
mod settings;
mod staging;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{Prepared, Site, Yard, mailbox};
use crate::delivery::Store;
use crate::settings::Origin;
pub(super) use settings::settings;
pub use settings::{Compression, Format, Newline, PathTime, SequenceValue, Settings};
pub use staging::{Staged, Staging, Uptake, WORKING_SUFFIX};

impl Settings {
    pub fn prepare(&self, name: String, origin: &Origin, site: &Site) -> Result<Prepared> {
        self.check(site)?;
        let (settings, base, max_backoff) = (self.clone(), origin.dir(), site.max_backoff);
        let identity = format!("{:?}", origin.resolve(self.path.text()));
        Ok(Box::new(move |yard| {
            if let Some(store) = yard.shared.get(&identity) {
                return Ok(store.clone());
            }
            let dir = yard.data_dir.join("stores");
            crate::disk::make_private_dir(&dir)?;
            let ledger = dir.join(format!("{}.ledger", &crate::process::sha256_hex(identity.as_bytes())[..16]));
            let store = settings.start(&name, &base, ledger, None, max_backoff, yard)?;
            yard.shared.insert(identity, store.clone());
            Ok(store)
        }))
    }

    pub(super) fn start(
        self,
        name: &str,
        base: &Path,
        ledger: PathBuf,
        staging: Option<Arc<Staging>>,
        max_backoff: Duration,
        yard: &Yard,
    ) -> Result<Arc<dyn Store>> {
        let (store, mailbox) = mailbox::open(name);
        let executor = executor::Executor::new(self, base, ledger::Ledger::open(ledger)?, staging);
        let (dead, crew) = (yard.dead.clone(), yard.crew.clone());
        let writer =
            writer::Writer { executor, mailbox, dead, crew, max_backoff, held: Default::default(), skipped: 0 };
        yard.crew.spawn_thread("file store", writer.run());
        Ok(store)
    }
}
