//! Protocol Buffers' wire format, read and written in place.

use anyhow::{Result, bail};

use crate::event::packing::{put_bytes, take_array, take_varint};

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Shows each field of a message, with its number.
pub fn each<'a>(mut message: &'a [u8], mut visit: impl FnMut(u64, Field<'a>) -> Result<()>) -> Result<()> {
    while !message.is_empty() {
        let Some((number, field)) = take(&mut message) else { bail!("it is not OTLP in Protocol Buffers") };
        visit(number, field)?;
    }
    Ok(())
}

/// Shows the fields of one number that hold bytes or messages.
pub fn each_of<'a>(message: &'a [u8], wanted: u64, mut visit: impl FnMut(&'a [u8]) -> Result<()>) -> Result<()> {
    each(message, |number, field| match field {
        Field::Bytes(bytes) if number == wanted => visit(bytes),
        _ => Ok(()),
    })
}

#[inline(always)]
fn take<'a>(input: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let key = take_varint(input)?;
    let field = match key & 7 {
        0 => Field::Number(take_varint(input)?),
        1 => Field::Number(u64::from_le_bytes(take_array(input)?)),
        2 => {
            let length = take_varint(input)?.try_into().ok()?;
            Field::Bytes(input.split_off(..length)?)
        }
        5 => Field::Number(u32::from_le_bytes(take_array(input)?).into()),
        _ => return None,
    };
    Some((key >> 3, field))
}

// Every field that is written has a number below 16, so its key is one byte.

pub fn put_varint(number: u8, value: u64, out: &mut Vec<u8>) {
    out.push(number << 3);
    crate::event::packing::put_number(out, value as usize);
}

pub fn put_fixed(number: u8, value: u64, out: &mut Vec<u8>) {
    out.push(number << 3 | 1);
    out.extend_from_slice(&value.to_le_bytes());
}

pub fn put_field(number: u8, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(number << 3 | 2);
    put_bytes(out, bytes);
}

/// The length is padded to four bytes, so that it can be filled in afterwards.
#[inline]
pub fn put_message<T>(number: u8, out: &mut Vec<u8>, fields: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend_from_slice(&[number << 3 | 2, 0, 0, 0, 0]);
    let start = out.len();
    let result = fields(out);
    let length = out.len() - start;
    out[start - 4..start].copy_from_slice(&[0, 7, 14, 21].map(|shift| (length >> shift) as u8 | 0x80));
    out[start - 1] &= 0x7f;
    result
}
