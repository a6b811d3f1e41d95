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

/// Unmaps the code of the binary and its libraries, of which starting touched far more than running
/// will. What is needed comes back from the page cache, and the kernel is free to evict the rest.
pub fn release_unused_code() {
    /// The largest size of a page.
    const PAGE: usize = 64 << 10;
    unsafe extern "C" fn release(object: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the loader passes a valid description, with that many headers.
        let (base, headers) = unsafe {
            ((*object).dlpi_addr as usize, std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()))
        };
        for header in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            let start = base + header.p_vaddr as usize;
            let (from, to) = (start.next_multiple_of(PAGE), (start + header.p_filesz as usize) / PAGE * PAGE);
            // SAFETY: this is a read-only part of a mapped file, so it comes back the same.
            unsafe { libc::madvise(from as *mut _, to.saturating_sub(from), libc::MADV_DONTNEED) };
        }
        0
    }
    // SAFETY: the callback has the right signature, and does not use the pointer.
    unsafe { libc::dl_iterate_phdr(Some(release), std::ptr::null_mut()) };
}

/// Gives freed memory back to the system, after much of it was freed.
pub fn return_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim touches only free memory, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
