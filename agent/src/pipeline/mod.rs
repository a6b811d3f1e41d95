//! Wires the stages together: sources -> interceptors -> spool -> routes -> stores.
//!
//! Starting and reloading are one step, [`Pipeline::apply`]. The spool and the routes' bookmarks
//! last through it, sources that did not change run on, and the stores are made anew.

mod blueprint;
mod categories;
mod data_dir;
mod dead;
mod report;
mod spool_view;
pub mod status;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::delivery::Health;
use crate::event::{Nanos, now};
use crate::observe::{Problem, metrics};
use crate::route::{Destination, Router, Routes};
use crate::source::central::hosts::Hosts;
use crate::source::listener::Bound;
use crate::source::taildir::{FileState, Globs};
use crate::source::{Intake, Post, Progress, Roster};
use crate::store::{self, Buffers, Yard};
use crate::task::Crew;
pub use blueprint::Blueprint;
pub use data_dir::{DataDir, foreign_owner, plugin_cache};
pub use dead::DeadLetters;
pub use spool_view::SpoolView;

struct RunningSource {
    signature: String,
    fragment: Option<PathBuf>,
    globs: Option<Arc<Globs>>,
    intake: Intake,
    crew: Crew,
    inquiries: mpsc::Sender<oneshot::Sender<Vec<FileState>>>,
    _sockets: Vec<Arc<Bound>>,
}

/// The stores of one configuration, and the lanes that feed them.
#[derive(Default)]
struct Outlet {
    stores: Crew,
    lanes: Crew,
    winding_down: CancellationToken,
    healths: BTreeMap<String, Health>,
    _orphans: Vec<Problem>,
}

pub struct Pipeline {
    pub data: DataDir,
    pub config: Config,
    pub hosts: Arc<Hosts>,
    router: Arc<Mutex<Router>>,
    buffers: Arc<Mutex<Buffers>>,
    outlet: Outlet,
    sources: BTreeMap<String, RunningSource>,
    once: Option<Arc<Progress>>,
    pub routes: Arc<Routes>,
    skipped: Vec<Problem>,
    whole: bool,
    started: Nanos,
    certificate_expires: Option<i64>,
    _categories: Arc<categories::Categories>,
}

impl Pipeline {
    /// With `once`, sources read what exists and end, and nothing listens.
    pub async fn start(config: Config, once: Option<Arc<Progress>>) -> Result<Pipeline> {
        let data = DataDir::open(&config.data_dir()?, &config)?;
        let blueprint = Blueprint::prepare(config.clone(), &plugin_cache(&data.path))?;
        let router = Arc::new(Mutex::new(data.router()?));
        let buffers = Arc::new(Mutex::new(Buffers::open(&data.path.join("buffers"))?));
        let categories = categories::Categories::count(&data.spool);
        let hosts = Arc::new(Hosts::open(data.path.join("hosts.json")));
        let mut pipeline = Pipeline {
            data,
            config,
            hosts,
            router,
            buffers,
            outlet: Outlet::default(),
            sources: BTreeMap::new(),
            once,
            routes: Arc::default(),
            skipped: Vec::new(),
            whole: false,
            started: now(),
            certificate_expires: None,
            _categories: categories,
        };
        pipeline.apply(blueprint).await?;
        Ok(pipeline)
    }

