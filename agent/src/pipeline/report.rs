//! What an agent tells its collectors about itself.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Pipeline;
use crate::event::{Nanos, SECOND, now};
use crate::route::Router;
use crate::source::Intake;
use crate::spool::{Position, Spool};
use crate::store::Buffers;
use crate::update::installation::Installation;
use crate::wire::native::Report;

pub struct Reporter {
    config_hash: String,
    installation: Option<Installation>,
    spool: Spool,
    router: Arc<Mutex<Router>>,
    buffers: Arc<Mutex<Buffers>>,
    intakes: Vec<Intake>,
    /// Places in the spool, each with a time by which all that the sources had lies before it.
    samples: VecDeque<(Position, Nanos)>,
    complete_until: Nanos,
}

impl Reporter {
    pub fn new(pipeline: &Pipeline) -> Reporter {
        let Pipeline { config, data, router, buffers, .. } = pipeline;
        Reporter {
            config_hash: config.hash.clone(),
            installation: config.installation(),
            spool: data.spool.clone(),
            router: router.clone(),
            buffers: buffers.clone(),
            intakes: pipeline.intakes().into_values().collect(),
            samples: VecDeque::new(),
            complete_until: 0,
        }
    }

    pub fn report(&mut self) -> Report {
        const MAX_SAMPLES: usize = 1000;
        // What was read just now may not be committed yet.
        let synced_until = now()
            - SECOND
            - self.spool.writing_for().max(self.spool.full_for().unwrap_or_default()).as_nanos() as Nanos;
        self.samples.truncate(MAX_SAMPLES - 1);
        self.samples.push_back((
            self.spool.head(),
            self.intakes.iter().filter_map(Intake::behind_since).fold(synced_until, Nanos::min),
        ));
        let confirmed = self.router.lock().confirmed();
        let [spooled, buffered] = super::waiting(&self.router, &self.buffers);
        while let Some((_, time)) = self.samples.pop_front_if(|(position, _)| *position <= confirmed && buffered == 0) {
            self.complete_until = self.complete_until.max(time);
        }
        let problems = crate::observe::problems()
            .into_iter()
            .take(5)
            .map(|problem| format!("{}: {}", problem.subject, problem.cause));
        Report {
            version: crate::process::version().into(),
            config_hash: self.config_hash.clone(),
            rollout: self.installation.as_ref().map(Installation::rollout).unwrap_or_default(),
            backlog_events: spooled + buffered,
            complete_until: Some(self.complete_until / SECOND).filter(|time| *time > 0),
            problems: problems.map(|text| crate::observe::clip(&text, 600).to_owned()).collect(),
        }
    }
}
