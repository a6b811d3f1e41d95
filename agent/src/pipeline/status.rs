//! One look at the whole pipeline, for `status`, `top`, `/metrics` and the page.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Pipeline;
use crate::event::{SECOND, now};
use crate::observe::metrics::{self, Family};
use crate::observe::{self, Report};
use crate::source::central::hosts::Host;
use crate::source::taildir::FileState;
use crate::wire::native::Rollout;

const EXPIRY_WARNING: i64 = 14 * 86_400;

/// Times are seconds since 1970.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// There is no problem at all.
    pub healthy: bool,
    /// Every top-level store takes events, and nothing is full or stuck.
    pub delivering: bool,
    pub problems: Vec<Report>,
    pub version: String,
    #[serde(flatten)]
    pub rollout: Rollout,
    pub central: bool,
    pub host: String,
    pub pid: u32,
    pub started: i64,
    pub now: i64,
    pub config: String,
    pub config_hash: String,
    pub certificate_expires: Option<i64>,
    pub events: Balance,
    pub spool_bytes: u64,
    pub spool_limit_bytes: u64,
    pub dead_letters: u64,
    pub sources: Vec<SourceState>,
    pub stores: Vec<StoreState>,
    pub categories: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dashboard: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<Vec<FileState>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<Vec<Host>>,
}

