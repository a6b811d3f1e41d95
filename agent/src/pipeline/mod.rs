//! Wires the stages together: sources -> interceptors -> spool -> routes -> stores.
//!
//! Starting and reloading are one step, [`Pipeline::apply`]. The spool and the routes' bookmarks
//! last through it, sources that did not change run on, and the stores are made anew.

mod blueprint;
mod data_dir;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::delivery::Health;
use crate::process::Crew;
use crate::route::{Destination, Router};
use crate::source::central::hosts::Hosts;
use crate::source::listener::Bound;
use crate::source::{Intake, Post, Progress};
use crate::store::{self, Yard};
use crate::wire::Report;
pub use blueprint::Blueprint;
pub use data_dir::DataDir;

struct RunningSource {
    signature: String,
    intake: Intake,
    crew: Crew,
    _sockets: Vec<Arc<Bound>>,
}

/// The stores of one configuration, and the lanes that feed them.
#[derive(Default)]
struct Outlet {
    stores: Crew,
    lanes: Crew,
    winding_down: CancellationToken,
    healths: BTreeMap<String, Health>,
}

pub struct Pipeline {
    pub data: DataDir,
    pub config: Config,
    pub hosts: Arc<Hosts>,
    router: Arc<Mutex<Router>>,
    outlet: Outlet,
    sources: BTreeMap<String, RunningSource>,
    once: Option<Arc<Progress>>,
}

impl Pipeline {
    /// With `once`, sources read what exists and end, and nothing listens.
    pub async fn start(config: Config, once: Option<Arc<Progress>>) -> Result<Pipeline> {
        let data = DataDir::open(&config)?;
        let blueprint = Blueprint::prepare(config.clone(), &data.plugin_cache())?;
        let router =
            Arc::new(Mutex::new(Router::open(&data.path.join("routes"), data.spool.clone(), data.dead.clone())?));
        let hosts = Arc::new(Hosts::open(data.path.join("hosts.json")));
        let mut pipeline =
            Pipeline { data, config, hosts, router, outlet: Outlet::default(), sources: BTreeMap::new(), once };
        pipeline.apply(blueprint).await?;
        Ok(pipeline)
    }

    pub async fn apply(&mut self, Blueprint { config, routes, stores, mut sources }: Blueprint) -> Result<()> {
        sources.retain(|_, source| self.once.is_none() || source.prepared.endpoints.is_empty());
        // Sockets first: if one cannot be had, nothing has changed yet.
        let mut sockets = HashMap::new();
        for (name, source) in &sources {
            sockets.insert(
                name.clone(),
                source.prepared.endpoints.iter().map(|endpoint| endpoint.bind()).collect::<Result<Vec<_>>>()?,
            );
        }

        let replaced = |name: &String, running: &mut RunningSource| {
            sources.get(name).is_none_or(|source| source.signature != running.signature)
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
        self.config = config;
        self.router.lock().adopt(&routes)?;
        self.start_stores(stores)?;
        let names = Arc::<[String]>::from_iter(sources.keys().cloned());
        for (name, source) in sources {
            if let Some(running) = self.sources.get(&name) {
                running.intake.reconfigure(source.processor);
                continue;
            }
            let (intake, crew) =
                (Intake::new(&name, source.processor, self.data.spool.clone(), self.data.dead.clone()), Crew::new());
            let post = Post {
                intake: intake.clone(),
                crew: crew.clone(),
                once: self.once.clone(),
                sources: names.clone(),
                hosts: self.hosts.clone(),
            };
            (source.prepared.start)(post)?;
            let sockets = sockets.remove(&name).unwrap_or_default();
            self.sources.insert(name, RunningSource { signature: source.signature, intake, crew, _sockets: sockets });
        }
        Ok(())
    }

    fn start_stores(&mut self, stores: Vec<(String, store::Prepared, crate::event::Codec)>) -> Result<()> {
        self.outlet = Outlet::default();
        let (router, hash) = (self.router.clone(), self.config.hash.clone());
        let mut yard = Yard {
            data_dir: self.data.path.clone(),
            dead: self.data.dead.clone(),
            epoch: self.data.spool.epoch(),
            crew: self.outlet.stores.clone(),
            report: Arc::new(move || serde_json::to_string(&report(&router, &hash)).expect("plain data serializes")),
            shared: HashMap::new(),
        };
        let mut destinations = BTreeMap::new();
        for (name, start, codec) in stores {
            let store = start(&mut yard)?;
            self.outlet.healths.insert(name.clone(), store.health());
            destinations.insert(name, Destination { store, codec });
        }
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
        self.data.spool.head().events.saturating_sub(self.router.lock().confirmed().events)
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
        self.hosts.save();
        self.data.close();
    }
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

fn report(router: &Mutex<Router>, config_hash: &str) -> Report {
    let problems =
        crate::observe::problems().into_iter().take(5).map(|problem| format!("{}: {}", problem.subject, problem.cause));
    Report {
        version: crate::process::VERSION.into(),
        config_hash: config_hash.into(),
        backlog_events: router.lock().backlog().iter().map(|backlog| backlog.events).max().unwrap_or(0),
        complete_until: None,
        problems: problems.map(|text| text[..text.floor_char_boundary(600)].to_owned()).collect(),
    }
}
