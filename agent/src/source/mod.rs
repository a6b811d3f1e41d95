//! Where events come from.
//!
//! Preparing a source checks its settings and touches nothing. Starting it hands it an
//! [`Intake`], through which it commits events together with how far it has read.

pub mod central;
mod child;
mod exec;
mod files;
mod funnel;
mod gather;
mod intake;
mod journald;
mod kafka;
pub mod lines;
pub mod listener;
mod netcat;
mod rate;
mod rpc;
mod socket;
mod spooldir;
mod stdin;
mod stream;
mod syslog;
pub mod taildir;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};

use crate::event::{AGENT_HEADER, Attribute, DEFAULT_CATEGORY, HOST_HEADER, Shared};
use crate::interceptor;
use crate::settings::{Origin, Size};
use crate::task::Crew;
use crate::wire::tls;
pub use intake::{Deliverable, Intake, Processor};
use listener::Endpoint;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StartAt {
    #[default]
    Beginning,
    End,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "source")]
pub struct Settings {
    /// Its name in messages and metrics. The default comes from what it reads, and its category.
    pub name: Option<String>,
    /// The category of its events; `default` by default. Scribe's and Kids' clients name their own.
    pub category: Option<String>,
    /// Headers for each of its events.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Applied in order, before the spool.
    #[serde(default)]
    pub interceptors: Vec<interceptor::Settings>,
    /// Events a second, or a size such as `"5MiB/s"`. It slows the source and drops nothing.
    pub rate_limit: Option<rate::Rate>,
    /// A longer line is split, and each piece but the last gets the header `partial`; 1 MiB by default, 16 MiB at most.
    pub max_event_size: Option<Size>,
    #[serde(rename = "@kind")]
    pub kind: Kind,
    #[serde(rename = "@origin")]
    #[schemars(skip)]
    pub origin: Origin,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Kind {
    /// Follows files through rotation.
    Taildir(Box<taildir::Settings>),
    /// Reads finished files that are put into a directory.
    Spooldir(spooldir::Settings),
    /// Reads what a command prints.
    Exec(exec::Settings),
    /// Takes lines over TCP, UDP or a Unix socket.
    Netcat(netcat::Settings),
    /// Takes syslog messages, in the forms of RFC 3164 and RFC 5424.
    Syslog(syslog::Settings),
    /// Takes Scribe's `Log` calls.
    Scribe(rpc::scribe::Settings),
    /// Takes Flume's Avro RPC.
    Avro(rpc::avro::Settings),
    /// Takes Kids' `LOG` and `PUBLISH` in Redis's protocol, and serves subscribers.
    Redis(rpc::redis::Settings),
    /// Takes OpenTelemetry logs over HTTP.
    Otlp(rpc::otlp::Settings),
    /// Reads Kafka topics, as a member of a consumer group.
    Kafka(kafka::Settings),
    /// Reads the systemd journal.
    Journald(journald::Settings),
    /// Reads standard input.
    Stdin(stdin::Settings),
}

/// What a source is told of its surroundings while it is prepared.
#[derive(Clone)]
pub struct Site<'a> {
    pub tls: &'a tls::Files,
    pub origin: &'a Origin,
    pub max_event_size: usize,
    /// The configuration names a category, so the senders' headers do not.
    pub has_category: bool,
}

/// What a source works with.
pub struct Post {
    pub intake: Intake,
    /// Its own: the source has ended once all of the crew has.
    pub crew: Crew,
    /// Set with `--once`: read what exists, and end.
    pub once: Option<Arc<Progress>>,
    /// All sources by name, so that this one can take over what another no longer reads.
    pub sources: Arc<Roster>,
    pub hosts: Arc<central::hosts::Hosts>,
    /// Requests for the state of its files. A source that has none drops it.
    pub inquiries: mpsc::Receiver<oneshot::Sender<Vec<taildir::FileState>>>,
}

/// Each source, with the files that it follows if it does.
#[derive(Default)]
pub struct Roster {
    pub globs: BTreeMap<String, Option<Arc<taildir::Globs>>>,
    /// Of those that may be starting.
    pub categories: BTreeMap<String, bytes::Bytes>,
    /// A fragment is skipped, so a cursor that belongs to none of these may yet be needed.
    pub has_gaps: bool,
    /// Each has read the cursors, which may change from now on.
    pub all_started: tokio_util::sync::CancellationToken,
}

impl Roster {
    /// Whether no source has this name, as it stands in a cursor's key.
    fn lacks(&self, name: &[u8]) -> bool {
        !self.globs.keys().any(|other| other.as_bytes() == name)
    }

    fn followers(&self, path: &std::path::Path) -> Vec<&str> {
        let followers = self.globs.iter().filter(|(_, globs)| globs.as_ref().is_some_and(|globs| globs.covers(path)));
        followers.map(|(name, _)| name.as_str()).collect()
    }
}

/// How far the sources of a `--once` run have come.
#[derive(Default)]
pub struct Progress {
    pub total_bytes: AtomicU64,
    pub read_bytes: AtomicU64,
    /// Inputs that could not be read.
    pub failures: AtomicU64,
}

