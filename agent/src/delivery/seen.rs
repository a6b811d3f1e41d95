//! What a receiver remembers of one stream of frames, in order to drop repeats.
//!
//! Failover delivers frames out of order and round-robin leaves gaps for good, so a high-water
//! mark would drop frames that were never stored, and a plain set would grow for ever. Each
//! frame therefore carries its sender's floor, below which everything is confirmed, and the
//! receiver keeps only what lies above it.

use serde::{Deserialize, Serialize};

use crate::event::{Nanos, SECOND};

/// How many frames a sender may have unconfirmed.
pub const WINDOW_FRAMES: usize = 1024;
/// A stream that is silent for this long is forgotten.
const KEPT_FOR: Nanos = 30 * 86_400 * SECOND;

/// Names one frame on its way to one destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark {
    pub epoch: u64,
    /// Differs for the branches of a `multi` or `bucket` that may rightly meet again.
    pub stream: u64,
    pub seq: u64,
    /// The frame's, so that different events under one id are never taken for a repeat.
    pub checksum: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    floor: u64,
    /// Sorted.
    frames: Vec<(u64, u32)>,
    heard: Nanos,
}

impl Seen {
    /// Whether this very frame was stored here.
    pub fn holds(&self, mark: &Mark) -> bool {
        self.frames.binary_search(&(mark.seq, mark.checksum)).is_ok()
    }

    /// Whether the sender has said that this frame was stored, here or elsewhere.
    pub fn is_confirmed(&self, mark: &Mark) -> bool {
        mark.seq < self.floor
    }

    pub fn covers(&self, mark: &Mark) -> bool {
        self.is_confirmed(mark) || self.holds(mark)
    }

    pub fn add(&mut self, mark: &Mark, floor: u64, now: Nanos) {
        (self.floor, self.heard) = (self.floor.max(floor), now);
        let confirmed = self.frames.partition_point(|(seq, _)| *seq < floor);
        // The second bound holds a sender that never raises its floor.
        self.frames.drain(..confirmed.max(self.frames.len().saturating_sub(4 * WINDOW_FRAMES)));
        if let Err(at) = self.frames.binary_search(&(mark.seq, mark.checksum)) {
            self.frames.insert(at, (mark.seq, mark.checksum));
        }
    }

    pub fn heard(&self) -> Nanos {
        self.heard
    }

    pub fn is_expired(&self, now: Nanos) -> bool {
        now - self.heard > KEPT_FOR
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(seq: u64) -> Mark {
        Mark { epoch: 1, stream: 1, seq, checksum: 9 }
    }

    #[test]
    fn a_frame_that_arrives_after_a_later_one_is_new() {
        let mut seen = Seen::default();
        seen.add(&mark(6), 5, 0);
        assert!(!seen.holds(&mark(5)) && !seen.is_confirmed(&mark(5)));
        assert!(seen.holds(&mark(6)) && seen.is_confirmed(&mark(4)));
    }

    #[test]
    fn permanent_gaps_do_not_make_it_grow() {
        let mut seen = Seen::default();
        (0..100_000).step_by(2).for_each(|seq| seen.add(&mark(seq), seq.saturating_sub(6), 0));
        assert_eq!(seen.frames.len(), 4);
        assert!(!seen.is_expired(KEPT_FOR) && seen.is_expired(KEPT_FOR + 1));
    }

    #[test]
    fn other_events_under_the_same_id_are_new() {
        let mut seen = Seen::default();
        seen.add(&mark(6), 0, 0);
        assert!(!seen.holds(&Mark { checksum: 10, ..mark(6) }));
    }
}