/// Since the start. At rest, `read + added = delivered + filtered + queued + dead + lost`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Balance {
    pub read: u64,
    pub added: u64,
    pub delivered: u64,
    pub filtered: u64,
    pub queued: u64,
    pub dead: u64,
    pub lost: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SourceState {
    pub name: String,
    pub events: u64,
    pub bytes: u64,
    pub interceptors: Vec<String>,
    pub filtered: u64,
    pub paused: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoreState {
    pub name: String,
    pub up: bool,
    pub delivered: u64,
    pub queued: u64,
    /// In its own spool, if it is a buffer.
    pub buffered: u64,
}

impl Pipeline {
    /// It also brings the gauges up to date.
    pub fn status(&self) -> Status {
        let (time, (spool_bytes, spool_limit_bytes)) = (now() / SECOND, self.data.spool.usage());
        let (sources, stores) = (self.source_states(), self.store_states());
        let stuck = observe::longest_busy().filter(|(_, taken)| taken.as_secs() >= 10);
        let full = self.data.spool.full_for().is_some_and(|time| time.as_secs() >= 2);
        let (dead_letters, gaps) = (self.data.letters.count(), metrics::GAPS.total());
        let mut problems = observe::problems();
        let mut add = |subject: &str, cause: Option<String>| {
            problems.extend(cause.map(|cause| Report { subject: subject.into(), cause, since: None }))
        };
        add(
            "stuck",
            stuck.map(|(doing, taken)| {
                format!("{doing} has taken {} s so far; is a disk or a mount hanging?", taken.as_secs())
            }),
        );
        add(
            "dead letters",
            (dead_letters > 0).then(|| format!("{dead_letters} wait; see `edge-agent spool dead-letters`")),
        );
        add(
            "gaps",
            (gaps > 0).then(|| format!("{gaps} files vanished with lines unread since the start; the log names them")),
        );
        for (reason, events) in metrics::LOST.series().into_iter().filter(|(_, events)| *events > 0) {
            add("loss", Some(format!("{events} events are lost since the start, by {}; the log has more", reason[0])));
        }
        let days_left = self
            .certificate_expires
            .map(|expires| expires - time)
            .filter(|left| *left < EXPIRY_WARNING)
            .map(|left| left.div_euclid(86_400));
        add(
            "certificate",
            days_left.map(|days| {
                format!(
                    "{}; issue a new one, and reload",
                    if days < 0 { "it has expired".into() } else { format!("it expires in {days} days") }
                )
            }),
        );
        let rollout = self.config.installation().map(|installation| installation.rollout()).unwrap_or_default();
        add("update", rollout.update.clone().filter(|_| rollout.update_failed));
        let status = Status {
            rollout,
            healthy: problems.is_empty(),
            delivering: !full && stuck.is_none() && stores.iter().all(|store| store.up),
            version: crate::process::version().into(),
            central: self.config.central.is_some(),
            host: self.config.host().into(),
            pid: std::process::id(),
            started: self.started / SECOND,
            now: time,
            config: self.config.origin.file.display().to_string(),
            config_hash: self.config.hash.clone(),
            certificate_expires: self.certificate_expires,
            events: Balance {
                read: metrics::READ.total(),
                added: metrics::added(),
                delivered: metrics::DELIVERED.total(),
                filtered: metrics::FILTERED.total(),
                queued: stores.iter().map(|store| store.queued).sum(),
                dead: metrics::DEAD.total(),
                lost: metrics::LOST.total(),
            },
            categories: metrics::CATEGORY
                .series()
                .into_iter()
                .map(|(mut labels, events)| (labels.remove(0), events))
                .collect(),
            problems,
            spool_bytes,
            spool_limit_bytes,
            dead_letters,
            sources,
            stores,
            ..Status::default()
        };
        self.set_gauges(&status);
        status
    }

    fn source_states(&self) -> Vec<SourceState> {
        let states = self.sources.iter().map(|(name, source)| {
            let value = |family: &Family| family.with(&[name]).get();
            let (interceptors, paused) = (source.intake.interceptor_names(), source.intake.pause().map(Into::into));
            SourceState {
                name: name.clone(),
                events: value(&metrics::READ),
                bytes: value(&metrics::READ_BYTES),
                filtered: value(&metrics::FILTERED),
                interceptors,
                paused,
            }
        });
        states.collect()
    }

    fn store_states(&self) -> Vec<StoreState> {
        let mut states = BTreeMap::new();
        let spooled = self.router.lock().backlog().into_iter().map(|backlog| (backlog.store, backlog.events, 0));
        let buffered = self.buffers.lock().backlog().into_iter().map(|backlog| (backlog.store, 0, backlog.events));
        for (name, queued, buffered) in spooled.chain(buffered) {
            let health = self.outlet.healths.get(&name);
            let (up, delivered) =
                health.map_or((true, 0), |health| (*health.borrow(), metrics::DELIVERED.with(&[&name]).get()));
            let state =
                states.entry(name.clone()).or_insert(StoreState { name, up, delivered, queued: 0, buffered: 0 });
            (state.queued, state.buffered) = (state.queued + queued, state.buffered + buffered);
        }
        states.into_values().collect()
    }

    fn set_gauges(&self, status: &Status) {
        let by_store =
            |value: fn(&StoreState) -> u64| status.stores.iter().map(move |store| (store.name.as_str(), value(store)));
        metrics::QUEUED.replace(by_store(|store| store.queued));
        metrics::BUFFERED.replace(by_store(|store| store.buffered));
        metrics::STORE_UP.replace(by_store(|store| store.up.into()));
        metrics::BUILD.replace([(crate::process::version(), 1)]);
        let space = crate::disk::space(&self.data.path).map_or((0, 0), |space| (space.free, space.total));
        for (family, value) in [
            (&metrics::SPOOL_SIZE, status.spool_bytes),
            (&metrics::SPOOL_LIMIT, status.spool_limit_bytes),
            (&metrics::DISK_FREE, space.0),
            (&metrics::DISK_SIZE, space.1),
            (&metrics::DEAD_WAITING, status.dead_letters),
            (&metrics::PROBLEMS, status.problems.len() as u64),
        ] {
            family.with(&[]).set(value);
        }
        let fleet = self.hosts.summary();
        metrics::HOSTS
            .replace([("connected", fleet.connected), ("silent", fleet.silent)].into_iter().filter(|_| status.central));
        let expiries = [("own", self.certificate_expires), ("agents", fleet.first_expiry)];
        metrics::CERTIFICATE
            .replace(expiries.into_iter().filter_map(|(whose, time)| Some((whose, time?.max(0) as u64))));
    }

    /// It borrows nothing, so that a slow answer holds up no reload.
    pub fn files(&self) -> impl Future<Output = Vec<FileState>> + use<> {
        let sources =
            Vec::from_iter(self.sources.iter().map(|(name, source)| (name.clone(), source.inquiries.clone())));
        async move {
            let mut files = Vec::new();
            for (source, inquiries) in sources {
                let (reply, answer) = oneshot::channel();
                let asked = tokio::time::timeout(Duration::from_secs(5), async {
                    inquiries.send(reply).await.ok().and(answer.await.ok())
                });
                let mute = || {
                    Some(vec![FileState {
                        source,
                        state: "the source does not answer; see the problems".into(),
                        ..FileState::default()
                    }])
                };
                files.extend(asked.await.unwrap_or_else(|_| mute()).unwrap_or_default());
            }
            files
        }
    }
}