/// A source that is ready to start.
pub struct Prepared {
    /// Bound before it starts, and before the source that it replaces stops.
    pub endpoints: Vec<Endpoint>,
    /// A digest of its certificates, so that a reload sees when they change.
    pub credentials: Option<String>,
    /// How many copies of its interceptors can run side by side.
    pub copies: usize,
    pub globs: Option<Arc<taildir::Globs>>,
    pub start: Box<dyn FnOnce(Post) -> Result<()> + Send>,
}

impl Prepared {
    fn new(start: impl FnOnce(Post) -> Result<()> + Send + 'static) -> Prepared {
        Prepared { endpoints: Vec::new(), credentials: None, copies: 1, globs: None, start: Box::new(start) }
    }
}

impl Settings {
    /// `included` says that it is from a fragment.
    pub fn name(&self, included: bool) -> String {
        self.name.clone().unwrap_or_else(|| {
            // No two listen in one place, but two may read one file or run one program.
            let may_have_twin = matches!(
                self.kind,
                Kind::Taildir(_) | Kind::Spooldir(_) | Kind::Exec(_) | Kind::Kafka(_) | Kind::Journald(_)
            );
            let category = self.category.as_ref().filter(|_| may_have_twin).map(|category| format!(" [{category}]"));
            let file = self.origin.file.file_name().filter(|_| included && matches!(self.kind, Kind::Exec(_)));
            let file = file.map(|file| format!(" in {}", file.display()));
            String::from_iter([Some(self.input()), category, file].into_iter().flatten())
        })
    }

    fn input(&self) -> String {
        match &self.kind {
            Kind::Taildir(taildir) => format!("taildir:{}", taildir.paths.iter().min().map_or("", String::as_str)),
            Kind::Spooldir(spooldir) => format!("spooldir:{}", spooldir.dir.display()),
            Kind::Exec(exec) => format!("exec:{}", exec.command.summary()),
            Kind::Netcat(netcat) => format!("netcat:{}", netcat.listen),
            Kind::Syslog(syslog) => format!("syslog:{}", syslog.listen),
            Kind::Scribe(scribe) => format!("scribe:{}", scribe.listen),
            Kind::Avro(avro) => format!("avro:{}", avro.listen),
            Kind::Redis(redis) => format!("redis:{}", redis.listen),
            Kind::Otlp(otlp) => format!("otlp:{}", otlp.listen),
            Kind::Kafka(kafka) => format!("kafka:{}", kafka.topics.join(",")),
            Kind::Journald(journald) => journald.default_name(),
            Kind::Stdin(_) => "stdin".into(),
        }
    }

    /// What all of its events start with.
    pub fn category(&self) -> &str {
        self.category.as_deref().unwrap_or(DEFAULT_CATEGORY)
    }

    pub fn shared(&self, host: &str) -> Shared {
        let category = Attribute::Category(self.category().as_bytes());
        let headers = self.headers.iter().map(|(name, value)| Attribute::Header(name.as_bytes(), value.as_bytes()));
        Shared::default().with([category, Attribute::Header(HOST_HEADER, host.as_bytes())].into_iter().chain(headers))
    }

    /// Differs whenever the running source has to be replaced, not merely given new interceptors.
    pub fn signature(&self) -> String {
        format!("{:?}", (&self.kind, self.max_event_size, self.origin.dir(), self.category.is_some()))
    }

    pub fn prepare(&self, tls: &tls::Files) -> Result<Prepared> {
        let max_event_size = self.max_event_size.map_or(1 << 20, |size| size.0 as usize);
        let site = Site { tls, origin: &self.origin, max_event_size, has_category: self.category.is_some() };
        let prepare = || {
            ensure!((4..=16 << 20).contains(&max_event_size), "`max_event_size` is from 4 bytes to 16 MiB");
            ensure!(
                !self.headers.keys().any(|name| name.as_bytes() == AGENT_HEADER),
                "the collector sets the `agent` header; choose another name"
            );
            match &self.kind {
                Kind::Taildir(taildir) => taildir.prepare(&site),
                Kind::Spooldir(spooldir) => spooldir.prepare(&site),
                Kind::Exec(exec) => exec.prepare(&site),
                Kind::Netcat(netcat) => netcat.prepare(&site),
                Kind::Syslog(syslog) => syslog.prepare(&site),
                Kind::Scribe(scribe) => scribe.prepare(&site),
                Kind::Avro(avro) => avro.prepare(&site),
                Kind::Redis(redis) => redis.prepare(&site),
                Kind::Otlp(otlp) => otlp.prepare(&site),
                Kind::Kafka(kafka) => kafka.prepare(&site),
                Kind::Journald(journald) => journald.prepare(&site),
                Kind::Stdin(stdin) => stdin.prepare(&site),
            }
        };
        self.origin.blame(prepare())
    }
}

impl Progress {
    fn fail(&self) {
        self.failures.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    }
}
