//! Cuts a stream of bytes into lines.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use memchr::{memchr, memchr_iter, memrchr};
use serde::{Deserialize, Serialize};

use super::{UNTERMINATED, push_piece, push_within};
use crate::event::PARTIAL;
use crate::event::{Attribute, Batch, BatchBuilder, Bodies, Shared};
use crate::settings::text_setting;

#[derive(Clone, Copy, Debug)]
pub struct Charset(&'static Encoding);
text_setting!(Charset, "encoding", "an encoding such as \"utf-16le\"", numeric: false);

impl std::str::FromStr for Charset {
    type Err = anyhow::Error;
    fn from_str(label: &str) -> anyhow::Result<Charset> {
        let spellings = [label.to_owned(), label.replace('_', "-"), label.to_lowercase().replace("utf16", "utf-16")];
        let found = spellings.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()));
        found.map(Charset).ok_or_else(|| {
            anyhow::anyhow!(
                "unknown encoding {label:?}; write a name such as \"utf-16le\", \"gbk\", \"shift_jis\" or \"latin1\""
            )
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Beginning {
    #[default]
    Unread,
    Unmarked,
    Utf8,
    Utf16Le,
    Utf16Be,
}

/// What one stream has left over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Held {
    /// The start of a line, not yet decoded.
    fragment: Bytes,
    /// Its byte-order mark, which beats the configured encoding.
    beginning: Beginning,
    /// The last line went out without its newline, so a newline now is not an empty line.
    released: bool,
}

impl Held {
    /// For a stream that is picked up after its start, which was `head`.
    pub fn resuming(head: &[u8]) -> Held {
        Held { beginning: beginning(head, UTF_8).0, ..Held::default() }
    }

    pub fn without_fragment(self) -> Held {
        Held { beginning: self.beginning, ..Held::default() }
    }

    pub fn len(&self) -> usize {
        self.fragment.len()
    }

    pub fn is_empty(&self) -> bool {
        self.fragment.is_empty()
    }
}

fn beginning(head: &[u8], configured: &'static Encoding) -> (Beginning, usize) {
    // Without a zero byte beside it, a UTF-16 mark is more likely the start of binary junk.
    let plausible = |(encoding, _): &(_, usize)| {
        *encoding == UTF_8 || unit(configured) == 2 || head.iter().take(4).any(|byte| *byte == 0)
    };
    match Encoding::for_bom(head).filter(plausible) {
        Some((encoding, size)) if encoding == UTF_16LE => (Beginning::Utf16Le, size),
        Some((encoding, size)) if encoding == UTF_16BE => (Beginning::Utf16Be, size),
        Some((_, size)) => (Beginning::Utf8, size),
        None => (Beginning::Unmarked, 0),
    }
}

#[derive(Clone, Copy)]
pub struct Splitter {
    limit: usize,
    encoding: &'static Encoding,
}

impl Splitter {
    pub fn new(limit: usize, charset: Option<Charset>) -> Splitter {
        Splitter { limit, encoding: charset.map_or(UTF_8, |charset| charset.0) }
    }

    fn encoding(&self, held: &Held) -> &'static Encoding {
        match held.beginning {
            Beginning::Unread | Beginning::Unmarked => self.encoding,
            Beginning::Utf8 => UTF_8,
            Beginning::Utf16Le => UTF_16LE,
            Beginning::Utf16Be => UTF_16BE,
        }
    }

    /// The lines that `buffer[start..]` completes. If the bytes before `start` have room for the
    /// held fragment, it is put there, and the usual batch is then the buffer itself.
    pub fn feed(&self, held: &mut Held, mut buffer: Vec<u8>, start: usize, shared: Shared) -> Batch {
        let mut data: Bytes = match start.checked_sub(held.len()) {
            Some(from) => {
                buffer[from..start].copy_from_slice(&held.fragment);
                // Queues are measured by length, so a mostly empty buffer must not wait in one.
                let roomy = buffer.len() < buffer.capacity() / 4;
                if roomy { Bytes::copy_from_slice(&buffer[from..]) } else { Bytes::from(buffer).split_off(from) }
            }
            None => [&held.fragment[..], &buffer[start..]].concat().into(),
        };
        if held.beginning == Beginning::Unread
            && !matches!(data[..], [] | [0xef | 0xfe | 0xff] | [0xef, 0xbb] | [0xfe, 0xff] | [0xff, 0xfe] | [0xff, 0xfe, ..=9 | 11..])
        {
            let (found, size) = beginning(&data, self.encoding);
            (held.beginning, data) = (found, data.split_off(size));
        }
        let encoding = self.encoding(held);
        let closed = data.split_to(self.after_last_newline(held, &data));
        let mut text = if encoding == UTF_8 { closed } else { decode(encoding, &closed).into_owned().into() };
        if !text.is_empty() && std::mem::take(&mut held.released) {
            text = text
                .split_off([&b"\n"[..], b"\r\n"].iter().find(|end| text.starts_with(end)).map_or(0, |end| end.len()));
        }
        // Room for a CR that the next read may show to be part of the line's end.
        let overflows = |rest: &[u8]| rest.len() > (self.limit + 1) * unit(encoding) + unit(encoding) - 1;
        let mut rest = &data[..];
        let batch = if !overflows(rest) && memchr(b'\r', &text).is_none() && self.all_fit(&text) {
            Batch::new(shared, Bodies::from_lines(text).expect("cut after a newline"))
        } else {
            let mut out = BatchBuilder::with_capacity(text.len());
            for line in Bodies::from_lines(text).expect("cut after a newline").iter() {
                push_within(self.limit, line.strip_suffix(b"\r").unwrap_or(line), &[], &mut out);
            }
            while overflows(rest) {
                rest = self.push_open_piece(encoding, rest, &mut out);
                held.released = false;
            }
            out.finish(shared)
        };
        held.fragment = Bytes::copy_from_slice(rest);
        batch
    }

    /// Gives up waiting for the held line's newline.
    pub fn release(&self, held: &mut Held, shared: Shared) -> Batch {
        let mut out = BatchBuilder::default();
        self.end_line(held, &Attribute::packed([UNTERMINATED]), &mut out);
        out.finish(shared)
    }

    /// Adds the held line, if there is one.
    pub fn end_line(&self, held: &mut Held, note: &[u8], out: &mut BatchBuilder) {
        if !held.is_empty() {
            let fragment = std::mem::take(&mut held.fragment);
            let text = decode(self.encoding(held), &fragment);
            push_within(self.limit, text.strip_suffix(b"\r").unwrap_or(&text), note, out);
            held.released = true;
        }
    }

    /// Where the last whole line of `data` ends. `data` begins at a character.
    pub fn after_last_newline(&self, held: &Held, data: &[u8]) -> usize {
        let encoding = self.encoding(held);
        if unit(encoding) == 1 {
            return memrchr(b'\n', data).map_or(0, |at| at + 1);
        }
        let newline: &[u8] = if encoding == UTF_16LE { b"\n\0" } else { b"\0\n" };
        let units = memchr_iter(b'\n', data).rev().map(|at| at & !1);
        units.into_iter().find(|at| data[*at..].starts_with(newline)).map_or(0, |at| at + 2)
    }

    pub fn unit(&self, held: &Held) -> usize {
        unit(self.encoding(held))
    }

    /// Looks at one window per `limit` bytes, not at each line.
    fn all_fit(&self, mut text: &[u8]) -> bool {
        while text.len() > self.limit {
            let Some(newline) = memrchr(b'\n', &text[..=self.limit]) else { return false };
            text = &text[newline + 1..];
        }
        true
    }

    /// Adds the first piece of a line that is too long already and not closed yet.
    fn push_open_piece<'a>(&self, encoding: &'static Encoding, raw: &'a [u8], out: &mut BatchBuilder) -> &'a [u8] {
        if encoding == UTF_8 {
            return push_piece(self.limit, raw, &[], out);
        }
        let (unit, whole) =
            (unit(encoding), |cut: &usize| !decode(encoding, &raw[..*cut]).ends_with("\u{fffd}".as_bytes()));
        let cut = (0..4).map(|back| (self.limit - back) * unit).find(whole).unwrap_or(self.limit * unit);
        crate::observe::metrics::SPLIT.with(&[]).add(1);
        push_within(self.limit, &decode(encoding, &raw[..cut]), &Attribute::packed([PARTIAL]), out);
        &raw[cut..]
    }
}

fn unit(encoding: &'static Encoding) -> usize {
    if encoding == UTF_16LE || encoding == UTF_16BE { 2 } else { 1 }
}

/// UTF-8 is not checked, so that whatever bytes a log has arrive as they are.
fn decode<'a>(encoding: &'static Encoding, raw: &'a [u8]) -> Cow<'a, [u8]> {
    if encoding == UTF_8 {
        return raw.into();
    }
    let mut text = encoding.decode_without_bom_handling(raw).0.into_owned().into_bytes();
    // A broken character just before the newline can swallow it.
    if unit(encoding) == 1 && raw.ends_with(b"\n") && !text.ends_with(b"\n") {
        text.push(b'\n');
    }
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The events of `input`, which must be the same however the reads cut it.
    fn lines(limit: usize, encoding: &str, input: &[u8]) -> Vec<(Vec<u8>, &'static str)> {
        let splitter = Splitter::new(limit, Some(encoding.parse().unwrap()));
        let run = |size: usize| {
            let mut held = Held::default();
            let mut batches = Vec::from_iter(
                input.chunks(size).map(|chunk| splitter.feed(&mut held, [b"..", chunk].concat(), 2, Shared::default())),
            );
            batches.push(splitter.release(&mut held, Shared::default()));
            let mark = |event: &crate::event::Event| {
                ["partial", "unterminated"].into_iter().find(|name| event.header(name.as_bytes()).is_some())
            };
            Vec::from_iter(
                batches.iter().flat_map(Batch::events).map(|event| (event.body.to_vec(), mark(&event).unwrap_or(""))),
            )
        };
        (1..input.len()).for_each(|size| assert_eq!(run(size), run(input.len()), "reads of {size}"));
        run(input.len())
    }

    fn expect(events: &[(&str, &'static str)]) -> Vec<(Vec<u8>, &'static str)> {
        events.iter().map(|(body, mark)| (body.as_bytes().to_vec(), *mark)).collect()
    }

    #[test]
    fn one_carriage_return_and_the_first_mark_go_and_empty_lines_stay() {
        let events = lines(100, "utf-8", "\u{feff}a\r\n\n\r\nb\r\r\n\u{feff}c\rd\ne".as_bytes());
        assert_eq!(
            events,
            expect(&[("a", ""), ("", ""), ("", ""), ("b\r", ""), ("\u{feff}c\rd", ""), ("e", "unterminated")])
        );
    }

    #[test]
    fn bytes_that_are_not_utf8_pass_untouched() {
        assert_eq!(lines(100, "utf-8", b"\xff\xfe\xd6\xd0\0\n"), [(b"\xff\xfe\xd6\xd0\0".to_vec(), "")]);
    }

    #[test]
    fn long_lines_are_split_between_characters_and_marked() {
        let events = lines(4, "utf-8", "abcd\r\nabc日本x\nok\n".as_bytes());
        assert_eq!(events, expect(&[("abcd", ""), ("abc", "partial"), ("日", "partial"), ("本x", ""), ("ok", "")]));
    }

    #[test]
    fn other_encodings_become_utf8() {
        // U+0A41 and U+4100 put a newline's bytes across two characters.
        let text = "\u{a41}\u{4100}😀\r\n\n中\n";
        let expected = expect(&[("\u{a41}\u{4100}😀", ""), ("", ""), ("中", "")]);
        let little = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        let marked_big = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes));
        assert_eq!(lines(100, "UTF-16LE", &little), expected);
        assert_eq!(lines(100, "utf-16", &marked_big), expected);
        assert_eq!(lines(100, "utf-8", b"\xff\xfea\0\n\0"), expect(&[("a", "")]));
        assert_eq!(lines(100, "gbk", b"\xd6\xd0\xce\xc4\n"), expect(&[("中文", "")]));
        assert_eq!(lines(100, "shift-jis", b"\x93\xfa\x96\x7b\n"), expect(&[("日本", "")]));
    }

    #[test]
    fn a_long_line_in_another_encoding_loses_no_character() {
        let (splitter, mut held) = (Splitter::new(5, Some("gbk".parse().unwrap())), Held::default());
        let input = [&b"\xd6\xd0".repeat(20)[..], b"\n"].concat();
        let batches =
            Vec::from_iter(input.chunks(3).map(|chunk| splitter.feed(&mut held, chunk.to_vec(), 0, Shared::default())));
        assert_eq!(crate::event::tests::texts(&batches).concat(), "中".repeat(20));
    }

    #[test]
    fn a_late_newline_makes_no_empty_event() {
        let (splitter, mut held) = (Splitter::new(100, None), Held::default());
        splitter.feed(&mut held, b"a".to_vec(), 0, Shared::default());
        assert_eq!(splitter.release(&mut held, Shared::default()).len(), 1);
        assert_eq!(splitter.feed(&mut held, b"\nb\n".to_vec(), 0, Shared::default()).bodies.data(), "b\n");
    }
}
