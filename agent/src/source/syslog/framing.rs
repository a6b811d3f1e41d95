//! Finds the messages in a stream: each begins with its length, or ends with a newline or a NUL.

use memchr::memchr2;

use super::message::Clock;
use super::{Syslog, trimmed};
use crate::event::PARTIAL;
use crate::event::{Attribute, Batch, BatchBuilder, Shared};
use crate::observe::metrics;
use crate::source::lines::{UNTERMINATED, push_within};
use crate::source::stream::Framing;

#[derive(Clone, Copy, PartialEq)]
enum Until {
    Unknown,
    Newline,
    Bytes(usize),
}

pub struct Messages {
    syslog: Syslog,
    clock: Clock,
    held: Vec<u8>,
    until: Until,
    /// The fields of an over-long message whose first piece has gone out.
    continued: Option<Vec<u8>>,
}

impl Messages {
    pub(super) fn new(syslog: Syslog) -> Messages {
        Messages {
            clock: Clock::new(syslog.zone.clone()),
            syslog,
            held: Vec::new(),
            until: Until::Unknown,
            continued: None,
        }
    }

    /// `None` while the first bytes could still be either. A number counts only before a priority,
    /// so that a plain line may begin with one.
    fn detect(rest: &mut &[u8]) -> Option<Until> {
        let digits = rest.iter().take(10).take_while(|byte| byte.is_ascii_digit()).count();
        match &rest[digits..] {
            [] | [b' '] if digits < 10 => None,
            [b' ', b'<', ..] if digits > 0 => {
                Some(Until::Bytes(str::from_utf8(rest.split_off(..digits + 1)?).ok()?.trim_end().parse().ok()?))
            }
            _ => Some(Until::Newline),
        }
    }

    fn push(&mut self, text: &[u8], mark: Option<Attribute>, note: &mut Vec<u8>, out: &mut BatchBuilder) {
        note.clear();
        mark.inspect(|mark| mark.pack(note));
        let fields = note.len();
        match self.continued.take() {
            Some(fields) => {
                note.extend(fields);
                push_within(self.syslog.limit, text, note, out);
            }
            None => self.syslog.push(text, &mut self.clock, note, out),
        }
        self.continued = (mark == Some(PARTIAL)).then(|| note[fields..].to_vec());
    }
}

impl Framing for Messages {
    fn feed(&mut self, buffer: Vec<u8>, start: usize, shared: Shared) -> Batch {
        let mut data = std::mem::take(&mut self.held);
        data.extend_from_slice(&buffer[start..]);
        let (mut rest, mut out, mut note) = (&data[..], BatchBuilder::with_capacity(data.len()), Vec::new());
        loop {
            if self.until == Until::Unknown {
                let Some(until) = Messages::detect(&mut rest) else { break };
                self.until = until;
            }
            let end = match self.until {
                Until::Bytes(length) => Some(length).filter(|length| *length <= rest.len()),
                _ => memchr2(b'\n', 0, rest).map(|newline| newline + 1),
            };
            if let Some(message) = end.and_then(|end| rest.split_off(..end)) {
                // A newline between counted messages is no message.
                if !trimmed(message).is_empty() {
                    self.push(trimmed(message), None, &mut note, &mut out);
                }
                (self.until, self.continued) = (Until::Unknown, None);
            } else if rest.len() > self.syslog.limit + 2
                && let Some(piece) = rest.split_off(..self.syslog.limit)
            {
                metrics::SPLIT.with(&[]).add(1);
                self.push(piece, Some(PARTIAL), &mut note, &mut out);
                if let Until::Bytes(length) = &mut self.until {
                    *length -= piece.len();
                }
            } else {
                break;
            }
        }
        self.held = rest.to_vec();
        out.finish(shared)
    }

    fn held(&self) -> usize {
        self.held.len()
    }

    fn spill(&mut self, shared: Shared) -> Batch {
        let (held, mut out) = (std::mem::take(&mut self.held), BatchBuilder::default());
        self.push(&held, Some(PARTIAL), &mut Vec::new(), &mut out);
        if let Until::Bytes(length) = &mut self.until {
            *length -= held.len();
        }
        out.finish(shared)
    }

    fn finish(&mut self, shared: Shared) -> Vec<Batch> {
        let (held, mut out) = (std::mem::take(&mut self.held), BatchBuilder::default());
        if !held.is_empty() {
            self.push(&held, Some(UNTERMINATED), &mut Vec::new(), &mut out);
        }
        vec![out.finish(shared)]
    }
}

#[test]
fn both_framings_mix_however_the_reads_fall() {
    let input = b"<1>a\r\n8 <2>b\nc\r\n\n12 apples\n30 <3>0123456789012345678901234567tail";
    for size in 1..input.len() {
        let mut messages = Messages::new(Syslog { limit: 20, body: super::Body::Whole, zone: jiff::tz::TimeZone::UTC });
        let mut batches =
            Vec::from_iter(input.chunks(size).map(|chunk| messages.feed(chunk.to_vec(), 0, Shared::default())));
        batches.extend(messages.finish(Shared::default()));
        let expected = ["<1>a", "<2>b\nc", "12 apples", "<3>01234567890123456", "7890123456", "7tail"];
        assert_eq!(crate::event::tests::texts(&batches), expected, "reads of {size}");
    }
}

#[test]
fn broken_framing_holds_no_more_than_the_limit() {
    crate::fuzz::mutations(b"<1>a\r\n8 <2>b\nc\r\n30 <3>0123456789012345678901234567tail", |input| {
        let mut messages = Messages::new(Syslog { limit: 20, body: super::Body::Whole, zone: jiff::tz::TimeZone::UTC });
        for chunk in input.chunks(7) {
            let batch = messages.feed(chunk.to_vec(), 0, Shared::default());
            assert!(messages.held() <= 40 && batch.events().all(|event| event.body.len() <= 20));
        }
    });
}
