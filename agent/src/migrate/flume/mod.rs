//! A Flume agent's wiring. Channels become categories: an event's category lists the channels
//! that it would have entered, and a channel's store takes each category that lists it.

mod interceptors;
mod patterns;
mod sinks;
mod sources;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use java_properties::{LineContent, PropertiesIter};

use super::draft::{Part, millis, positive};
use super::{Draft, Keys, Remarks, Verdict};

const KINDS: [&str; 4] = ["sources", "channels", "sinks", "sinkgroups"];

type Channels = BTreeSet<String>;

pub fn translate(text: &str, agent: Option<&str>, remarks: &Remarks) -> Result<Draft> {
    let (agent, mut keys) = read(text, agent, remarks)?;
    let [mut sources, mut channels, mut sinks, mut groups] = KINDS.map(|kind| {
        let names = indexmap::IndexSet::<String>::from_iter(keys.list(kind));
        Vec::from_iter(names.into_iter().map(|name| {
            let mut own = keys.split_off(&format!("{kind}.{name}."));
            own.owner.0 = format!("{agent}.{}", own.owner.0);
            (name, own)
        }))
    });
    keys.dismiss("sources.* channels.* sinks.* sinkgroups.*", "its component is not listed, so Flume did not run it");
    for (_, channel) in &mut channels {
        if ["kafka", "kafkachannel"].contains(&&*type_of(channel)) {
            channel.settle("*", Verdict::Unsupported, "use a kafka store and a kafka source in this channel's place");
        }
        channel.dismiss("*", "the spool is every channel; see [spool], and let Flume drain its own first");
    }
    let drops_some = |source: &Keys| {
        let selector = source.peek("selector.type").unwrap_or_default().to_lowercase();
        selector.contains("multiplexing") && source.peek("selector.default").is_none()
    };
    let plain = channels.len() <= 1 && !sources.iter().any(|(_, source)| drops_some(source));
    let (mut draft, mut wiring) = (Draft::default(), Wiring { plain, ..Wiring::default() });
    for (name, keys) in &mut sources {
        let parts = sources::translate(keys, &mut wiring);
        draft.sources.extend(parts.into_iter().map(|part| (format!("The source {name}"), part)));
    }
    for (channel, _) in &channels {
        let takers = sinks.extract_if(.., |(_, sink)| sink.peek("channel") == Some(channel));
        let stores =
            takers.map(|(name, mut sink)| (name, (sink.take("channel"), sinks::translate(&mut sink, &wiring)).1));
        let (comment, store) = channel_store(stores.collect(), &mut groups);
        let categories = Vec::from_iter(wiring.sets.iter().filter(|set| set.contains(channel)).map(category));
        match store {
            Some(store) if wiring.plain => draft.stores.push((comment, store)),
            Some(store) if !categories.is_empty() => draft.stores.push((comment, store.with("categories", categories))),
            Some(_) => keys.remark(
                Verdict::Note,
                "channels",
                format_args!("no source fills {channel}, so its sinks are left out"),
            ),
            None => keys.remark(Verdict::Unsupported, "channels", format_args!("no sink empties {channel}")),
        }
    }
    for (_, sink) in &mut sinks {
        sink.remark(Verdict::Unsupported, "channel", "it is missing, or names no listed channel");
        sink.settle("*", Verdict::Unsupported, "its sink has no channel");
    }
    if wiring.sets.contains(&Channels::new()) {
        let store = Part::new("null").with("categories", vec![category(&Channels::new())]);
        draft.stores.push(("What the selector gave to no channel".into(), store));
    }
    draft.complete(&mut keys);
    Ok(draft)
}

/// The agent's name, and its keys without that.
fn read<'r>(text: &str, wanted: Option<&str>, remarks: &'r Remarks) -> Result<(String, Keys<'r>)> {
    let mut pairs = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        let line = line.context("it is not a Java properties file")?;
        if let LineContent::KVPair(key, value) = line.content() {
            pairs.push((key.trim().to_owned(), value.trim().replace("${env:", "${"), line.line_number()));
        }
    }
    let agent_of = |key: &str| {
        let (agent, rest) = key.split_once('.')?;
        KINDS.contains(&&*rest.split('.').next()?.to_lowercase()).then(|| agent.to_owned())
    };
    let agents = BTreeSet::from_iter(pairs.iter().filter_map(|(key, ..)| agent_of(key)));
    let listed = Vec::from_iter(agents.iter().cloned());
    ensure!(!agents.is_empty(), "it has no key such as a1.sources; is it Flume's?");
    let agent = match (wanted, &listed[..]) {
        (Some(name), _) if agents.contains(name) => name.to_owned(),
        (None, [only]) => only.clone(),
        _ => bail!("its agents are {}; choose one with --agent", listed.join(", ")),
    };
    let mut keys = Keys::new(&agent, 1, remarks);
    for (key, value, line) in pairs {
        if value.contains("${sys:") {
            remarks.add(Verdict::Unsupported, line, &key, "there are no system properties; use the environment");
        }
        match key.strip_prefix(&format!("{agent}.")) {
            Some(name) => keys.insert(name, &key, &value.replace("${sys:", "${"), line),
            None if agent_of(&key).is_some() => remarks.add(Verdict::NotNeeded, line, &key, "it is another agent's"),
            None => remarks.add(Verdict::NotNeeded, line, &key, "it belongs to no agent, so Flume skips it"),
        }
    }
    Ok((agent, keys))
}

