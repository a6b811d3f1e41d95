//! Scribe's listener and its routing.

mod stores;
mod syntax;

use anyhow::{Result, ensure};

use super::draft::{Part, positive};
use super::{Draft, Remarks, Verdict};
use stores::Context;
use syntax::Block;

pub fn translate(text: &str, remarks: &Remarks) -> Result<Draft> {
    let (mut root, mut draft) = (syntax::parse(text, remarks)?, Draft::default());
    root.pass_down();
    let port = root.number("port").filter(positive).unwrap_or_else(|| {
        root.keys.remark(
            Verdict::Note,
            "port",
            "it is missing; 1463 is assumed, so correct `listen` if -p gave another",
        );
        1463
    });
    let source = Part::messages("scribe")
        .with("listen", format!("0.0.0.0:{port}"))
        .maybe("rate_limit", root.number("max_msg_per_second").filter(positive))
        .maybe("max_connections", root.number("max_conn").filter(positive));
    draft.sources.push(("Scribe's port".into(), source));
    let per_category = root.keys.flag("new_thread_per_category").unwrap_or(true);
    root.keys.dismiss("max_queue_size check_interval", "the spool is the queue; see [spool]");
    root.keys.dismiss("num_thrift_server_threads", "threads follow the cores");

    let mut stores = Vec::from_iter(root.blocks.extract_if(.., |block| block.name.starts_with("<store")));
    ensure!(!stores.is_empty(), "it has no <store>; is it Scribe's?");
    let names = Vec::from_iter(stores.iter_mut().map(category_names));
    let prefixes = Vec::from_iter(names.iter().flatten().filter(|name| name.ends_with('*')));
    for (mut block, names) in stores.into_iter().zip(&names) {
        let is_model = block.keys.peek("categories").is_some() || names.iter().any(|name| is_pattern(name));
        let (comment, own) = (format!("The <store> at line {}", block.keys.owner.1), names.join(":"));
        let names = Vec::from_iter(names.iter().filter(|name| is_reachable(name, &prefixes, &mut block)).cloned());
        if names.is_empty() {
            block.dismiss_all("no category reaches this store");
            continue;
        }
        let store = stores::translate(&mut block, &Context::new(own, is_model && per_category));
        let (default, named): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name == "default");
        draft.stores.extend((!named.is_empty()).then(|| (comment.clone(), store.clone().with("categories", named))));
        draft.stores.extend((!default.is_empty()).then_some((comment, store)));
    }
    draft.drop_the_rest();
    Ok(draft)
}

fn category_names(block: &mut Block) -> Vec<String> {
    let names = Vec::from_iter(block.keys.take("category").into_iter().chain(block.keys.list("categories")));
    if names.is_empty() {
        block.keys.remark(Verdict::Unsupported, "category", "it is missing");
    }
    names
}

fn is_pattern(name: &str) -> bool {
    name == "default" || name.ends_with('*')
}

/// Of the prefixes that fit, Scribe takes the first in byte order, and edge-agent the longest.
fn is_reachable(name: &str, prefixes: &[&String], block: &mut Block) -> bool {
    let key = if block.keys.peek("category") == Some(name) { "category" } else { "categories" };
    if name.strip_suffix('*').unwrap_or(name).contains(['*', '?']) {
        block.keys.remark(Verdict::Unsupported, key, format_args!("in {name}, * and ? would be wildcards"));
    }
    let shadows = |other: &&&String| other.as_str() < name && name.starts_with(&other[..other.len() - 1]);
    let shadow = prefixes.iter().find(shadows).filter(|_| name.ends_with('*'));
    shadow.inspect(|other| block.keys.remark(Verdict::Note, key, format_args!("{other} got all of {name}"))).is_none()
}
