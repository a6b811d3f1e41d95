//! A frame on its way to a store.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Mark;
use crate::event::{Frame, Nanos};
use crate::observe::metrics::Metric;
use crate::spool::{FrameId, Stored};

/// The categories of the stores below a top-level one, by where each writes.
pub type Children = BTreeMap<String, Vec<String>>;

#[derive(Clone)]
pub struct Parcel {
    pub frame: Frame,
    pub id: FrameId,
    stream: u64,
    /// Every frame of the stream below this is confirmed.
    pub floor: u64,
    /// When this machine's spool took the frame; the same on every attempt.
    pub arrived: Nanos,
    pub bucket: Option<u32>,
    /// A store adds the events that it confirms and has not stored: dead letters, and losses.
    pub diverted: Metric,
    /// As they were when the frame was committed.
    pub children: Arc<Children>,
    _lease: Option<Arc<Lease>>,
}

impl Parcel {
    pub fn new(
        stored: &Stored,
        frame: Frame,
        stream: u64,
        floor: u64,
        diverted: Metric,
        children: Arc<Children>,
        lease: Arc<Lease>,
    ) -> Parcel {
        Parcel {
            frame,
            id: stored.id(),
            stream,
            floor,
            arrived: stored.committed,
            bucket: None,
            diverted,
            children,
            _lease: Some(lease),
        }
    }

    pub fn mark(&self) -> Mark {
        Mark { epoch: self.id.epoch, stream: self.stream, seq: self.id.seq, checksum: self.frame.checksum() }
    }

    /// Whether the child that writes to `place` takes a category: by its `categories`, or by those that it had.
    pub fn is_for(&self, place: &str, categories: &[String], category: &[u8]) -> bool {
        let admits = |categories: &[String]| crate::wildcard::admits(categories, category);
        admits(categories) || self.children.get(place).is_some_and(|former| admits(former))
    }

    pub fn part(&self, frame: Frame) -> Parcel {
        Parcel { frame, ..self.clone() }
    }

    /// A copy or a part that goes its own way, and is no repeat of the other branches.
    pub fn branch(&self, name: &[u8], frame: Frame) -> Parcel {
        Parcel { frame, stream: xxh3_64_with_seed(name, self.stream), ..self.clone() }
    }

    /// For a store that answers for the frame's memory itself.
    pub fn without_lease(self) -> Parcel {
        Parcel { _lease: None, ..self }
    }
}

/// A frame's share of its lane's memory. It ends when the last parcel is dropped, so a store
/// that has taken the events out gets more before it confirms.
pub struct Lease(Mutex<Option<OwnedSemaphorePermit>>);

impl Lease {
    pub fn new(permit: OwnedSemaphorePermit) -> Arc<Lease> {
        Arc::new(Lease(Mutex::new(Some(permit))))
    }

    pub fn end(&self) {
        self.0.lock().take();
    }
}

#[cfg(test)]
impl Parcel {
    pub fn of(seq: u64, category: &str, bodies: &[&str]) -> Parcel {
        let frame =
            Frame::pack(vec![crate::event::tests::batch(category, bodies)], crate::event::Codec::Plain).remove(0);
        Parcel {
            frame,
            id: FrameId { epoch: 1, seq },
            stream: 1,
            floor: 0,
            arrived: 0,
            bucket: None,
            diverted: Metric::default(),
            children: Arc::default(),
            _lease: None,
        }
    }
}
