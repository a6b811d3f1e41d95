//! What the `spool` commands work on, from a running pipeline or from its data directory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Blueprint, DataDir, DeadLetters, Pipeline};
use crate::config::Config;
use crate::route::{Backlog, Router, Routes};
use crate::source::Intake;
use crate::store::{self, Buffers};

pub struct SpoolView {
    pub summary: Summary,
    pub letters: DeadLetters,
    pub intakes: BTreeMap<String, Intake>,
    pub routes: Arc<Routes>,
}

#[derive(Serialize)]
pub struct Summary {
    pub dir: String,
    pub bytes: u64,
    pub limit_bytes: u64,
    pub backlog: Vec<Backlog>,
    pub dead_letters: u64,
}

impl SpoolView {
    fn of(data: &DataDir, backlog: Vec<Backlog>, intakes: BTreeMap<String, Intake>, routes: Arc<Routes>) -> SpoolView {
        let ((bytes, limit_bytes), dir) = (data.spool.usage(), data.path.join("spool").display().to_string());
        SpoolView {
            summary: Summary { dir, bytes, limit_bytes, backlog, dead_letters: data.letters.count() },
            letters: data.letters.clone(),
            intakes,
            routes,
        }
    }

    /// No source or store is started. With `replaying`, the interceptors are loaded.
    pub fn offline(dir: &Path, config: Option<Config>, replaying: bool) -> Result<(Offline, SpoolView)> {
        let data = DataDir::open(dir, config.as_ref().unwrap_or(&Config::default()))?;
        let mut router = data.router()?;
        let (mut intakes, mut routes) = (BTreeMap::new(), Arc::default());
        if replaying {
            let blueprint = Blueprint::prepare(
                config.context("a replay needs the running agent, or --config")?,
                &crate::pipeline::plugin_cache(&data.path),
            )?;
            router.adopt(&blueprint.routes, &store::places(&blueprint.config.stores))?;
            for (name, source) in blueprint.sources {
                intakes
                    .insert(name.clone(), Intake::new(&name, source.processor, data.spool.clone(), data.dead.clone()));
            }
            routes = blueprint.routes;
        }
        let mut buffers = Buffers::open(&dir.join("buffers"))?;
        buffers.load_all(&data.dead)?;
        let view = SpoolView::of(&data, backlog(&router, &buffers), intakes, routes);
        buffers.close();
        Ok((Offline { data, router }, view))
    }
}

/// A stopped agent's data directory, while a command works on it.
pub struct Offline {
    data: DataDir,
    router: Router,
}

impl Offline {
    /// Letters that have failed again go back where the next command looks for them.
    pub async fn settle_dead_letters(&self) {
        self.router.drain_dead_end().await;
    }

    pub fn close(self) {
        self.data.close();
    }
}

fn backlog(router: &Router, buffers: &Buffers) -> Vec<Backlog> {
    let named = |buffer: Backlog| Backlog { store: format!("{}, in its own spool", buffer.store), ..buffer };
    router.backlog().into_iter().chain(buffers.backlog().into_iter().map(named)).collect()
}

impl Pipeline {
    pub fn spool_view(&self) -> SpoolView {
        let backlog = backlog(&self.router.lock(), &self.buffers.lock());
        SpoolView::of(&self.data, backlog, self.intakes(), self.routes.clone())
    }
}
