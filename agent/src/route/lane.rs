//! Feeds one top-level store from the spool, many frames ahead of its confirmations.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Destination;
use super::plan::Leg;
use crate::delivery::{Lease, Parcel, Receipt, WINDOW_FRAMES};
use crate::event::Frame;
use crate::observe::metrics::{self, Metric};
use crate::spool::{Hold, Position, Spool};
use crate::{dead_letters, disk, observe};

/// How many bytes of frames a store may hold unconfirmed. It fills 80 MB/s at a 50 ms round trip.
const WINDOW_BYTES: usize = 4 << 20;
/// After a power cut a lane starts again from up to this long before.
const SYNC_DELAY: Duration = Duration::from_secs(2);

/// How far a leg is confirmed. It is written at once, which a kill cannot undo, and synced late,
/// since stores drop the repeats that an old position causes.
pub struct Bookmark {
    path: PathBuf,
    file: File,
    position: Mutex<Position>,
    hold: Mutex<Option<Arc<Hold>>>,
}

impl Bookmark {
    pub fn open(path: &Path, start: Position, spool: &Spool) -> Result<Bookmark> {
        let saved: Option<Position> = disk::load(path)?;
        let reader = spool.reader(saved.unwrap_or(start));
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let position = Mutex::new(reader.position());
        let bookmark = Bookmark { path: path.to_owned(), file, position, hold: Mutex::new(Some(reader.hold())) };
        if saved != Some(reader.position()) {
            bookmark.save();
            bookmark.sync();
        }
        Ok(bookmark)
    }

    pub fn position(&self) -> Position {
        *self.position.lock()
    }

    fn advance(&self, position: Position) {
        *self.position.lock() = position;
        self.hold.lock().iter().for_each(|hold| hold.release(position));
    }

    fn save(&self) {
        self.report(self.file.write_all_at(&disk::encode(&self.position()), 0));
    }

    pub fn sync(&self) {
        self.save();
        self.report(self.file.sync_data());
    }

    fn report(&self, result: std::io::Result<()>) {
        if let Err(error) = result {
            observe::warn_rarely("position", format_args!("cannot write {}: {error}", self.path.display()));
        }
    }

    pub fn remove(&self) {
        self.report(std::fs::remove_file(&self.path));
    }
}

struct Sent {
    end: Position,
    /// `None` if the frame had nothing for this store.
    parcel: Option<(Receipt, u64, std::sync::Weak<Lease>)>,
}

pub struct Lane {
    spool: Spool,
    destination: Destination,
    delivered: Metric,
    window: Arc<Semaphore>,
}

impl Lane {
    pub fn new(name: Option<&str>, spool: Spool, destination: Destination) -> Lane {
        let delivered = name.map(|name| metrics::DELIVERED.with(&[name])).unwrap_or_default();
        Lane { spool, destination, delivered, window: Arc::new(Semaphore::new(WINDOW_BYTES)) }
    }

    /// After `winding_down` it sends no more, and ends once all that was sent is confirmed.
    pub async fn run(self, legs: Vec<(Leg, Arc<Bookmark>)>, winding_down: CancellationToken) {
        for (leg, bookmark) in legs {
            let (sent, unconfirmed) = mpsc::channel(WINDOW_FRAMES - 1);
            let feed = winding_down.run_until_cancelled(self.feed(&leg, &bookmark, sent));
            if tokio::join!(feed, self.confirm(&bookmark, unconfirmed)).0.is_none() {
                return;
            }
            bookmark.hold.lock().take();
        }
    }

    async fn feed(&self, leg: &Leg, bookmark: &Bookmark, sent: mpsc::Sender<Sent>) {
        let mut reader = self.spool.reader(bookmark.position());
        *bookmark.hold.lock() = Some(reader.hold());
        let within = |position: Position| leg.until.is_none_or(|until| position < until);
        while within(reader.position())
            && let Ok(slot) = sent.reserve().await
        {
            let mut parcel = None;
            if let Some(stored) = reader.next().await.filter(|stored| within(stored.at))
                && let Some(frame) = self.select(leg, &stored.frame)
            {
                let size = frame.bytes().len().min(WINDOW_BYTES) as u32;
                let lease = Lease::new(self.window.clone().acquire_many_owned(size).await.expect("never closed"));
                let (events, weak) = (frame.events(), Arc::downgrade(&lease));
                let floor = bookmark.position().seq;
                let receipt = self.destination.store.send(Parcel::new(&stored, frame, leg.id, floor, lease));
                parcel = Some((receipt, events, weak));
            }
            slot.send(Sent { end: reader.position(), parcel });
        }
    }

    fn select(&self, leg: &Leg, frame: &Frame) -> Option<Frame> {
        if frame.is_dead() {
            return leg.takes_dead().then(|| frame.clone());
        }
        let parts = frame.partition_by_category(self.destination.codec, |category| leg.takes(category).then_some(()));
        parts.unwrap_or_else(|error| dead_letters::count_malformed(frame, error)).pop().map(|((), part)| part)
    }

    async fn confirm(&self, bookmark: &Arc<Bookmark>, mut unconfirmed: mpsc::Receiver<Sent>) {
        let mut sync_at = None;
        while let Some(Sent { end, parcel }) = syncing(bookmark, &mut sync_at, unconfirmed.recv()).await {
            let Some((receipt, events, lease)) = parcel else {
                bookmark.advance(end);
                continue;
            };
            syncing(bookmark, &mut sync_at, receipt).await;
            // A store that the frame was taken back from may still hold it.
            lease.upgrade().inspect(|lease| lease.end());
            self.delivered.add(events);
            bookmark.advance(end);
            bookmark.save();
            sync_at.get_or_insert_with(|| Instant::now() + SYNC_DELAY);
        }
        bookmark.save();
    }
}

/// Waits for `future`, and syncs the bookmark meanwhile when that is due.
async fn syncing<T>(bookmark: &Arc<Bookmark>, due: &mut Option<Instant>, future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    if let Some(deadline) = *due {
        if deadline > Instant::now()
            && let Ok(result) = timeout_at(deadline, &mut future).await
        {
            return result;
        }
        let bookmark = bookmark.clone();
        tokio::task::spawn_blocking(move || bookmark.report(bookmark.file.sync_data()));
        *due = None;
    }
    future.await
}
