//! Runs a plugin's function in an ordinary test, with no agent and no WebAssembly.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::event::{events, spell};
use crate::glue::types::{Batch, Bodies, ChangeKind};
use crate::{Event, Output, Result, glue};

/// An event that owns its parts. A string or bytes convert into one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub body: Vec<u8>,
    pub category: String,
    pub timestamp: i64,
    pub headers: BTreeMap<String, String>,
}

impl<T: AsRef<[u8]>> From<T> for Record {
    fn from(body: T) -> Record {
        Record { body: body.as_ref().to_vec(), category: "default".into(), ..Record::default() }
    }
}

impl Record {
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    fn batch(&self) -> Batch {
        Batch {
            bodies: Bodies { data: [&self.body[..], b"\n"].concat(), ends: vec![self.body.len() as u32] },
            category: self.category.clone(),
            timestamp: self.timestamp,
            headers: self.headers.clone().into_iter().collect(),
            changes: None,
        }
    }
}

/// Reads a configuration from JSON, as the agent would hand it over.
pub fn config<State: serde::de::DeserializeOwned>(json: &str) -> Result<State> {
    Ok(serde_json::from_str(json)?)
}

/// What an interceptor makes of some events, or the reason for the first that it fails.
pub fn run<State>(
    mut function: impl FnMut(&mut State, Event, &mut Output) -> Result,
    state: &mut State,
    records: impl IntoIterator<Item = impl Into<Record>>,
) -> Result<Vec<Record>> {
    let mut results = Vec::new();
    for record in records.into_iter().map(Into::into) {
        let Some(mut output) = glue::process(&mut function, state, &record.batch()) else {
            results.push(record);
            continue;
        };
        if let Some(failure) = output.failures.pop() {
            return Err(failure.reason.into());
        }
        let (first, batch) = (results.len(), Batch { bodies: output.bodies, ..record.batch() });
        results.extend(events(&batch).map(|event| Record { body: event.body().to_vec(), ..record.clone() }));
        for (change, name, value) in spell(&output.changes.entries, &output.changes.text) {
            let (result, text) =
                (&mut results[first + change.event as usize], |bytes| String::from_utf8_lossy(bytes).into_owned());
            match change.kind {
                ChangeKind::Category => result.category = text(value),
                ChangeKind::Timestamp => result.timestamp = i64::from_le_bytes(value.try_into()?),
                ChangeKind::Header => drop(result.headers.insert(text(name), text(value))),
                ChangeKind::NoHeader => drop(result.headers.remove(&text(name))),
            }
        }
    }
    Ok(results)
}

/// The bucket that a bucketer gives an event.
pub fn bucket<State>(
    function: impl FnMut(&mut State, Event, u32) -> u32,
    state: &mut State,
    record: impl Into<Record>,
    buckets: u32,
) -> u32 {
    glue::assign(function, state, &record.into().batch(), buckets)[0]
}
