//! Buffers outlive configurations. When one is removed with a backlog, that goes back through
//! the routes; or, where that would repeat them into another store, to the dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::dead_letters::{self, Stage};
use crate::delivery::{Inlet, Store, receipt};
use crate::disk;
use crate::event::{Codec, Frame};
use crate::observe::metrics::{self, Metric};
use crate::route::{Backlog, Destination, Router, Routes};
use crate::spool::{Cursor, Entry, Limits, Spool, WhenFull};
use crate::store::mailbox::{self, Delivery, Mailbox};
use crate::store::{Kind, Settings, Yard};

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

/// What is remembered of a buffer after the configuration has forgotten it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub categories: Vec<String>,
    pub bucket: Option<u32>,
    /// Some other store got the same events.
    pub copied: bool,
}

impl Record {
    pub fn label(&self) -> String {
        self.bucket.map_or(self.name.clone(), |bucket| format!("{} of bucket {bucket}", self.name))
    }

    /// Whether its events can go through the routes again, and be neither repeated nor sorted twice.
    fn can_be_rerouted(&self) -> bool {
        !self.copied && self.bucket.is_none()
    }
}

struct Open {
    spool: Spool,
    inlet: Arc<Mutex<Inlet>>,
    router: Arc<Mutex<Router>>,
    claimed: bool,
}

/// Every buffer that exists on disk, by its directory.
pub struct Buffers {
    home: PathBuf,
    records: BTreeMap<OsString, Record>,
    open: BTreeMap<OsString, Open>,
}

impl Buffers {
    pub fn open(home: &Path) -> Result<Buffers> {
        Ok(Buffers {
            home: home.to_owned(),
            records: disk::load_either(&home.join("list"))?.unwrap_or_default(),
            open: BTreeMap::new(),
        })
    }

    /// Before a configuration's stores start.
    pub fn begin(&mut self, stores: &[Settings]) {
        let buffers = stores.iter().flat_map(Settings::family).filter(|store| matches!(store.kind, Kind::Buffer(_)));
        let (wanted, known) = (
            BTreeSet::from_iter(buffers.map(|store| (store.name(), store.categories.to_vec()))),
            BTreeSet::from_iter(self.records.values().map(|record| (record.name.clone(), record.categories.clone()))),
        );
        // One gone and one new is one renamed, as when the address behind it is corrected.
        if let ([old], [new]) =
            (&Vec::from_iter(known.difference(&wanted))[..], &Vec::from_iter(wanted.difference(&known))[..])
            && old.1 == new.1
        {
            self.records
                .values_mut()
                .filter(|record| record.name == old.0)
                .for_each(|record| record.name.clone_from(&new.0));
        }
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
            router.adopt(&Routes(BTreeMap::from([(LEG.into(), Vec::new())])))?;
            let (inlet, router) = (Arc::new(Mutex::new(Inlet::new(spool.clone()))), Arc::new(Mutex::new(router)));
            self.open.insert(dir.clone(), Open { spool, inlet, router, claimed: false });
        }
        Ok(self.open.get_mut(dir).expect("just opened"))
    }

    #[expect(clippy::type_complexity)]
    pub(super) fn claim(
        &mut self,
        record: Record,
        dir: Option<PathBuf>,
        limits: Limits,
        dead: &Spool,
    ) -> Result<(Spool, Arc<Mutex<Inlet>>, Arc<Mutex<Router>>)> {
        let is_claimed = |dir: &OsString| self.open.get(dir).is_some_and(|open| open.claimed);
        let is_own = |(dir, old): &(&OsString, &Record)| {
            (&old.name, old.bucket) == (&record.name, record.bucket) && Path::new(dir).is_relative() && !is_claimed(dir)
        };
        let own = || {
            self.records
                .iter()
                .find(is_own)
                .map_or_else(|| format!("{:016x}", crate::process::random()).into(), |(dir, _)| dir.clone())
        };
        let dir = dir.map_or_else(own, Into::into);
        ensure!(!is_claimed(&dir), "two buffers have the directory {}; give each its own", dir.display());
        self.records.insert(dir.clone(), record.clone());
        let open = self.load(&dir, &record.label(), limits, dead)?;
        open.spool.set_limits(limits);
        open.claimed = true;
        Ok((open.spool.clone(), open.inlet.clone(), open.router.clone()))
    }

    /// After they have started: passes on the backlog of each buffer that none of them is.
    pub fn drain_unclaimed(&mut self, yard: &Yard) -> Result<()> {
        if !self.records.is_empty() {
            self.save()?;
        }
        for (dir, record) in self.records.clone() {
            let open = self.load(&dir, &record.name, UNLIMITED, &yard.dead)?;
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
            let heir = if record.can_be_rerouted() { yard.spool.clone() } else { yard.dead.clone() };
            let (store, mailbox) = mailbox::open(&record.name);
            tracing::info!("store {} is gone from the configuration; passing its backlog on", record.name);
            yard.crew.spawn_until_stop(bequeath(mailbox, heir, record));
            feed(&open.router, store, Codec::Lz4, yard);
        }
        Ok(())
    }

    /// For a look at a stopped agent's buffers.
    pub fn load_all(&mut self, dead: &Spool) -> Result<()> {
        let records = self.records.clone();
        records.iter().try_for_each(|(dir, record)| self.load(dir, &record.name, UNLIMITED, dead).map(drop))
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

/// Frames come in order here, so one number in the heir's commit says how far they have come.
async fn bequeath(mut mailbox: Mailbox, heir: Spool, record: Record) {
    let _ = heir.flush().await;
    while let Some(Delivery { parcel, done }) = mailbox.deliveries.recv().await {
        let (key, mut entry) = (format!("buffer/{:x}", parcel.id.epoch), Entry::default());
        heir.room().await;
        if heir.cursor::<u64>(key.as_bytes()).is_none_or(|passed| passed < parcel.id.seq) {
            parcel.diverted.add(parcel.frame.events());
            entry = Entry {
                frames: vec![parcel.frame.clone()],
                cursors: vec![Cursor::set(key, &parcel.id.seq)],
                urgent: false,
            };
            if !record.can_be_rerouted() {
                let reason = format!("the store {} was removed before it had delivered its copy", record.name);
                let batches = dead_letters::unpack_or_count(&parcel.frame).into_iter();
                entry.frames = Frame::pack_dead(
                    batches.map(|batch| dead_letters::label(batch, &Stage::Routing, &reason)).collect(),
                );
                metrics::DEAD.with(&[]).add(parcel.frame.events());
            }
        }
        let synced = heir.append(entry);
        tokio::spawn(async move { _ = (receipt(synced).await, done.send(())) });
    }
}
