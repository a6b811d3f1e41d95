//! The agents that a collector has heard from, those that went silent included.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::event::{SECOND, now};
use crate::observe::{inert, warn_rarely};
use crate::wire::native::{REPORT_EVERY, Report};
use crate::wire::tls::Identity;

/// Past this many, the longest silent is forgotten.
const MAX_HOSTS: usize = 50_000;
const FORGOTTEN_AFTER: i64 = 30 * 86_400;

/// Times are seconds since 1970.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// The name in its certificate; without TLS, the one that it gives.
    pub name: String,
    /// The name that it gives, and puts on its events.
    pub host: String,
    pub address: Option<IpAddr>,
    pub connected: bool,
    pub last_contact: i64,
    /// Received from it by this collector.
    pub events: u64,
    pub certificate_serial: Option<String>,
    pub certificate_expires: Option<i64>,
    /// Why this collector last turned it away, if it has not been let in since.
    pub refused: Option<String>,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Default)]
struct Entry {
    host: Host,
    connections: usize,
    /// Counts its connections, so that each knows whether it is the newest.
    visits: u64,
}

impl Entry {
    /// A host that lost its power closes no connection, and only stops reporting.
    fn is_connected(&self) -> bool {
        let recent = now() / SECOND - self.host.last_contact <= 3 * REPORT_EVERY.as_secs() as i64;
        self.connections > 0 && self.host.refused.is_none() && recent
    }
}

#[derive(Default)]
pub struct Fleet {
    pub connected: u64,
    pub silent: u64,
    /// Of the connected ones' certificates.
    pub first_expiry: Option<i64>,
}

type SharedEntry = Arc<Mutex<Entry>>;

pub struct Hosts {
    path: PathBuf,
    /// By name and host, since several machines may share a certificate.
    entries: Mutex<BTreeMap<(String, String), SharedEntry>>,
    contact: tokio::sync::Notify,
}

impl Hosts {
    /// The file is for people's eyes, and nothing depends on it: a damaged one is an empty one.
    pub fn open(path: PathBuf) -> Hosts {
        let saved: Vec<Host> =
            std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let entries = saved.into_iter().map(|host| {
            ((host.name.clone(), host.host.clone()), Arc::new(Mutex::new(Entry { host, ..Entry::default() })))
        });
        Hosts { path, entries: Mutex::new(entries.collect()), contact: tokio::sync::Notify::new() }
    }

    /// Saves soon after an agent connects, and now and then while any is connected.
    pub async fn keep_saved(self: Arc<Hosts>) {
        loop {
            let connected = self.entries.lock().values().any(|entry| entry.lock().connections > 0);
            tokio::select! { () = self.contact.notified() => {}, () = sleep(Duration::from_secs(60)), if connected => {} }
            sleep(Duration::from_secs(1)).await;
            let (hosts, began) = (self.clone(), tokio::time::Instant::now());
            crate::task::blocking(move || hosts.save()).await;
            sleep(began.elapsed() * 100).await;
        }
    }

    pub fn save(&self) {
        self.entries.lock().retain(|_, entry| now() / SECOND - entry.lock().host.last_contact < FORGOTTEN_AFTER);
        let hosts = self.list();
        let json = serde_json::to_vec(&hosts).expect("plain data serializes");
        if !hosts.is_empty()
            && let Err(error) = crate::disk::replace(&self.path, &json, 0o600)
        {
            warn_rarely("hosts", format_args!("cannot write {}: {error}", self.path.display()));
        }
    }

    pub fn list(&self) -> Vec<Host> {
        let shown = |entry: &Entry| Host { connected: entry.is_connected(), ..entry.host.clone() };
        self.entries.lock().values().map(|entry| shown(&entry.lock())).collect()
    }

    pub fn summary(&self) -> Fleet {
        let mut fleet = Fleet::default();
        for entry in self.entries.lock().values().map(|entry| entry.lock()) {
            *if entry.is_connected() { &mut fleet.connected } else { &mut fleet.silent } += 1;
            let expires = entry.host.certificate_expires.filter(|_| entry.is_connected());
            fleet.first_expiry = fleet.first_expiry.into_iter().chain(expires).min();
        }
        fleet
    }

    pub fn visit(&self, identity: Option<&Identity>, host: &str, address: Option<IpAddr>) -> Visit {
        let short = |text: &str| inert(crate::observe::clip(text, 255));
        let (name, host) = (short(identity.map_or(host, |identity| &identity.name)), short(host));
        let mut entries = self.entries.lock();
        let entry = entries.entry((name.clone(), host.clone())).or_default().clone();
        let mut state = entry.lock();
        (state.connections, state.visits) = (state.connections + 1, state.visits + 1);
        let (certificate_serial, certificate_expires) =
            identity.map(|identity| (identity.serial.clone(), identity.expires)).unzip();
        let last_contact = now() / SECOND;
        state.host = Host {
            name,
            host,
            address,
            last_contact,
            certificate_serial,
            certificate_expires,
            refused: None,
            ..std::mem::take(&mut state.host)
        };
        let number = state.visits;
        drop(state);
        if entries.len() > MAX_HOSTS {
            let silent =
                entries.iter().min_by_key(|(_, entry)| entry.lock().host.last_contact).map(|(key, _)| key.clone());
            silent.and_then(|key| entries.remove(&key));
        }
        self.contact.notify_one();
        Visit(Standing { entry, number })
    }
}

/// One connection, for as long as it lasts.
pub struct Visit(Standing);

#[derive(Clone)]
pub struct Standing {
    entry: SharedEntry,
    number: u64,
}

impl Standing {
    pub fn is_newest(&self) -> bool {
        self.entry.lock().visits == self.number
    }
}

impl Visit {
    pub fn standing(&self) -> Standing {
        self.0.clone()
    }

    pub fn heard(&self) {
        self.0.entry.lock().host.last_contact = now() / SECOND;
    }

    pub fn received(&self, events: u64) {
        self.0.entry.lock().host.events += events;
    }

    pub fn report(&self, json: &str) {
        if let Some(report) = serde_json::from_str(json).ok().filter(|_| json.len() <= Report::MAX_SIZE) {
            self.0.entry.lock().host.report = report;
        }
    }

    pub fn refused(&self, reason: &str) {
        if self.0.is_newest() {
            self.0.entry.lock().host.refused = Some(reason.to_owned());
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.entry.lock().connections -= 1;
    }
}
