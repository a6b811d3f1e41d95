//! Which threads are in the middle of a step, so that one that hangs can be told from one that idles.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// In the order in which they began.
static STEPS: Mutex<BTreeMap<u64, (&'static str, Instant)>> = Mutex::new(BTreeMap::new());

pub struct Busy(u64);

/// Marks a step that should end soon, until the result is dropped.
pub fn busy(doing: &'static str) -> Busy {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    STEPS.lock().insert(id, (doing, Instant::now()));
    Busy(id)
}

impl Drop for Busy {
    fn drop(&mut self) {
        STEPS.lock().remove(&self.0);
    }
}

pub fn longest_busy() -> Option<(&'static str, Duration)> {
    STEPS.lock().values().next().map(|(doing, since)| (*doing, since.elapsed()))
}