/// An alias, or the last part of a class's name, in lower case.
fn type_of(keys: &mut Keys) -> String {
    let name = keys.word("type").unwrap_or_default();
    name.trim_end_matches("$builder").rsplit('.').next().unwrap_or_default().to_owned()
}

#[derive(Default)]
struct Wiring {
    /// All events enter one channel, so no category is needed.
    plain: bool,
    /// Each set of channels that some event enters.
    sets: BTreeSet<Channels>,
    /// For the sources whose events come with a time: whether an interceptor replaces it.
    restamped: BTreeSet<bool>,
}

fn category(channels: &Channels) -> String {
    if channels.is_empty() { "no-channel".into() } else { Vec::from_iter(channels.iter().cloned()).join("+") }
}

impl Wiring {
    /// The source's category, and the interceptors that do its selector's work.
    fn select(&mut self, keys: &mut Keys) -> (Option<String>, Vec<Part>) {
        let all = Channels::from_iter(keys.list("channels"));
        if all.is_empty() {
            keys.remark(Verdict::Unsupported, "channels", "it is missing");
        }
        let (mut selector, mut rules) = (keys.split_off("selector."), Vec::new());
        let default = match &*type_of(&mut selector) {
            "multiplexing" | "multiplexingchannelselector" => {
                let header = selector.take("header").unwrap_or("flume.selector.header".into());
                let default = Channels::from_iter(selector.list("default"));
                let mut mapping = indexmap::IndexMap::<String, Channels>::new();
                for (prefix, base) in [("mapping.", Channels::new()), ("optional.", default.clone())] {
                    for (value, names) in selector.split_off(prefix).take_all() {
                        mapping.entry(value).or_insert(base.clone()).extend(names.split_whitespace().map(Into::into));
                    }
                }
                for (value, channels) in mapping.into_iter().filter(|_| !self.plain) {
                    let rule =
                        Part::new("set").with("header", &*header).with("when", format!("^{}$", regex::escape(&value)));
                    rules.push(rule.with("category", category(&channels)));
                    self.sets.insert(channels);
                }
                default
            }
            "" | "replicating" | "replicatingchannelselector" => {
                selector.dismiss("optional", "a store that is down holds up no other until the spool is full");
                all
            }
            _ => (selector.remark(Verdict::Unsupported, "type", "it is translated as replicating"), all).1,
        };
        self.sets.insert(default.clone());
        ((!self.plain).then(|| category(&default)), rules)
    }
}

/// Sinks and groups that share a channel compete for its events.
fn channel_store(mut sinks: Vec<(String, Part)>, groups: &mut [(String, Keys)]) -> (String, Option<Part>) {
    let names = Vec::from_iter(sinks.iter().map(|(name, _)| name.as_str())).join(", ");
    let (comment, mut takers) = (format!("The sink{} {names}", if sinks.len() == 1 { "" } else { "s" }), Vec::new());
    for (_, group) in groups {
        let listed = group.list("sinks");
        let mut members = Vec::from_iter(sinks.extract_if(.., |(name, _)| listed.contains(name)));
        if members.is_empty() {
            continue;
        }
        if members.len() < listed.len() {
            group.remark(Verdict::Unsupported, "sinks", "they do not all exist and share one channel");
        }
        let mut processor = group.split_off("processor.");
        let is_failover = type_of(&mut processor).starts_with("failover");
        let mut priorities = processor.split_off("priority.");
        members.sort_by_cached_key(|(name, _)| {
            let priority = priorities.parsed(name, "a whole number", |text| text.parse::<i32>().ok());
            (std::cmp::Reverse(priority.unwrap_or(-1)), listed.iter().position(|other| other == name))
        });
        let rest = processor.number(if is_failover { "maxpenalty" } else { "selector.maxTimeOut" });
        processor.dismiss("backoff selector", "frames are shared evenly among the children that are up");
        let store = Part::new(if is_failover { "failover" } else { "round_robin" });
        let store = store.maybe("max_backoff", rest.filter(positive).map(millis));
        takers.push(store.with("stores", Vec::from_iter(members.into_iter().map(|(_, store)| store))));
    }
    takers.extend(sinks.into_iter().map(|(_, store)| store));
    takers.dedup();
    (comment, if takers.len() > 1 { Some(Part::new("round_robin").with("stores", takers)) } else { takers.pop() })
}

impl Draft {
    /// A configuration needs a source and a store to be valid.
    fn complete(&mut self, keys: &mut Keys) {
        if self.sources.is_empty() {
            keys.remark(Verdict::Unsupported, "sources", "none could be translated");
            self.sources.push(("In place of a source".into(), Part::new("stdin")));
        }
        if self.stores.is_empty() {
            keys.remark(Verdict::Unsupported, "sinks", "none could be translated");
            self.stores.push(("In place of a sink".into(), Part::stand_in(keys)));
        }
    }
}
