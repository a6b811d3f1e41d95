//! What happens to events between a source and the spool.

mod headers;
mod rewrite;
#[cfg(test)]
mod tests;
mod text;
mod timestamp;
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
    /// Keeps or drops the events that match.
    Filter(text::Filter),
    /// Replaces text in the body.
    Replace(text::Replace),
    /// Copies parts of the body into headers.
    Extract(text::Extract),
    /// Sets the category and headers, from templates.
    Set(headers::Set),
    /// Removes headers.
    Remove(headers::Remove),
    /// Takes the event's time from its text. One that has none keeps the time it had, and is counted.
    Timestamp(timestamp::Timestamp),
    /// Gives each event a random id.
    Uuid(headers::Uuid),
}

impl Settings {
    fn name(&self) -> &str {
        match &self.kind {
            Kind::Wasm(wasm) => &wasm.plugin,
            Kind::Filter(_) => "filter",
            Kind::Replace(_) => "replace",
            Kind::Extract(_) => "extract",
            Kind::Set(_) => "set",
            Kind::Remove(_) => "remove",
            Kind::Timestamp(_) => "timestamp",
            Kind::Uuid(_) => "uuid",
        }
    }

    fn build(&self, plugin_cache: &Path) -> Result<Box<dyn Interceptor>> {
        self.origin.blame(match &self.kind {
            Kind::Wasm(settings) => wasm::build(settings, &self.origin, plugin_cache),
            Kind::Filter(filter) => filter.build(),
            Kind::Replace(replace) => replace.build(),
            Kind::Extract(extract) => extract.build(),
            Kind::Set(set) => set.build(),
            Kind::Remove(remove) => remove.build(),
            Kind::Timestamp(timestamp) => timestamp.build(),
            Kind::Uuid(uuid) => Ok(Box::new(uuid.clone())),
        })
    }
}

pub trait Interceptor: Send {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome);
}

#[derive(Default)]
pub struct Outcome {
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
    pub names: Vec<String>,
    links: Vec<(Stage, Box<dyn Interceptor>)>,
    filtered: Metric,
    added: Metric,
}

fn hash_names(names: &[String]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(names.join("\0").as_bytes())
}

impl Chain {
    pub fn new(source: &str, settings: &[Settings], plugin_cache: &Path) -> Result<Chain> {
        let names = Vec::from_iter(settings.iter().map(|settings| settings.name().to_owned()));
        let links = settings.iter().enumerate().map(|(index, settings)| {
            let stage = Stage::Interceptor {
                source: source.to_owned(),
                index,
                name: names[index].clone(),
                before: hash_names(&names[..index]),
            };
            Ok((stage, settings.build(plugin_cache)?))
        });
        let links = links.collect::<Result<_>>()?;
        Ok(Chain { names, links, filtered: metrics::FILTERED.with(&[source]), added: metrics::ADDED.with(&[source]) })
    }

    /// Where a dead letter re-enters. If the chain has changed and its interceptor is gone, that
    /// is the start: running one twice is better than skipping one.
    pub fn place_of(&self, index: usize, name: &str, before: u64) -> usize {
        match self.names.get(..index).map(hash_names) == Some(before) {
            true => index,
            false => self.names.iter().position(|other| other == name).unwrap_or(0),
        }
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
            result.passed.iter_mut().for_each(Batch::drop_unused_headers);
        }
        result
    }
}
