//! OTLP's JSON form, turned into its binary one so that one reader serves both.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;

use super::protobuf::{put_field, put_fixed, put_message, put_varint};
use Kind::{Base64, Double, Fixed, Hex, Message, Text, Varint};

enum Kind {
    Message(&'static [Spec]),
    Text,
    Hex,
    Base64,
    Varint,
    Fixed,
    Double,
}

/// A field's name in JSON, its number and its type.
type Spec = (&'static str, u8, Kind);

static REQUEST: [Spec; 1] = [("resourceLogs", 1, Message(&RESOURCE_LOGS))];
static RESOURCE_LOGS: [Spec; 2] = [("resource", 1, Message(&RESOURCE)), ("scopeLogs", 2, Message(&SCOPE_LOGS))];
static RESOURCE: [Spec; 1] = [("attributes", 1, Message(&PAIR))];
static SCOPE_LOGS: [Spec; 2] = [("scope", 1, Message(&SCOPE)), ("logRecords", 2, Message(&RECORD))];
static SCOPE: [Spec; 3] = [("name", 1, Text), ("version", 2, Text), ("attributes", 3, Message(&PAIR))];
static RECORD: [Spec; 9] = [
    ("timeUnixNano", 1, Fixed),
    ("severityNumber", 2, Varint),
    ("severityText", 3, Text),
    ("body", 5, Message(&VALUE)),
    ("attributes", 6, Message(&PAIR)),
    ("traceId", 9, Hex),
    ("spanId", 10, Hex),
    ("observedTimeUnixNano", 11, Fixed),
    ("eventName", 12, Text),
];
static PAIR: [Spec; 2] = [("key", 1, Text), ("value", 2, Message(&VALUE))];
static VALUE: [Spec; 7] = [
    ("stringValue", 1, Text),
    ("boolValue", 2, Varint),
    ("intValue", 3, Varint),
    ("doubleValue", 4, Double),
    ("arrayValue", 5, Message(&VALUES)),
    ("kvlistValue", 6, Message(&PAIRS)),
    ("bytesValue", 7, Base64),
];
static VALUES: [Spec; 1] = [("values", 1, Message(&VALUE))];
static PAIRS: [Spec; 1] = [("values", 1, Message(&PAIR))];

pub fn to_protobuf(json: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(json.len());
    message(serde_json::from_slice(json)?, &REQUEST, 0, &mut out)?;
    Ok(out)
}

fn message(object: &RawValue, specs: &[Spec], depth: usize, out: &mut Vec<u8>) -> Result<()> {
    ensure!(depth <= 3 * super::MAX_DEPTH, "its values nest too deeply");
    let fields: BTreeMap<String, Option<&RawValue>> = serde_json::from_str(object.get())?;
    // The specification has unknown fields skipped, but a positive reply to these would be a silent loss.
    ensure!(depth > 0 || fields.is_empty() || fields.contains_key("resourceLogs"), "it has no `resourceLogs`");
    for (name, number, kind) in specs {
        let Some(Some(value)) = fields.get(*name) else { continue };
        let items = if value.get().starts_with('[') { serde_json::from_str(value.get())? } else { vec![*value] };
        items.into_iter().try_for_each(|item| field(item, *number, kind, depth, out)).context(*name)?;
    }
    Ok(())
}

fn field(value: &RawValue, number: u8, kind: &Kind, depth: usize, out: &mut Vec<u8>) -> Result<()> {
    let text = || serde_json::from_str::<String>(value.get());
    // Numbers may stand between quotes.
    let bare = || value.get().trim_matches('"');
    match kind {
        Message(specs) => put_message(number, out, |out| message(value, specs, depth + 1, out))?,
        Text => put_field(number, text()?.as_bytes(), out),
        Base64 => put_field(number, &BASE64_STANDARD.decode(text()?)?, out),
        Hex => put_field(number, &hex::decode(text()?)?, out),
        Varint => put_varint(number, bare().parse().map(|yes: bool| yes.into()).or(bare().parse::<i64>())? as u64, out),
        Fixed => put_fixed(number, bare().parse()?, out),
        Double => put_fixed(number, bare().parse::<f64>()?.to_bits(), out),
    }
    Ok(())
}
