//! What happens to events between a source and the spool.

mod wasm;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::dead_letters::{self, Stage};
use crate::event::Batch;
use crate::observe::metrics::{self, Metric};
use crate::plugin;
use crate::settings::Origin;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "interceptor")]
pub struct Settings {
    #[serde(rename = "@kind")]
    pub kind: Kind,
    #[serde(rename = "@origin")]
    #[schemars(skip)]
    pub origin: Origin,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Kind {
    /// Runs a WebAssembly plugin.
    Wasm(plugin::Settings),
}

impl Settings {
    fn name(&self) -> String {
        match &self.kind {
            Kind::Wasm(wasm) => wasm.plugin.clone(),
        }
    }

    fn build(&self, plugin_cache: &Path) -> Result<Box<dyn Interceptor>> {
        self.origin.blame(match &self.kind {
            Kind::Wasm(settings) => wasm::build(settings, &self.origin, plugin_cache),
        })
    }
}

trait Interceptor: Send {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome);
}

#[derive(Default)]
struct Outcome {
    passed: Vec<Batch>,
    /// To become dead letters, for these reasons.
    failed: Vec<(Batch, String)>,
    rest: Duration,
}

/// What a chain made of some batches.
#[derive(Default)]
pub struct Intercepted {
    pub passed: Vec<Batch>,
    /// Labelled.
    pub dead: Vec<Batch>,
    /// How long the source should wait, so that a broken plugin does not take a whole core.
    pub rest: Duration,
}

/// A source's interceptors, in order.
pub struct Chain {
    links: Vec<(Stage, Box<dyn Interceptor>)>,
    filtered: Metric,
    added: Metric,
}

impl Chain {
    pub fn new(source: &str, settings: &[Settings], plugin_cache: &Path) -> Result<Chain> {
        let links = settings.iter().enumerate().map(|(index, settings)| {
            Ok((
                Stage::Interceptor { source: source.to_owned(), index, name: settings.name() },
                settings.build(plugin_cache)?,
            ))
        });
        Ok(Chain {
            links: links.collect::<Result<_>>()?,
            filtered: metrics::FILTERED.with(&[source]),
            added: metrics::ADDED.with(&[source]),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.links.iter().map(|(stage, _)| stage)
    }

    /// Runs the interceptors from the one at `first` on.
    pub fn run(&mut self, batches: Vec<Batch>, first: usize) -> Intercepted {
        let mut result = Intercepted { passed: batches, ..Intercepted::default() };
        for (stage, interceptor) in &mut self.links[first..] {
            let (mut outcome, mut before) = (Outcome::default(), 0);
            for batch in result.passed.into_iter().filter(|batch| !batch.is_empty()) {
                before += batch.len() as u64;
                interceptor.apply(batch, &mut outcome);
            }
            let after = outcome
                .passed
                .iter()
                .chain(outcome.failed.iter().map(|(batch, _)| batch))
                .map(Batch::len)
                .sum::<usize>() as u64;
            self.filtered.add(before.saturating_sub(after));
            self.added.add(after.saturating_sub(before));
            result
                .dead
                .extend(outcome.failed.into_iter().map(|(batch, reason)| dead_letters::label(batch, stage, &reason)));
            (result.passed, result.rest) = (outcome.passed, result.rest + outcome.rest);
        }
        result
    }
}
