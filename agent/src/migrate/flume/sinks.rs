//! Flume's sinks.

use super::patterns::template;
use super::{Wiring, type_of};
use crate::migrate::draft::{Part, bytes, millis, positive, seconds};
use crate::migrate::{Keys, Verdict};
use crate::template::literal;

pub fn translate(keys: &mut Keys, wiring: &Wiring) -> Part {
    let store = match type_of(keys).trim_end_matches("sink") {
        "hdfs" | "hdfsevent" => hdfs(keys, wiring),
        "avro" => Some(avro(keys)),
        "file_roll" | "rollingfile" => file_roll(keys),
        "kafka" => kafka(keys),
        "logger" => Some(Part::new("logger").with("max_bytes", keys.number("maxBytesToLog").unwrap_or(16))),
        "null" => Some(Part::new("null")),
        _ => {
            keys.remark(Verdict::Unsupported, "type", "edge-agent has no such store");
            None
        }
    };
    keys.dismiss("batchSize *.batchSize *flumeBatchSize", "events are batched as they come");
    store.unwrap_or_else(|| Part::stand_in(keys))
}

/// The compression and TLS of an Avro source or sink.
pub fn link(part: Part, keys: &mut Keys) -> Part {
    let deflates = keys.word("compression-type").as_deref() == Some("deflate");
    let tls = keys.flag("ssl") == Some(true);
    if tls {
        let reason = "Java's key stores cannot be read; export them as PEM, to the files that [tls] names";
        keys.remark(Verdict::Unsupported, "ssl", reason);
        keys.settle("*store* trust-all-certs", Verdict::Unsupported, reason);
    }
    if tls && deflates {
        keys.remark(Verdict::Note, "compression-type", "with Flume 1.10 or later, write deflate_outside_tls");
    }
    keys.dismiss("*store* trust-all-certs *-protocols *-cipher-suites", "TLS is off, or else 1.2 and later");
    keys.dismiss("compression-level", "the fastest is used");
    part.maybe("compression", deflates.then_some("deflate")).flag("tls", tls)
}

pub fn comma_list(keys: &mut Keys, key: &str) -> Option<Vec<String>> {
    Some(keys.require(key)?.split(',').map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect())
}

fn avro(keys: &mut Keys) -> Part {
    keys.dismiss("maxIoWorkers reset-connection-interval", "each store keeps one connection");
    let timeout = keys.number("request-timeout").max(keys.number("connect-timeout"));
    let store = Part::network("avro", keys, "hostname", "port").maybe("timeout", timeout.filter(positive).map(millis));
    link(store.maybe("batch_size", keys.number("batch-size").filter(positive)), keys)
}

fn kafka(keys: &mut Keys) -> Option<Part> {
    keys.dismiss("kafka.producer.acks kafka.producer.linger.ms", "all in-sync replicas acknowledge whole batches");
    let topic = template(&keys.take("kafka.topic").unwrap_or("default-flume-topic".into()));
    let overridden = keys.flag("allowTopicOverride").unwrap_or(true) && !topic.contains(['{', '%']);
    let header = keys.take("topicHeader").unwrap_or("topic".into());
    let store = (Part::new("kafka").with("brokers", comma_list(keys, "kafka.bootstrap.servers")?))
        .with("topic", if overridden { format!("{{header.{header}|{topic}}}") } else { topic })
        .with("key", "{header.key}")
        .with("send_headers", false);
    if keys.flag("useFlumeEventFormat") == Some(true) {
        keys.remark(Verdict::Unsupported, "useFlumeEventFormat", "a record holds the body; see `send_headers`");
    }
    Some(store.maybe("compression", keys.word("kafka.producer.compression.type")))
}

fn serializer(store: Part, keys: &mut Keys, key: &str) -> Part {
    let name = keys.word(key).unwrap_or("text".into());
    if name != "text" {
        keys.remark(Verdict::Unsupported, key, "there are text and JSON with headers; JSON stands in");
        return store.with("format", "json");
    }
    store.maybe("newline", (keys.flag(&format!("{key}.appendNewline")) == Some(false)).then_some("never"))
}

fn file_roll(keys: &mut Keys) -> Option<Part> {
    let (dir, prefix) = (keys.require("sink.directory")?, keys.take("sink.pathManager.prefix").unwrap_or_default());
    let extension = keys.take("sink.pathManager.extension").map(|text| format!(".{text}")).unwrap_or_default();
    keys.remark(Verdict::Note, "sink.directory", "names have a running number in place of the start time and a count");
    let dir = if dir.contains("${") { dir } else { literal(&dir) };
    let path = format!("{}/{}{{seq}}{}", dir.trim_end_matches('/'), literal(&prefix), literal(&extension));
    let every = Some(keys.number("sink.rollInterval").unwrap_or(30)).filter(positive).map(seconds);
    Some(serializer(Part::new("file").with("path", path).maybe("rotate_every", every), keys, "sink.serializer"))
}

