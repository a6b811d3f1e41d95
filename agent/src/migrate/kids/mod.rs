//! Kids' listeners and stores.

mod syntax;

use anyhow::{Result, ensure};

use super::draft::{Part, address, amount, bytes, positive, seconds};
use super::{Draft, Keys, Remarks, SECONDARY, Verdict};
use crate::template::literal;
use syntax::Block;

const TIMES: [(&str, i64); 4] = [("s|sec", 1), ("m|min", 60), ("h|hour", 3600), ("d|day", 86_400)];
const SIZES: [(&str, i64); 4] = [("|b|byte", 1), ("k|kb", 1 << 10), ("m|mb", 1 << 20), ("g|gb", 1 << 30)];

pub fn translate(text: &str, remarks: &Remarks) -> Result<Draft> {
    let (mut root, mut draft) = (syntax::parse(text, remarks)?, Draft::default());
    ensure!(!root.blocks.is_empty(), "it has no store and no listen block; is it Kids'?");
    let ignore_case = root.keys.flag("ignore_case") == Some(true);
    let options = client_limits(&mut root.keys);
    root.keys.dismiss("worker_threads", "threads follow the cores");
    let mut places = Vec::new();
    for block in &mut root.blocks {
        match block.head[0].as_str() {
            "log" => block.keys.dismiss("level file", "the agent's own log goes to stderr, and so to the journal"),
            "listen" => {
                let host = block.keys.take("host").unwrap_or("0.0.0.0".into());
                places.extend(block.keys.take("port").map(|port| address(&host, &port)));
                places.extend(block.keys.take("socket").map(|path| format!("unix:{path}")));
            }
            "store" if draft.stores.is_empty() => {
                let comment = format!("The store at line {}", block.keys.owner.1);
                draft.stores.push((comment, store(block, false, ignore_case)));
            }
            _ => remarks.add(
                Verdict::Unsupported,
                block.keys.owner.1,
                &block.keys.owner.0,
                "Kids has one store, and no other such block",
            ),
        }
    }
    if places.is_empty() {
        root.keys.remark(Verdict::Note, "listen", "it is missing; port 3388 on loopback is assumed");
        places.push("127.0.0.1:3388".into());
    }
    for place in places {
        let source =
            Part::messages("redis").with("listen", place).with("subscribe", true).flag("ignore_case", ignore_case);
        let source = options.iter().fold(source, |source, (key, value)| source.maybe(key, value.clone()));
        draft.sources.push(("Where Kids listened. As there, any client may subscribe".into(), source));
    }
    draft.drop_the_rest();
    Ok(draft)
}

