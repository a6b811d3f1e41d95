//! A command in a process group of its own, which ends when the agent does, however that is.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::observe::{inert, may_log};

/// Leads the group, so that its id cannot be reused, and ends it when the agent's pipe closes.
/// The kernel's parent-death signal would reach the command but not its children.
const KEEPER: &str = "trap '' TERM; echo; read -r _; kill -s TERM 0; sleep 1; kill -s KILL 0";
pub const GRACE: Duration = Duration::from_secs(1);

pub struct Group {
    id: Pid,
    keeper: Child,
    /// Closing it is the keeper's signal.
    _lifeline: tokio::process::ChildStdin,
    command: Child,
    stderr: tokio::task::JoinHandle<Option<String>>,
}

impl Group {
    /// Starts the command. What it writes to standard error goes to the agent's log.
    pub async fn spawn(mut command: Command, subject: &str) -> io::Result<(Group, ChildStdout)> {
        let mut keeper = Command::new("/bin/sh");
        keeper.args(["-c", KEEPER]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut keeper = keeper.kill_on_drop(true).spawn()?;
        let (id, lifeline) = (keeper.id().expect("not yet reaped") as i32, keeper.stdin.take().expect("piped"));
        keeper.stdout.take().expect("piped").read_u8().await?;
        // The service manager's sockets are for the agent alone.
        command.env_remove("NOTIFY_SOCKET").env_remove("WATCHDOG_USEC").env_remove("WATCHDOG_PID");
        let mut command =
            command.process_group(id).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let stdout = command.stdout.take().expect("piped");
        // A larger pipe means fewer, larger reads.
        let _ = rustix::pipe::fcntl_setpipe_size(&stdout, 1 << 20);
        let stderr = tokio::spawn(log(command.stderr.take().expect("piped"), subject.to_owned()));
        Ok((Group { id: Pid::from_raw(id).expect("positive"), keeper, _lifeline: lifeline, command, stderr }, stdout))
    }

    pub async fn exited(&mut self) {
        let _ = self.command.wait().await;
    }

    /// Asks all of the group to end, and after a moment makes it.
    pub async fn terminate(&mut self) {
        let _ = kill_process_group(self.id, Signal::TERM);
        let _ = tokio::time::timeout(GRACE, self.command.wait()).await;
        let _ = kill_process_group(self.id, Signal::KILL);
        // It may have left the group.
        let _ = self.command.start_kill();
    }

    /// Ends what is left of the group, and reaps it. Gives the command's last complaint too.
    pub async fn finish(mut self) -> (io::Result<ExitStatus>, Option<String>) {
        self.terminate().await;
        let (status, _) = (self.command.wait().await, self.keeper.wait().await);
        let complaint = tokio::time::timeout(Duration::from_millis(100), &mut self.stderr).await;
        self.stderr.abort();
        (status, complaint.ok().and_then(|joined| joined.ok()?))
    }
}

async fn log(stderr: tokio::process::ChildStderr, subject: String) -> Option<String> {
    const MAX_LINE: u64 = 4096;
    let (mut stderr, mut line, mut last) = (BufReader::new(stderr), Vec::new(), None);
    let topic = format!("{subject} (stderr)");
    while let Ok(1..) = (&mut stderr).take(MAX_LINE).read_until(b'\n', &mut line).await {
        let text = inert(String::from_utf8_lossy(&line).trim_end());
        if may_log(&topic) {
            tracing::warn!("{subject}: {text}");
        }
        line.clear();
        last = Some(text);
    }
    last
}

/// What to tell the operator of a command that did not end well.
pub fn describe_failure((status, complaint): (io::Result<ExitStatus>, Option<String>)) -> Option<String> {
    let ending = match status {
        Ok(status) if status.success() => return None,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    Some(format!(
        "the command ended with {ending}{}",
        complaint.map_or(String::new(), |line| format!(" after: {line}"))
    ))
}