    /// If it fails before the old stores are stopped, nothing has changed; else [`Pipeline::is_whole`] says no.
    pub async fn apply(&mut self, Blueprint { mut config, routes, stores, mut sources }: Blueprint) -> Result<()> {
        sources.retain(|_, source| self.once.is_none() || source.prepared.endpoints.is_empty());
        let mut sockets = HashMap::new();
        for (name, source) in &sources {
            match (
                source.prepared.endpoints.iter().map(|endpoint| endpoint.bind()).collect::<Result<Vec<_>>>(),
                &source.fragment,
            ) {
                (Ok(bound), _) => drop(sockets.insert(name.clone(), bound)),
                (Err(error), Some(file)) => {
                    drop(config.skipped.insert(file.clone(), format!("{}: {error:#}", file.display())))
                }
                (Err(error), None) => return Err(error),
            }
        }
        let is_skipped =
            |fragment: &Option<PathBuf>| fragment.as_ref().is_some_and(|file| config.skipped.contains_key(file));
        sources.retain(|_, source| !is_skipped(&source.fragment));

        let writable = timeout(Duration::from_secs(5), self.data.spool.flush()).await;
        anyhow::ensure!(writable.is_ok(), "the spool cannot be written at the moment; see `edge-agent status`");
        self.whole = false;
        // The sources of a fragment that has gone bad run on as they were.
        let replaced = |name: &String, running: &mut RunningSource| {
            sources.get(name).map_or(!is_skipped(&running.fragment), |source| source.signature != running.signature)
        };
        let replaced = Vec::from_iter(self.sources.extract_if(.., replaced).map(|(_, running)| running));
        stop_sources(&replaced).await;
        self.outlet.stop(Duration::from_secs(1)).await;
        if !replaced.is_empty() {
            // Their successors begin from the cursors that they leave.
            let _ = self.data.spool.flush().await;
        }

        self.data.spool.set_limits(config.spool.limits(&self.data.path, config.central.is_some()));
        self.data.dead.set_limits(config.spool.dead_letter_limits());
        self.skipped = Vec::from_iter(config.skipped.values().map(|_| Problem::new("include")));
        self.skipped
            .iter()
            .zip(config.skipped.values())
            .for_each(|(problem, cause)| problem.raise(format_args!("skipped {cause}")));
        self.certificate_expires = config.tls.identity().ok().map(|identity| identity.expires);
        (self.config, self.routes) = (config, routes);
        self.router.lock().adopt(&self.routes, &store::places(&self.config.stores))?;

        let running = self.sources.iter().map(|(name, source)| (name.clone(), source.globs.clone()));
        let starting = sources.iter().map(|(name, source)| (name.clone(), source.prepared.globs.clone()));
        let (globs, has_gaps) = (running.chain(starting).collect(), !self.skipped.is_empty());
        let categories =
            sources.iter().map(|(name, it)| (name.clone(), it.processor.shared.category.clone())).collect();
        let roster = Arc::new(Roster { globs, categories, has_gaps, ..Roster::default() });
        let starting = roster.all_started.clone().drop_guard();
        for (name, source) in sources {
            if let Some(running) = self.sources.get_mut(&name) {
                running.intake.reconfigure(source.processor);
                running.fragment = source.fragment;
                continue;
            }
            let (intake, crew) =
                (Intake::new(&name, source.processor, self.data.spool.clone(), self.data.dead.clone()), Crew::new());
            let ((inquiries, queue), (once, hosts)) = (mpsc::channel(4), (self.once.clone(), self.hosts.clone()));
            let post = Post {
                intake: intake.clone(),
                crew: crew.clone(),
                once,
                sources: roster.clone(),
                hosts,
                inquiries: queue,
            };
            let (signature, fragment, sockets) =
                (source.signature, source.fragment, sockets.remove(&name).unwrap_or_default());
            (source.prepared.start)(post)?;
            self.sources.insert(
                name,
                RunningSource {
                    signature,
                    fragment,
                    globs: source.prepared.globs,
                    intake,
                    crew,
                    inquiries,
                    _sockets: sockets,
                },
            );
        }
        drop(starting);
        self.start_stores(stores)?;
        self.whole = true;
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.whole
    }

    pub fn intakes(&self) -> BTreeMap<String, Intake> {
        self.sources.iter().map(|(name, source)| (name.clone(), source.intake.clone())).collect()
    }

