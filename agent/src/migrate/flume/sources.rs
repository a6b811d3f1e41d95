//! Flume's sources.

use super::patterns::{glob, name_globs};
use super::{Wiring, interceptors, type_of};
use crate::migrate::draft::{Part, address, millis, positive, table};
use crate::migrate::{Keys, Verdict};
use crate::template::literal;

const BATCHING: &str = "batchSize batchTimeout batchDurationMillis maxBatchCount backoffSleepIncrement maxBackoffSleep \
    maxBackoff threads workerThreads numProcessors readBufferSize pollDelay";

/// A source whose file groups have headers of their own becomes several.
pub fn translate(keys: &mut Keys, wiring: &mut Wiring) -> Vec<Part> {
    let (kind, mut chain) = (type_of(keys), Vec::new());
    let parts = match kind.trim_end_matches("source") {
        "taildir" => taildir(keys, &mut chain),
        "spooldir" | "spooldirectory" => Vec::from_iter(spooldir(keys, &mut chain)),
        "exec" => Vec::from_iter(exec(keys)),
        "netcat" => vec![netcat(keys)],
        "netcatudp" => vec![Part::new("netcat").with("listen", format!("udp:{}", listen(keys, "bind")))],
        "avro" => vec![avro(keys)],
        "syslogtcp" => vec![syslog(keys, "tcp")],
        "syslogudp" => vec![syslog(keys, "udp")],
        "scribe" => {
            chain.push(Part::new("set").with("headers", table([("category", "{category}")])));
            vec![Part::messages("scribe").with("listen", listen(keys, "host"))]
        }
        "kafka" => Vec::from_iter(kafka(keys, &mut chain)),
        _ => {
            keys.remark(Verdict::Unsupported, "type", "edge-agent has no such source");
            Vec::new()
        }
    };
    if parts.is_empty() {
        keys.settle("*", Verdict::Unsupported, "its source is not translated");
        return parts;
    }
    keys.dismiss(BATCHING, "events are batched as they come");
    let is_among = |kinds: &[&str]| kinds.iter().any(|other| kind.starts_with(other));
    let labelled = is_among(&["avro", "kafka", "syslog"]);
    let restamps = interceptors::translate(keys, &mut chain, labelled);
    wiring.restamped.extend(labelled.then_some(restamps));
    let (category, rules) = wiring.select(keys);
    // These bring categories of their own, which the chain has to see first.
    let (late, category) = if is_among(&["scribe", "kafka"]) { (category, None) } else { (None, category) };
    chain.extend(late.map(|category| Part::new("set").with("category", literal(&category))));
    chain.extend(rules);
    parts.into_iter().map(|part| part.maybe("category", category.clone()).list("interceptors", chain.clone())).collect()
}

fn listen(keys: &mut Keys, host: &str) -> String {
    let is_port = |text: &&str| text.contains("${") || text.parse::<u16>().is_ok();
    let port =
        keys.require("port").and(keys.parsed("port", "a port", |text| Some(text).filter(is_port).map(String::from)));
    address(&keys.take(host).unwrap_or("0.0.0.0".into()), &port.unwrap_or("0".into()))
}

fn encoding(keys: &mut Keys, key: &str) -> Option<String> {
    keys.word(key).filter(|name| name != "utf-8" && name != "utf8")
}

/// edge-agent always sets `file`.
fn file_header(keys: &mut Keys, chain: &mut Vec<Part>) {
    if let (Some(true), Some(name)) =
        (keys.flag("fileHeader"), keys.take("fileHeaderKey").filter(|name| name != "file"))
    {
        chain.push(Part::new("set").with("headers", table([(name, "{header.file}")])));
    }
}

