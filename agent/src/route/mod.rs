//! From the spool to the stores: which store takes what, and how far each has come.

mod bookmark;
mod dead_end;
mod lane;
mod plan;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::delivery::{Inlet, Store};
use crate::disk;
use crate::event::Codec;
use crate::observe::metrics::{self, Metric};
use crate::spool::{Observer, Position, Spool, Stored};
use crate::task::Crew;
use bookmark::Bookmark;
use lane::Lane;
pub use plan::Places;
use plan::{Leg, Plan};
pub use table::{Categories, Routes};

/// A top-level store.
pub struct Destination {
    pub store: Arc<dyn Store>,
    /// For frames that have to be taken apart.
    pub codec: Codec,
    pub delivered: Metric,
    /// Counts the spool's other events: those for other stores, and those that became dead or lost.
    pub passed_over: Metric,
}

impl Destination {
    pub fn uncounted(store: Arc<dyn Store>, codec: Codec) -> Destination {
        Destination { store, codec, delivered: Metric::default(), passed_over: Metric::default() }
    }
}

/// How far behind the spool a store is.
#[derive(Clone, Debug, Serialize, serde::Deserialize)]
pub struct Backlog {
    pub store: String,
    pub events: u64,
}

pub struct Router {
    dir: PathBuf,
    spool: Spool,
    pub dead_end: Arc<dyn Store>,
    plan: Plan,
    /// A save has failed, so the file may hold another plan.
    in_doubt: bool,
    /// By leg. They outlive the lanes, so the spool keeps its backlog through a reload.
    bookmarks: BTreeMap<u64, Arc<Bookmark>>,
    tally: Arc<Tally>,
    inherited: Metric,
}

/// Counts what each open leg is owed, as frames are committed.
#[derive(Default)]
struct Tally {
    open_legs: Mutex<Vec<(Leg, Arc<Bookmark>)>>,
    copies: Metric,
}

impl Observer for Tally {
    fn committed(&self, Stored { frame, .. }: &Stored) {
        let mut total = 0;
        for (leg, bookmark) in self.open_legs.lock().iter() {
            let takes = |category| if frame.is_dead() { leg.takes_dead() } else { leg.takes(category) };
            let events = frame.census().filter(|(category, _)| takes(category)).map(|(_, events)| events).sum();
            bookmark.owed.add(events);
            total += events;
        }
        self.copies.add(total.saturating_sub(frame.events()));
    }
}

impl Router {
    /// `inherited` counts the backlog that the stores take over.
    pub fn open(dir: &Path, spool: Spool, dead: Spool, inherited: Metric) -> Result<Router> {
        disk::make_private_dir(dir)?;
        let mut plan: Plan = disk::load_either(&dir.join("plan"))?.unwrap_or_default();
        plan.clamp(spool.head());
        let dead_end = Arc::new(dead_end::DeadEnd(Inlet::new(dead).into()));
        let tally = Arc::new(Tally { copies: metrics::ADDED.with(&["(routes)"]), ..Tally::default() });
        spool.observe(Arc::<Tally>::downgrade(&tally));
        let mut router = Router {
            dir: dir.to_owned(),
            spool,
            dead_end,
            plan,
            in_doubt: false,
            bookmarks: BTreeMap::new(),
            tally,
            inherited,
        };
        router.open_bookmarks()?;
        Ok(router)
    }

    fn open_bookmarks(&mut self) -> Result<()> {
        for leg in &self.plan.legs {
            if !self.bookmarks.contains_key(&leg.id) {
                let path = self.dir.join(format!("{:016x}.position", leg.id));
                let bookmark = Bookmark::open(&path, leg.from, &self.spool, self.inherited.clone())?;
                let backlog = bookmark.backlog(leg.until.unwrap_or(self.spool.head()));
                self.inherited.add(backlog);
                self.bookmarks.insert(leg.id, Arc::new(bookmark));
            }
        }
        let open = self.plan.legs.iter().filter(|leg| leg.until.is_none());
        *self.tally.open_legs.lock() = open.map(|leg| (leg.clone(), self.bookmarks[&leg.id].clone())).collect();
        Ok(())
    }

    /// Routes what is committed from now on by `routes`. No lane may be running.
    pub fn adopt(&mut self, routes: &Routes, places: &Places) -> Result<()> {
        let plan = self.plan.changed_to(routes, places, self.spool.head(), |leg| self.position(leg));
        if plan == self.plan && !self.in_doubt {
            return Ok(());
        }
        let path = self.dir.join("plan");
        self.in_doubt = true;
        disk::save_twice(&path, &disk::encode(&plan)).with_context(|| format!("cannot write {}", path.display()))?;
        let old = std::mem::replace(&mut self.plan, plan);
        self.in_doubt = false;
        self.open_bookmarks()?;
        for ended in old.legs.iter().filter(|ended| self.plan.legs.iter().all(|leg| leg.id != ended.id)) {
            let Some(bookmark) = self.bookmarks.remove(&ended.id) else { continue };
            self.inherited.subtract(bookmark.backlog(ended.until.unwrap_or(self.spool.head())));
            bookmark.remove();
        }
        Ok(())
    }

    /// Starts one lane for each store, which works through that store's legs, oldest first.
    pub fn start(&self, destinations: BTreeMap<String, Destination>, crew: &Crew, winding_down: &CancellationToken) {
        let dead_end = Destination::uncounted(self.dead_end.clone(), Codec::Zstd);
        let named = destinations.into_iter().map(|(name, destination)| (Some(name), destination));
        for (name, destination) in named.chain([(None, dead_end)]) {
            let legs = self.plan.legs.iter().filter(|leg| leg.store == name);
            let legs = legs.map(|leg| (leg.clone(), self.bookmarks[&leg.id].clone())).collect();
            crew.spawn_until_stop(Lane::new(self.spool.clone(), destination).run(legs, winding_down.clone()));
        }
    }

    /// Runs only the lane to the dead letters, until it has caught up. No other lane may be running.
    pub async fn drain_dead_end(&self) {
        let (crew, winding_down) = (Crew::new(), CancellationToken::new());
        self.start(BTreeMap::new(), &crew, &winding_down);
        while self.backlog().iter().any(|backlog| backlog.store == dead_end::NAME) {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        winding_down.cancel();
        crew.ended().await;
        self.sync();
    }

    fn position(&self, leg: &Leg) -> Position {
        self.bookmarks[&leg.id].position()
    }

    pub fn backlog(&self) -> Vec<Backlog> {
        let (head, mut behind) = (self.spool.head(), BTreeMap::<&str, u64>::new());
        for leg in &self.plan.legs {
            let events = self.bookmarks[&leg.id].backlog(leg.until.unwrap_or(head));
            *behind.entry(leg.store.as_deref().unwrap_or(dead_end::NAME)).or_default() += events;
        }
        behind.retain(|store, events| *store != dead_end::NAME || *events > 0);
        behind.into_iter().map(|(store, events)| Backlog { store: store.to_owned(), events }).collect()
    }

    /// An event that two stores wait for counts twice.
    pub fn undelivered(&self) -> u64 {
        self.backlog().iter().map(|backlog| backlog.events).sum()
    }

    /// The place before which every store has confirmed all that is its own.
    pub fn confirmed(&self) -> Position {
        let open = self.plan.legs.iter().filter(|leg| leg.until.is_none_or(|until| self.position(leg) < until));
        open.map(|leg| self.position(leg)).min().unwrap_or(self.spool.head())
    }

    pub fn sync(&self) {
        self.bookmarks.values().for_each(|bookmark| (bookmark.save(), bookmark.sync()).1);
    }
}