    fn start_stores(&mut self, stores: Vec<(String, store::Prepared, crate::event::Codec)>) -> Result<()> {
        self.outlet = Outlet { _orphans: store::inherit(&self.data.path, &self.config.stores)?, ..Outlet::default() };
        let reporter = Mutex::new(report::Reporter::new(self));
        let mut yard = Yard {
            data_dir: self.data.path.clone(),
            spool: self.data.spool.clone(),
            dead: self.data.dead.clone(),
            dead_end: self.router.lock().dead_end.clone(),
            buffers: self.buffers.clone(),
            winding_down: self.outlet.winding_down.clone(),
            lanes: self.outlet.lanes.clone(),
            epoch: self.data.spool.epoch(),
            crew: self.outlet.stores.clone(),
            report: Arc::new(move || serde_json::to_string(&reporter.lock().report()).expect("plain data serializes")),
            once: self.once.is_some(),
            shared: HashMap::new(),
        };
        let mut destinations = BTreeMap::new();
        self.buffers.lock().begin(&self.config.stores);
        for (name, start, codec) in stores {
            let store = start(&mut yard)?;
            self.outlet.healths.insert(name.clone(), store.health());
            destinations.insert(
                name.clone(),
                Destination { delivered: metrics::DELIVERED.with(&[&name]), ..Destination::uncounted(store, codec) },
            );
        }
        self.buffers.lock().drain_unclaimed(&yard)?;
        self.router.lock().start(destinations, &self.outlet.lanes, &self.outlet.winding_down);
        Ok(())
    }

    /// Resolves once every source has ended by itself, and all that they read is delivered.
    pub async fn drained(&self) {
        for source in self.sources.values() {
            source.crew.ended().await;
        }
        let _ = self.data.spool.flush().await;
        while self.undelivered() > 0 {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Events that the slowest store has yet to confirm.
    pub fn undelivered(&self) -> u64 {
        waiting(&self.router, &self.buffers).iter().sum()
    }

    /// Whether waiting would get more delivered.
    fn is_draining(&self) -> bool {
        let is_up = |store: &String| self.outlet.healths.get(store).is_none_or(|health| *health.borrow());
        self.router.lock().backlog().iter().any(|backlog| backlog.events > 0 && is_up(&backlog.store))
    }

    /// Delivers what it can in a moment, and leaves the rest in the spool.
    pub async fn stop(&mut self) {
        let began = Instant::now();
        let _ = timeout(Duration::from_millis(1800), stop_sources(self.sources.values())).await;
        let _ = timeout_at(began + Duration::from_millis(2500), async {
            let _ = self.data.spool.flush().await;
            while self.is_draining() {
                sleep(Duration::from_millis(5)).await;
            }
        })
        .await;
        self.outlet.stop(Duration::from_millis(500)).await;
        self.router.lock().sync();
        self.buffers.lock().close();
        self.hosts.save();
        self.data.close();
    }
}

/// The events in the spool, and those in buffers.
fn waiting(router: &Mutex<Router>, buffers: &Mutex<Buffers>) -> [u64; 2] {
    // A frame is in a buffer before it is confirmed to the spool, so in this order none is missed.
    let spooled = router.lock().undelivered();
    [spooled, buffers.lock().backlog().iter().map(|backlog| backlog.events).sum()]
}

async fn stop_sources<'a>(sources: impl IntoIterator<Item = &'a RunningSource> + Clone) {
    sources.clone().into_iter().for_each(|source| source.crew.stop());
    for source in sources {
        source.crew.ended().await;
    }
}

impl Outlet {
    /// Gives what is under way a moment to be confirmed, so that it is not sent again.
    async fn stop(&self, patience: Duration) {
        self.winding_down.cancel();
        if self.healths.values().any(|health| *health.borrow()) {
            let _ = timeout(patience, self.lanes.ended()).await;
        }
        self.stores.stop();
        self.stores.ended().await;
        // Stores confirm their last round as they stop.
        let _ = timeout(Duration::from_millis(10), self.lanes.ended()).await;
        self.lanes.stop();
        self.lanes.ended().await;
    }
}
