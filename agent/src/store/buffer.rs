//! `buffer`: a spool of its own in front of one store.
//!
//! Buffers outlive configurations. When one is removed with a backlog, that goes back through
//! the routes; or, where that would repeat them into another store, to the dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::bucket::Numbered;
use super::mailbox::{self, Delivery, Mailbox};
use super::{Prepared, Site, Yard};
use crate::dead_letters::{self, Stage};
use crate::delivery::{Inlet, Store, receipt};
use crate::disk;
use crate::event::{Codec, Frame};
use crate::route::{Backlog, Destination, Router, Routes};
use crate::settings::Size;
use crate::spool::{Cursor, Entry, Limits, Spool, WhenFull};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The store behind it.
    pub store: Box<super::Settings>,
    /// Where it keeps its backlog; under the data directory by default.
    pub dir: Option<PathBuf>,
    /// The most that it holds; 1 GiB by default.
    pub max_size: Option<Size>,
    /// What happens at `max_size`.
    #[serde(default)]
    pub when_full: WhenFull,
}

impl Settings {
    pub fn prepare(&self, outer: &super::Settings, site: &Site) -> Result<Prepared> {
        ensure!(
            self.store.categories.is_empty(),
            "a buffer's store takes all that the buffer does; move `categories` up"
        );
        let (child, codec, bucket) = (self.store.prepare(site)?, self.store.codec(), site.bucket);
        let dir = self
            .dir
            .as_ref()
            .map(|dir| outer.origin.resolve(dir))
            .map(|dir| bucket.map_or(dir.clone(), |bucket| dir.join(bucket.to_string())));
        let limits = Limits { max_size: self.max_size.map_or(1 << 30, |size| size.0), when_full: self.when_full };
        let record = Record { name: outer.name(), categories: outer.categories.to_vec(), bucket, copied: site.copied };
        Ok(Box::new(move |yard| {
            let buffers = yard.buffers.clone();
            let (spool, inlet, router) = buffers.lock().claim(record.clone(), dir, limits, &yard.dead)?;
            let feeding_epoch = std::mem::replace(&mut yard.epoch, spool.epoch());
            let child: Arc<dyn Store> = Arc::new(Numbered(bucket, child(yard)?));
            yard.epoch = feeding_epoch;
            router.lock().start(
                BTreeMap::from([(LEG.into(), Destination { store: child, codec, delivered: Default::default() })]),
                &yard.lanes,
                &yard.winding_down,
            );
            let (store, mailbox) = mailbox::open(&record.label());
            yard.crew.spawn_until_stop(fill(mailbox, spool, inlet));
            Ok(store)
        }))
    }
}

const UNLIMITED: Limits = Limits { max_size: u64::MAX, when_full: WhenFull::Pause };
/// The one route of a buffer's spool.
const LEG: &str = "store";

async fn fill(mut mailbox: Mailbox, spool: Spool, inlet: Arc<Mutex<Inlet>>) {
    while let Some(Delivery { parcel, done }) = mailbox.deliveries.recv().await {
        if tokio::time::timeout(Duration::from_secs(2), spool.room()).await.is_err() {
            mailbox.condition.down("it is full, because the store behind it takes nothing");
            spool.room().await;
            mailbox.condition.up();
        }
        let (mut inlet, mark) = (inlet.lock(), parcel.mark());
        let synced = match inlet.is_repeat("", &mark) {
            _ if done.is_closed() => continue,
            true => inlet.skip(parcel.frame.events()),
            false => inlet.append("", &mark, parcel.floor, vec![parcel.frame]),
        };
        tokio::spawn(async move { _ = (receipt(synced).await, done.send(())) });
    }
}

/// What is remembered of a buffer after the configuration has forgotten it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    name: String,
    categories: Vec<String>,
    bucket: Option<u32>,
    /// Some other store got the same events.
    copied: bool,
}

impl Record {
    fn label(&self) -> String {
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
    pub fn begin(&mut self, stores: &[super::Settings]) {
        let buffers = stores
            .iter()
            .flat_map(super::Settings::family)
            .filter(|store| matches!(store.kind, super::Kind::Buffer(_)));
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
            let mut router = Router::open(&path.join("routes"), spool.clone(), dead.clone())?;
            router.adopt(&Routes(BTreeMap::from([(LEG.into(), Vec::new())])))?;
            let (inlet, router) = (Arc::new(Mutex::new(Inlet::new(spool.clone()))), Arc::new(Mutex::new(router)));
            self.open.insert(dir.clone(), Open { spool, inlet, router, claimed: false });
        }
        Ok(self.open.get_mut(dir).expect("just opened"))
    }

    #[expect(clippy::type_complexity)]
    fn claim(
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
            open.router.lock().start(
                BTreeMap::from([(LEG.into(), Destination { store, codec: Codec::Lz4, delivered: Default::default() })]),
                &yard.lanes,
                &yard.winding_down,
            );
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
                crate::observe::metrics::DEAD.with(&[]).add(parcel.frame.events());
            }
        }
        let synced = heir.append(entry);
        tokio::spawn(async move { _ = (receipt(synced).await, done.send(())) });
    }
}
