use std::sync::Arc;

use super::conversation::{Dialect, Turn, handle};
use super::{avro, otlp, redis, scribe};
use crate::event::tests::{batch, texts};
use crate::event::{Batch, Event, Shared};
use crate::source::gather::Gatherer;
use crate::{fuzz, wire};

const LIMIT: usize = 1 << 16;

/// Feeds `input` in pieces of `step` bytes, and returns the events and the replies.
fn converse(mut dialect: impl Dialect, input: &[u8], step: usize) -> anyhow::Result<(Vec<Batch>, Vec<u8>)> {
    let mut turn = Turn { events: Gatherer::new(LIMIT, 0), reply: Vec::new(), busy: false, last: false };
    let (mut inbox, mut needed) = (Vec::new(), 1);
    for piece in input.chunks(step) {
        inbox.extend_from_slice(piece);
        if inbox.len() >= needed {
            let used;
            (used, needed) = handle(&mut dialect, &inbox, LIMIT, &mut turn)?;
            inbox.drain(..used);
        }
    }
    Ok((turn.events.finish(Shared::default()), turn.reply))
}

fn request(write: impl FnOnce(&[Event], &mut Vec<u8>)) -> Vec<u8> {
    let (batches, mut out) = ([batch("web", &["a", "", "b\nc"]), batch("db", &["d"])], Vec::new());
    write(&Vec::from_iter(batches.iter().flat_map(Batch::events)), &mut out);
    out
}

fn assert_arrived(batches: &[Batch]) {
    assert_eq!(texts(batches), ["a", "", "b\nc", "d"]);
    let categories = batches.iter().flat_map(Batch::events).map(|event| event.category());
    assert!(categories.eq(["web", "web", "web", "db"].map(str::as_bytes)));
}

fn check<D: Dialect>(dialect: impl Fn() -> D, input: &[u8]) {
    let (batches, reply) = converse(dialect(), input, input.len()).unwrap();
    assert_arrived(&batches);
    let (batches, reply_in_pieces) = converse(dialect(), input, 1).unwrap();
    assert_arrived(&batches);
    assert_eq!(reply, reply_in_pieces);
    fuzz::mutations(input, |input| drop(converse(dialect(), input, 7)));
}

#[test]
fn scribe_whole_in_pieces_and_broken() {
    let counters = b"\0\0\0\x18\x80\x01\0\x01\0\0\0\x0bgetCounters\0\0\0\x01\0";
    check(scribe::Scribe::default, &[&request(wire::scribe::put_log)[..], counters].concat());
}

#[test]
fn avro_whole_in_pieces_and_broken() {
    let input = request(|events, out| {
        wire::avro::put_frame([0; 4], out, |out| {
            (wire::avro::put_handshake(out), wire::avro::put_batch(&events[..1], out)).1
        });
        wire::avro::put_frame([1; 4], out, |out| wire::avro::put_batch(&events[1..], out));
    });
    check(|| avro::Flume { takes_category: true, ..Default::default() }, &input);
}

#[test]
fn redis_whole_in_pieces_and_broken() {
    let input = request(|events, out| {
        out.extend_from_slice(b"hello 3\r\nPING x\nCLIENT SETNAME a\r\nSUBSCRIBE a\r\nMULTI\r\n");
        events.iter().for_each(|event| wire::resp::put_command(&[b"log", event.category(), event.body], out));
        out.extend_from_slice(b"EXEC\r\n");
    });
    check(|| redis::Client::new(Arc::default(), None), &input);
}

#[test]
fn a_request_past_the_limit_is_refused_from_its_first_bytes() {
    let error = |result: anyhow::Result<_>| result.err().unwrap().to_string();
    assert!(error(converse(scribe::Scribe::default(), b"\0\x01\0\0", 4)).contains("max_request_size"));
    assert!(error(converse(avro::Flume::default(), b"\0\0\0\0\0\0\0\x01\0\x01\0\0", 12)).contains("max_request_size"));
    let client = || redis::Client::new(Arc::default(), None);
    assert!(error(converse(client(), b"*1\r\n$70000\r\n", 20)).contains("max_request_size"));
    let endless = ["MULTI\r\n", &"LOG a b\r\n".repeat(10_000)].concat();
    assert!(error(converse(client(), endless.as_bytes(), 100)).contains("max_request_size"));
}

#[test]
fn otlp_in_both_forms_whole_and_broken() {
    let decode = |input: &[u8]| otlp::decode(input, Shared::default(), LIMIT, true);
    let binary = request(wire::otlp::put_request);
    assert_arrived(&decode(&binary).unwrap());
    fuzz::mutations(&binary, |input| drop(decode(input)));

    let json = br#"{"resourceLogs":[{"scopeLogs":[{"scope":{"name":"s"},"logRecords":[{"timeUnixNano":"5",
        "severityNumber":17,"traceId":"0A","body":{"kvlistValue":{"values":[{"key":"k","value":{"arrayValue":
        {"values":[{"intValue":"-1"},{"boolValue":true},{"doubleValue":1.5},{"bytesValue":"/w=="},{}]}}}]}}}]}]}]}"#;
    let nested = wire::otlp::json::to_protobuf(json).unwrap();
    let batches = decode(&nested).unwrap();
    let event = batches[0].events().next().unwrap();
    assert_eq!((event.body, event.timestamp()), (&br#"{"k":[-1,true,1.5,"/w==",null]}"#[..], 5));
    assert_eq!([event.header(b"severity"), event.header(b"trace_id")], [Some(&b"error"[..]), Some(b"0a")]);
    fuzz::mutations(&nested, |input| drop(decode(input)));
    fuzz::mutations(json, |input| drop(wire::otlp::json::to_protobuf(input).map(|input| decode(&input))));
}
