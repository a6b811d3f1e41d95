//! Reads a message's fields. It takes what it recognises, and refuses nothing.

use jiff::tz::TimeZone;
use memchr::memchr;

use crate::event::{Attribute, HOST_HEADER, Nanos, SEVERITIES, now};

const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp", "ntp",
    "audit", "alert", "clock", "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
];
/// `Oct 11 22:14:15`
const OLD_TIME: usize = 15;

/// Reads RFC 3164 times, which have no year and no zone, and remembers the last.
pub struct Clock {
    zone: TimeZone,
    last: ([u8; OLD_TIME], Option<Nanos>),
}

impl Clock {
    pub fn new(zone: TimeZone) -> Clock {
        Clock { zone, last: Default::default() }
    }

    fn read(&mut self, text: [u8; OLD_TIME]) -> Option<Nanos> {
        if self.last.0 != text {
            let parsed = jiff::fmt::strtime::parse("%b %e %H:%M:%S", text).ok();
            self.last = (text, parsed.and_then(|parsed| crate::event::time::resolve(parsed, &self.zone, now())));
        }
        self.last.1
    }
}

/// Adds the message's fields to `note`, and returns the text after them.
pub fn parse<'a>(message: &'a [u8], clock: &mut Clock, note: &mut Vec<u8>) -> &'a [u8] {
    let Some((priority, mut rest)) = priority(message) else { return message };
    Attribute::Header(b"facility", FACILITIES[priority / 8].as_bytes()).pack(note);
    Attribute::Header(b"severity", SEVERITIES[priority % 8].as_bytes()).pack(note);
    if let Some(after_version) = rest.strip_prefix(b"1 ") {
        return modern(after_version, note);
    }
    let mut after_word = rest;
    let old = || {
        rest.first_chunk().and_then(|text| clock.read(*text)).map(|time| (time, rest[OLD_TIME..].trim_ascii_start()))
    };
    if let Some((time, after)) =
        crate::event::time::rfc3339(word(&mut after_word)).map(|time| (time, after_word)).or_else(old)
    {
        Attribute::Timestamp(time).pack(note);
        rest = after;
        // A local sender leaves the host out, and the tag comes first.
        let mut after_host = rest;
        let host = word(&mut after_host);
        if !host.ends_with(b":") && !host.contains(&b'[') && !after_host.is_empty() {
            header(HOST_HEADER, host, note);
            rest = after_host;
        }
    }
    let mut after_tag = rest;
    let Some(tag) = word(&mut after_tag).strip_suffix(b":") else { return rest };
    let (app, pid) = tag.split_at(memchr(b'[', tag).filter(|_| tag.ends_with(b"]")).unwrap_or(tag.len()));
    header(b"app", app, note);
    header(b"pid", pid.get(1..pid.len().saturating_sub(1)).unwrap_or_default(), note);
    after_tag
}

fn modern<'a>(mut rest: &'a [u8], note: &mut Vec<u8>) -> &'a [u8] {
    crate::event::time::rfc3339(word(&mut rest)).inspect(|time| Attribute::Timestamp(*time).pack(note));
    for name in [HOST_HEADER, b"app", b"pid", b"msgid"] {
        header(name, word(&mut rest), note);
    }
    let (data, text) = rest.split_at(structured_data_size(rest));
    if data.len() > 1 {
        Attribute::Header(b"structured_data", &data[..data.len().min(64 << 10)]).pack(note);
    }
    let text = text.strip_prefix(b" ").unwrap_or(text);
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

fn structured_data_size(text: &[u8]) -> usize {
    if !text.starts_with(b"[") {
        return usize::from(matches!(text, [b'-'] | [b'-', b' ', ..]));
    }
    let (mut quoted, mut escaped) = (false, false);
    for (at, byte) in text.iter().enumerate() {
        match byte {
            _ if std::mem::take(&mut escaped) => {}
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b']' if !quoted && text.get(at + 1) != Some(&b'[') => return at + 1,
            _ => {}
        }
    }
    0
}

fn priority(message: &[u8]) -> Option<(usize, &[u8])> {
    let inside = message.strip_prefix(b"<")?;
    let end = inside.iter().take(4).position(|byte| *byte == b'>')?;
    let priority =
        str::from_utf8(&inside[..end]).ok()?.parse().ok().filter(|priority| *priority < 8 * FACILITIES.len())?;
    Some((priority, &inside[end + 1..]))
}

fn word<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let (word, after) = rest.split_at(rest.iter().position(|byte| *byte == b' ').unwrap_or(rest.len()));
    *rest = after.get(1..).unwrap_or_default();
    word
}

fn header(name: &[u8], value: &[u8], note: &mut Vec<u8>) {
    if !matches!(value, b"" | b"-") && value.len() <= 255 {
        Attribute::Header(name, value).pack(note);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Attributes, to_timestamp};

    fn fields(message: &[u8]) -> String {
        let (mut note, lossy) = (Vec::new(), String::from_utf8_lossy);
        let text = parse(message, &mut Clock::new(TimeZone::UTC), &mut note);
        let shown = Attributes(&note).map(|attribute| match attribute {
            Attribute::Header(name, value) => format!("{}={} ", lossy(name), lossy(value)),
            Attribute::Timestamp(time) => to_timestamp(time).strftime("%m-%dT%T ").to_string(),
            other => panic!("{other:?}"),
        });
        format!("{}| {}", String::from_iter(shown), lossy(text))
    }

    #[test]
    fn both_forms_give_their_fields() {
        for (message, expected) in [
            (
                "<34>Oct  1 22:14:15 db su[7]: it failed",
                "facility=auth severity=crit 10-01T22:14:15 host=db app=su pid=7 | it failed",
            ),
            ("<13>Oct 11 22:14:15 cron: ran", "facility=user severity=notice 10-11T22:14:15 app=cron | ran"),
            ("<13>2026-01-02T03:04:05+01:00 db x: y", "facility=user severity=notice 01-02T02:04:05 host=db app=x | y"),
            (
                "<165>1 2026-01-02T03:04:05.003Z db app - ID7 [a b=\"\\\"]\"][c] \u{feff}hi",
                "facility=local4 severity=notice 01-02T03:04:05 host=db app=app msgid=ID7 structured_data=[a b=\"\\\"]\"][c] | hi",
            ),
            ("<0>1 - - - - - -", "facility=kern severity=emerg | "),
            ("<13>just words", "facility=user severity=notice | just words"),
            ("<192>no priority", "| <192>no priority"),
        ] {
            assert_eq!(fields(message.as_bytes()), expected);
        }
    }

    #[test]
    fn mangled_messages_never_panic() {
        for sample in [&b"<34>Oct  1 22:14:15 db su[7]: x"[..], b"<1>1 2026-01-02T03:04:05Z h a p m [a b=\"c\\]\"] x"] {
            crate::fuzz::mutations(sample, |message| {
                assert!(message.ends_with(parse(message, &mut Clock::new(TimeZone::UTC), &mut Vec::new())));
            });
        }
    }
}
