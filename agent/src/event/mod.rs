//! Events, and the batches and frames in which they travel.
//!
//! A batch states its category, time and headers once and notes only what differs for single
//! events, so the usual batch is the buffer that a source read, with nothing per event.

mod attribute;
mod bodies;
mod codec;
mod frame;
pub mod json;
pub mod packing;
pub mod time;

use std::sync::Arc;

use bytes::Bytes;

pub use attribute::{Attribute, Attributes};
pub use bodies::{Bodies, BodiesBuilder};
pub use codec::Codec;
pub use frame::{Frame, MAX_FRAME_SIZE};
use packing::{put_bytes, put_number, take_bytes, take_number};

/// The most that one event may hold, headers included. It leaves room in a frame for the rest.
pub const MAX_EVENT_SIZE: usize = 24 << 20;

/// The header that names the certificate an event arrived under. Nothing else can set it.
pub const AGENT_HEADER: &[u8] = b"agent";
/// The header that names the machine an event came from.
pub const HOST_HEADER: &[u8] = b"host";

/// On each piece of an over-long event but the last.
pub const PARTIAL: Attribute = Attribute::Header(b"partial", b"true");
/// The values of the `severity` header, by syslog's numbers.
pub const SEVERITIES: [&str; 8] = ["emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"];

/// The category of events that nobody gave one.
pub const DEFAULT_CATEGORY: &str = "default";

/// Nanoseconds since 1970, UTC.
pub type Nanos = i64;

pub const SECOND: Nanos = 1_000_000_000;
pub const MILLISECOND: Nanos = SECOND / 1000;

pub fn now() -> Nanos {
    #[cfg(test)]
    if let Some(simulated) = crate::simulation::now() {
        return simulated;
    }
    jiff::Timestamp::now().as_nanosecond() as Nanos
}

#[inline]
pub fn is_piece(note: &[u8]) -> bool {
    !note.is_empty() && Attributes(note).any(|attribute| attribute == PARTIAL)
}

pub fn to_timestamp(time: Nanos) -> jiff::Timestamp {
    jiff::Timestamp::from_nanosecond(time.into()).expect("64 bits of nanoseconds are in range")
}

/// What holds for every event of a batch, unless the event's note says otherwise.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shared {
    pub category: Bytes,
    pub timestamp: Nanos,
    /// Packed [`Attribute`]s.
    pub headers: Bytes,
    pub agent: Option<Arc<str>>,
}

impl Shared {
    /// A copy that does not keep a frame's buffer alive.
    pub fn detached(&self) -> Shared {
        self.with([Attribute::Category(&self.category)])
    }

    pub fn with<'a>(&self, changes: impl IntoIterator<Item = Attribute<'a>>) -> Shared {
        let mut changed = self.clone();
        let (mut added, mut headers) = (Vec::new(), Vec::new());
        for change in changes {
            match change {
                Attribute::Category(name) => changed.category = Bytes::copy_from_slice(name),
                Attribute::Timestamp(time) => changed.timestamp = time,
                header => header.pack(&mut added),
            }
        }
        Attributes(&self.headers).pack_changed(&added, &mut headers);
        changed.headers = headers.into();
        changed
    }
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub shared: Shared,
    pub bodies: Bodies,
    /// For each event that differs: how many plain events precede it, then its attributes.
    notes: Bytes,
}

impl Batch {
    pub fn new(shared: Shared, bodies: Bodies) -> Batch {
        Batch { shared, bodies, notes: Bytes::new() }
    }

    /// A copy of events that all have `shared`.
    pub fn of<'a>(shared: &Shared, events: impl Iterator<Item = Event<'a>>) -> Batch {
        let mut builder = BatchBuilder::default();
        events.for_each(|event| builder.push_event(&event));
        builder.finish(shared.clone())
    }

    pub fn len(&self) -> usize {
        self.bodies.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bodies.is_empty()
    }

    pub fn size(&self) -> usize {
        let shared = self.shared.category.len() + self.shared.headers.len();
        shared + self.bodies.data().len() + self.notes.len()
    }

    /// Whether `shared` tells all there is about every event.
    pub fn is_uniform(&self) -> bool {
        self.notes.is_empty()
    }

    /// An event with no body that answers for the batch as a whole.
    pub fn common(&self) -> Event<'_> {
        Event { body: &[], shared: &self.shared, note: &[] }
    }

    /// The notes that exist, each with its event's index.
    pub fn notes(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let (mut rest, mut next) = (&self.notes[..], 0usize);
        std::iter::from_fn(move || {
            let index = next.checked_add(take_number(&mut rest)?)?;
            next = index.checked_add(1)?;
            Some((index, take_bytes(&mut rest)?))
        })
    }

    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let mut notes = self.notes().peekable();
        self.bodies.iter().enumerate().map(move |(index, body)| {
            let note = notes.next_if(|(at, _)| *at == index).map_or(&[][..], |(_, note)| note);
            Event { body, shared: &self.shared, note }
        })
    }

    /// Forgets the shared headers that every event replaces.
    pub fn drop_unused_headers(&mut self) {
        let is_used = |attribute: &Attribute| match attribute {
            Attribute::Header(name, _) => self.events().any(|event| Attributes(event.note).header(name).is_none()),
            _ => true,
        };
        if !self.is_uniform() {
            self.shared.headers = Attribute::packed(Attributes(&self.shared.headers).filter(is_used)).into();
        }
    }

    /// The events that `keep` accepts, in order.
    pub fn select(&self, mut keep: impl FnMut(&Event) -> bool) -> Batch {
        Batch::of(&self.shared, self.events().filter(|event| keep(event)))
    }
}

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub body: &'a [u8],
    pub shared: &'a Shared,
    /// Packed [`Attribute`]s that override `shared`.
    pub note: &'a [u8],
}

