//! Flume's protocol: Avro RPC as Netty frames it. Readers return `None` on anything malformed.
//!
//! A message is a serial number, a count of buffers, and each buffer after its length, all in
//! 4-byte big-endian integers. The buffers together hold Avro's binary encoding.

use std::borrow::Cow;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use md5::{Digest, Md5};

use super::{Framed, put_sized};
use crate::event::packing::{put_number, take_array, take_signed};
use crate::event::{Event, MILLISECOND};

const PROTOCOL: &str = concat!(
    r#"{"protocol":"AvroSourceProtocol","namespace":"org.apache.flume.source.avro","types":["#,
    r#"{"type":"enum","name":"Status","symbols":["OK","FAILED","UNKNOWN"]},"#,
    r#"{"type":"record","name":"AvroFlumeEvent","fields":["#,
    r#"{"name":"headers","type":{"type":"map","values":"string"}},{"name":"body","type":"bytes"}]}],"messages":{"#,
    r#""append":{"request":[{"name":"event","type":"AvroFlumeEvent"}],"response":"Status"},"#,
    r#""appendBatch":{"request":[{"name":"events","type":{"type":"array","items":"AvroFlumeEvent"}}],"response":"Status"}}}"#
);
static HASH: LazyLock<[u8; 16]> = LazyLock::new(|| Md5::digest(PROTOCOL).into());

/// The headers in which Flume's own parts look for an event's category and its milliseconds.
pub const CATEGORY_HEADER: &[u8] = b"category";
pub const TIME_HEADER: &[u8] = b"timestamp";

pub type Serial = [u8; 4];

pub fn frame(input: &[u8]) -> Result<Framed<(Serial, Cow<'_, [u8]>)>> {
    const MAX_BUFFERS: u32 = 1 << 16;
    let mut rest = input;
    let (Some(serial), Some(count)) = (take_array::<4>(&mut rest), take_array(&mut rest).map(u32::from_be_bytes))
    else {
        return Ok(Framed::Needs(8));
    };
    ensure!(count <= MAX_BUFFERS, "it does not speak Avro RPC; are `tls` and `compression` alike on both sides?");
    let mut buffers = Vec::new();
    for _ in 0..count {
        let at = input.len() - rest.len() + 4;
        let Some(length) = take_array(&mut rest).map(|length| u32::from_be_bytes(length) as usize) else {
            return Ok(Framed::Needs(at));
        };
        let Some(buffer) = rest.split_off(..length) else { return Ok(Framed::Needs(at + length)) };
        buffers.push(buffer);
    }
    let message = if let [only] = buffers[..] { Cow::Borrowed(only) } else { buffers.concat().into() };
    Ok(Framed::Whole((serial, message), input.len() - rest.len()))
}

pub fn put_frame(serial: Serial, out: &mut Vec<u8>, message: impl FnOnce(&mut Vec<u8>)) {
    out.extend(serial.into_iter().chain(1u32.to_be_bytes()));
    put_sized(out, message);
}

#[inline]
pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_signed(input)?.try_into().ok()?;
    input.split_off(..length)
}

fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    put_number(out, 2 * bytes.len());
    out.extend_from_slice(bytes);
}

/// An array or a map: blocks of items, where a negative count is followed by the block's size.
#[inline]
pub fn take_items<'a>(input: &mut &'a [u8], mut item: impl FnMut(&mut &'a [u8]) -> Option<()>) -> Option<()> {
    while let count = take_signed(input)?
        && count != 0
    {
        if count < 0 {
            take_signed(input)?;
        }
        (0..count.unsigned_abs()).try_for_each(|_| item(input))?;
    }
    Some(())
}

pub fn skip_map(input: &mut &[u8]) -> Option<()> {
    take_items(input, |input| take_bytes(input).and(take_bytes(input)).map(drop))
}

fn skip_optional(input: &mut &[u8], value: impl FnOnce(&mut &[u8]) -> Option<()>) -> Option<()> {
    if take_signed(input)? == 0 { Some(()) } else { value(input) }
}

/// Shows each header, and returns the body.
#[inline]
pub fn take_event<'a>(input: &mut &'a [u8], mut header: impl FnMut(&'a [u8], &'a [u8])) -> Option<&'a [u8]> {
    take_items(input, |input| take_bytes(input).zip(take_bytes(input)).map(|(name, value)| header(name, value)))?;
    take_bytes(input)
}

/// Reads a client's handshake and answers it. Flume's protocol has never changed, so the
/// client's own text is not asked for, and its first call is carried out.
pub fn answer_handshake(input: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    take_array::<16>(input)?;
    skip_optional(input, |input| take_bytes(input).map(drop))?;
    let guess = take_array::<16>(input)?;
    skip_optional(input, skip_map)?;
    if guess == *HASH {
        out.extend_from_slice(&[0; 4]);
    } else {
        out.extend_from_slice(&[2, 2]);
        put_bytes(PROTOCOL.as_bytes(), out);
        out.extend([2].into_iter().chain(*HASH).chain([0]));
    }
    Some(())
}

pub fn put_status(stored: bool, out: &mut Vec<u8>) {
    out.extend_from_slice(&[0, 0, if stored { 0 } else { 2 }]);
}

/// With the protocol's text, so that no server has to ask for it.
pub fn put_handshake(out: &mut Vec<u8>) {
    out.extend(HASH.iter().chain(&[2]));
    put_bytes(PROTOCOL.as_bytes(), out);
    out.extend(HASH.iter().chain(&[0]));
}

pub fn take_handshake(input: &mut &[u8]) -> Option<()> {
    const NONE: i64 = 2;
    take_signed(input).filter(|matched| *matched != NONE)?;
    skip_optional(input, |input| take_bytes(input).map(drop))?;
    skip_optional(input, |input| take_array::<16>(input).map(drop))?;
    skip_optional(input, skip_map)
}

/// A call of `appendBatch`. The category and the time travel as headers, unless those are taken.
pub fn put_batch(events: &[Event], out: &mut Vec<u8>) {
    out.push(0);
    put_bytes(b"appendBatch", out);
    put_number(out, 2 * events.len());
    let (mut headers, mut map, mut last) = (Vec::new(), Vec::new(), None::<&Event>);
    for event in events {
        if !last.replace(event).is_some_and(|last| last.is_labelled_like(event)) {
            event.collect_headers(&mut headers);
            let time = event.timestamp().div_euclid(MILLISECOND).to_string();
            let category = Some((CATEGORY_HEADER, event.category())).filter(|_| event.has_category());
            let added = category.into_iter().chain([(TIME_HEADER, time.as_bytes())]);
            let all = headers.iter().copied().chain(added.filter(|(name, _)| event.header(name).is_none()));
            map.clear();
            put_number(&mut map, 2 * all.clone().count());
            all.flat_map(<[_; 2]>::from).for_each(|text| put_bytes(text, &mut map));
            map.push(0);
        }
        out.extend_from_slice(&map);
        put_bytes(event.body, out);
    }
    out.push(0);
}

/// What the server said, unless it was `OK`.
pub fn take_complaint<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    skip_map(input)?;
    Some(match (*input.split_off_first()?, take_signed(input)?) {
        (0, 0) => None,
        (0, _) => Some(b"FAILED, so its channel is full, or its transactionCapacity is below `batch_size`"),
        _ => Some(take_bytes(input)?),
    })
}
