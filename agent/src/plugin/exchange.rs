//! Batches into a plugin, and its answers back. Nothing that it returns is trusted.

use anyhow::{Context, Result, ensure};
use edge_agent_wasm_host::{BatchView, BodiesView, Change, ChangeKind, ChangesView, Instance, Output};

use crate::event::{Attribute, Attributes, Batch, BatchBuilder, Bodies, MAX_EVENT_SIZE};

const MALFORMED: &str = "it returned a malformed result";

#[derive(Default)]
pub struct Filtered {
    pub passed: Batch,
    /// The events that it reported an error for.
    pub failed: Vec<(Batch, String)>,
}

/// With `keep_failed`, the events that it fails on also stay in their places among the others.
pub fn process(instance: &mut Instance, batch: &Batch, keep_failed: bool) -> Result<Filtered> {
    match with_view(batch, |view| instance.process(view))? {
        None => Ok(Filtered { passed: batch.clone(), failed: Vec::new() }),
        Some(output) => accept(batch, output, keep_failed).context(MALFORMED),
    }
}

pub fn assign(instance: &mut Instance, batch: &Batch, buckets: u32) -> Result<Vec<u32>> {
    let assigned = with_view(batch, |view| instance.assign(view, buckets))?;
    ensure!(assigned.len() == batch.len(), "{MALFORMED}: {} buckets for {} events", assigned.len(), batch.len());
    ensure!(
        assigned.iter().all(|bucket| *bucket <= buckets),
        "{MALFORMED}: a bucket past the last, which is {buckets}"
    );
    Ok(assigned)
}

fn with_view<T>(batch: &Batch, call: impl FnOnce(BatchView) -> T) -> T {
    let mut ends = Vec::with_capacity(batch.len());
    ends.extend(batch.bodies.ends().map(|end| end as u32));
    let (mut entries, mut text) = (Vec::new(), Vec::new());
    for (index, note) in batch.notes().take_while(|(index, _)| *index < batch.len()) {
        for attribute in Attributes(note) {
            let (kind, name, value): (_, &[u8], &[u8]) = match attribute {
                Attribute::Category(category) => (ChangeKind::Category, &[], category),
                Attribute::Timestamp(time) => (ChangeKind::Timestamp, &[], &time.to_le_bytes()),
                Attribute::Header(crate::event::AGENT_HEADER, _) | Attribute::NoHeader(crate::event::AGENT_HEADER) => {
                    continue;
                }
                Attribute::Header(name, value) => (ChangeKind::Header, name, value),
                Attribute::NoHeader(name) => (ChangeKind::NoHeader, name, &[]),
            };
            entries.push(Change {
                event: index as u32,
                kind,
                name_size: name.len() as u32,
                value_size: value.len() as u32,
            });
            text.extend_from_slice(name);
            text.extend_from_slice(value);
        }
    }
    let (lossy, mut headers) = (|bytes| String::from_utf8_lossy(bytes).into_owned(), Vec::new());
    batch.common().collect_headers(&mut headers);
    call(BatchView {
        bodies: BodiesView { data: batch.bodies.data(), ends: &ends },
        category: &lossy(&batch.shared.category),
        timestamp: batch.shared.timestamp,
        headers: &Vec::from_iter(headers.into_iter().map(|(name, value)| (lossy(name), lossy(value)))),
        changes: (!entries.is_empty()).then_some(ChangesView { entries: &entries, text: &text }),
    })
}

fn accept(input: &Batch, output: Output, keep_failed: bool) -> Result<Filtered> {
    let Output { bodies, origins, changes, failures } = output;
    let known = |index: Option<&u32>| index.is_none_or(|index| (*index as usize) < input.len());
    let bodies = Bodies::from_parts(bodies.data.into(), &bodies.ends).context("`ends` does not fit `data`")?;
    ensure!(
        origins.len() == bodies.len() && origins.is_sorted() && known(origins.last()),
        "`origins` does not fit the events"
    );
    ensure!(
        failures.is_sorted_by(|a, b| a.event < b.event) && known(failures.last().map(|failure| &failure.event)),
        "`failures` does not fit the events"
    );
    ensure!(
        failures.iter().all(|failure| origins.binary_search(&failure.event).is_err()),
        "an event both failed and passed"
    );

    let (mut events, mut failed) = (input.events().zip(0..), Vec::new());
    for alike in failures.chunk_by(|a, b| a.reason == b.reason) {
        let picked = alike.iter().filter_map(|failure| events.find(|(_, index)| *index == failure.event));
        failed.push((Batch::of(&input.shared, picked.map(|(event, _)| event)), alike[0].reason.clone()));
    }
    let kept = failures.iter().zip(failed.iter().flat_map(|(batch, _)| batch.events())).filter(|_| keep_failed);
    let mut kept = kept.peekable();
    if kept.peek().is_none()
        && input.is_uniform()
        && changes.entries.is_empty()
        && bodies.data().len() <= MAX_EVENT_SIZE
    {
        drop(kept);
        return Ok(Filtered { passed: Batch::new(input.shared.clone(), bodies), failed });
    }

    let (mut notes, mut entries, mut text) =
        (input.notes().peekable(), changes.entries.iter().peekable(), &changes.text[..]);
    let (mut builder, mut changed, mut note) =
        (BatchBuilder::with_capacity(bodies.data().len()), Vec::new(), Vec::new());
    for ((body, origin), index) in bodies.iter().zip(origins).zip(0..) {
        while let Some((_, event)) = kept.next_if(|(failure, _)| failure.event < origin) {
            builder.push_event(&event);
        }
        while notes.next_if(|(at, _)| *at < origin as usize).is_some() {}
        changed.clear();
        while let Some(change) = entries.next_if(|change| change.event == index) {
            attribute(change, &mut text).context("a change does not fit `text`")?.pack(&mut changed);
        }
        let earlier = notes.peek().filter(|(at, _)| *at == origin as usize).map_or(&[][..], |(_, note)| note);
        note.clear();
        crate::event::Attributes(earlier).pack_changed(&changed, &mut note);
        ensure!(body.len() + note.len() <= MAX_EVENT_SIZE, "an event is larger than 24 MiB");
        ensure!(builder.size() <= 4 * MAX_EVENT_SIZE, "its events and their headers come to over 96 MiB");
        builder.push(body, &note);
    }
    kept.for_each(|(_, event)| builder.push_event(&event));
    ensure!(entries.next().is_none(), "`changes` is not sorted by event, or names one that is not there");
    Ok(Filtered { passed: builder.finish(input.shared.clone()), failed })
}

fn attribute<'a>(change: &Change, text: &mut &'a [u8]) -> Option<Attribute<'a>> {
    let (name, value) = (text.split_off(..change.name_size as usize)?, text.split_off(..change.value_size as usize)?);
    Some(match change.kind {
        ChangeKind::Category => Attribute::Category(value),
        ChangeKind::Timestamp => Attribute::Timestamp(i64::from_le_bytes(value.try_into().ok()?)),
        ChangeKind::Header => Attribute::Header(name, value),
        ChangeKind::NoHeader => Attribute::NoHeader(name),
    })
}
