//! Makes batches of events that arrive one by one, each with attributes of its own.

use anyhow::{Result, ensure};

use super::lines::push_within;
use crate::event::{Attributes, Batch, BatchBuilder, Shared};

/// Of one event's category and headers.
const MAX_ATTRIBUTES: usize = 1 << 20;
/// Finding a header takes a look at all of them.
const MAX_HEADERS: usize = 1000;

#[inline]
pub fn fits(attributes: &[u8]) -> bool {
    attributes.len() <= MAX_HEADERS
        || (attributes.len() <= MAX_ATTRIBUTES && Attributes(attributes).count() <= MAX_HEADERS)
}

/// As long as events are labelled alike, as they mostly are, they need no notes.
pub struct Gatherer {
    limit: usize,
    common: Vec<u8>,
    alike: BatchBuilder,
    rest: BatchBuilder,
}

impl Gatherer {
    pub fn new(max_event_size: usize, expected_size: usize) -> Gatherer {
        let alike = BatchBuilder::with_capacity(expected_size);
        Gatherer { limit: max_event_size, common: Vec::new(), alike, rest: BatchBuilder::default() }
    }

    #[inline]
    pub fn push(&mut self, body: &[u8], attributes: &[u8]) -> Result<()> {
        ensure!(fits(attributes), "an event has over 1,000 headers, or over 1 MiB of them");
        if self.alike.is_empty() {
            attributes.clone_into(&mut self.common);
        }
        match self.rest.is_empty() && attributes == self.common {
            true => push_within(self.limit, body, &[], &mut self.alike),
            false => push_within(self.limit, body, attributes, &mut self.rest),
        }
        Ok(())
    }

    pub fn finish(self, shared: Shared) -> Vec<Batch> {
        let alike = (!self.alike.is_empty()).then(|| self.alike.finish(shared.with(Attributes(&self.common))));
        alike.into_iter().chain((!self.rest.is_empty()).then(|| self.rest.finish(shared))).collect()
    }
}
