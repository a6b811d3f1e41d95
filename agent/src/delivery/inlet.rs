//! Appends frames that come from another spool to this one, once each.
//!
//! What has been seen is a cursor in the same commit as the frames, so the two survive a crash
//! together or not at all.

use std::collections::HashMap;

use bytes::Bytes;

use super::{Mark, Seen};
use crate::event::{Frame, Nanos, SECOND, now};
use crate::spool::{Cursor, Entry, Spool, Synced};

const PREFIX: &str = "seen/";
/// Each start of each sender is a stream. Past this many, the longest silent are forgotten early.
const MAX_STREAMS: usize = 500_000;
const SWEEP_EVERY: Nanos = 3600 * SECOND;

pub struct Inlet {
    spool: Spool,
    streams: HashMap<Bytes, Seen>,
    swept: Nanos,
}

fn key(sender: &str, mark: &Mark) -> Bytes {
    format!("{PREFIX}{:x}/{:x}/{sender}", mark.epoch, mark.stream).into()
}

impl Inlet {
    /// The spool's cursors must be current: nothing may be queued from an earlier inlet.
    pub fn new(spool: Spool) -> Inlet {
        Inlet { streams: spool.cursors(PREFIX.as_bytes()).into_iter().collect(), spool, swept: now() }
    }

    pub fn seen(&self, sender: &str, mark: &Mark) -> Option<&Seen> {
        self.streams.get(&key(sender, mark))
    }

    pub fn is_repeat(&self, sender: &str, mark: &Mark) -> bool {
        self.seen(sender, mark).is_some_and(|seen| seen.covers(mark))
    }

    /// For a repeat: resolves once the original, which may still be queued, is on disk.
    pub fn skip(&self, events: u64) -> Synced {
        crate::observe::metrics::REPEATS_DROPPED.with(&[]).add(events);
        self.spool.append(Entry::default())
    }

    pub fn append(&mut self, sender: &str, mark: &Mark, floor: u64, frames: Vec<Frame>) -> Synced {
        let (key, now) = (key(sender, mark), now());
        let seen = self.streams.entry(key.clone()).or_default();
        seen.add(mark, floor, now);
        let mut cursors = vec![Cursor::set(key, seen)];
        if now - self.swept > SWEEP_EVERY || self.streams.len() > MAX_STREAMS {
            cursors.extend(self.sweep(now));
        }
        self.spool.append(Entry { frames, cursors, urgent: false })
    }

    fn sweep(&mut self, now: Nanos) -> Vec<Cursor> {
        self.swept = now;
        let mut oldest_kept = Nanos::MIN;
        if self.streams.len() > MAX_STREAMS {
            oldest_kept =
                *Vec::from_iter(self.streams.values().map(Seen::heard)).select_nth_unstable(MAX_STREAMS / 10).1;
        }
        let gone = self.streams.extract_if(|_, seen| seen.is_expired(now) || seen.heard() < oldest_kept);
        gone.map(|(key, _)| Cursor::forget(key)).collect()
    }
}
