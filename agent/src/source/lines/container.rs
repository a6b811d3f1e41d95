//! The wrappers that container runtimes put around each line.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::event::Nanos;
use crate::event::time::rfc3339;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Container {
    Cri,
    Docker,
}

pub struct Unwrapped<'a> {
    pub text: Cow<'a, [u8]>,
    pub time: Nanos,
    pub stderr: bool,
    /// The runtime cut the line, and the rest follows on the same stream.
    pub partial: bool,
}

impl Container {
    /// `None` if the line is not in this format.
    pub fn unwrap(self, line: &[u8]) -> Option<Unwrapped<'_>> {
        match self {
            Container::Cri => cri(line),
            Container::Docker => docker(line),
        }
    }
}

fn cri(line: &[u8]) -> Option<Unwrapped<'_>> {
    let mut fields = line.splitn(4, |byte| *byte == b' ');
    let (time, stream, tags) = (fields.next()?, fields.next()?, fields.next()?);
    let partial = tags.split(|byte| *byte == b':').next() == Some(b"P");
    Some(Unwrapped {
        stderr: is_stderr(stream)?,
        time: rfc3339(time)?,
        partial,
        text: fields.next().unwrap_or_default().into(),
    })
}

fn docker(line: &[u8]) -> Option<Unwrapped<'_>> {
    #[derive(Deserialize)]
    struct Entry<'a> {
        #[serde(borrow)]
        log: Cow<'a, [u8]>,
        stream: &'a str,
        time: &'a str,
    }
    let entry: Entry = serde_json::from_slice(line).ok()?;
    let mut text = entry.log.into_owned();
    let closed = text.pop_if(|last| *last == b'\n').is_some();
    text.pop_if(|last| closed && *last == b'\r');
    Some(Unwrapped {
        text: text.into(),
        time: rfc3339(entry.time.as_bytes())?,
        stderr: is_stderr(entry.stream.as_bytes())?,
        partial: !closed,
    })
}

fn is_stderr(stream: &[u8]) -> Option<bool> {
    (stream == b"stdout" || stream == b"stderr").then_some(stream == b"stderr")
}
