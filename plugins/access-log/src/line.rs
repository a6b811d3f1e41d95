//! `client identity user [time] "request" status size "referer" "user agent"`

use std::borrow::Cow;

use memchr::{memchr, memchr2};
use serde::Serialize;

/// The first quoted field, and what follows it. Inside it, a backslash hides the next byte.
#[inline]
fn quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = &text[memchr(b'"', text)? + 1..];
    let mut end = 0;
    loop {
        end += memchr2(b'"', b'\\', inside.get(end..)?)?;
        if inside[end] == b'"' {
            return Some((&inside[..end], &inside[end + 1..]));
        }
        end += 2;
    }
}

#[inline]
fn status_after_request(rest: &[u8]) -> Option<u16> {
    match rest {
        [b' ', a @ b'1'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9', after @ ..]
            if after.first().is_none_or(|next| *next == b' ') =>
        {
            Some([a, b, c].into_iter().fold(0, |number, digit| number * 10 + u16::from(digit - b'0')))
        }
        _ => None,
    }
}

#[inline]
pub fn status(line: &[u8]) -> Option<u16> {
    status_after_request(quoted(line)?.1)
}

type Text<'a> = Option<Cow<'a, str>>;

#[derive(Default, Serialize)]
struct Fields<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    protocol: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    referer: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_agent: Text<'a>,
    /// What no field took: the end of the line, or all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Text<'a>,
}

/// A dash is how these logs say "nothing".
fn text(field: &[u8]) -> Text<'_> {
    let text = (!matches!(field, b"" | b"-"))
        .then(|| str::from_utf8(field).map_or_else(|_| String::from_utf8_lossy(field), Cow::Borrowed))?;
    Some(if memchr(b'\\', field).is_some() { text.replace("\\\"", "\"").replace("\\\\", "\\").into() } else { text })
}

fn split(text: &[u8], at: u8) -> (&[u8], &[u8]) {
    memchr(at, text).map_or((text, &[]), |index| (&text[..index], &text[index + 1..]))
}

fn parse(line: &[u8]) -> Option<Fields<'_>> {
    let (request, rest) = quoted(line)?;
    let status = status_after_request(rest)?;
    let before = &line[..line.len() - rest.len() - request.len() - 2];
    let opening = memchr::memrchr(b'[', before)?;
    let (client, identity_and_user) = split(&before[..opening], b' ');
    let (size, mut rest) = split(rest.get(5..).unwrap_or_default(), b' ');
    let mut next_quoted = || {
        let (field, after) = quoted(rest).filter(|_| rest.starts_with(b"\""))?;
        rest = after.trim_ascii_start();
        text(field)
    };
    let (referer, user_agent) = (next_quoted(), next_quoted());
    let mut fields = Fields {
        client: text(client),
        user: text(split(identity_and_user, b' ').1.trim_ascii()),
        time: text(split(&before[opening + 1..], b']').0),
        status: Some(status),
        size: str::from_utf8(size).ok().and_then(|digits| digits.parse().ok()),
        referer,
        user_agent,
        message: text(rest),
        ..Fields::default()
    };
    let (method, target) = split(request, b' ');
    match memchr::memrchr(b' ', target) {
        Some(space) => {
            (fields.method, fields.path, fields.protocol) =
                (text(method), text(&target[..space]), text(&target[space + 1..]))
        }
        None => fields.request = text(request),
    }
    Some(fields)
}

pub fn write_json(line: &[u8], out: &mut Vec<u8>) {
    let fields =
        parse(line).unwrap_or_else(|| Fields { message: Some(String::from_utf8_lossy(line)), ..Fields::default() });
    serde_json::to_writer(out, &fields).expect("writing into memory does not fail");
}
