//! The loop that the built-in interceptors share.

use super::Outcome;
use crate::event::{Attributes, Batch, BatchBuilder, Event, MAX_EVENT_SIZE};

/// What an interceptor does to one event.
#[derive(Default)]
pub struct Edit {
    /// Attributes to add.
    pub note: Vec<u8>,
    pub body: Vec<u8>,
    /// Whether `body` takes the place of the event's.
    pub replaces: bool,
}

pub fn rewrite(batch: Batch, outcome: &mut Outcome, mut change: impl FnMut(&Event, &mut Edit)) {
    /// Keeps offsets far from overflowing, whatever the edits add.
    const PIECE: usize = 8 << 20;
    let (mut edit, mut note, mut too_large) = (Edit::default(), Vec::new(), BatchBuilder::default());
    let mut out = BatchBuilder::with_capacity(batch.bodies.data().len());
    for event in batch.events() {
        edit.note.clear();
        edit.body.clear();
        edit.replaces = false;
        change(&event, &mut edit);
        let body = if edit.replaces { &edit.body } else { event.body };
        note.clear();
        Attributes(event.note).pack_changed(&edit.note, &mut note);
        match body.len() + note.len() <= MAX_EVENT_SIZE {
            true => out.push(body, &note),
            false => too_large.push_event(&event),
        }
        if out.size() > PIECE {
            outcome.passed.push(std::mem::take(&mut out).finish(batch.shared.clone()));
        }
    }
    if !too_large.is_empty() {
        outcome.failed.push((too_large.finish(batch.shared.clone()), "it would grow past 24 MiB".into()));
    }
    outcome.passed.push(out.finish(batch.shared));
}
