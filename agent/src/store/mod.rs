//! Where events end up. Leaves write; the others hold stores and nest freely.
//!
//! Stores come to life in two steps. Preparing checks and loads all that can be wrong, and
//! touches nothing, so `validate` and a reload can stop there. Starting sets them to work.

mod bucket;
mod buffer;
mod compose;
mod console;
mod courier;
mod file;
mod group;
mod kafka;
mod mailbox;
mod multi;
mod network;
mod otlp;
mod remote;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::delivery::{Children, Store};
use crate::event::Codec;
use crate::route::Places;
use crate::settings::{List, Origin};
use crate::spool::Spool;
use crate::task::Crew;
use crate::wire::outside::shown_url;
use crate::wire::tls;
pub use buffer::Buffers;
pub use remote::inherit;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "store")]
pub struct Settings {
    /// Its name in messages and metrics, and the owner of its backlog. The default comes from where it writes.
    pub name: Option<String>,
    /// Exact names, or patterns with `*` and `?`. Without it, the store takes what no other names.
    #[serde(default)]
    pub categories: List<String>,
    #[serde(rename = "@kind")]
    pub kind: Kind,
    #[serde(rename = "@origin")]
    #[schemars(skip)]
    pub origin: Origin,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Kind {
    /// Writes local files, each event exactly once.
    File(Box<file::Settings>),
    /// Sends to a collector, or to Scribe, Flume or Kids.
    Network(Box<network::Settings>),
    /// Writes files in HDFS, each event exactly once. `rotate_size` is 1 GiB by default, and the working suffix `.tmp`.
    Hdfs(Box<remote::hdfs::Settings>),
    /// Writes objects in S3, each event exactly once. `rotate_size` is 128 MiB by default, and `rotate_every` 5m.
    /// An object appears whole, so it takes no `in_progress_prefix` or `in_progress_suffix`.
    S3(Box<remote::s3::Settings>),
    /// Produces to Kafka.
    Kafka(Box<kafka::Settings>),
    /// Posts OpenTelemetry logs over HTTP.
    Otlp(Box<otlp::Settings>),
    /// Sends to the first child that works, and returns to an earlier one when it is back.
    Failover(group::Settings),
    /// Shares frames among the children that work.
    RoundRobin(group::Settings),
    /// Gives every child a copy.
    Multi(multi::Settings),
    /// Sorts events into numbered buckets by a key.
    Bucket(Box<bucket::Settings>),
    /// Puts a spool of its own in front of a store, so that the store's outage holds up nothing else.
    Buffer(buffer::Settings),
    /// Writes each body and a newline to standard output.
    Stdout(console::Stdout),
    /// Writes each event, with its category and headers, to the agent's own log.
    Logger(console::Logger),
    /// Discards events.
    Null(console::Null),
}

/// What a store is told of its surroundings while it is prepared.
#[derive(Clone)]
pub struct Site {
    pub host: String,
    pub tls: tls::Files,
    pub max_backoff: Duration,
    pub plugin_cache: PathBuf,
    /// Set below a `bucket` store.
    pub bucket: Option<u32>,
    /// Some other store may get the same events.
    pub copied: bool,
    /// Those of the store at the top.
    pub categories: Vec<String>,
}

/// What the stores of one configuration share while they run.
pub struct Yard {
    pub data_dir: PathBuf,
    pub spool: Spool,
    pub dead: Spool,
    /// For what no child of a store takes.
    pub dead_end: Arc<dyn Store>,
    pub buffers: Arc<Mutex<Buffers>>,
    /// Tells what feeds a store to send no more, before `crew` stops.
    pub winding_down: CancellationToken,
    pub lanes: Crew,
    /// The epoch of the spool that feeds these stores.
    pub epoch: u64,
    pub crew: Crew,
    /// With `--once`, there is no next start to finish what is left.
    pub once: bool,
    /// What this agent tells its collectors about itself.
    pub report: Arc<dyn Fn() -> String + Send + Sync>,
    /// Stores that write to the same place are one, so that they cannot get in each other's way.
    pub shared: HashMap<String, Arc<dyn Store>>,
}

/// A store that is ready to start.
pub type Prepared = Box<dyn FnOnce(&mut Yard) -> Result<Arc<dyn Store>> + Send>;

impl Settings {
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.describe(Settings::name))
    }

    /// Where it writes, whatever it and the stores below it are named.
    pub fn place(&self) -> String {
        self.describe(Settings::place)
    }

    fn describe(&self, child: fn(&Settings) -> String) -> String {
        let joined = |kind: &str| {
            let mut names = Vec::from_iter(self.children().iter().map(child));
            names.sort();
            format!("{kind}({})", names.join(", "))
        };
        match &self.kind {
            Kind::File(file) => format!("file:{}", file.path.text()),
            Kind::Network(network) => network.address.to_string(),
            Kind::Hdfs(hdfs) => hdfs.path.text().into(),
            Kind::S3(s3) => match &s3.endpoint {
                Some(endpoint) => format!("{} at {}", s3.path.text(), shown_url(endpoint)),
                None => s3.path.text().into(),
            },
            Kind::Kafka(kafka) => {
                let broker = kafka.brokers.iter().map(ToString::to_string).min().unwrap_or_default();
                format!("kafka:{} at {broker}", kafka.topic.text())
            }
            Kind::Otlp(otlp) => shown_url(&otlp.url),
            Kind::Failover(_) => joined("failover"),
            Kind::RoundRobin(_) => joined("round_robin"),
            Kind::Multi(_) => joined("multi"),
            Kind::Bucket(_) => joined("bucket"),
            Kind::Buffer(_) => joined("buffer"),
            Kind::Stdout(_) => "stdout".into(),
            Kind::Logger(_) => "logger".into(),
            Kind::Null(_) => "null".into(),
        }
    }

    fn children(&self) -> &[Settings] {
        match &self.kind {
            Kind::Failover(group) | Kind::RoundRobin(group) => &group.stores,
            Kind::Multi(multi) => &multi.stores,
            Kind::Bucket(bucket) => bucket.children(),
            Kind::Buffer(buffer) => std::slice::from_ref(&buffer.store),
            _ => &[],
        }
    }

    /// This store and all below it.
    fn family(&self) -> Vec<&Settings> {
        std::iter::once(self).chain(self.children().iter().flat_map(Settings::family)).collect()
    }

    /// Of those that no other with the same place contradicts.
    fn categories_below(&self) -> Children {
        let mut lists = HashMap::<_, Vec<_>>::new();
        for store in self.children().iter().flat_map(Settings::family) {
            lists.entry(store.place()).or_default().push(store.categories.to_vec());
        }
        let agreed = lists.into_iter().filter(|(_, lists)| lists.iter().all(|list| *list == lists[0]));
        agreed.map(|(place, mut lists)| (place, lists.remove(0))).collect()
    }

    fn leaves(&self) -> impl Iterator<Item = &Settings> {
        self.family().into_iter().filter(|store| store.children().is_empty())
    }

    /// Whether one running store cannot serve all buckets.
    fn differs_by_bucket(&self) -> bool {
        self.family().iter().any(|store| match &store.kind {
            Kind::Network(network) => network.has_bucket(),
            Kind::Kafka(kafka) => kafka.has_bucket(),
            Kind::Buffer(_) => true,
            _ => false,
        })
    }

    /// A path like those that each `file` store in it writes for this category.
    pub fn sample_paths(&self, category: &str) -> Vec<PathBuf> {
        let paths = self.family().into_iter().filter_map(|store| match &store.kind {
            Kind::File(file) => Some(store.origin.resolve(file.path.sample(category))),
            _ => None,
        });
        paths.collect()
    }

    /// Where it and the stores below it write.
    pub fn directories(&self) -> Vec<PathBuf> {
        let dirs = self.family().into_iter().filter_map(|store| match &store.kind {
            Kind::File(file) => Some(store.origin.resolve(file.path.fixed_dir())),
            Kind::Buffer(buffer) => buffer.dir.as_ref().map(|dir| store.origin.resolve(dir)),
            _ => None,
        });
        dirs.collect()
    }

    /// Whether an event that reaches this store reaches a leaf.
    pub fn has_place_for(&self, category: &[u8]) -> bool {
        let takes =
            |child: &Settings| crate::wildcard::admits(&child.categories, category) && child.has_place_for(category);
        self.children().is_empty() || self.children().iter().any(takes)
    }

    pub fn prints(&self) -> bool {
        self.family().iter().any(|store| matches!(store.kind, Kind::Stdout(_)))
    }

    /// Frames are compressed only where they cross a network.
    pub fn codec(&self) -> Codec {
        let codecs = self.family().into_iter().filter_map(|store| match &store.kind {
            Kind::Network(network) => Some(network.codec()),
            _ => None,
        });
        codecs.max().unwrap_or(Codec::Plain)
    }

    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        self.origin.blame(match &self.kind {
            Kind::File(file) => file.prepare(self.name(), &self.origin, site),
            Kind::Network(network) => network.prepare(self.name(), &self.origin, site),
            Kind::Hdfs(hdfs) => hdfs.prepare(self, site),
            Kind::S3(s3) => s3.prepare(self, site),
            Kind::Kafka(kafka) => kafka.prepare(self.name(), &self.origin, site),
            Kind::Otlp(otlp) => otlp.prepare(self.name(), &self.origin, site),
            Kind::Failover(group) => group.prepare(group::Policy::Failover, self.codec(), site),
            Kind::RoundRobin(group) => group.prepare(group::Policy::RoundRobin, self.codec(), site),
            Kind::Multi(multi) => multi.prepare(self.codec(), site),
            Kind::Bucket(bucket) => bucket.prepare(self.codec(), &self.origin, site),
            Kind::Buffer(buffer) => buffer.prepare(self, site),
            Kind::Stdout(_) => Ok(console::stdout()),
            Kind::Logger(logger) => Ok(logger.prepare()),
            Kind::Null(_) => Ok(Box::new(|_| Ok(Arc::new(console::Null {})))),
        })
    }
}

