//! Scribe's stores.

use super::syntax::Block;
use crate::migrate::SECONDARY;
use crate::migrate::Verdict;
use crate::migrate::draft::{Part, amount, bytes, millis, positive, seconds};
use crate::template::literal;

const QUEUE_KEYS: &str = "target_write_size max_batch_size max_write_interval max_write_size must_succeed";
const FILE_KEYS: &str = "file_path base_filename base_symlink_name create_symlink use_hostname_sub_directory \
    sub_directory rotate_* max_size chunk_size write_* add_newlines fs_type";

/// What a store gets from those above it.
#[derive(Clone)]
pub struct Context {
    category: String,
    /// Scribe makes a copy of the store for each category.
    cloned: bool,
    /// It has siblings, which its outage must not hold up.
    nested: bool,
    /// A bucket's directory, as a template.
    subdir: String,
}

impl Context {
    pub fn new(category: String, cloned: bool) -> Context {
        Context { category, cloned, nested: false, subdir: String::new() }
    }
}

pub fn translate(block: &mut Block, context: &Context) -> Part {
    let cloned = &Context { cloned: true, ..context.clone() };
    let store = match block.keys.word("type").as_deref() {
        Some("file") => Some(file(block, context, false)),
        Some("thriftfile") => Some(file(block, context, true)),
        Some("multifile") => Some(file(block, cloned, false)),
        Some("thriftmultifile") => Some(file(block, cloned, true)),
        Some("category") => required(block, "model", cloned),
        Some("network") => Some(network(block)),
        Some("buffer") => buffer(block, context),
        Some("bucket") => bucket(block, context),
        Some("multi") => multi(block, context),
        Some("null") => Some(Part::new("null")),
        _ => {
            block.keys.remark(Verdict::Unsupported, "type", "it is missing, or none of Scribe's");
            None
        }
    };
    let Some(store) = store else { return Part::stand_in(&mut block.keys) };
    block.keys.dismiss(QUEUE_KEYS, "the spool batches, and retries until it succeeds");
    block.keys.dismiss(FILE_KEYS, "it has no effect on this store in Scribe");
    block.keys.dismiss("category categories", "only the outermost store's counts");
    store
}

fn required(block: &mut Block, name: &str, context: &Context) -> Option<Part> {
    let store = block.child(name).map(|mut child| translate(&mut child, context));
    if store.is_none() {
        block.keys.remark(Verdict::Unsupported, &format!("<{name}>"), "it is missing");
    }
    store
}

fn file(block: &mut Block, context: &Context, thrift: bool) -> Part {
    let is_hdfs = block.keys.word("fs_type").as_deref() == Some("hdfs");
    let mut dir = literal(block.keys.take("file_path").as_deref().unwrap_or("/tmp").trim_end_matches('/'));
    dir += &context.subdir;
    let base = if context.cloned {
        block.keys.dismiss("base_filename", "the category takes its place, as it did in Scribe");
        dir += "/{category}";
        "{category}".into()
    } else {
        literal(&block.keys.take("base_filename").unwrap_or(context.category.clone()))
    };
    if block.keys.flag("use_hostname_sub_directory") == Some(true) {
        dir += "/{collector}";
    } else if let Some(name) = block.keys.take("sub_directory") {
        dir += &format!("/{}", literal(&name));
    }
    let rotation = rotation(block);
    let date = if rotation.is_some() { "-%Y-%m-%d" } else { "" };
    let mut store = Part::new(if is_hdfs { "hdfs" } else { "file" })
        .with("path", format!("{dir}/{base}{date}_{{seq:5}}"))
        .maybe("rotate_size", Some(block.number("max_size").unwrap_or(1_000_000_000)).filter(positive).map(bytes));
    if let Some((period, offset)) = rotation {
        // A file keeps the date on which it was begun.
        let offset = Some(offset).filter(positive).map(seconds);
        store = (store.with("rotate_every", seconds(period)).maybe("rotate_offset", offset.clone()))
            .with("round", seconds(period))
            .maybe("round_offset", offset)
            .with("timezone", "local")
            .with("path_time", "arrival");
    }
    store = if thrift { thrift_format(block, store) } else { text_format(block, store) };
    if is_hdfs {
        block.keys.remark(Verdict::Note, "fs_type", "in HDFS, {seq} is a time, and an open file ends in .tmp");
        block.keys.settle("write_meta write_stats create_symlink", Verdict::Unsupported, "`hdfs` has no such key");
        return store;
    }
    let link = block.keys.take("base_symlink_name").map_or(base, |name| literal(&name));
    let link = block.keys.flag("create_symlink").unwrap_or(true).then(|| format!("{dir}/{link}_current"));
    let store =
        store.maybe("symlink", link).maybe("close_idle", rotation.is_none_or(|it| it.0 > 3600).then_some("365d"));
    match thrift {
        true => store,
        false => ["write_meta", "write_stats"]
            .iter()
            .fold(store, |store, key| store.flag(key, block.keys.flag(key) == Some(true))),
    }
}

