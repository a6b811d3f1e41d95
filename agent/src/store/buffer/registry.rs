//! Buffers outlive configurations: which directory is whose, and which has lost its buffer.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::RwLock;

use super::bequest::{Heir, bequeath};
use crate::delivery::{Inlet, Store};
use crate::event::Codec;
use crate::observe::Problem;
use crate::observe::metrics::{self, Metric};
use crate::route::{Backlog, Destination, Places, Router, Routes};
use crate::spool::{Limits, Spool, WhenFull};
use crate::store::mailbox;
use crate::store::{Kind, Settings, Yard};
use crate::{disk, succession};

const UNLIMITED: Limits = Limits { max_size: u64::MAX, when_full: WhenFull::Pause };
/// The one route of a buffer's spool.
const LEG: &str = "store";

/// Starts the lane from a buffer's spool to the store behind it.
pub fn feed(router: &Mutex<Router>, store: Arc<dyn Store>, codec: Codec, yard: &Yard) {
    // Events counted as delivered when they came in, so each that meets another fate counts as a new one.
    let destination =
        Destination { passed_over: metrics::ADDED.with(&["(routes)"]), ..Destination::uncounted(store, codec) };
    router.lock().start(BTreeMap::from([(LEG.into(), destination)]), &yard.lanes, &yard.winding_down);
}

/// What tells one buffer of a configuration from the others.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    name: String,
    place: String,
    /// Those of the store at the top, and its own.
    categories: [Vec<String>; 2],
    is_named: bool,
}

impl Identity {
    pub fn of(buffer: &Settings, top_categories: &[String]) -> Identity {
        let categories = [top_categories.to_vec(), buffer.categories.to_vec()];
        Identity { name: buffer.name(), place: buffer.place(), categories, is_named: buffer.name.is_some() }
    }
}

/// What is remembered of a buffer after the configuration has forgotten it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub identity: Identity,
    pub bucket: Option<u32>,
    /// Some other store got the same events.
    pub copied: bool,
}

impl Record {
    pub fn label(&self) -> String {
        let name = &self.identity.name;
        self.bucket.map_or(name.clone(), |bucket| format!("{name} of bucket {bucket}"))
    }

    fn is_same_buffer(&self, other: &Record) -> bool {
        (&self.identity, self.bucket) == (&other.identity, other.bucket)
    }

    /// Whether its events can go through the routes again, and be neither repeated nor sorted twice.
    fn can_be_rerouted(&self) -> bool {
        !self.copied && self.bucket.is_none()
    }
}

#[derive(Clone)]
pub struct Open {
    pub spool: Spool,
    pub inlet: Arc<Mutex<Inlet>>,
    pub router: Arc<Mutex<Router>>,
    /// Read for as long as a backlog moves in from an earlier `dir`, which newer events wait for.
    pub moving_in: Arc<RwLock<()>>,
    claimed: bool,
}

/// Every buffer that exists on disk, by its directory.
pub struct Buffers {
    home: PathBuf,
    records: BTreeMap<OsString, Record>,
    open: BTreeMap<OsString, Open>,
    /// Of buffers that are gone.
    out_of_reach: Vec<Problem>,
}

impl Buffers {
    pub fn open(home: &Path) -> Result<Buffers> {
        Ok(Buffers {
            home: home.to_owned(),
            records: disk::load_either(&home.join("list"))?.unwrap_or_default(),
            open: BTreeMap::new(),
            out_of_reach: Vec::new(),
        })
    }

    /// Before a configuration's stores start.
    pub fn begin(&mut self, stores: &[Settings]) {
        let wanted = BTreeSet::from_iter(stores.iter().flat_map(|top| {
            let buffers = top.family().into_iter().filter(|store| matches!(store.kind, Kind::Buffer(_)));
            buffers.map(|buffer| Identity::of(buffer, &top.categories))
        }));
        let known = BTreeSet::from_iter(self.records.values().map(|record| record.identity.clone()));
        let pairs = succession::pairs(
            known.difference(&wanted).collect(),
            wanted.difference(&known).collect(),
            &[
                &|a, b| (&a.name, &a.categories) == (&b.name, &b.categories),
                &|a, b| a.name == b.name,
                &|a, b| (&a.place, &a.categories) == (&b.place, &b.categories),
                // As when the address behind it is corrected.
                &|a, b| !a.is_named && !b.is_named && a.categories == b.categories,
            ],
        );
        for (old, new) in pairs {
            let records = self.records.values_mut().filter(|record| record.identity == *old);
            records.for_each(|record| record.identity = new.clone());
        }
        self.out_of_reach.clear();
        self.open.values_mut().for_each(|open| open.claimed = false);
    }

