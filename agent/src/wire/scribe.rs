//! Scribe's protocol: Thrift's binary encoding, each message after its 4-byte big-endian length.
//! Readers return `None` on anything malformed.

use anyhow::{Result, ensure};

use super::Framed;
use crate::event::Event;
use crate::event::packing::take_array;

const CALL: u8 = 1;
pub const REPLY: u8 = 2;
const EXCEPTION: u8 = 3;

pub const OK: i32 = 0;
pub const TRY_LATER: i32 = 1;

const STOP: u8 = 0;
const I32: u8 = 8;
const I64: u8 = 10;
const STRING: u8 = 11;
const STRUCT: u8 = 12;
const MAP: u8 = 13;
const SET: u8 = 14;
const LIST: u8 = 15;

pub fn frame(input: &[u8]) -> Result<Framed<&[u8]>> {
    let Some((length, rest)) = input.split_first_chunk() else { return Ok(Framed::Needs(4)) };
    ensure!(length[0] < 0x80, "it speaks Thrift without frames; Scribe needs TFramedTransport");
    let length = u32::from_be_bytes(*length) as usize;
    Ok(rest.get(..length).map_or(Framed::Needs(4 + length), |message| Framed::Whole(message, 4 + length)))
}

pub struct Message<'a> {
    pub name: &'a [u8],
    pub kind: u8,
    id: [u8; 4],
    /// A struct that is known to be well formed.
    fields: &'a [u8],
}

impl<'a> Message<'a> {
    /// Takes the strict header and the older one.
    pub fn parse(mut input: &'a [u8]) -> Option<Message<'a>> {
        let (name, kind) = match *input {
            [0x80, 1, _, kind, ref rest @ ..] => {
                input = rest;
                (take_string(&mut input)?, kind)
            }
            _ => (take_string(&mut input)?, *input.split_off_first()?),
        };
        let message = Message { name, kind, id: take_array(&mut input)?, fields: input };
        skip(&mut input, STRUCT, 0).map(|()| message)
    }

    /// What begins with the value of a field.
    fn field(&self, id: i16, kind: u8) -> Option<&'a [u8]> {
        let mut input = self.fields;
        loop {
            let found = take_field(&mut input)??;
            if found == (id, kind) {
                return Some(input);
            }
            skip(&mut input, found.1, 0)?;
        }
    }

    pub fn string(&self, id: i16) -> Option<&'a [u8]> {
        take_string(&mut self.field(id, STRING)?)
    }

    pub fn result_code(&self) -> Option<i32> {
        take_array(&mut self.field(0, I32)?).map(i32::from_be_bytes)
    }

    /// The categories and messages of a `Log` call.
    pub fn entries(&self) -> Option<impl Iterator<Item = (&'a [u8], &'a [u8])>> {
        let mut input = self.field(1, LIST)?;
        let (kind, count) = (*input.split_off_first()?, take_count(&mut input)?);
        (kind == STRUCT || count == 0).then(|| (0..count).map_while(move |_| take_entry(&mut input)))
    }

    /// Scribe always answers with the older header, which every client reads.
    pub fn reply(&self, result: Value, out: &mut Vec<u8>) {
        put_message(self.name, REPLY, self.id, out, |out| result.put(0, out));
    }

    pub fn reply_unknown(&self, out: &mut Vec<u8>) {
        const UNKNOWN_METHOD: i32 = 1;
        put_message(self.name, EXCEPTION, self.id, out, |out| {
            Value::Text(b"no such method").put(1, out);
            Value::I32(UNKNOWN_METHOD).put(2, out);
        });
    }
}

fn take_count(input: &mut &[u8]) -> Option<usize> {
    i32::from_be_bytes(take_array(input)?).try_into().ok()
}

fn take_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_count(input)?;
    input.split_off(..length)
}

/// A field's id and type; `Some(None)` at the struct's end.
fn take_field(input: &mut &[u8]) -> Option<Option<(i16, u8)>> {
    match *input.split_off_first()? {
        STOP => Some(None),
        kind => Some(Some((i16::from_be_bytes(take_array(input)?), kind))),
    }
}

fn take_entry<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let mut entry = (&[][..], &[][..]);
    while let Some(field) = take_field(input)? {
        match field {
            (1, STRING) => entry.0 = take_string(input)?,
            (2, STRING) => entry.1 = take_string(input)?,
            (_, kind) => skip(input, kind, 0)?,
        }
    }
    Some(entry)
}

/// Every value takes at least a byte, so a false count runs out of input.
fn skip(input: &mut &[u8], kind: u8, depth: usize) -> Option<()> {
    const MAX_DEPTH: usize = 16;
    let size = match kind {
        _ if depth > MAX_DEPTH => return None,
        2 | 3 => 1,
        6 => 2,
        I32 => 4,
        4 | I64 => 8,
        STRING => take_count(input)?,
        STRUCT => {
            while let Some((_, kind)) = take_field(input)? {
                skip(input, kind, depth + 1)?;
            }
            0
        }
        MAP | SET | LIST => {
            let kinds = input.split_off(..if kind == MAP { 2 } else { 1 })?;
            for _ in 0..take_count(input)? {
                kinds.iter().try_for_each(|kind| skip(input, *kind, depth + 1))?;
            }
            0
        }
        _ => return None,
    };
    input.split_off(..size).map(drop)
}

pub enum Value<'a> {
    Void,
    I32(i32),
    I64(i64),
    Text(&'a [u8]),
    Counters(&'a [(Vec<u8>, u64)]),
    NoOptions,
}

impl Value<'_> {
    fn put(self, id: u8, out: &mut Vec<u8>) {
        match self {
            Value::Void => {}
            Value::I32(number) => out.extend([I32, 0, id].into_iter().chain(number.to_be_bytes())),
            Value::I64(number) => out.extend([I64, 0, id].into_iter().chain(number.to_be_bytes())),
            Value::Text(text) => {
                out.extend_from_slice(&[STRING, 0, id]);
                put_string(text, out);
            }
            Value::Counters(counters) => {
                out.extend([MAP, 0, id, STRING, I64].into_iter().chain((counters.len() as u32).to_be_bytes()));
                for (name, count) in counters {
                    put_string(name, out);
                    out.extend_from_slice(&count.to_be_bytes());
                }
            }
            Value::NoOptions => out.extend_from_slice(&[MAP, 0, id, STRING, STRING, 0, 0, 0, 0]),
        }
    }
}

fn put_string(text: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(text.len() as u32).to_be_bytes());
    out.extend_from_slice(text);
}

fn put_message(name: &[u8], kind: u8, id: [u8; 4], out: &mut Vec<u8>, fields: impl FnOnce(&mut Vec<u8>)) {
    super::put_sized(out, |out| {
        put_string(name, out);
        out.push(kind);
        out.extend_from_slice(&id);
        fields(out);
        out.push(STOP);
    });
}

pub fn put_log(events: &[Event], out: &mut Vec<u8>) {
    put_message(b"Log", CALL, [0; 4], out, |out| {
        out.extend([LIST, 0, 1, STRUCT].into_iter().chain((events.len() as u32).to_be_bytes()));
        for event in events {
            Value::Text(event.category()).put(1, out);
            Value::Text(event.body).put(2, out);
            out.push(STOP);
        }
    });
}
