//! Runs binaries that have not proved themselves yet.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

/// For a command to end, and for a service to come up.
pub const PATIENCE: Duration = Duration::from_secs(15);
const COMPILING: Duration = Duration::from_secs(600);

pub fn version_of(binary: &Path, user: Option<(u32, u32)>) -> Result<String> {
    let said = run(Command::new(binary).arg("--version"), user)?;
    said.strip_prefix("edge-agent ").map(str::to_owned).with_context(|| format!("--version prints {said:?}"))
}

/// Runs a command under a deadline, and returns what it printed.
pub fn run(command: &mut Command, user: Option<(u32, u32)>) -> Result<String> {
    let (mut output, began) = (tempfile::tempfile()?, Instant::now());
    if let Some((uid, gid)) = user {
        command.uid(uid).gid(gid).current_dir("/");
    }
    let mut child = command
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .spawn()
        .context("it cannot be run")?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if began.elapsed() > PATIENCE && !is_compiling(child.id().into(), began) {
            kill_process_group(Pid::from_child(&child), Signal::KILL)?;
            child.wait()?;
            bail!("it hangs");
        }
        sleep(Duration::from_millis(5));
    };
    let mut printed = Vec::new();
    output.rewind()?;
    output.take(16 << 10).read_to_end(&mut printed)?;
    let printed = String::from_utf8_lossy(&printed).trim().to_owned();
    ensure!(status.success(), "{} ({status})", printed.trim_start_matches("error: "));
    Ok(printed)
}

/// Whether a process waits for a plugin's compiler, or did so a moment ago.
pub fn is_compiling(pid: u64, since: Instant) -> bool {
    static LAST_SEEN: parking_lot::Mutex<Option<Instant>> = parking_lot::Mutex::new(None);
    let threads = Path::new("/proc").join(pid.to_string()).join("task").read_dir().into_iter().flatten().flatten();
    let children =
        String::from_iter(threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()));
    let is_compiler = |child: &str| {
        std::fs::read(format!("/proc/{child}/cmdline")).is_ok_and(|words| words.ends_with(b"plugin\0compile\0"))
    };
    let mut last_seen = LAST_SEEN.lock();
    *last_seen = children.split_whitespace().any(is_compiler).then(Instant::now).or(*last_seen);
    since.elapsed() < COMPILING && last_seen.is_some_and(|seen| seen.elapsed() < PATIENCE)
}
