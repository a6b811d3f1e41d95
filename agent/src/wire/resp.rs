//! Redis's protocol, which Kids speaks.

use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::Framed;

const MAX_WORDS: usize = 4096;
/// Of a command that is typed as a line.
const MAX_LINE: usize = 8 << 10;

/// Reads one command into `words`.
pub fn command<'a>(input: &'a [u8], words: &mut Vec<&'a [u8]>) -> Result<Framed<()>> {
    let more = Framed::Needs(input.len() + 1);
    words.clear();
    if input.first() != Some(&b'*') {
        let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(MAX_LINE)]) else {
            ensure!(input.len() < MAX_LINE, "too big inline request");
            return Ok(more);
        };
        words.extend(input[..end].split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()));
        return Ok(Framed::Whole((), end + 1));
    }
    let mut rest = input;
    let Some(count) = take_length(&mut rest, b'*')? else { return Ok(more) };
    ensure!(count <= MAX_WORDS, "a command has at most {MAX_WORDS} arguments");
    for _ in 0..count {
        let Some(length) = take_length(&mut rest, b'$')? else { return Ok(more) };
        let Some(word) = rest.split_off(..length + 2) else {
            return Ok(Framed::Needs(input.len() - rest.len() + length + 2));
        };
        words.push(word.strip_suffix(b"\r\n").context("a bulk is longer than it says")?);
    }
    Ok(Framed::Whole((), input.len() - rest.len()))
}

/// `None` if the line is not whole yet.
#[inline]
fn take_length(input: &mut &[u8], mark: u8) -> Result<Option<usize>> {
    const MAX_DIGITS: usize = 10;
    let Some((first, rest)) = input.split_first() else { return Ok(None) };
    ensure!(*first == mark, "expected '{}', got '{}'", char::from(mark), first.escape_ascii());
    let (digits, rest) = rest.split_at(rest.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()).count());
    match rest {
        [] | [b'\r'] => Ok(None),
        [b'\r', b'\n', rest @ ..] if !digits.is_empty() => {
            *input = rest;
            Ok(Some(digits.iter().fold(0, |number, digit| 10 * number + usize::from(digit - b'0'))))
        }
        _ => anyhow::bail!("invalid bulk length"),
    }
}

/// An integer, or the start of a bulk, an array, a map or a push, as `mark` says.
pub fn put_head(mark: char, number: usize, out: &mut Vec<u8>) {
    let _ = write!(out, "{mark}{number}\r\n");
}

pub fn put_bulks(bulks: &[&[u8]], out: &mut Vec<u8>) {
    for bulk in bulks {
        put_head('$', bulk.len(), out);
        out.extend_from_slice(bulk);
        out.extend_from_slice(b"\r\n");
    }
}

pub fn put_command(words: &[&[u8]], out: &mut Vec<u8>) {
    put_head('*', words.len(), out);
    put_bulks(words, out);
}
