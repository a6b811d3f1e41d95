//! OpenTelemetry's log requests, to and from events.
//!
//! The category is the resource's `service.name` and the host its `host.name`. Other attributes
//! are headers, and so are the severity and the trace's ids.

pub mod json;
mod protobuf;

use std::io::Write;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::event::{Attribute, Event, HOST_HEADER};
use protobuf::{Field, each, each_of, put_field, put_fixed, put_message, put_varint};

pub const PATH: &str = "/v1/logs";
pub const PROTOBUF: &str = "application/x-protobuf";
pub const SERVICE: &[u8] = b"service.name";
const HOST: &[u8] = b"host.name";
const SEVERITY: &[u8] = b"severity";
/// Each stands for four severity numbers, from 1.
const SEVERITIES: [&str; 6] = ["trace", "debug", "info", "warn", "error", "fatal"];
/// Those that only syslog has, with the numbers of the data model's appendix.
const SYSLOG_SEVERITIES: [(&str, u64); 4] = [("notice", 10), ("crit", 18), ("alert", 19), ("emerg", 21)];
const IDS: [(u8, &[u8], usize); 2] = [(9, b"trace_id", 16), (10, b"span_id", 8)];
const MAX_DEPTH: usize = 16;

pub fn put_request(events: &[Event], out: &mut Vec<u8>) {
    let same_resource = |a: &Event, b: &Event| {
        a.is_labelled_like(b) || (a.category() == b.category() && a.header(HOST_HEADER) == b.header(HOST_HEADER))
    };
    for run in events.chunk_by(same_resource) {
        put_message(1, out, |out| {
            put_message(1, out, |out| {
                put_pair(1, SERVICE, run[0].category(), out);
                run[0].header(HOST_HEADER).inspect(|host| put_pair(1, HOST, host, out));
            });
            put_message(2, out, |out| put_records(run, out));
        });
    }
}

fn put_records(events: &[Event], out: &mut Vec<u8>) {
    let (mut headers, mut labels) = (Vec::new(), Vec::new());
    for alike in events.chunk_by(Event::is_labelled_like) {
        labels.clear();
        put_fixed(1, alike[0].timestamp().max(0) as u64, &mut labels);
        alike[0].collect_headers(&mut headers);
        headers.iter().for_each(|(name, value)| put_header(name, value, &mut labels));
        for event in alike {
            put_message(2, out, |out| {
                out.extend_from_slice(&labels);
                put_value(5, event.body, out);
            });
        }
    }
}

fn put_header(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    let id = IDS.iter().find(|(_, id, size)| *id == name && value.len() == 2 * size);
    if let Some((number, bytes)) = id.and_then(|(number, ..)| Some((*number, hex::decode(value).ok()?))) {
        put_field(number, &bytes, out);
    } else if name == SEVERITY {
        let text = String::from_utf8_lossy(value);
        let mut numbered = SEVERITIES.into_iter().zip((1..).step_by(4)).chain(SYSLOG_SEVERITIES);
        let is_it =
            |known: &str| value.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(&known.as_bytes()[..3]));
        numbered.find(|(known, _)| is_it(known)).inspect(|(_, number)| put_varint(2, *number, out));
        put_field(3, text.as_bytes(), out);
    } else if name != HOST_HEADER {
        put_pair(6, name, value, out);
    }
}

fn put_pair(number: u8, name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    put_message(number, out, |out| {
        put_field(1, String::from_utf8_lossy(name).as_bytes(), out);
        put_value(2, value, out);
    });
}

/// A string must be UTF-8, or the receiver refuses the whole request.
#[inline]
fn put_value(number: u8, value: &[u8], out: &mut Vec<u8>) {
    put_message(number, out, |out| put_field(if str::from_utf8(value).is_ok() { 1 } else { 7 }, value, out));
}

/// How many records a response says were rejected, and why.
pub fn rejected(response: &[u8]) -> Result<(u64, String)> {
    let mut found = (0, String::new());
    each_of(response, 1, |partial| {
        each(partial, |number, field| {
            match (number, field) {
                (1, Field::Number(count)) => found.0 = count,
                (2, Field::Bytes(text)) => found.1 = String::from_utf8_lossy(text).into(),
                _ => {}
            }
            Ok(())
        })
    })?;
    Ok(found)
}

/// The body of an error: `google.rpc.Status`.
pub fn status(message: &str) -> Vec<u8> {
    let mut out = Vec::new();
    put_field(2, message.as_bytes(), &mut out);
    out
}

pub fn status_message(body: &[u8]) -> Option<&[u8]> {
    let mut message = None;
    each_of(body, 2, |text| {
        message = Some(text);
        Ok(())
    })
    .ok()
    .and(message)
}

