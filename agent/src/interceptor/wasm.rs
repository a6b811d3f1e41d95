//! A plugin as an interceptor.

use std::path::Path;

use anyhow::Result;

use super::{Interceptor, Outcome};
use crate::event::Batch;
use crate::observe::warn_rarely;
use crate::plugin::{self, Filtered, OnError, Runner, World};
use crate::settings::Origin;

struct Wasm {
    name: String,
    runner: Runner,
    on_error: OnError,
}

pub fn build(settings: &plugin::Settings, origin: &Origin, cache: &Path) -> Result<Box<dyn Interceptor>> {
    let runner = settings.load(origin, cache, Some(World::Interceptor))?;
    Ok(Box::new(Wasm { name: settings.plugin.clone(), runner, on_error: settings.on_error }))
}

impl Wasm {
    fn fail(&self, batch: Batch, reason: String, pass: bool, outcome: &mut Outcome) {
        if self.on_error == OnError::DeadLetter {
            return outcome.failed.push((batch, reason));
        }
        let fate = if self.on_error == OnError::Pass { "passed unfiltered" } else { "dropped" };
        crate::observe::metrics::PLUGIN.with(&[&self.name, "errors"]).add(batch.len() as u64);
        warn_rarely(&self.name, format_args!("plugin {}: {} events are {fate}: {reason}", self.name, batch.len()));
        outcome.passed.extend(pass.then_some(batch));
    }
}

impl Interceptor for Wasm {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome) {
        let keep_failed = self.on_error == OnError::Pass;
        for (piece, result) in self.runner.run(batch, |instance, batch| plugin::process(instance, batch, keep_failed)) {
            match result {
                Ok(Filtered { passed, failed }) => {
                    outcome.passed.push(passed);
                    failed.into_iter().for_each(|(batch, reason)| self.fail(batch, reason, false, outcome));
                }
                Err(reason) => self.fail(piece, reason, keep_failed, outcome),
            }
        }
        outcome.rest += self.runner.take_rest();
    }
}
