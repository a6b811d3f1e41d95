//! Facts about this process, and its threads and tasks.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[cfg(test)]
use crate::simulation::{adopt, is_running as is_simulated};
#[cfg(not(test))]
use std::convert::identity as adopt;

/// The tests' simulation has one thread, and draws all chance from its seed.
#[cfg(not(test))]
fn is_simulated() -> bool {
    false
}

pub static VERSION: OnceLock<&str> = OnceLock::new();

pub fn version() -> &'static str {
    VERSION.get().unwrap_or(&env!("CARGO_PKG_VERSION"))
}

/// The user's number, and that of the user's group.
pub fn user_ids(user: &str) -> Option<(u32, u32)> {
    let id = |flag| {
        let said = std::process::Command::new("id").args([flag, "--", user]).output().ok()?.stdout;
        String::from_utf8(said).ok()?.trim().parse().ok()
    };
    id("-u").zip(id("-g"))
}

pub static HOST_NAME: LazyLock<String> =
    LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().into_owned());

/// Its first IPv4 address that is not on loopback, as at the first use.
pub static HOST_ADDRESS: LazyLock<String> = LazyLock::new(|| {
    let addresses = if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(|interface| interface.ip());
    addresses.min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6())).map_or("127.0.0.1".into(), |ip| ip.to_string())
});

/// How many a collector uses.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(2, usize::from).min(16)
}

pub fn machine_id() -> Option<String> {
    Some(std::fs::read_to_string("/etc/machine-id").ok()?.trim().to_owned())
}

/// From the kernel, so that clones of one machine image draw different numbers.
pub fn random() -> u64 {
    if is_simulated() {
        return fastrand::u64(..);
    }
    let bytes = aws_lc_rs::rand::generate(&aws_lc_rs::rand::SystemRandom::new());
    u64::from_le_bytes(bytes.expect("the kernel gives random bytes").expose())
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

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

/// Sets the process up for many files and large, short-lived buffers.
pub fn tune() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.map(|limit| limit.min(1 << 20)), maximum });
    // Buffers are reused from the heap, since mapping each anew costs a page fault per 4 KiB. They
    // pass from thread to thread, so each further arena would keep a peak of its own.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Unmaps the binary's code, of which starting touched far more than running will. What is needed
/// comes back from the page cache, and the kernel is free to evict the rest.
pub fn release_unused_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts only read-only parts of the file between these, so they come back the same.
    unsafe { libc::madvise(start.cast_mut().cast(), (end.addr() - start.addr()) & !0xffff, libc::MADV_DONTNEED) };
}

/// Gives freed memory back to the system, after much of it was freed.
pub fn return_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim touches only free memory, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
