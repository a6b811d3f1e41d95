//! Which threads are in the middle of a step, so that one that hangs can be told from one that idles.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

static STEPS: LazyLock<Mutex<HashMap<ThreadId, (&'static str, Instant)>>> = LazyLock::new(Mutex::default);

pub struct Busy(ThreadId);

/// Marks a step of this thread that should end soon, until the result is dropped.
pub fn busy(doing: &'static str) -> Busy {
    STEPS.lock().insert(thread::current().id(), (doing, Instant::now()));
    Busy(thread::current().id())
}

/// For a step that is long, and is getting somewhere.
pub fn still_moving() {
    STEPS.lock().entry(thread::current().id()).and_modify(|(_, since)| *since = Instant::now());
}

impl Drop for Busy {
    fn drop(&mut self) {
        STEPS.lock().remove(&self.0);
    }
}

pub fn longest_busy() -> Option<(&'static str, Duration)> {
    STEPS.lock().values().map(|(doing, since)| (*doing, since.elapsed())).max_by_key(|(_, taken)| *taken)
}
