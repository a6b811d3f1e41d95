//! Facts about this process and its machine, and how it uses memory.

use std::sync::{LazyLock, OnceLock};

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
    if crate::task::is_simulated() {
        return fastrand::u64(..);
    }
    let bytes = aws_lc_rs::rand::generate(&aws_lc_rs::rand::SystemRandom::new());
    u64::from_le_bytes(bytes.expect("the kernel gives random bytes").expose())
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
