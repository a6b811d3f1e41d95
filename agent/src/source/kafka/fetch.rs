//! Reads partitions from their leaders.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use kafka_protocol::ResponseError::OffsetOutOfRange;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, FetchRequest, ListOffsetsRequest};

use super::group::Offsets;
use crate::event::{Attribute, Batch, MILLISECOND, Shared};
use crate::observe;
use crate::source::gather::{Gatherer, fits};
use crate::wire::kafka::records::{self, Record};
use crate::wire::kafka::{Client, Leaders, TIMEOUT, check, text};

/// What `ListOffsets` takes for a partition's ends.
pub const EARLIEST: i64 = -2;
pub const LATEST: i64 = -1;
const READ_COMMITTED: i8 = 1;
/// What one fetch may unpack to, give or take a batch. The rest is fetched again.
const MAX_TAKEN: usize = 8 << 20;

pub struct Fetcher {
    pub leaders: HashMap<String, Leaders>,
    pub max_event_size: usize,
    pub has_category: bool,
}

/// What a fetch brought.
#[derive(Default)]
pub struct Haul {
    pub batches: Vec<Batch>,
    pub moved: Offsets,
    pub caught_up: bool,
    /// Why some partitions gave nothing.
    pub error: Option<anyhow::Error>,
    size: usize,
}

impl Fetcher {
    fn leader(&self, topic: &str, partition: i32) -> i32 {
        self.leaders.get(topic).and_then(|leaders| leaders.get(partition as usize)).map_or(-1, |leader| *leader)
    }

    pub async fn end(&self, client: &mut Client, topic: &str, partition: i32, which: i64) -> Result<i64> {
        let wanted = ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(which);
        let topics = vec![ListOffsetsTopic::default().with_name(text(topic).into()).with_partitions(vec![wanted])];
        let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(topics);
        let response = client.call(self.leader(topic, partition), &request, TIMEOUT).await?;
        let found = response.topics.iter().flat_map(|topic| &topic.partitions).next().context("no offset came")?;
        Ok(check(found.error_code).map(|()| found.offset)?)
    }

    pub async fn fetch(&self, client: &mut Client, offsets: &Offsets, wait: bool, shared: impl Fn() -> Shared) -> Haul {
        let mut shares = BTreeMap::<i32, BTreeMap<&str, Vec<_>>>::new();
        for (topic, partitions) in offsets {
            for (partition, offset) in partitions {
                let wanted = FetchPartition::default().with_partition(*partition).with_fetch_offset(*offset);
                let share = shares.entry(self.leader(topic, *partition)).or_default();
                share.entry(topic).or_default().push(wanted.with_partition_max_bytes(1 << 20));
            }
        }
        let mut requests = Vec::from_iter(shares.into_iter().map(|(leader, topics)| {
            let mut topics = Vec::from_iter(topics.into_iter().map(|(name, mut partitions)| {
                // What comes first is served first, so all take turns at it.
                fastrand::shuffle(&mut partitions);
                FetchTopic::default().with_topic(text(name).into()).with_partitions(partitions)
            }));
            fastrand::shuffle(&mut topics);
            let request = FetchRequest::default().with_max_wait_ms(if wait { 250 } else { 0 }).with_min_bytes(1);
            (leader, request.with_max_bytes(1 << 20).with_isolation_level(READ_COMMITTED).with_topics(topics))
        }));
        fastrand::shuffle(&mut requests);
        let mut haul = Haul { caught_up: true, ..Haul::default() };
        for response in client.call_each(&requests).await {
            let topics = response.and_then(|response| Ok(check(response.error_code).map(|()| response.responses)?));
            for topic in topics.map_err(|error| haul.error = Some(error)).unwrap_or_default() {
                for data in &topic.partitions {
                    let (name, partition) = (topic.topic.0.as_str(), data.partition_index);
                    let Some(from) = offsets.get(name).and_then(|offsets| offsets.get(&partition)) else { continue };
                    let mut next = *from;
                    let outcome = match check(data.error_code) {
                        Ok(()) => self.take(name, data, &mut next, shared(), &mut haul),
                        Err(OffsetOutOfRange) => self.restart(client, name, partition, &mut next).await,
                        Err(error) => Err(error.into()),
                    };
                    haul.error = outcome
                        .with_context(|| format!("cannot read {name}-{partition} at {next}"))
                        .err()
                        .or(haul.error);
                    haul.caught_up &= data.error_code == 0 && next >= data.last_stable_offset;
                    if next != *from {
                        haul.moved.entry(name.into()).or_default().insert(partition, next);
                    }
                }
            }
        }
        haul
    }

    /// Retention has passed the offset, or the topic is a new one of the same name.
    async fn restart(&self, client: &mut Client, topic: &str, partition: i32, next: &mut i64) -> Result<()> {
        let earliest = self.end(client, topic, partition, EARLIEST).await?;
        let gone = earliest - std::mem::replace(next, earliest);
        if gone > 0 {
            observe::lose(gone as u64, "kafka_retention", format_args!("{topic} deleted them before they were read"));
        } else {
            observe::metrics::MAYBE_REPEATED.with(&[]).add(gone.unsigned_abs());
            observe::warn_rarely(
                "kafka offset",
                format_args!("{topic}-{partition} is shorter than it was; reading it from its start"),
            );
        }
        Ok(())
    }

    fn take(&self, topic: &str, data: &PartitionData, next: &mut i64, shared: Shared, haul: &mut Haul) -> Result<()> {
        let shared = shared.with((!self.has_category).then_some(Attribute::Category(topic.as_bytes())));
        let (mut aborted, mut note) = (data.aborted_transactions.clone().unwrap_or_default(), Vec::new());
        for batch in records::batches(data.records.as_deref().unwrap_or_default()) {
            if haul.size >= MAX_TAKEN {
                break;
            }
            let batch = batch?;
            let undone = aborted
                .iter()
                .position(|it| Some(it.producer_id.0) == batch.transaction() && it.first_offset < batch.end());
            if batch.is_control() {
                undone.map(|at| aborted.remove(at));
            } else if undone.is_none() {
                let mut events = Gatherer::new(self.max_event_size, 0);
                batch.each(|record| match record.offset >= *next {
                    true => events.push(record.value, label(&record, &mut note)),
                    false => Ok(()),
                })?;
                for batch in events.finish(shared.clone()) {
                    haul.size += batch.size();
                    haul.batches.push(batch);
                }
            }
            *next = batch.end().max(*next);
        }
        Ok(())
    }
}

fn label<'n>(record: &Record, note: &'n mut Vec<u8>) -> &'n [u8] {
    note.clear();
    record
        .time
        .checked_mul(MILLISECOND)
        .filter(|time| *time > 0)
        .inspect(|time| Attribute::Timestamp(*time).pack(note));
    let without_headers = note.len();
    let headers = record.key.map(|key| (&b"key"[..], key)).into_iter().chain(record.headers());
    headers.for_each(|(name, value)| Attribute::Header(name, value).pack(note));
    if !fits(note) {
        observe::warn_rarely(
            "kafka headers",
            "a record's key and headers are over 1 MiB or 1,000, so it goes on without them",
        );
        note.truncate(without_headers);
    }
    note
}
