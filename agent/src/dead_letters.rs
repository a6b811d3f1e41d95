//! Events that nothing could take, kept with the reason in a spool of their own.

use std::fmt;

use bytes::Bytes;

use crate::event::{Attribute, Batch, Frame};
use crate::observe::{self, metrics};
use crate::spool::{Entry, Spool};

pub const REASON_HEADER: &[u8] = b"dead.reason";
const SOURCE_HEADER: &[u8] = b"dead.source";
pub const STAGE_HEADER: &[u8] = b"dead.stage";

/// Where an event failed, which is where a replay puts it back.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// `name` is the interceptor's, and `before` a hash of the names before it, which tells whether
    /// `index` still means the same place.
    Interceptor {
        source: String,
        index: usize,
        name: String,
        before: u64,
    },
    Routing,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Stage::Interceptor { source, index, name, .. } => write!(f, "{source}, interceptor {} ({name})", index + 1),
            Stage::Routing => f.write_str("routing"),
        }
    }
}

/// Labels events with why and where they failed.
pub fn label(mut batch: Batch, stage: &Stage, reason: &str) -> Batch {
    let reason = observe::clip(reason, 1000);
    observe::warn_rarely(
        "dead letters",
        format_args!(
            "{} events became dead letters at {stage}: {reason}; see `edge-agent spool dead-letters`",
            batch.len()
        ),
    );
    let (source, place) = match stage {
        Stage::Interceptor { source, index, name, before } => (source.as_str(), format!("{index} {before} {name}")),
        Stage::Routing => ("", String::new()),
    };
    batch.shared = batch.shared.with([
        Attribute::Header(REASON_HEADER, reason.as_bytes()),
        Attribute::Header(SOURCE_HEADER, source.as_bytes()),
        Attribute::Header(STAGE_HEADER, place.as_bytes()),
    ]);
    batch
}

/// The events as they were before [`label`], with the stage and the reason.
pub fn unlabel(mut batch: Batch) -> (Batch, Stage, String) {
    let text = |name| String::from_utf8_lossy(batch.common().header(name).unwrap_or_default()).into_owned();
    let (reason, source, place) = (text(REASON_HEADER), text(SOURCE_HEADER), text(STAGE_HEADER));
    let mut words = place.splitn(3, ' ');
    let stage = match [words.next(), words.next()].map(|word| word?.parse::<u64>().ok()) {
        [Some(index), Some(before)] => {
            Stage::Interceptor { source, index: index as usize, before, name: words.collect() }
        }
        _ => Stage::Routing,
    };
    let labels = [REASON_HEADER, SOURCE_HEADER, STAGE_HEADER];
    let own = crate::event::Attributes(&batch.shared.headers)
        .filter(|header| !matches!(header, Attribute::Header(name, _) if labels.contains(name)));
    batch.shared.headers = Bytes::from(Attribute::packed(own));
    (batch, stage, reason)
}

/// Keeps events that a store cannot take. The store confirms them once this resolves.
pub async fn refuse(dead: &Spool, batches: Vec<Batch>, reason: &str) {
    let labelled = batches.into_iter().map(|batch| label(batch, &Stage::Routing, reason));
    dead.disk_room().await;
    let frames = Frame::pack_dead(labelled.collect());
    metrics::DEAD.with(&[]).add(frames.iter().map(Frame::events).sum());
    crate::delivery::receipt(dead.append(Entry { frames, ..Entry::default() })).await;
}

/// The batches of a frame. One that passed its checksum and still does not unpack came from a
/// broken sender, and holds nothing that could be kept.
pub fn unpack_or_count(frame: &Frame) -> Vec<Batch> {
    frame.unpack().unwrap_or_else(|error| count_malformed(frame, error))
}

pub fn count_malformed<T>(frame: &Frame, error: anyhow::Error) -> Vec<T> {
    let sender = frame.agent.as_deref().unwrap_or("a sender");
    observe::lose(frame.events(), "malformed_frame", format_args!("a frame from {sender} is malformed: {error:#}"));
    Vec::new()
}
