//! Feeds one top-level store from the spool, many frames ahead of its confirmations.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Destination;
use super::bookmark::Bookmark;
use super::plan::Leg;
use crate::dead_letters;
use crate::delivery::{Lease, Parcel, Receipt, WINDOW_FRAMES};
use crate::event::{Codec, Frame};
use crate::observe::metrics::Metric;
use crate::spool::{Position, Spool};
use crate::task::{Crew, blocking};

/// How many bytes a store may hold unconfirmed, counted unpacked.
const WINDOW: usize = 3 << 20;
/// The same, packed, on the way to a collector. It covers two round trips, one for a frame's
/// grant and one for its acknowledgement.
const LINK_WINDOW: usize = 8 << 20;
/// After a power cut a lane starts again from up to this long before.
const SYNC_DELAY: Duration = Duration::from_secs(2);

struct Sent {
    end: Position,
    /// `None` if the frame had nothing for this store.
    parcel: Option<(Receipt, u64, std::sync::Weak<Lease>)>,
}

pub struct Lane {
    spool: Spool,
    destination: Destination,
    window: Arc<Semaphore>,
    diverted: Metric,
}

impl Lane {
    pub fn new(spool: Spool, destination: Destination) -> Lane {
        let window = if destination.codec == Codec::Plain { WINDOW } else { LINK_WINDOW };
        Lane { spool, destination, window: Arc::new(Semaphore::new(window)), diverted: Metric::default() }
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
        let (mut reader, children) = (self.spool.reader(bookmark.position()), Arc::new(leg.children.clone()));
        *bookmark.hold.lock() = Some(reader.hold());
        let within = |position: Position| leg.until.is_none_or(|until| position < until);
        while within(reader.position())
            && let Ok(slot) = sent.reserve().await
        {
            let mut parcel = None;
            if let Some(stored) = reader.next().await.filter(|stored| within(stored.at))
                && let Some(frame) = self.select(leg, &stored.frame)
            {
                // Even on a link, a store may take a frame apart.
                let unpacked = frame.payload_size() / if self.destination.codec == Codec::Plain { 1 } else { 4 };
                let size = frame.bytes().len().max(unpacked).min(WINDOW) as u32;
                let lease = Lease::new(self.window.clone().acquire_many_owned(size).await.expect("never closed"));
                let (events, weak) = (frame.events(), Arc::downgrade(&lease));
                let floor = bookmark.position().seq;
                let next = Parcel::new(&stored, frame, leg.id, floor, self.diverted.clone(), children.clone(), lease);
                let receipt = self.destination.store.send(next);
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
            let covered = end.events.saturating_sub(bookmark.position().events);
            let Some((receipt, events, lease)) = parcel else {
                self.destination.passed_over.add(covered);
                bookmark.advance(end, 0);
                continue;
            };
            syncing(bookmark, &mut sync_at, receipt).await;
            // A store that the frame was taken back from may still hold it.
            lease.upgrade().inspect(|lease| lease.end());
            let diverted = self.diverted.get().min(events);
            self.diverted.subtract(diverted);
            self.destination.delivered.add(events - diverted);
            self.destination.passed_over.add(covered.saturating_sub(events - diverted));
            bookmark.advance(end, events);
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
        Crew::new().spawn(blocking(move || bookmark.sync()));
        *due = None;
    }
    future.await
}
