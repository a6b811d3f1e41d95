//! Advances the engine's clock while some plugin runs, and sleeps while none does.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(25);

static RUNNING: AtomicUsize = AtomicUsize::new(0);

static TICKER: LazyLock<Thread> = LazyLock::new(|| {
    let tick = || {
        loop {
            thread::sleep(TICK);
            crate::ENGINE.increment_epoch();
            if RUNNING.load(SeqCst) == 0 {
                thread::park();
            }
        }
    };
    thread::Builder::new().name("plugin clock".into()).spawn(tick).expect("a thread can be started").thread().clone()
});

/// One more than fits, since the first tick may come at once.
pub fn ticks(timeout: Duration) -> u64 {
    timeout.as_millis().div_ceil(TICK.as_millis()) as u64 + 1
}

pub fn while_ticking<T>(work: impl FnOnce() -> T) -> T {
    RUNNING.fetch_add(1, SeqCst);
    TICKER.unpark();
    let result = work();
    RUNNING.fetch_sub(1, SeqCst);
    result
}
