//! `exec`: each line that a command prints is an event.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::child::{self, Group};
use super::funnel::Funnel;
use super::lines::{Charset, Multiline};
use super::stream::{Lines, Reader};
use super::{Prepared, Site};
use crate::observe::Problem;
use crate::settings::Period;
use crate::task::Backoff;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A list is run as it is, and a string by `/bin/sh`, in the configuration's directory.
    pub command: CommandLine,
    /// Starts it again when it ends, after a wait that grows to 30s.
    #[serde(default)]
    pub restart: bool,
    /// Runs it this often, never twice at once.
    pub every: Option<Period>,
    /// The output's encoding, which is turned into UTF-8. Without it, bytes pass as they are.
    pub encoding: Option<Charset>,
    /// Joins lines, as in `taildir`.
    pub multiline: Option<Multiline>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string for the shell, or a list of strings")]
#[schemars(inline, title = "string or list")]
pub enum CommandLine {
    Shell(String),
    Direct(Vec<String>),
}

impl CommandLine {
    fn words(&self) -> Vec<&str> {
        match self {
            CommandLine::Shell(script) => vec!["/bin/sh", "-c", script],
            CommandLine::Direct(words) => words.iter().map(String::as_str).collect(),
        }
    }

    /// The program, and only a hash of its arguments, since they may hold secrets.
    pub fn summary(&self) -> String {
        let program = match self {
            CommandLine::Shell(script) => script.split_whitespace().find(|word| !word.contains('=')),
            CommandLine::Direct(words) => words.first().map(String::as_str),
        };
        format!("{}:{:04x}", program.unwrap_or("sh"), crc32fast::hash(self.words().join("\0").as_bytes()) as u16)
    }
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        ensure!(!self.command.words().is_empty(), "`command` is empty; name a program");
        let lines = Lines::of(site, self.encoding, self.multiline.clone());
        let (settings, dir) = (self.clone(), site.origin.dir());
        Ok(Prepared::new(move |post| {
            let subject = format!("source {}", post.intake.name());
            let job = Job {
                problem: Problem::new(&subject),
                settings,
                dir,
                lines,
                subject,
                funnel: Funnel::new(post.intake, &post.crew),
            };
            post.crew.spawn(async move {
                match post.once {
                    Some(progress) => job
                        .run_once()
                        .await
                        .into_iter()
                        .for_each(|failure| (job.problem.raise(failure), progress.fail()).1),
                    None => job.supervise().await,
                }
            });
            Ok(())
        }))
    }
}

struct Job {
    settings: Settings,
    dir: PathBuf,
    lines: Lines,
    subject: String,
    problem: Problem,
    funnel: Funnel,
}

/// A command that has run for this long counts as working.
const STABLE: Duration = Duration::from_secs(10);

impl Job {
    async fn supervise(&self) {
        let (crew, mut backoff) = (&self.funnel.crew, Backoff::new(Duration::from_secs(30)));
        loop {
            let began = Instant::now();
            let failure = self.run_once().await;
            if crew.is_stopping() {
                return;
            }
            let comes_back = self.settings.restart || self.settings.every.is_some();
            match failure {
                Some(failure) => self
                    .problem
                    .raise(failure + if comes_back { "" } else { "; set `restart = true` to have it started again" }),
                None if comes_back => self.problem.clear(),
                None => tracing::info!("{}: the command has ended", self.subject),
            }
            if began.elapsed() > STABLE {
                backoff.reset();
            }
            let wait = async {
                match self.settings.every {
                    Some(every) => sleep_until(began + every.0).await,
                    None if comes_back => backoff.wait().await,
                    None => std::future::pending().await,
                }
            };
            if crew.unless_stopping(wait).await.is_none() {
                return;
            }
        }
    }

    /// Returns what went wrong, if anything did.
    async fn run_once(&self) -> Option<String> {
        let words = self.settings.command.words();
        let mut command = tokio::process::Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.dir);
        let (mut group, stdout) = match Group::spawn(command, &self.subject).await {
            Ok(spawned) => spawned,
            Err(error) => return Some(format!("cannot run {}: {error}", words[0])),
        };
        let (closed, abandon) = (CancellationToken::new(), CancellationToken::new());
        let read = async {
            let _ = Reader::new(stdout, self.lines.clone(), self.funnel.clone()).pour(abandon.cancelled()).await;
            closed.cancel();
        };
        let watch = async {
            let ended = async {
                group.exited().await;
                // What it left running may go on printing, unless that would keep it from being run again.
                match self.settings.restart || self.settings.every.is_some() {
                    true => drop(tokio::time::timeout(child::GRACE, closed.cancelled()).await),
                    false => closed.cancelled().await,
                }
            };
            let stable = async {
                sleep(STABLE).await;
                self.problem.clear();
                self.funnel.crew.stopping().await;
            };
            tokio::select! { () = ended => {}, () = stable => {}, () = self.funnel.crew.stopping() => {} }
            group.terminate().await;
            let _ = tokio::time::timeout(Duration::from_millis(200), closed.cancelled()).await;
            abandon.cancel();
        };
        tokio::join!(read, watch);
        child::describe_failure(group.finish().await)
    }
}