/// The period and its offset, in seconds.
fn rotation(block: &mut Block) -> Option<(i64, i64)> {
    let minute = |block: &mut Block| 60 * block.number("rotate_minute").unwrap_or(15).min(59);
    match block.keys.word("rotate_period")?.as_str() {
        "never" => None,
        "hourly" => Some((3600, minute(block))),
        "daily" => Some((86_400, 3600 * block.number("rotate_hour").unwrap_or(1).min(23) + minute(block))),
        _ => {
            let units = [("|s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];
            let period =
                block.keys.parsed("rotate_period", "a period", |text| amount(text, &units).filter(positive))?;
            block.keys.remark(Verdict::Note, "rotate_period", "it counts on the clock, not from a file's opening");
            Some((period, 0))
        }
    }
}

fn text_format(block: &mut Block, store: Part) -> Part {
    let adds_newlines = block.keys.flag("add_newlines") == Some(true);
    (store.maybe("newline", (!adds_newlines).then_some("never")))
        .maybe("chunk_size", block.number("chunk_size").filter(positive).map(bytes))
        .flag("write_category", block.keys.flag("write_category") == Some(true))
}

fn thrift_format(block: &mut Block, store: Part) -> Part {
    block.keys.dismiss("flush_frequency_ms msg_buffer_size", "every write is synced");
    match block.keys.flag("use_simple_file") {
        Some(true) => store.with("newline", "never"),
        _ => store.with("format", "thrift").maybe("chunk_size", block.number("chunk_size").filter(positive).map(bytes)),
    }
}

fn network(block: &mut Block) -> Part {
    block.keys.dismiss("use_conn_pool ignore_network_error", "each store keeps one connection, and retries");
    let store = Part::network("scribe", &mut block.keys, "remote_host", "remote_port");
    store.maybe("timeout", block.number("timeout").filter(positive).map(millis))
}

fn buffer(block: &mut Block, context: &Context) -> Option<Part> {
    let retries = "buffer_send_rate retry_interval* *_retry_interval adaptive_backoff max_random_offset";
    block.keys.dismiss(retries, "a store is tried again within 5 s, and its backlog is sent at once");
    block.keys.dismiss("flush_streaming buffer_bypass_max_ratio max_queue_length", "the spool keeps the order");
    let primary = required(block, "primary", &Context { nested: false, ..context.clone() })?;
    let mut secondary = block.child("secondary");
    let is_file =
        secondary.as_ref().is_some_and(|it| it.keys.peek("type").is_some_and(|it| !it.eq_ignore_ascii_case("null")));
    if let (Some(false), true, Some(secondary)) = (block.keys.flag("replay_buffer"), is_file, &mut secondary) {
        return Some(Part::new("failover").with("stores", vec![primary, translate(secondary, context)]));
    }
    if let Some(secondary) = &mut secondary {
        secondary.keys.remark(Verdict::Note, "size", SECONDARY);
        secondary.dismiss_all("the spool is the secondary");
    }
    Some(if context.nested { Part::new("buffer").with("store", primary) } else { primary })
}

fn multi(block: &mut Block, context: &Context) -> Option<Part> {
    let (context, mut stores) = (Context { nested: true, ..context.clone() }, Vec::new());
    stores.extend(block.child("store0").map(|mut child| translate(&mut child, &context)));
    stores.extend((1..).map_while(|n| block.child(&format!("store{n}"))).map(|mut it| translate(&mut it, &context)));
    block.blocks.iter_mut().for_each(|child| child.dismiss_all("Scribe stops at the first number that is missing"));
    let any = block.keys.parsed("report_success", "all or any", |word| {
        ["all", "any"].iter().position(|known| known.eq_ignore_ascii_case(word)).map(|at| at == 1)
    });
    if stores.is_empty() {
        return required(block, "store0", &context);
    }
    Some(Part::new("multi").maybe("success", any.filter(|any| *any).map(|_| "any")).with("stores", stores))
}

fn bucket(block: &mut Block, context: &Context) -> Option<Part> {
    let Some(count) = block.number("num_buckets").filter(|count| (1..=100_000).contains(count)) else {
        block.keys.remark(Verdict::Unsupported, "num_buckets", "it must be 1 to 100,000");
        return None;
    };
    let by = block.keys.word("bucket_type").unwrap_or_default();
    let range = block.number("bucket_range").filter(|range| *range > 0 && by == "key_range");
    let mut remove_key = block.keys.flag("remove_key") == Some(true);
    if !["key_hash", "key_modulo", "random"].contains(&&*by) && range.is_none() {
        let reason = "there are key_hash, key_modulo, random, and key_range with a bucket_range; others need a plugin";
        block.keys.remark(Verdict::Unsupported, "bucket_type", reason);
        return None;
    }
    if context.cloned && range.is_some() {
        let reason = "in a default or prefix store Scribe forgot it, and put all in bucket 0; here it works";
        block.keys.remark(Verdict::Unsupported, "bucket_range", reason);
    }
    if context.cloned && std::mem::take(&mut remove_key) {
        block.keys.remark(Verdict::NotNeeded, "remove_key", "Scribe ignored it in a default or prefix store");
    }
    let delimiter = block.number("delimiter").filter(|code| ![0, 58].contains(code));
    let delimiter = delimiter.map(|code| char::from(code as u8).to_string());
    let store = (Part::new("bucket").with("buckets", count).with("by", by).maybe("range", range))
        .maybe("delimiter", delimiter)
        .flag("remove_key", remove_key);
    let context = Context { nested: true, ..context.clone() };
    let Some(mut template) = block.child("bucket") else {
        block.keys.dismiss("bucket_subdir bucket_offset failure_bucket", "each bucket has a store of its own");
        let stores = (0..=count).map(|number| required(block, &format!("bucket{number}"), &context));
        return Some(store.with("stores", stores.collect::<Option<Vec<_>>>()?));
    };
    let stem = literal(&block.keys.require("bucket_subdir").unwrap_or_default());
    let (offset, failure) = (block.number("bucket_offset").unwrap_or(0), block.keys.take("failure_bucket"));
    let model = translate(&mut template, &Context { subdir: format!("/{stem}{{bucket:3}}"), ..context });
    if offset == 0 && failure.is_none() {
        return Some(store.with("store", model));
    }
    let stores = (0..=count).map(|number| {
        let own = failure.as_deref().filter(|_| number == 0).map(literal);
        let own = own.unwrap_or_else(|| format!("{stem}{:03}", number.saturating_add(offset)));
        ["path", "symlink"].iter().fold(model.clone(), |store, key| {
            let text = model.get(key).and_then(toml::Value::as_str);
            store.maybe(key, text.map(|text| text.replace(&format!("{stem}{{bucket:3}}"), &own)))
        })
    });
    Some(store.with("stores", Vec::from_iter(stores)))
}