fn taildir(keys: &mut Keys, chain: &mut Vec<Part>) -> Vec<Part> {
    file_header(keys, chain);
    keys.dismiss("writePosInterval", "positions are committed with the lines");
    keys.dismiss("idleTimeout cachePatternMatching", "idle files cost nothing");
    if keys.flag("byteOffsetHeader") == Some(true) {
        keys.remark(Verdict::Unsupported, "byteOffsetHeader", "events do not carry their offsets");
    }
    let positions = keys.take("positionFile").unwrap_or("~/.flume/taildir_position.json".into());
    if positions.starts_with('~') {
        keys.remark(Verdict::Note, "positionFile", "check that `import_positions` names the home of Flume's user");
    }
    let home = directories::BaseDirs::new().map_or("~".into(), |dirs| dirs.home_dir().display().to_string());
    let positions = positions.strip_prefix("~/").map_or(positions.clone(), |rest| format!("{home}/{rest}"));
    let start_at = keys.flag("skipToEnd").filter(|skips| *skips).map(|_| "end");
    let mut groups = Vec::<(toml::Table, Vec<String>)>::new();
    for group in keys.list("filegroups") {
        let key = format!("filegroups.{group}");
        let Some(path) = keys.require(&key) else { continue };
        let (dir, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let (name, exact) = glob(name);
        if !exact {
            keys.remark(Verdict::Unsupported, &key, format_args!("no glob means just this; {name} may match more"));
        }
        if name.starts_with(['*', '?']) {
            keys.remark(Verdict::Note, &key, "names that begin with a dot need a glob that does");
        }
        let (headers, path) = (table(keys.split_off(&format!("headers.{group}.")).take_all()), format!("{dir}{name}"));
        match groups.iter_mut().find(|(other, _)| *other == headers) {
            Some((_, paths)) => paths.push(path),
            None => groups.push((headers, vec![path])),
        }
    }
    let sources = groups.into_iter().map(|(headers, paths)| {
        (Part::new("taildir").with("paths", paths).with("import_positions", &*positions))
            .maybe("start_at", start_at)
            .maybe("headers", Some(headers).filter(|headers| !headers.is_empty()))
    });
    sources.collect()
}

fn spooldir(keys: &mut Keys, chain: &mut Vec<Part>) -> Option<Part> {
    file_header(keys, chain);
    let name = keys.take("basenameHeaderKey").unwrap_or("basename".into());
    if keys.flag("basenameHeader") == Some(true) {
        chain.push(Part::new("extract").with("header", "file").with("pattern", format!("(?<{name}>[^/]+)$")));
    }
    keys.dismiss("trackerDir", "positions are committed with the lines");
    keys.dismiss("decodeErrorPolicy *maxLineLength", "any bytes pass, and lines of up to 1 MiB stay whole");
    keys.parsed("consumeOrder", "oldest, the only order here", |word| {
        word.eq_ignore_ascii_case("oldest").then_some(())
    });
    keys.parsed("deserializer", "LINE, the only one here", |word| word.eq_ignore_ascii_case("line").then_some(()));
    let deletes = keys.word("deletePolicy").as_deref() == Some("immediate");
    let keeps = keys.word("trackingPolicy").as_deref() == Some("tracker_dir") && !deletes;
    if keeps {
        keys.remark(
            Verdict::Note,
            "trackingPolicy",
            "Flume's marks are not read; move away the files that it has done",
        );
    }
    let source = (Part::new("spooldir").with("dir", keys.require("spoolDir")?))
        .maybe("when_done", deletes.then_some("delete").or(keeps.then_some("keep")))
        .maybe("suffix", keys.take("fileSuffix"))
        .maybe("include", keys.parsed("includePattern", "a pattern that * and ? can express", name_globs))
        .maybe("exclude", keys.parsed("ignorePattern", "a pattern that * and ? can express", name_globs))
        .flag("recursive", keys.flag("recursiveDirectorySearch") == Some(true));
    Some(source.maybe("encoding", encoding(keys, "inputCharset")))
}

fn exec(keys: &mut Keys) -> Option<Part> {
    let (command, mut words) = (keys.require("command")?, keys.list("shell"));
    if command.starts_with("tail ") {
        keys.remark(Verdict::Note, "command", "a taildir source would lose and repeat nothing at a restart");
    }
    if words.is_empty() && command.contains("${") {
        keys.remark(
            Verdict::Unsupported,
            "command",
            "variables are not read in a list; write it as one string, for the shell",
        );
    }
    if words.is_empty() {
        words.extend(command.split_whitespace().map(Into::into))
    } else {
        words.push(command)
    }
    keys.dismiss("logStdErr", "standard error always goes to the agent's log");
    let restarts = keys.flag("restart") == Some(true);
    // Flume's way to run a command periodically.
    let every = keys.number("restartThrottle").filter(|pause| restarts && positive(pause)).map(millis);
    let source = Part::new("exec").with("command", words).flag("restart", restarts && every.is_none());
    Some(source.maybe("every", every).maybe("encoding", encoding(keys, "charset")))
}

fn netcat(keys: &mut Keys) -> Part {
    keys.dismiss("max-line-length", "lines of up to 1 MiB stay whole, and longer ones are split");
    let source = Part::new("netcat").with("listen", listen(keys, "bind"));
    source.flag("ack", keys.flag("ack-every-event").unwrap_or(true)).maybe("encoding", encoding(keys, "encoding"))
}

fn avro(keys: &mut Keys) -> Part {
    if keys.flag("ipFilter") == Some(true) {
        keys.remark(Verdict::Unsupported, "ipFilter", "use a firewall, or client certificates");
    }
    let source = super::sinks::link(Part::messages("avro").with("listen", listen(keys, "bind")), keys);
    let has_tls = source.get("tls").is_some();
    source.maybe("verify_clients", has_tls.then_some(false))
}

fn syslog(keys: &mut Keys, transport: &str) -> Part {
    keys.dismiss("eventSize", "messages of up to 1 MiB stay whole");
    keys.remark(Verdict::Note, "type", "the headers are `facility` and `severity`, and hold names, not numbers");
    let whole = keys.word("keepFields").is_some_and(|fields| fields != "false" && fields != "none");
    Part::new("syslog")
        .with("listen", format!("{transport}:{}", listen(keys, "host")))
        .maybe("body", (!whole).then_some("message"))
}

fn kafka(keys: &mut Keys, chain: &mut Vec<Part>) -> Option<Part> {
    let header = keys.take("topicHeader").unwrap_or("topic".into());
    if keys.flag("setTopicHeader") != Some(false) {
        chain.push(Part::new("set").with("headers", table([(header, "{category}")])));
    }
    keys.remark(Verdict::Note, "type", "events have no `partition` or `offset` header");
    let source = Part::new("kafka").with("brokers", super::sinks::comma_list(keys, "kafka.bootstrap.servers")?);
    let from_start = keys.word("kafka.consumer.auto.offset.reset").as_deref() == Some("earliest");
    let source = source.with("topics", super::sinks::comma_list(keys, "kafka.topics")?);
    let group = keys.take("kafka.consumer.group.id").unwrap_or("flume".into());
    Some(source.with("group", group).maybe("start_at", (!from_start).then_some("end")))
}