/// Names that tell siblings apart and stay the same when the list is reordered.
pub fn distinct_names(stores: &[Settings]) -> Vec<String> {
    let detail =
        |store: &Settings| (store.name.is_none() && !store.categories.is_empty()).then(|| store.categories.join(" "));
    crate::settings::distinct_names(stores.iter().map(|store| (store.name(), detail(store))).collect())
}

pub fn places(stores: &[Settings]) -> Places {
    distinct_names(stores)
        .into_iter()
        .zip(stores.iter().map(|store| (store.place(), store.categories_below())))
        .collect()
}

/// Refuses two different stores that only their order would tell apart, since each has a backlog of its own.
pub fn check_distinct(stores: &[Settings]) -> Result<()> {
    let mut seen = HashMap::new();
    for store in stores {
        // Headers can choose a tenant, and Hadoop's files a cluster.
        let own = Vec::from_iter(store.leaves().map(|leaf| match &leaf.kind {
            Kind::Otlp(_) | Kind::Hdfs(_) => format!("{:?}", leaf.kind),
            _ => leaf.place(),
        }));
        let (leaves, first) =
            seen.entry((store.name(), store.categories.to_vec())).or_insert((own.clone(), &store.origin));
        ensure!(
            *leaves == own,
            "{}: the store at {first} is called {} too; give each a `name` of its own",
            store.origin,
            store.name()
        );
        if matches!(store.kind, Kind::Multi(_)) {
            check_distinct(store.children())?;
        } else {
            store.children().chunks(1).try_for_each(check_distinct)?;
        }
    }
    Ok(())
}

/// Refuses two stores that would write the same files in different ways.
pub fn check_overlaps(stores: &[Settings]) -> Result<()> {
    let mut places = HashMap::new();
    for (top, store) in stores.iter().flat_map(|top| top.family().into_iter().map(move |store| (top, store))) {
        let place = match &store.kind {
            Kind::File(file) => Some(store.origin.resolve(file.path.text())),
            _ => remote::dir_name(store, &top.categories).map(PathBuf::from),
        };
        let Some(place) = place else { continue };
        let own = format!("{:?}", store.kind);
        let (settings, first) = places.entry(place).or_insert((own.clone(), &store.origin));
        ensure!(
            *settings == own,
            "{}: the store at {first} has the same path and other settings; give each a path of its own",
            store.origin
        );
    }
    Ok(())
}

fn start_children(children: Vec<Prepared>, yard: &mut Yard) -> Result<Vec<Arc<dyn Store>>> {
    children.into_iter().map(|start| start(yard)).collect()
}
