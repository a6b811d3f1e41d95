//! Keeps a plugin's faults to the events that cause them.
//!
//! When a batch fails, a fresh instance gets its events one by one. That costs one restart per bad
//! event, and no more. A plugin that fails on everything is only sampled, and made to rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use edge_agent_wasm_host::{Fault, Instance, Limits, Observer, Plugin, World};

use crate::event::{Batch, Event};

/// After this many failures in a row, events between two that fail are not tried.
const HOPELESS: u32 = 64;
/// A timeout costs as much as thousands of crashes, so fewer make the case.
const TIMEOUT_WEIGHT: u32 = HOPELESS / 4;

pub struct Runner {
    plugin: Plugin,
    config: String,
    limits: Limits,
    observer: Arc<dyn Observer>,
    instance: Option<Instance>,
    strikes: u32,
    rest: Duration,
}

impl Runner {
    pub(super) fn new(plugin: Plugin, config: String, limits: Limits, observer: Arc<dyn Observer>) -> Result<Runner> {
        let instance = Some(plugin.instantiate(&config, limits, observer.clone())?);
        Ok(Runner { plugin, config, limits, observer, instance, strikes: 0, rest: Duration::ZERO })
    }

    pub fn world(&self) -> World {
        self.plugin.world
    }

    /// How long the caller should wait before the next batch.
    pub fn take_rest(&mut self) -> Duration {
        std::mem::take(&mut self.rest)
    }

    /// Calls the plugin, and returns the batch in order, in pieces, each with its result.
    pub fn run<T>(
        &mut self,
        batch: Batch,
        call: impl Fn(&mut Instance, &Batch) -> Result<T>,
    ) -> Vec<(Batch, Result<T, String>)> {
        let began = Instant::now();
        if let Ok(result) = self.attempt(&batch, &call) {
            self.strikes = 0;
            return vec![(batch, Ok(result))];
        }
        let events = Vec::from_iter(batch.events());
        let piece = |events: &[Event]| Batch::of(&batch.shared, events.iter().copied());
        let (mut pieces, mut next, mut stride) = (Vec::new(), 0, 1);
        while next < events.len() {
            let probe = (next + stride - 1).min(events.len() - 1);
            let single = piece(&events[probe..=probe]);
            match self.attempt_fresh_if_need_be(&single, &call) {
                Ok(result) => {
                    // After a stride, the events that it skipped come first.
                    if probe == next {
                        pieces.push((single, Ok(result)));
                        next += 1;
                    }
                    (self.strikes, stride) = (0, 1);
                }
                Err(error) => {
                    self.strikes = self.strikes.saturating_add(if timed_out(&error) { TIMEOUT_WEIGHT } else { 1 });
                    pieces.push((piece(&events[next..=probe]), Err(format!("{error:#}"))));
                    (next, stride) = (probe + 1, if self.strikes >= HOPELESS { stride * 8 } else { 1 });
                }
            }
        }
        if self.strikes >= HOPELESS {
            self.rest = (began.elapsed() * 4).min(Duration::from_secs(30));
        }
        pieces
    }

    /// A worn instance, such as one that leaks, is not the event's fault.
    fn attempt_fresh_if_need_be<T>(
        &mut self,
        batch: &Batch,
        call: &impl Fn(&mut Instance, &Batch) -> Result<T>,
    ) -> Result<T> {
        let worn = self.instance.is_some();
        match self.attempt(batch, call) {
            Err(error) if worn && !timed_out(&error) => self.attempt(batch, call),
            result => result,
        }
    }

    fn attempt<T>(&mut self, batch: &Batch, call: &impl Fn(&mut Instance, &Batch) -> Result<T>) -> Result<T> {
        crate::observe::still_moving();
        let fresh = || self.plugin.instantiate(&self.config, self.limits, self.observer.clone());
        let mut instance = self.instance.take().map_or_else(fresh, Ok)?;
        let result = call(&mut instance, batch)?;
        self.instance = Some(instance);
        Ok(result)
    }
}

fn timed_out(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Fault>().is_some_and(|fault| fault.timed_out)
}