fn client_limits(keys: &mut Keys) -> [(&'static str, Option<toml::Value>); 4] {
    let limits =
        keys.parsed("nlimit.pubsub", "two sizes and a time", |text| match Vec::from_iter(text.split(' '))[..] {
            [hard, soft, time] => {
                Some([amount(hard, &SIZES)?, amount(soft, &SIZES)?, amount(time, &TIMES).or(time.parse().ok())?])
            }
            _ => None,
        });
    let [hard, soft, time] = limits.unwrap_or_default().map(|limit| Some(limit).filter(positive));
    keys.dismiss("nlimit.normal nlimit.networkstore", "a client that does not read its replies is held back");
    [
        ("max_clients", keys.number("max_clients").filter(positive).map(Into::into)),
        ("hard_output_limit", hard.map(|size| bytes(size).into())),
        ("soft_output_limit", soft.or(hard).map(|size| bytes(size).into())),
        ("soft_output_time", time.map(|time| seconds(time).into())),
    ]
}

fn store(block: &mut Block, nested: bool, ignore_case: bool) -> Part {
    let kind = block.head.get(1).map_or("", String::as_str);
    let mut children = |nested| Vec::from_iter(block.blocks.iter_mut().map(|child| store(child, nested, ignore_case)));
    let part = match kind {
        "null" => Some(Part::new("null")),
        "file" => file(&mut block.keys),
        "network" => Some(match block.keys.take("socket") {
            Some(path) => Part::new("network").with("protocol", "redis").with("address", format!("unix:{path}")),
            None => Part::network("redis", &mut block.keys, "host", "port"),
        }),
        "priority" => group("failover", children(true)),
        "multiple" => group("multi", children(true)).map(|multi| {
            let all = block.keys.word("success").as_deref() == Some("all");
            multi.maybe("success", (!all).then_some("any"))
        }),
        "buffer" => buffer(&mut block.blocks, nested, ignore_case),
        _ => None,
    };
    let topic = block.keys.take("topic").filter(|topic| topic != "*");
    if topic.as_ref().is_some_and(|topic| topic.contains(['[', '\\'])) {
        block.keys.remark(Verdict::Unsupported, "topic", "`categories` has only * and ?; list the names");
    } else if ignore_case && topic.as_ref().is_some_and(|topic| topic.contains(char::is_alphabetic)) {
        block.keys.remark(Verdict::Unsupported, "topic", "`categories` minds letter case; list the spellings in use");
    }
    let part = part.unwrap_or_else(|| {
        block.keys.remark(Verdict::Unsupported, "the type", "it is none of Kids', or the store lacks a part");
        Part::stand_in(&mut block.keys)
    });
    block.keys.dismiss("host port socket path name rotate success", "it has no effect on this store in Kids");
    part.maybe("categories", topic.map(|topic| vec![topic]))
}

/// It takes only what some child does, so that the rest is dropped as it was.
fn group(kind: &str, children: Vec<Part>) -> Option<Part> {
    let lists = children.iter().map(|child| child.get("categories")?.as_array().cloned()).collect::<Option<Vec<_>>>();
    (!children.is_empty())
        .then(|| Part::new(kind).maybe("categories", lists.map(|lists| lists.concat())).with("stores", children))
}

fn buffer(blocks: &mut [Block], nested: bool, ignore_case: bool) -> Option<Part> {
    let has_role = |block: &Block, role| block.head.get(2).is_some_and(|word| word == role);
    for secondary in blocks.iter_mut().filter(|block| has_role(block, "secondary")) {
        secondary.keys.remark(Verdict::Note, "size", SECONDARY);
        secondary.keys.dismiss("*", "the spool is the secondary");
    }
    let primary = store(blocks.iter_mut().find(|block| has_role(block, "primary"))?, false, ignore_case);
    if !nested {
        return Some(primary);
    }
    let buffer = Part::new("buffer").maybe("categories", primary.get("categories").cloned());
    Some(buffer.with("store", primary.without("categories")))
}

fn file(keys: &mut Keys) -> Option<Part> {
    let fields = [("[topic]", "{category}"), ("[date]", "%Y-%m-%d"), ("[time]", "%H-%M-%S")];
    let fill = |text: &str| fields.iter().fold(literal(text), |text, (old, new)| text.replacen(old, new, 1));
    let (dir, name) = (keys.require("path")?, keys.require("name")?);
    let store = Part::new("file").with("path", format!("{}/{}", fill(dir.trim_end_matches('/')), fill(&name)));
    keys.dismiss("flush", "every write is synced");
    if ![dir, name].iter().any(|text| text.contains("[date]") || text.contains("[time]")) {
        return Some(store);
    }
    let period = keys.parsed("rotate", "a period", |text| match &*text.to_lowercase() {
        "hourly" => Some(3600),
        "daily" => Some(86_400),
        text => amount(text, &TIMES).filter(positive),
    });
    let period = period.unwrap_or_else(|| {
        keys.remark(Verdict::Note, "rotate", "without it Kids named files by its start; here there is one a day");
        86_400
    });
    // Kids counts periods from 1970 in UTC, and prints them in local time.
    let zone = jiff::tz::TimeZone::system().to_offset(jiff::Timestamp::now());
    let offset = Some(i64::from(zone.seconds()).rem_euclid(period)).filter(positive);
    if offset.is_some() {
        keys.remark(Verdict::Note, "rotate", format_args!("`round_offset` is for this machine's present zone, {zone}"));
    }
    let store = store.with("round", seconds(period)).maybe("round_offset", offset.map(seconds));
    Some(store.with("timezone", "local").with("path_time", "arrival"))
}