    fn save(&self) -> Result<()> {
        disk::make_private_dir(&self.home)?;
        disk::save_twice(&self.home.join("list"), &disk::encode(&self.records))
            .with_context(|| format!("cannot write in {}", self.home.display()))
    }

    /// Those in the data directory are known by relative paths, so that it can be moved.
    fn load(&mut self, dir: &OsString, name: &str, limits: Limits, dead: &Spool) -> Result<&mut Open> {
        if !self.open.contains_key(dir) {
            let path = self.home.join(dir);
            let spool = Spool::open(&format!("store {name}"), &path, limits)?;
            let mut router = Router::open(&path.join("routes"), spool.clone(), dead.clone(), Metric::default())?;
            router.adopt(&Routes(BTreeMap::from([(LEG.into(), Vec::new())])), &Places::new())?;
            let (inlet, router) = (Arc::new(Mutex::new(Inlet::new(spool.clone()))), Arc::new(Mutex::new(router)));
            self.open.insert(dir.clone(), Open { spool, inlet, router, moving_in: Arc::default(), claimed: false });
        }
        Ok(self.open.get_mut(dir).expect("just opened"))
    }

    pub(super) fn claim(&mut self, record: Record, dir: Option<PathBuf>, limits: Limits, dead: &Spool) -> Result<Open> {
        let is_claimed = |dir: &OsString| self.open.get(dir).is_some_and(|open| open.claimed);
        let is_own = |(dir, old): &(&OsString, &Record)| {
            old.is_same_buffer(&record) && Path::new(dir).is_relative() && !is_claimed(dir)
        };
        let own = || {
            self.records
                .iter()
                .find(is_own)
                .map_or_else(|| format!("{:016x}", crate::process::random()).into(), |(dir, _)| dir.clone())
        };
        let dir = dir.map_or_else(own, Into::into);
        ensure!(!is_claimed(&dir), "two buffers have the directory {}; give each its own", dir.display());
        let open = self.load(&dir, &record.label(), limits, dead)?;
        open.spool.set_limits(limits);
        open.claimed = true;
        let open = open.clone();
        self.records.insert(dir, record);
        Ok(open)
    }

    /// After they have started: passes on the backlog of each buffer that none of them is.
    pub fn drain_unclaimed(&mut self, yard: &Yard) -> Result<()> {
        if !self.records.is_empty() {
            self.save()?;
        }
        for (dir, record) in self.records.clone() {
            let name = record.label();
            if let Err(error) = self.load(&dir, &name, UNLIMITED, &yard.dead) {
                let problem = Problem::new(format!("store {name}"));
                problem
                    .raise(format_args!("its earlier directory may hold a backlog; mend that and reload: {error:#}"));
                self.out_of_reach.push(problem);
                continue;
            }
            let open = &self.open[&dir];
            if open.claimed {
                continue;
            }
            if open.router.lock().undelivered() == 0 {
                open.spool.close();
                self.open.remove(&dir);
                self.records.remove(&dir);
                self.save()?;
                // A directory that the user named is theirs.
                if Path::new(&dir).is_relative() {
                    std::fs::remove_dir_all(self.home.join(dir))?;
                }
                continue;
            }
            let moved = self.open.iter().find(|(dir, open)| open.claimed && self.records[*dir].is_same_buffer(&record));
            let heir = match moved {
                Some((_, moved)) => {
                    let (moving, old) = (moved.moving_in.clone().try_read_owned(), open.router.clone());
                    yard.crew.spawn_until_stop(async move {
                        while old.lock().undelivered() > 0 {
                            tokio::time::sleep(Duration::from_millis(100)).await;
                        }
                        drop(moving);
                    });
                    Heir::Itself(moved.spool.clone())
                }
                None if record.can_be_rerouted() => Heir::Routes(yard.spool.clone()),
                None => Heir::DeadLetters(yard.dead.clone()),
            };
            let (store, mailbox) = mailbox::open(&name);
            tracing::info!("store {name} is gone from {}; passing its backlog on", self.home.join(&dir).display());
            yard.crew.spawn_until_stop(bequeath(mailbox, heir, name));
            feed(&open.router, store, Codec::Lz4, yard);
        }
        Ok(())
    }

    /// For a look at a stopped agent's buffers.
    pub fn load_all(&mut self, dead: &Spool) -> Result<()> {
        let records = self.records.clone();
        records.iter().try_for_each(|(dir, record)| self.load(dir, &record.label(), UNLIMITED, dead).map(drop))
    }

    pub fn backlog(&self) -> Vec<Backlog> {
        self.open
            .iter()
            .map(|(dir, open)| Backlog { store: self.records[dir].label(), events: open.router.lock().undelivered() })
            .collect()
    }

    pub fn close(&self) {
        for open in self.open.values() {
            open.router.lock().sync();
            open.spool.close();
        }
    }
}
