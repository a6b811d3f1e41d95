//! Runs real agents and collectors on one thread, on a simulated disk, network and clock.
//!
//! The product's code is the same as ever. Its tasks are adopted by a simulated [`Process`], its
//! writes and syncs pass through [`syscalls`], and its connections through [`network`].

mod disk;
mod network;
mod scenario;
mod syscalls;
mod tests;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::event::Nanos;
use disk::{Disk, Fate};

tokio::task_local! {
    static PROCESS: Arc<Process>;
}

/// One run of the program on one machine.
pub struct Process {
    disk: Arc<Mutex<Disk>>,
    dead: CancellationToken,
    /// When it began, and what its clock showed.
    clock: Mutex<(Instant, Nanos)>,
}

impl Process {
    /// What it does from now on never happened.
    fn die(&self, fate: Fate) {
        if !self.dead.is_cancelled() {
            self.dead.cancel();
            self.disk.lock().freeze(fate);
        }
    }

    async fn host(self: Arc<Process>, task: impl Future<Output = ()>) {
        tokio::select! { biased; () = self.dead.cancelled() => {}, () = PROCESS.scope(self.clone(), task) => {} }
    }
}

pub fn is_running() -> bool {
    PROCESS.try_with(|_| ()).is_ok()
}

/// Makes a task part of the process that starts it, if that is a simulated one.
pub fn adopt(task: impl Future<Output = ()>) -> impl Future<Output = ()> {
    let (process, task) = (PROCESS.try_with(Arc::clone).ok(), Box::pin(task));
    async move {
        match process {
            Some(process) => process.host(task).await,
            None => task.await,
        }
    }
}

pub fn now() -> Option<Nanos> {
    let (began, shown) = PROCESS.try_with(|process| *process.clock.lock()).ok()?;
    Some(shown + began.elapsed().as_nanos() as Nanos)
}

fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

fn millis(range: std::ops::Range<u64>) -> std::time::Duration {
    std::time::Duration::from_millis(fastrand::u64(range))
}
