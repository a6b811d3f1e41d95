use std::borrow::Cow;

use crate::glue::types::{Batch, Change, ChangeKind};

/// One event, borrowed from its batch.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    body: &'a [u8],
    batch: &'a Batch,
    changes: &'a [Change],
    /// The names and values of `changes`, and of later events'.
    text: &'a [u8],
}

#[inline]
pub(crate) fn events(batch: &Batch) -> impl Iterator<Item = Event<'_>> {
    let mut start = 0;
    let (mut entries, mut text) = batch.changes.as_ref().map_or((&[][..], &[][..]), |it| (&it.entries, &it.text));
    batch.bodies.ends.iter().zip(0..).map(move |(end, index)| {
        let body = &batch.bodies.data[std::mem::replace(&mut start, *end as usize + 1)..*end as usize];
        let (changes, later) = entries.split_at(entries.iter().take_while(|change| change.event == index).count());
        let event = Event { body, batch, changes, text };
        let used: u32 = changes.iter().map(|change| change.name_size + change.value_size).sum();
        (entries, text) = (later, &text[used as usize..]);
        event
    })
}

/// Each change with its name and value.
pub(crate) fn spell<'a>(
    changes: &'a [Change],
    mut text: &'a [u8],
) -> impl Iterator<Item = (&'a Change, &'a [u8], &'a [u8])> {
    changes.iter().map(move |change| {
        let (name, rest) = text.split_at(change.name_size as usize);
        let (value, rest) = rest.split_at(change.value_size as usize);
        text = rest;
        (change, name, value)
    })
}

impl<'a> Event<'a> {
    /// The bytes as they were read, which need not be UTF-8.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    /// The body as text, with U+FFFD for what is not UTF-8.
    pub fn text(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.body)
    }

    pub fn category(&self) -> Cow<'a, str> {
        self.last(ChangeKind::Category).map_or(Cow::Borrowed(&self.batch.category), String::from_utf8_lossy)
    }

    /// Nanoseconds since 1970.
    pub fn timestamp(&self) -> i64 {
        let own = self.last(ChangeKind::Timestamp).and_then(|bytes| bytes.try_into().ok());
        own.map_or(self.batch.timestamp, i64::from_le_bytes)
    }

    pub fn header(&self, wanted: &str) -> Option<Cow<'a, str>> {
        self.headers().filter(|(name, _)| name == wanted).map(|(_, value)| value).last()
    }

    pub fn headers(&self) -> impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)> + use<'a> {
        let is_header = |change: &Change| matches!(change.kind, ChangeKind::Header | ChangeKind::NoHeader);
        let (changes, text) = (self.changes, self.text);
        let own = move || spell(changes, text).filter(move |(change, ..)| is_header(change));
        let shared =
            self.batch.headers.iter().filter(move |(name, _)| own().all(|(_, other, _)| other != name.as_bytes()));
        let latest = own().enumerate().filter(move |(at, (change, name, _))| {
            change.kind == ChangeKind::Header && own().skip(at + 1).all(|(_, other, _)| other != *name)
        });
        let latest =
            latest.map(|(_, (_, name, value))| (String::from_utf8_lossy(name), String::from_utf8_lossy(value)));
        shared.map(|(name, value)| (name.into(), value.into())).chain(latest)
    }

    fn last(&self, kind: ChangeKind) -> Option<&'a [u8]> {
        spell(self.changes, self.text).filter(|(change, ..)| change.kind == kind).map(|(.., value)| value).last()
    }
}
