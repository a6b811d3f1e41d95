//! The collector's source: takes frames from agents, and acknowledges each once it is synced.

pub mod hosts;
mod session;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use anyhow::Result;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::listener::{Door, Listen};
use super::{Intake, Prepared};
use crate::delivery::Inlet;
use crate::interceptor;
use crate::settings::{List, Origin};
use crate::task::Crew;
use crate::wire::tls::{self, Identity};
use hosts::Hosts;

pub const NAME: &str = "central";
/// What all agents together may have granted and not yet synced.
const BUDGET: usize = 32 << 20;

/// Makes this process a collector.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "central")]
pub struct Settings {
    /// Where agents connect; `0.0.0.0:4545` by default.
    pub listen: Listen,
    /// Applied in order to all that agents send, before the spool.
    pub interceptors: Vec<interceptor::Settings>,
    /// Certificates that are refused, by name or by serial number.
    pub deny: List<String>,
    /// `true` (the default) for the files under `[tls]`, a table with other files, or `false` to trust anyone.
    pub tls: tls::Choice,
    /// More are refused; 20,000 by default.
    pub max_connections: Option<std::num::NonZeroUsize>,
    #[serde(rename = "@origin")]
    #[schemars(skip)]
    pub origin: Origin,
}

impl Default for Settings {
    fn default() -> Settings {
        let listen = format!("0.0.0.0:{}", crate::wire::native::DEFAULT_PORT).parse().expect("a valid address");
        Settings {
            listen,
            interceptors: Vec::new(),
            deny: List::default(),
            tls: tls::Choice::Switch(true),
            max_connections: None,
            origin: Origin::default(),
        }
    }
}

/// What the sessions share.
struct Collector {
    intake: Intake,
    crew: Crew,
    inlet: Mutex<Inlet>,
    budget: Arc<Semaphore>,
    /// One session at a time runs each copy of the interceptors, and the others wait without a thread.
    turns: Vec<tokio::sync::Mutex<()>>,
    sessions: AtomicUsize,
    deny: Vec<String>,
    hosts: Arc<Hosts>,
}

impl Settings {
    /// Differs whenever the listener has to be replaced.
    pub fn signature(&self) -> String {
        format!("{:?}", (&self.listen, &self.deny, self.max_connections))
    }

    pub fn prepare(&self, common: &tls::Files) -> Result<Prepared> {
        let files = self.tls.files(&self.origin, common);
        let tls = self.origin.blame(files.as_ref().map(|files| files.acceptor(true)).transpose())?;
        let door = Door::new(tls, self.max_connections.map_or(20_000, Into::into));
        let (endpoint, deny) = (self.origin.blame(self.listen.stream_endpoint(&self.origin))?, self.deny.to_vec());
        let (endpoints, copies) = (vec![endpoint.clone()], crate::process::cores());
        let prepared = Prepared::new(move |post| {
            post.crew.spawn_until_stop(post.hosts.clone().keep_saved());
            let collector = Arc::new(Collector {
                inlet: Mutex::new(Inlet::new(post.intake.spool().clone())),
                intake: post.intake,
                crew: post.crew.clone(),
                budget: Arc::new(Semaphore::new(BUDGET)),
                turns: (0..copies).map(|_| Default::default()).collect(),
                sessions: AtomicUsize::new(0),
                deny,
                hosts: post.hosts,
            });
            door.open(NAME, &endpoint, &post.crew, move |connection| session::serve(collector.clone(), connection))
        });
        Ok(Prepared { endpoints, copies, credentials: files.map(|files| files.digest()), ..prepared })
    }
}

impl Collector {
    fn denies(&self, identity: &Identity) -> bool {
        let serial = |text: &str| {
            text.to_lowercase().replace(':', "").trim_start_matches("0x").trim_start_matches('0').to_owned()
        };
        self.deny.iter().any(|entry| entry.eq_ignore_ascii_case(&identity.name) || serial(entry) == identity.serial)
    }

    /// Why agents should go elsewhere for now, if they should.
    fn unavailable(&self) -> Option<&'static str> {
        let spool = self.intake.spool();
        if spool.full_for().is_some_and(|time| time.as_secs() >= 2) {
            return Some("its spool is full, or cannot be written; run `edge-agent status` there");
        }
        (spool.writing_for().as_secs() >= 10).then_some("its disk does not answer")
    }
}
