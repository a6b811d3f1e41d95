//! The updater's dealings with systemd, and with the service that it watches.

use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::control::socket::Client;
use crate::update::command::{PATIENCE, is_compiling, run};

/// How long a new version has to stay up.
pub const PROBATION: Duration = Duration::from_secs(20);
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub struct Service {
    pub unit: &'static str,
    pub data_dir: PathBuf,
}

fn systemctl(words: &[&str]) -> Result<String> {
    run(Command::new("systemctl").args(words), None).with_context(|| format!("systemctl {} failed", words.join(" ")))
}

impl Service {
    fn property(&self, name: &str) -> Result<String> {
        systemctl(&["show", "--value", "--property", name, self.unit])
    }

    pub fn user(&self) -> Result<(u32, u32)> {
        let name = Some(self.property("User")?).filter(|name| !name.is_empty()).unwrap_or("root".into());
        crate::process::user_ids(&name)
            .with_context(|| format!("{} runs as {name}, and there is no such user", self.unit))
    }

    /// Runs a binary as the service's user, with the variables that its configuration may name.
    /// The service can change those, so they are never for a process of root's.
    pub fn run_as_user(&self, command: &mut Command) -> Result<String> {
        let variables = std::fs::read(format!("/proc/{}/environ", self.main_pid()?)).unwrap_or_default();
        let variables = String::from_utf8_lossy(&variables);
        command.envs(variables.split('\0').filter_map(|variable| variable.split_once('=')));
        run(command.env_remove("NOTIFY_SOCKET"), Some(self.user()?))
    }

    /// An operator who stopped it does not want it started.
    pub fn is_stopped(&self) -> Result<bool> {
        Ok(self.property("ActiveState")? == "inactive")
    }

    /// With `unwell`, the process is not asked politely: it may hang, and a kill loses nothing.
    pub fn restart(&self, unwell: bool) -> Result<()> {
        systemctl(&["restart", "--no-block", self.unit])?;
        if unwell {
            let _ = systemctl(&["kill", "--signal=KILL", self.unit]);
        }
        Ok(())
    }

    pub fn main_pid(&self) -> Result<u64> {
        Ok(self.property("MainPID")?.parse()?)
    }

    /// Waits until a process other than `old` answers as `version`, and for `probation` after that.
    /// Whether it reaches its collectors does not matter.
    pub fn await_health(&self, old: u64, version: &str, probation: Duration) -> Result<()> {
        let (began, mut seen, mut healthy_since) = (Instant::now(), None, None::<Instant>);
        let mut allowed = PATIENCE;
        loop {
            let main_pid = self.main_pid()?;
            if main_pid == old && old != 0 {
                // The time that the old process takes to stop is not the new one's fault.
                allowed = (began.elapsed() + PATIENCE).min(2 * PATIENCE);
            }
            let pid = Some(main_pid).filter(|pid| ![0, old].contains(pid));
            seen = seen.or(pid);
            let crashed = self.property("SubState")? == "auto-restart" && seen.is_none() && !probation.is_zero();
            ensure!((pid == seen && !crashed) || probation.is_zero(), "it ended ({})", self.last_words(began));
            match (self.ask().filter(|status| pid.is_some() && status["pid"].as_u64() == pid), healthy_since) {
                (Some(status), _) => {
                    ensure!(status["version"] == version, "it runs as version {} and not {version}", status["version"]);
                    if healthy_since.get_or_insert_with(Instant::now).elapsed() >= probation {
                        return Ok(());
                    }
                }
                (None, Some(_)) if pid == Some(self.main_pid()?) => bail!("it stopped answering"),
                (None, _) => ensure!(
                    began.elapsed() < allowed || pid.is_some_and(|pid| is_compiling(pid, began)),
                    "it did not come up within {PATIENCE:?} ({})",
                    self.last_words(began)
                ),
            }
            sleep(if healthy_since.is_some() { 5 * LOOK_EVERY } else { LOOK_EVERY });
        }
    }

    /// As loose JSON, since it comes from another release.
    fn ask(&self) -> Option<Value> {
        serde_json::from_str(&Client::connect(&self.data_dir).ok()??.status(false, false).ok()?).ok()
    }

    fn last_words(&self, since: Instant) -> String {
        // The journal takes a moment.
        sleep(3 * LOOK_EVERY);
        let since = format!("--since=-{}s", since.elapsed().as_secs() + 1);
        let log =
            run(Command::new("journalctl").args(["--unit", self.unit, "--output=cat", "--lines=20", &since]), None)
                .unwrap_or_default();
        let telling =
            |line: &&str| ["error", "ERROR", "panicked", "exited, code"].iter().any(|sign| line.contains(sign));
        Some(Vec::from_iter(log.lines().filter(telling).take(2)).join("; "))
            .filter(|words| !words.is_empty())
            .unwrap_or("it logged no error".into())
    }
}
