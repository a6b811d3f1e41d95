//! The files of a store that are only on their way elsewhere: what is written, and what is taken.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::observe::metrics::{self, Metric};

/// On a staged file until it is finished. No value in a path can end like this.
pub const WORKING_SUFFIX: &str = "%part";
/// The store takes no more while finished files of this size wait.
const MAX_WAITING: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct Staged {
    /// So much is synced, and will not change.
    pub size: u64,
    pub finished: bool,
}

/// How the taking goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Uptake {
    Unknown,
    Working,
    /// Some files fail, and others may not.
    Troubled,
    Down,
}

#[derive(Default)]
struct Files {
    /// By their finished names.
    by_path: BTreeMap<PathBuf, Staged>,
    /// Of the unfinished ones, and of the finished.
    sizes: [u64; 2],
}

pub struct Staging {
    files: Mutex<Files>,
    /// Past this, unfinished files are finished early, and files that fail hold up the rest.
    max_size: u64,
    gauge: Metric,
    uptake: watch::Sender<Uptake>,
    pub finished_some: Notify,
    pub grew: Notify,
    /// The writer has recovered, so the files on disk are as they will stay.
    pub opened: CancellationToken,
    /// The writer has written its last.
    pub closed: CancellationToken,
}

impl Staging {
    pub fn new(store: &str, max_size: u64) -> Staging {
        Staging {
            files: Mutex::default(),
            max_size,
            gauge: metrics::STAGED.with(&[store]),
            uptake: watch::Sender::new(Uptake::Unknown),
            finished_some: Notify::new(),
            grew: Notify::new(),
            opened: CancellationToken::new(),
            closed: CancellationToken::new(),
        }
    }

    /// `None` means that the file is gone.
    pub fn set(&self, path: &Path, state: Option<Staged>) {
        let mut files = self.files.lock();
        let old = match state {
            Some(state) => files.by_path.insert(path.into(), state),
            None => files.by_path.remove(path),
        };
        old.inspect(|old| files.sizes[usize::from(old.finished)] -= old.size);
        state.inspect(|new| files.sizes[usize::from(new.finished)] += new.size);
        self.gauge.set(files.sizes.iter().sum());
        drop(files);
        match state {
            Some(Staged { finished: true, .. }) => self.finished_some.notify_one(),
            Some(_) => self.grew.notify_one(),
            None => self.uptake.send_modify(|_| {}),
        }
    }

    pub fn list(&self, wanted: impl Fn(&Path, Staged) -> bool) -> Vec<(PathBuf, Staged)> {
        let files = self.files.lock();
        let listed = files.by_path.iter().filter(|(path, state)| wanted(path, **state));
        listed.map(|(path, state)| (path.clone(), *state)).collect()
    }

    pub fn report(&self, uptake: Uptake) {
        self.uptake.send_replace(uptake);
    }

    fn is_backed_up(&self) -> bool {
        self.files.lock().sizes[1] >= MAX_WAITING.min(self.max_size)
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.files.lock().sizes[0] >= self.max_size
    }

    /// Waits for a taker that works and is only slow.
    pub(super) async fn room(&self) {
        let waits = |uptake| uptake == Uptake::Unknown || (uptake == Uptake::Working && self.is_backed_up());
        let _ = self.uptake.subscribe().wait_for(|uptake| !waits(*uptake)).await;
    }

    /// While the taker fails, events are better off in the spool, or with a standby.
    pub(super) fn check(&self) -> Result<()> {
        let uptake = *self.uptake.borrow();
        let is_full = self.files.lock().sizes[1] >= self.max_size;
        let fails = uptake == Uptake::Down || (uptake == Uptake::Troubled && is_full);
        ensure!(!fails, "it takes no more events until it can upload");
        Ok(())
    }
}