/// Shows each scope's records with the packed attributes that hold for them all.
pub fn each_scope(request: &[u8], mut visit: impl FnMut(&[u8], Records) -> Result<()>) -> Result<()> {
    each_of(request, 1, |logs| {
        let mut common = Vec::new();
        each_of(logs, 1, |resource| each_of(resource, 1, |pair| take_pair(pair, &mut common)))?;
        let of_resource = common.len();
        each_of(logs, 2, |records| {
            common.truncate(of_resource);
            each_of(records, 1, |scope| {
                each(scope, |number, field| {
                    match (number, field) {
                        (1, Field::Bytes(name)) => Attribute::Header(b"otel.scope.name", name).pack(&mut common),
                        (2, Field::Bytes(text)) => Attribute::Header(b"otel.scope.version", text).pack(&mut common),
                        (3, Field::Bytes(pair)) => take_pair(pair, &mut common)?,
                        _ => {}
                    }
                    Ok(())
                })
            })?;
            visit(&common, Records(records))
        })
    })
}

pub struct Records<'a>(&'a [u8]);

impl Records<'_> {
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Shows each one's body and packed attributes.
    pub fn each(&self, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let (mut note, mut text) = (Vec::new(), Vec::new());
        each_of(self.0, 2, |record| {
            let (mut body, mut times, mut severity) = (&[][..], [0; 2], &[][..]);
            note.clear();
            each(record, |number, field| {
                match (number, field) {
                    (1, Field::Number(time)) => times[0] = time as i64,
                    (11, Field::Number(time)) => times[1] = time as i64,
                    (2, Field::Number(rank @ 1..=24)) if severity.is_empty() => {
                        severity = SEVERITIES[(rank as usize - 1) / 4].as_bytes()
                    }
                    (3, Field::Bytes(name @ [_, ..])) => severity = name,
                    (5, Field::Bytes(value)) => body = value,
                    (6, Field::Bytes(pair)) => take_pair(pair, &mut note)?,
                    (9 | 10, Field::Bytes(id @ [_, ..])) => {
                        Attribute::Header(IDS[number as usize - 9].1, hex::encode(id).as_bytes()).pack(&mut note)
                    }
                    (12, Field::Bytes(name)) => Attribute::Header(b"event.name", name).pack(&mut note),
                    _ => {}
                }
                Ok(())
            })?;
            let time = times.into_iter().find(|time| *time > 0).map(Attribute::Timestamp);
            let severity = (!severity.is_empty()).then_some(Attribute::Header(SEVERITY, severity));
            time.into_iter().chain(severity).for_each(|attribute| attribute.pack(&mut note));
            visit(text_of(body, &mut text)?, &note)
        })
    }
}

fn split_pair(pair: &[u8]) -> Result<[&[u8]; 2]> {
    let mut parts = [&[][..]; 2];
    each(pair, |number, field| {
        if let (1 | 2, Field::Bytes(bytes)) = (number, field) {
            parts[number as usize - 1] = bytes;
        }
        Ok(())
    })?;
    Ok(parts)
}

fn take_pair(pair: &[u8], note: &mut Vec<u8>) -> Result<()> {
    let [name, value] = split_pair(pair)?;
    Attribute::Header(if name == HOST { HOST_HEADER } else { name }, text_of(value, &mut Vec::new())?).pack(note);
    Ok(())
}

fn content(value: &[u8]) -> Result<Option<(u64, Field<'_>)>> {
    let mut last = None;
    each(value, |number, field| {
        last = Some((number, field));
        Ok(())
    })?;
    Ok(last)
}

/// A string or bytes as they are, and any other value as JSON.
fn text_of<'a>(value: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    match content(value)? {
        Some((1 | 7, Field::Bytes(text))) => Ok(text),
        None => Ok(&[]),
        Some(_) => {
            scratch.clear();
            write_json(value, 0, scratch).map(|()| &scratch[..])
        }
    }
}

fn write_json(value: &[u8], depth: usize, out: &mut Vec<u8>) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "its values nest too deeply");
    let string = |text, out: &mut Vec<u8>| serde_json::to_writer(out, &String::from_utf8_lossy(text));
    match content(value)? {
        Some((1, Field::Bytes(text))) => string(text, out)?,
        Some((2, Field::Number(truth))) => write!(out, "{}", truth != 0)?,
        Some((3, Field::Number(number))) => write!(out, "{}", number as i64)?,
        Some((4, Field::Number(bits))) => serde_json::to_writer(out, &f64::from_bits(bits))?,
        Some((7, Field::Bytes(bytes))) => write!(out, "\"{}\"", BASE64_STANDARD.encode(bytes))?,
        Some((kind @ (5 | 6), Field::Bytes(items))) => {
            let ([open, close], start) = (if kind == 5 { *b"[]" } else { *b"{}" }, out.len());
            out.push(open);
            each_of(items, 1, |mut item| {
                out.extend((out.len() > start + 1).then_some(b','));
                if kind == 6 {
                    let [name, value] = split_pair(item)?;
                    string(name, out)?;
                    out.push(b':');
                    item = value;
                }
                write_json(item, depth + 1, out)
            })?;
            out.push(close);
        }
        _ => out.extend_from_slice(b"null"),
    }
    Ok(())
}
