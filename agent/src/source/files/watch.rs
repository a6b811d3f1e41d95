//! Notifications, boiled down to "these files grew" and "look at everything".

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use notify::event::{EventKindMask, ModifyKind};
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Inode;
use crate::observe::Problem;

/// Past this many files that grew, one scan is cheaper than a list.
const MAX_LISTED: usize = 10_000;

#[derive(Default)]
pub struct News {
    pub written: HashSet<PathBuf>,
    pub rearranged: bool,
}

#[derive(Default)]
struct Inbox {
    news: Mutex<News>,
    arrived: Notify,
    /// The watcher's thread takes a command only once it has run out of events, so it must not rest.
    commanded: AtomicBool,
}

pub struct Watch {
    inbox: Arc<Inbox>,
    watcher: Option<RecommendedWatcher>,
    /// With each directory's inode, and whether notifications can be relied on there.
    dirs: HashMap<PathBuf, (Inode, bool)>,
    problem: Problem,
}

impl Inbox {
    fn note(&self, event: notify::Result<notify::Event>, last: &mut Instant) {
        let mut news = self.news.lock();
        let mut repeated = false;
        match event {
            Ok(event)
                if matches!(event.kind, EventKind::Modify(ModifyKind::Data(_))) && news.written.len() < MAX_LISTED =>
            {
                event.paths.into_iter().for_each(|path| repeated |= !news.written.insert(path));
            }
            // That includes an overflow of the kernel's queue.
            _ => news.rearranged = true,
        }
        let alone = news.written.len() == 1;
        drop(news);
        self.arrived.notify_one();
        // A rest spares a wake-up for each line of a busy file. It comes only with nothing queued:
        // the kernel merges one file's events, and a gap shows that the thread had run out.
        let caught_up = alone || last.elapsed() > Duration::from_micros(200);
        if repeated && caught_up && !self.commanded.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(40));
        }
        *last = Instant::now();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.inbox.commanded.store(true, Relaxed);
    }
}

impl Watch {
    pub fn new(subject: &str) -> Watch {
        Watch { inbox: Arc::default(), watcher: None, dirs: HashMap::default(), problem: Problem::new(subject) }
    }

    pub fn take(&self) -> News {
        std::mem::take(&mut *self.inbox.news.lock())
    }

    pub async fn arrival(&self) {
        self.inbox.arrived.notified().await;
    }

    /// Whether some directory has to be polled.
    pub fn is_deaf(&self) -> bool {
        self.dirs.values().any(|(_, reliable)| !reliable)
    }

    /// Watches just these directories. Returns whether any is new: what happened in it between
    /// the listing and now went unnoticed.
    pub fn follow(&mut self, wanted: HashSet<PathBuf>) -> bool {
        self.inbox.commanded.store(true, Relaxed);
        let identity = |dir: &Path| dir.metadata().ok().map(|found| Inode::from(&found));
        let stale = self.dirs.extract_if(|dir, (known, _)| !wanted.contains(dir) || identity(dir) != Some(*known));
        for (dir, _) in stale {
            self.watcher.iter_mut().for_each(|watcher| _ = watcher.unwatch(&dir));
        }
        let mut added = false;
        for dir in wanted {
            if let Some(identity) = identity(&dir).filter(|_| !self.dirs.contains_key(&dir)) {
                let watched = self.add(&dir).inspect_err(|error| self.problem.raise(explain(error)));
                self.dirs.insert(dir.clone(), (identity, watched.is_ok() && !is_remote(&dir)));
                added = true;
            }
        }
        self.inbox.commanded.store(false, Relaxed);
        added
    }

    fn add(&mut self, dir: &Path) -> notify::Result<()> {
        if self.watcher.is_none() {
            let (inbox, config) = (self.inbox.clone(), notify::Config::default().with_event_kinds(EventKindMask::CORE));
            let mut last = Instant::now();
            self.watcher = Some(RecommendedWatcher::new(move |event| inbox.note(event, &mut last), config)?);
        }
        let watched = self.watcher.as_mut().map_or(Ok(()), |watcher| watcher.watch(dir, RecursiveMode::NonRecursive));
        // The scan reports a directory that is gone or closed to us.
        watched.or_else(|error| if matches!(error.kind, notify::ErrorKind::PathNotFound) { Ok(()) } else { Err(error) })
    }
}

fn explain(error: &notify::Error) -> String {
    let cause = match &error.kind {
        notify::ErrorKind::MaxFilesWatch => {
            "no more directories can be watched; raise the sysctl fs.inotify.max_user_watches".into()
        }
        notify::ErrorKind::Io(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            "no watcher can be made; raise the sysctl fs.inotify.max_user_instances".into()
        }
        _ => format!("a directory cannot be watched: {error}"),
    };
    format!("{cause}; polling meanwhile")
}

/// Writes from other machines cause no notification here.
fn is_remote(dir: &Path) -> bool {
    // NFS, SMB, CIFS, SMB2, FUSE, 9P, Ceph, AFS, GFS2, OCFS2, Lustre and GPFS.
    const REMOTE: [u32; 12] = [
        0x6969,
        0x517b,
        0xff53_4d42,
        0xfe53_4d42,
        0x6573_5546,
        0x0102_1997,
        0x00c3_6400,
        0x5346_414f,
        0x0116_1970,
        0x7461_636f,
        0x0bd0_0bd0,
        0x4750_4653,
    ];
    rustix::fs::statfs(dir).is_ok_and(|system| REMOTE.contains(&(system.f_type as u32)))
}