fn hdfs(keys: &mut Keys, wiring: &Wiring) -> Option<Part> {
    let path = template(keys.require("hdfs.path")?.trim_end_matches('/'));
    let (kind, dir) = match path.split_once(":/") {
        Some(("file", rest)) => ("file", format!("/{}", rest.trim_start_matches('/'))),
        Some(("s3" | "s3a" | "s3n", rest)) => {
            let place = rest.split_once('@').filter(|(login, _)| login.contains(':')).map(|(_, place)| place);
            if place.is_some() {
                keys.remark(Verdict::Unsupported, "hdfs.path", "give its keys as AWS_ variables; they are left out");
            }
            ("s3", format!("s3://{}", place.unwrap_or(rest.trim_start_matches('/'))))
        }
        Some((scheme @ ("hdfs" | "viewfs"), rest)) if !rest.starts_with('/') => ("hdfs", format!("{scheme}:///{rest}")),
        Some(("hdfs" | "viewfs", _)) => ("hdfs", path),
        None if path.starts_with('/') => ("hdfs", format!("hdfs://{path}")),
        None if path.starts_with("${") => ("hdfs", path),
        _ => {
            keys.remark(Verdict::Unsupported, "hdfs.path", "it must be absolute, and in HDFS, S3 or local files");
            return None;
        }
    };
    let codec = keys.parsed("hdfs.codeC", "gzip or zstd, the codecs here", |name| {
        match name.to_lowercase().rsplit('.').next()?.trim_end_matches("codec") {
            "gzip" => Some(("gzip", ".gz")),
            "zstd" | "zstandard" => Some(("zstd", ".zst")),
            _ => None,
        }
    });
    let prefix = template(&keys.take("hdfs.filePrefix").unwrap_or("FlumeData".into()));
    let suffix = keys.take("hdfs.fileSuffix").map_or(codec.map_or("", |codec| codec.1).into(), |text| literal(&text));
    let path = format!("{dir}/{prefix}.{{seq}}{suffix}");
    let mut store = times(Part::new(kind).with("path", &*path), keys, path.contains('%'), wiring);
    let mut limit = |key, default| Some(keys.number(key).unwrap_or(default)).filter(positive);
    store = (store.maybe("rotate_every", limit("hdfs.rollInterval", 30).map(seconds)))
        .maybe("rotate_size", limit("hdfs.rollSize", 1024).map(bytes))
        .maybe("rotate_events", limit("hdfs.rollCount", 10))
        .maybe("close_idle", limit("hdfs.idleTimeout", 0).map(seconds))
        .maybe("in_progress_prefix", keys.take("hdfs.inUsePrefix"))
        .maybe("compression", codec.map(|codec| codec.0));
    let suffix = keys.take("hdfs.inUseSuffix").unwrap_or(".tmp".into());
    let is_bare = keys.flag("hdfs.emptyInUseSuffix") == Some(true);
    if is_bare && kind == "hdfs" && store.get("in_progress_prefix").is_none() {
        keys.remark(Verdict::Note, "hdfs.emptyInUseSuffix", "open files end in .tmp unless they have a prefix");
    }
    store = store.maybe("in_progress_suffix", (!is_bare).then_some(suffix));
    store = match keys.word("hdfs.fileType").as_deref() {
        Some("datastream" | "compressedstream") => serializer(store, keys, "serializer"),
        _ => {
            let as_text = keys.word("hdfs.writeFormat").as_deref() == Some("text");
            store.with("format", "sequence").maybe("sequence_value", as_text.then_some("text"))
        }
    };
    keys.dismiss("hdfs.serializer* serializer* hdfs.writeFormat", "Flume does not read it for this kind of file");
    keys.dismiss("hdfs.minBlockReplicas hdfs.closeTries hdfs.retryInterval", "a file is continued until it is whole");
    keys.dismiss("hdfs.threadsPoolSize hdfs.rollTimerPoolSize hdfs.txnEventMax", "there is nothing to tune");
    if kind != "hdfs" {
        keys.dismiss("hdfs.maxOpenFiles hdfs.callTimeout", "no file stays open");
        return Some(store);
    }
    let store = (store.maybe("max_open_files", keys.number("hdfs.maxOpenFiles")))
        .maybe("timeout", keys.number("hdfs.callTimeout").filter(positive).map(millis))
        .maybe("principal", keys.take("hdfs.kerberosPrincipal"));
    Some(store.maybe("keytab", keys.take("hdfs.kerberosKeytab")))
}

fn times(store: Part, keys: &mut Keys, has_time: bool, wiring: &Wiring) -> Part {
    let is_local = keys.flag("hdfs.useLocalTimeStamp") == Some(true);
    if has_time && !is_local && wiring.restamped.len() > 1 {
        keys.remark(Verdict::Unsupported, "hdfs.path", "only some sources replace the time; choose a `path_time`");
    }
    let arrival = is_local || wiring.restamped.iter().eq(&[true]);
    let (rounds, value) = (keys.flag("hdfs.round") == Some(true), keys.number("hdfs.roundValue").unwrap_or(1));
    let unit = keys.parsed("hdfs.roundUnit", "second, minute or hour", |word| {
        [("second", 1), ("minute", 60), ("hour", 3600)].into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word))
    });
    let (zone, unit) = (keys.take("hdfs.timeZone"), unit.map_or(1, |(_, seconds)| seconds));
    let round = rounds.then(|| value.clamp(1, 60) * unit);
    if round.is_some_and(|round| (if unit == 3600 { 86_400 } else { 60 * unit }) % round != 0) {
        keys.remark(Verdict::Unsupported, "hdfs.roundValue", "it does not divide the next unit, so names would differ");
    }
    if !has_time {
        return store;
    }
    // Java's way to write an offset.
    let zone = zone.map_or("local".into(), |zone| {
        match zone.strip_prefix("GMT").filter(|rest| rest.starts_with(['+', '-'])) {
            Some(offset) if offset.split(':').next().is_some_and(|hours| hours.len() == 2) => {
                format!("{}0{}", &offset[..1], &offset[1..])
            }
            Some(offset) => offset.to_owned(),
            None => zone,
        }
    });
    store.with("timezone", zone).maybe("round", round.map(seconds)).maybe("path_time", arrival.then_some("arrival"))
}