impl<'a> Event<'a> {
    pub fn category(&self) -> &'a [u8] {
        Attributes(self.note).category().unwrap_or(&self.shared.category)
    }

    pub fn has_category(&self) -> bool {
        self.category() != DEFAULT_CATEGORY.as_bytes()
    }

    /// A quick way to know that two events differ only in their bodies. It may say no when they do.
    #[inline]
    pub fn is_labelled_like(&self, other: &Event) -> bool {
        // With AVX-512, `memcmp` takes hundreds of cycles over an empty slice that points nowhere.
        let same_note = || if self.note.is_empty() { other.note.is_empty() } else { self.note == other.note };
        std::ptr::eq(self.shared, other.shared) && same_note()
    }

    pub fn timestamp(&self) -> Nanos {
        Attributes(self.note).timestamp().unwrap_or(self.shared.timestamp)
    }

    pub fn header(&self, name: &[u8]) -> Option<&'a [u8]> {
        if name == AGENT_HEADER {
            return self.shared.agent.as_deref().map(str::as_bytes);
        }
        let noted = Attributes(self.note).header(name);
        noted.or_else(|| Attributes(&self.shared.headers).header(name)).flatten()
    }

    /// Replaces the contents of `headers`, so that a loop over events allocates once.
    pub fn collect_headers(&self, headers: &mut Vec<(&'a [u8], &'a [u8])>) {
        headers.clear();
        for attribute in Attributes(&self.shared.headers).chain(Attributes(self.note)) {
            if let Attribute::Header(name, _) | Attribute::NoHeader(name) = attribute {
                headers.retain(|(other, _)| *other != name);
            }
            if let Attribute::Header(name, value) = attribute
                && name != AGENT_HEADER
            {
                headers.push((name, value));
            }
        }
        headers.extend(self.header(AGENT_HEADER).map(|agent| (AGENT_HEADER, agent)));
    }

    pub fn size(&self) -> usize {
        self.body.len() + self.note.len()
    }
}

#[derive(Default)]
pub struct BatchBuilder {
    bodies: BodiesBuilder,
    notes: Vec<u8>,
    /// The index after the last event that has a note.
    noted: usize,
}

impl BatchBuilder {
    pub fn with_capacity(bytes: usize) -> BatchBuilder {
        BatchBuilder { bodies: BodiesBuilder::with_capacity(bytes), ..Default::default() }
    }

    /// Adds an event; `note` is packed [`Attribute`]s, usually none.
    #[inline]
    pub fn push(&mut self, body: &[u8], note: &[u8]) {
        if !note.is_empty() {
            put_number(&mut self.notes, self.bodies.len() - self.noted);
            put_bytes(&mut self.notes, note);
            self.noted = self.bodies.len() + 1;
        }
        self.bodies.push(body);
    }

    /// Adds an event from a batch that shares what this one will.
    #[inline]
    pub fn push_event(&mut self, event: &Event) {
        self.push(event.body, event.note);
    }

    pub fn is_empty(&self) -> bool {
        self.bodies.is_empty()
    }

    pub fn size(&self) -> usize {
        self.bodies.size() + self.notes.len()
    }

    pub fn finish(self, shared: Shared) -> Batch {
        Batch { shared, bodies: self.bodies.finish(), notes: self.notes.into() }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn batch(category: &str, bodies: &[&str]) -> Batch {
        let mut builder = BatchBuilder::default();
        bodies.iter().for_each(|body| builder.push(body.as_bytes(), &[]));
        builder.finish(Shared::default().with([Attribute::Category(category.as_bytes())]))
    }

    pub fn texts<'a>(batches: impl IntoIterator<Item = &'a Batch>) -> Vec<String> {
        let bodies = batches.into_iter().flat_map(|batch| batch.bodies.iter());
        bodies.map(|body| String::from_utf8_lossy(body).into_owned()).collect()
    }

    #[test]
    fn a_note_overrides_only_its_own_event() {
        let shared = Shared::default().with([Attribute::Category(b"web"), Attribute::Header(b"zone", b"a")]);
        let note = Attribute::packed([Attribute::Category(b"db"), Attribute::NoHeader(b"zone")]);
        let mut builder = BatchBuilder::default();
        builder.push(b"1", &[]);
        builder.push(b"2", &note);
        builder.push(b"3", &[]);
        let batch = builder.finish(shared);
        let seen: Vec<_> = batch.events().map(|e| (e.category(), e.header(b"zone"))).collect();
        let plain = (&b"web"[..], Some(&b"a"[..]));
        assert_eq!(seen, [plain, (&b"db"[..], None), plain]);
    }

    #[test]
    fn a_sender_cannot_set_the_agent_header() {
        let mut forged = batch("web", &["x"]);
        forged.shared = forged.shared.with([Attribute::Header(AGENT_HEADER, b"forged")]);
        assert_eq!(forged.common().header(AGENT_HEADER), None);
        forged.shared.agent = Some("web-1".into());
        let mut headers = Vec::new();
        forged.common().collect_headers(&mut headers);
        assert_eq!(headers, [(AGENT_HEADER, &b"web-1"[..])]);
    }
}
