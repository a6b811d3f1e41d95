//! Every counter and gauge. Labels come from the code or the configuration, so they are few.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Metric(Arc<AtomicU64>);

impl Metric {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn subtract(&self, amount: u64) {
        let _ = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |value| Some(value.saturating_sub(amount)));
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A name that ends in `_total` is a counter; any other is a gauge.
pub struct Family {
    pub name: &'static str,
    pub help: &'static str,
    pub labels: &'static [&'static str],
    series: Mutex<BTreeMap<Vec<String>, Metric>>,
}

impl Family {
    /// Takes a lock: busy paths keep the result.
    pub fn with(&self, values: &[&str]) -> Metric {
        debug_assert_eq!(values.len(), self.labels.len());
        let values = values.iter().map(|value| value.to_string()).collect();
        self.series.lock().entry(values).or_default().clone()
    }

    pub fn series(&self) -> Vec<(Vec<String>, u64)> {
        self.series.lock().iter().map(|(values, metric)| (values.clone(), metric.get())).collect()
    }

    /// For gauges whose labels come and go.
    pub fn replace<'a>(&self, series: impl IntoIterator<Item = (&'a str, u64)>) {
        let series = series.into_iter().map(|(label, value)| (vec![label.to_owned()], Metric(Arc::new(value.into()))));
        *self.series.lock() = series.collect();
    }

    pub fn total(&self) -> u64 {
        self.series.lock().values().map(Metric::get).sum()
    }
}

macro_rules! families {
    ($($family:ident $name:literal $labels:tt $help:literal;)*) => {
        $(#[doc = $help] pub static $family: Family = Family {
            name: concat!("edge_agent_", $name),
            help: $help,
            labels: &$labels,
            series: Mutex::new(BTreeMap::new()),
        };)*
        pub static ALL: &[&Family] = &[$(&$family),*];
    };
}

families! {
    READ "read_events_total" ["source"] "Events that a source took in.";
    READ_BYTES "read_bytes_total" ["source"] "Bytes that a source took in, before compression.";
    FILTERED "filtered_events_total" ["source"] "Events that interceptors dropped.";
    ADDED "added_events_total" ["source"] "Events that interceptors added; copies for several stores, and what a buffer's store did not take (routes); and replayed ones (replay).";
    INHERITED "inherited_events" [] "Events that a store took over at the start, or at a reload. It falls as the stores find which are theirs.";
    DELIVERED "delivered_events_total" ["store"] "Events that a top-level store has stored.";
    CATEGORY "category_events_total" ["category"] "Events spooled, for the first 200 categories; the rest are (other).";
    QUEUED "queued_events" ["store"] "Events that wait for a store.";
    BUFFERED "buffered_events" ["store"] "Events that wait in a buffer store's own spool.";
    STAGED "staged_bytes" ["store"] "Bytes on this disk that an hdfs or s3 store has yet to upload.";
    PUBLISHED "published_events_total" [] "Events sent to subscribers.";
    STORE_UP "store_up" ["store"] "Whether a top-level store takes events.";
    SPOOL_SIZE "spool_bytes" [] "The spool's size on disk.";
    SPOOL_LIMIT "spool_limit_bytes" [] "The most that the spool may hold.";
    DISK_FREE "disk_free_bytes" [] "Free space under the data directory.";
    DISK_SIZE "disk_size_bytes" [] "The size of that disk.";
    DEAD_WAITING "dead_letters" [] "Dead letters that wait to be replayed or purged.";
    PROBLEMS "problems" [] "Conditions that status lists.";
    HOSTS "hosts" ["state"] "Agents that this collector knows, connected or silent.";
    CERTIFICATE "certificate_expiry_timestamp_seconds" ["whose"] "When this machine's certificate expires (own), and the first of its agents' (agents).";
    BUILD "build_info" ["version"] "Always 1.";
    DEAD "dead_events_total" [] "Events that became dead letters.";
    LOST "lost_events_total" ["reason"] "Events that will never be delivered.";
    REPEATS_DROPPED "dropped_repeats_total" [] "Events that arrived again and were not stored again.";
    MAYBE_REPEATED "maybe_repeated_events_total" [] "Events that may have been stored twice.";
    SPLIT "split_lines_total" [] "Cuts made in lines longer than max_event_size.";
    UNTIMED "untimed_events_total" [] "Events in which a timestamp interceptor found no time.";
    GAPS "file_gaps_total" ["source"] "Files that vanished, or were given up, with lines unread.";
    PINNED "pinned_bytes" ["source"] "Size of deleted files that are held open to be finished.";
    REFUSED "refused_connections_total" ["source"] "Connections that were turned away.";
    DAMAGE "damaged_state_total" [] "Damaged parts found in the data directory.";
    PLUGIN "plugin_events_total" ["plugin", "name"] "What plugins count themselves.";
}

/// Events that are to be accounted for, and that no source read in this run.
pub fn added() -> u64 {
    ADDED.total() + INHERITED.total()
}
