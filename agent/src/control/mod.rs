//! The running agent as others see it: the control socket, HTTP and the service manager.

mod http;
pub mod letters;
pub mod socket;
mod systemd;
mod tap;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::sync::{Mutex, RwLock};

use crate::config::Config;
use crate::observe::Problem;
use crate::pipeline::status::Status;
use crate::pipeline::{Blueprint, Pipeline};
use crate::task::Crew;
use crate::task::blocking;
pub use tap::Selection;

pub type Loader = Box<dyn Fn() -> Result<Config> + Send + Sync>;

pub struct Agent {
    pub pipeline: RwLock<Pipeline>,
    load: Loader,
    /// Locked for the whole of a reload, so that there is one at a time.
    reload: Mutex<Problem>,
    http: parking_lot::Mutex<Option<http::Server>>,
    /// The control socket, and the watchdog.
    crew: Crew,
}

impl Agent {
    /// `load` reads the configuration again.
    pub async fn start(config: Config, load: Loader) -> Result<Arc<Agent>> {
        let port = http::Port::bind(&config)?;
        let pipeline = Pipeline::start(config, None).await?;
        let dir = pipeline.data.path.clone();
        let (reload, http) = (Mutex::new(Problem::new("reload")), Default::default());
        let agent = Arc::new(Agent { pipeline: RwLock::new(pipeline), load, reload, http, crew: Crew::new() });
        socket::listen(&agent, &dir)?;
        agent.serve_http(port, &dir)?;
        agent.crew.spawn_until_stop(systemd::keep_watch(agent.clone()));
        systemd::ready();
        Ok(agent)
    }

    fn serve_http(self: &Arc<Agent>, port: Option<http::Port>, data_dir: &std::path::Path) -> Result<()> {
        let mut server = self.http.lock();
        if server.as_ref().map(|server| &server.port) != port.as_ref() {
            *server = port.map(|port| http::Server::start(self, port, data_dir)).transpose()?;
        }
        Ok(())
    }

    /// Checks and loads everything first, so that on an error the old configuration just runs on.
    /// Returns why any included files were skipped.
    pub async fn reload(self: &Arc<Agent>) -> Result<Vec<String>> {
        let problem = self.reload.lock().await;
        systemd::reloading();
        let outcome = self.apply_anew().await;
        systemd::ready();
        match &outcome {
            Ok(_) => (problem.clear(), tracing::info!("reloaded")).1,
            Err(error) => problem.raise(format_args!("it failed, so the old configuration stays: {error:#}")),
        }
        outcome
    }

    async fn apply_anew(self: &Arc<Agent>) -> Result<Vec<String>> {
        let config = (self.load)()?;
        let (old, cache, dir) = {
            let running = self.pipeline.read().await;
            (running.config.clone(), crate::pipeline::plugin_cache(&running.data.path), running.data.path.clone())
        };
        ensure!(config.data_dir()? == dir, "`data_dir` has changed, which takes a restart");
        let port = http::Port::bind(&config)?;
        let prepare = |config| {
            let cache = cache.clone();
            blocking(move || Blueprint::prepare(config, &cache))
        };
        let blueprint = prepare(config).await?;
        let mut pipeline = self.pipeline.write().await;
        ensure!(!self.crew.is_stopping(), "the agent is stopping");
        if let Err(error) = pipeline.apply(blueprint).await {
            if !pipeline.is_whole()
                && let Err(second) = async { pipeline.apply(prepare(old).await?).await }.await
            {
                tracing::error!("neither the new configuration starts ({error:#}) nor the old one ({second:#})");
                std::process::exit(1);
            }
            return Err(error);
        }
        self.serve_http(port, &dir).context("all is reloaded but [http]")?;
        Ok(pipeline.config.skipped.values().cloned().collect())
    }

    pub async fn status(&self, with_files: bool, with_hosts: bool) -> Status {
        let pipeline = self.pipeline.read().await;
        let (mut status, files) = (pipeline.status(), pipeline.files());
        status.hosts = with_hosts.then(|| pipeline.hosts.list());
        drop(pipeline);
        status.dashboard = self.http.lock().as_ref().and_then(http::Server::link);
        if with_files {
            status.files = Some(files.await);
        }
        status
    }

    /// Returns how many events stay in the spool.
    pub async fn stop(&self) -> u64 {
        systemd::stopping();
        self.crew.stop();
        self.http.lock().take();
        let mut pipeline = self.pipeline.write().await;
        pipeline.stop().await;
        pipeline.undelivered()
    }
}
