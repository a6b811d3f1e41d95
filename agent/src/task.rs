//! Threads and tasks: starting them, stopping them together, and trying again.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[cfg(test)]
pub use crate::simulation::{adopt, is_running as is_simulated};
#[cfg(not(test))]
use std::convert::identity as adopt;

/// The tests' simulation has one thread, and draws all chance from its seed.
#[cfg(not(test))]
pub fn is_simulated() -> bool {
    false
}

/// Runs a task that blocks, on a thread and a timer of its own.
pub fn detach(name: &str, task: impl Future<Output = ()> + Send + 'static) -> Option<std::thread::JoinHandle<()>> {
    if is_simulated() {
        Crew::new().spawn(task);
        return None;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("it needs no resources");
    Some(thread(name, move || runtime.block_on(task)))
}

pub fn thread(name: &str, work: impl FnOnce() + Send + 'static) -> std::thread::JoinHandle<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).expect("a thread can be started")
}

/// Runs work that blocks or computes, away from the threads that serve the network.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if is_simulated() {
        return work();
    }
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}

pub async fn within<T>(limit: Duration, step: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::time::timeout(limit, step).await.unwrap_or_else(|_| anyhow::bail!("no answer within {limit:?}"))
}

/// Tasks and threads that are told to stop, and waited for, together.
#[derive(Clone)]
pub struct Crew {
    stop: CancellationToken,
    members: TaskTracker,
    runtime: tokio::runtime::Handle,
}

impl Crew {
    pub fn new() -> Crew {
        let members = TaskTracker::new();
        members.close();
        Crew { stop: CancellationToken::new(), members, runtime: tokio::runtime::Handle::current() }
    }

    /// Starts a task that watches [`Crew::stopping`] itself.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.members.spawn_on(adopt(task), &self.runtime);
    }

    /// Starts a task that is dropped wherever it waits when the crew stops.
    pub fn spawn_until_stop(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.spawn(async move { _ = stop.run_until_cancelled(task).await });
    }

    /// Runs a task that blocks, on a thread of its own.
    pub fn spawn_thread(&self, name: &str, task: impl Future<Output = ()> + Send + 'static) {
        if is_simulated() {
            return self.spawn(task);
        }
        let (membership, runtime) = (self.members.token(), self.runtime.clone());
        thread(name, move || {
            runtime.block_on(task);
            drop(membership);
        });
    }

    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// The result of `future`, unless the crew is told to stop first.
    pub async fn unless_stopping<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(future).await
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub async fn ended(&self) {
        self.members.wait().await;
    }
}

impl Default for Crew {
    fn default() -> Crew {
        Crew::new()
    }
}

/// Delays that double up to a limit, jittered so that a fleet does not retry in step.
pub struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);

    pub fn new(limit: Duration) -> Backoff {
        Backoff { next: Backoff::FIRST.min(limit), limit }
    }

    pub fn reset(&mut self) {
        *self = Backoff::new(self.limit);
    }

    pub async fn wait(&mut self) {
        let delay = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = (self.next * 2).min(self.limit);
        tokio::time::sleep(delay).await;
    }
}
