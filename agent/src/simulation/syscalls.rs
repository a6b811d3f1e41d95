//! Stands in for the C library's writes and syncs, in the tests' binary. Outside a simulated
//! process each is the plain system call.

use std::ffi::{c_int, c_long, c_void};

use super::PROCESS;
use super::disk::{Call, Verdict};

/// `real` makes the system call, with at most so many bytes.
fn intercept(fd: c_int, call: Call, real: impl FnOnce(usize) -> c_long) -> c_long {
    let Ok(process) = PROCESS.try_with(Clone::clone) else { return real(usize::MAX) };
    // The disk's own calls come here too, while it is locked.
    let disk = process.disk.try_lock().filter(|_| !process.dead.is_cancelled());
    match disk.map_or(Verdict::Do(usize::MAX), |mut disk| disk.judge(fd, call)) {
        Verdict::Do(most) if matches!(call, Call::Write { .. }) => return real(most),
        Verdict::Do(_) => return 0,
        Verdict::Crash(fate) => process.die(fate),
        Verdict::Fail => {}
    }
    // SAFETY: the C library gives each thread a valid errno.
    unsafe { *libc::__errno_location() = libc::EIO };
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, size: usize) -> isize {
    // SAFETY: the caller's arguments are passed on, with no more bytes than it gave.
    let real = |most: usize| unsafe { libc::syscall(libc::SYS_write, fd, bytes, size.min(most)) };
    intercept(fd, Call::Write { size, at: None }, real) as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(fd: c_int, bytes: *const c_void, size: usize, at: i64) -> isize {
    // SAFETY: as above.
    let real = |most: usize| unsafe { libc::syscall(libc::SYS_pwrite64, fd, bytes, size.min(most), at) };
    intercept(fd, Call::Write { size, at: Some(at as usize) }, real) as isize
}

/// A simulated one writes only its first part, so a crash can come between the parts.
#[unsafe(no_mangle)]
unsafe extern "C" fn writev(fd: c_int, parts: *const libc::iovec, count: c_int) -> isize {
    // SAFETY: the caller's arguments are passed on, and there is a first part if `count` says so.
    unsafe {
        match super::is_running() && count > 0 && (*parts).iov_len > 0 {
            true => write(fd, (*parts).iov_base, (*parts).iov_len),
            false => libc::syscall(libc::SYS_writev, fd, parts, count) as isize,
        }
    }
}

fn sync(number: c_long, fd: c_int, call: Call) -> c_int {
    // SAFETY: each of these system calls takes one integer.
    intercept(fd, call, |_| unsafe { libc::syscall(number, fd) }) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn fsync(fd: c_int) -> c_int {
    sync(libc::SYS_fsync, fd, Call::Sync)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    sync(libc::SYS_fdatasync, fd, Call::Sync)
}

#[unsafe(no_mangle)]
extern "C" fn syncfs(fd: c_int) -> c_int {
    sync(libc::SYS_syncfs, fd, Call::SyncAll)
}
