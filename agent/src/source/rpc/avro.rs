//! `avro`: what Flume's Avro sinks and RPC clients send to.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Listener;
use super::conversation::{self, Dialect, Turn};
use crate::event::{Attribute, MILLISECOND};
use crate::source::{Prepared, Site};
use crate::wire::deflate::Deflate;
use crate::wire::{Framed, avro};

super::settings! {
    /// As the clients have it. With `tls`, Flume 1.10 and later need `deflate_outside_tls`.
    #[serde(default)]
    pub compression: Deflate,
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let takes_category = !site.has_category;
        Listener { deflate: self.compression, ..self.listener() }.prepare(site, move |connection, service| {
            conversation::serve(Flume { takes_category, greeted: false }, connection, service)
        })
    }
}

#[derive(Default)]
pub(super) struct Flume {
    /// The `category` header is the category.
    pub(super) takes_category: bool,
    pub(super) greeted: bool,
}

const MALFORMED: &str = "it sent something other than Flume's Avro protocol";

impl Flume {
    fn append(&self, input: &[u8], is_batch: bool, turn: &mut Turn) -> Result<()> {
        // All of it is checked first, so that nothing is kept of a call that is malformed.
        each_event(input, is_batch, |input| avro::take_event(input, |_, _| {}).map(drop)).context(MALFORMED)?;
        if turn.busy {
            return Ok(());
        }
        let (mut note, mut outcome) = (Vec::new(), Ok(()));
        each_event(input, is_batch, |input| {
            note.clear();
            let body = avro::take_event(input, |name, value| self.note(name, value, &mut note))?;
            outcome = turn.events.push(body, &note);
            outcome.is_ok().then_some(())
        });
        outcome
    }

    fn note(&self, name: &[u8], value: &[u8], note: &mut Vec<u8>) {
        Attribute::Header(name, value).pack(note);
        if name == avro::CATEGORY_HEADER && self.takes_category && !value.is_empty() {
            Attribute::Category(value).pack(note);
        } else if name == avro::TIME_HEADER {
            let millis = str::from_utf8(value).ok().and_then(|text| text.parse::<i64>().ok());
            millis.and_then(|millis| millis.checked_mul(MILLISECOND)).inspect(|time| {
                Attribute::Timestamp(*time).pack(note);
            });
        }
    }
}

fn each_event<'a>(
    mut input: &'a [u8],
    is_batch: bool,
    mut take: impl FnMut(&mut &'a [u8]) -> Option<()>,
) -> Option<()> {
    if is_batch { avro::take_items(&mut input, take) } else { take(&mut input) }
}

impl Dialect for Flume {
    /// As long as a Flume channel waits for room.
    const PATIENCE: Option<Duration> = Some(Duration::from_secs(3));

    fn request(&mut self, input: &[u8], turn: &mut Turn) -> Result<Framed<()>> {
        avro::frame(input)?.then(|(serial, message)| {
            let (mut input, mut reply) = (&message[..], Vec::new());
            if !std::mem::replace(&mut self.greeted, true) {
                avro::answer_handshake(&mut input, &mut reply).context(MALFORMED)?;
            }
            match avro::skip_map(&mut input).and_then(|()| avro::take_bytes(&mut input)).context(MALFORMED)? {
                // A call with no name is only a handshake.
                b"" => {}
                name @ (b"append" | b"appendBatch") => {
                    self.append(input, name == b"appendBatch", turn)?;
                    avro::put_status(!turn.busy, &mut reply);
                }
                _ => bail!(MALFORMED),
            }
            avro::put_frame(serial, &mut turn.reply, |out| out.extend(reply));
            Ok(())
        })
    }
}
