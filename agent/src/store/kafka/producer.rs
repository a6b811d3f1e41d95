//! Sorts a portion into one batch for each partition, and sends them to their leaders at once.
//!
//! A batch whose fate is unknown is sent again under the same sequence number, by which the
//! broker knows it. Other records must never get that number, so if they would, the producer
//! takes a new identity.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest, ProduceResponse};

use super::{TOPIC_RULE, is_topic};
use crate::event::{Event, MILLISECOND};
use crate::observe::metrics;
use crate::store::courier::{Courier, Failure};
use crate::template::Renderer;
use crate::wire::kafka::records::{self, Builder, Compression, Stamp};
use crate::wire::kafka::{Client, Leaders, check, text};

/// How long a topic may be unknown before it counts as missing; one that is being made is too.
const CREATION: Duration = Duration::from_secs(5);
/// New partitions are noticed within this time.
const METADATA_AGE: Duration = Duration::from_secs(60);
/// Past this many partitions or missing topics, the producer begins anew.
const MAX_REMEMBERED: usize = 100_000;

pub struct Labels {
    pub topic: Renderer,
    pub key: Option<Renderer>,
    pub headers: bool,
    pub bucket: Option<u32>,
    /// The topic has a category or a header in it.
    pub senders_choose: bool,
}

#[derive(Default)]
struct Progress {
    sequence: i32,
    /// The hash and the size of a batch that may have been written under `sequence`.
    in_doubt: Option<(u64, i32)>,
}

/// A topic and a partition.
type Place = (String, i32);

pub struct Producer {
    client: Client,
    labels: Labels,
    compression: Compression,
    identity: Option<(i64, i16)>,
    progress: HashMap<Place, Progress>,
    leaders: HashMap<String, Result<Leaders, ResponseError>>,
    asked: Instant,
    unknown_since: HashMap<String, Instant>,
    /// Picks the partition of records with no key. It stands still while a portion is retried.
    turn: usize,
    /// By topic, where this portion's records with no key went last.
    free: HashMap<String, usize>,
}

/// Of several failures, the one that asks for the most patience decides.
fn worse(kept: &mut Option<Failure>, new: Failure) {
    let rank = |failure: &Failure| match failure {
        Failure::Refused(_) => 0,
        Failure::Suspect(_) => 1,
        Failure::Busy(..) => 2,
        Failure::Down(_) => 3,
    };
    if kept.as_ref().is_none_or(|kept| rank(kept) < rank(&new)) {
        *kept = Some(new);
    }
}

impl Producer {
    pub fn new(client: Client, labels: Labels, compression: Compression) -> Producer {
        let (progress, leaders, unknown_since, asked) =
            (HashMap::new(), HashMap::new(), HashMap::new(), Instant::now());
        Producer {
            client,
            labels,
            compression,
            identity: None,
            progress,
            leaders,
            asked,
            unknown_since,
            free: HashMap::new(),
            turn: fastrand::usize(..1 << 20),
        }
    }

    async fn identify(&mut self) -> Result<(i64, i16)> {
        if let Some(identity) = self.identity {
            return Ok(identity);
        }
        let request = InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(60_000);
        let response = self.client.call_any(&request).await?;
        check(response.error_code).context("Kafka gives no producer id")?;
        let in_doubt = self.progress.drain().filter_map(|(_, progress)| progress.in_doubt);
        metrics::MAYBE_REPEATED.with(&[]).add(in_doubt.map(|(_, count)| count as u64).sum());
        Ok(*self.identity.insert((response.producer_id.0, response.producer_epoch)))
    }

    /// Each topic's leaders, or why its events cannot go now.
    async fn look_up(&mut self, topics: &IndexSet<Vec<u8>, RandomState>) -> Result<Vec<Result<Leaders, Failure>>> {
        if self.asked.elapsed() > METADATA_AGE {
            (self.leaders, self.asked) = (HashMap::new(), Instant::now());
        }
        if self.progress.len() + self.unknown_since.len() > MAX_REMEMBERED {
            (self.identity, self.unknown_since) = Default::default();
        }
        self.leaders.retain(|_, leaders| leaders.is_ok());
        let names = Vec::from_iter(topics.iter().map(|topic| str::from_utf8(topic).ok().filter(|_| is_topic(topic))));
        let new = Vec::from_iter(names.iter().flatten().filter(|name| !self.leaders.contains_key(**name)));
        if !new.is_empty() {
            self.leaders.extend(self.client.leaders(new, true).await?);
        }
        let found = names.into_iter().map(|name| {
            let name = name.ok_or(Failure::Refused(TOPIC_RULE.into()))?;
            let found = self.leaders.get(name).cloned().unwrap_or(Err(UnknownTopicOrPartition));
            found.map_err(|error| self.judge(name, error))
        });
        Ok(found.collect())
    }

    fn judge(&mut self, topic: &str, error: ResponseError) -> Failure {
        let cause = format!("Kafka says {error} for the topic {topic}");
        // With ACLs a missing topic is a forbidden one. The login is not at fault: one that may
        // write nowhere gets no producer id. One sender's category must not hold up all others.
        if matches!(error, UnknownTopicOrPartition | TopicAuthorizationFailed)
            && self.labels.senders_choose
            && self.unknown_since.entry(topic.into()).or_insert_with(Instant::now).elapsed() > CREATION
        {
            return Failure::Refused(
                "its topic is missing or forbidden; see to it, then run `edge-agent spool replay`".into(),
            );
        }
        match error {
            InvalidRecord | InvalidTimestamp | InvalidTopicException => Failure::Suspect(cause),
            MessageTooLarge | RecordListTooLarge | CorruptMessage => Failure::Suspect(cause),
            _ if error.is_retriable() => Failure::Busy(cause, None),
            _ => Failure::Down(anyhow!(cause)),
        }
    }

    /// For records with no key. One that may have them already is waited for, or they would be in two.
    fn free_partition(&mut self, topic: &[u8], leaders: &Leaders) -> usize {
        let topic = String::from_utf8_lossy(topic).into_owned();
        let is_in_doubt = |partition: usize| {
            self.progress.get(&(topic.clone(), partition as i32)).is_some_and(|progress| progress.in_doubt.is_some())
        };
        let earlier =
            self.free.get(&topic).copied().filter(|partition| *partition < leaders.len() && is_in_doubt(*partition));
        let mut in_turn = (0..leaders.len()).map(|step| (self.turn + step) % leaders.len());
        let partition = earlier.or_else(|| in_turn.find(|partition| leaders[*partition] >= 0)).unwrap_or(0);
        self.free.insert(topic, partition);
        partition
    }

    /// Notes in `stored` which batches a broker has taken.
    fn settle(&mut self, response: ProduceResponse, stored: &mut Vec<Place>, failure: &mut Option<Failure>) {
        for topic in response.responses {
            for partition in topic.partition_responses {
                let place = (topic.name.0.to_string(), partition.index);
                let Some(progress) = self.progress.get_mut(&place) else { continue };
                match check(partition.error_code) {
                    Ok(()) | Err(DuplicateSequenceNumber) => {
                        let count = progress.in_doubt.take().map_or(0, |(_, count)| count);
                        progress.sequence = progress.sequence.wrapping_add(count) & i32::MAX;
                        self.unknown_since.remove(&place.0);
                        stored.push(place);
                    }
                    Err(error @ (OutOfOrderSequenceNumber | UnknownProducerId | InvalidProducerEpoch)) => {
                        self.identity = None;
                        worse(failure, Failure::Busy(format!("Kafka says {error}"), None));
                    }
                    Err(error) => {
                        let verdict = self.judge(&place.0, error);
                        if matches!(verdict, Failure::Suspect(_)) {
                            self.progress.entry(place).or_default().in_doubt = None;
                        }
                        worse(failure, verdict);
                    }
                }
            }
        }
    }
}

impl Courier for Producer {
    async fn check(&mut self) -> Result<()> {
        self.client.leaders([""; 0], false).await?;
        self.identify().await.map(drop)
    }

    async fn send(&mut self, events: &mut Vec<Event<'_>>) -> Result<u64, Failure> {
        let (runs, bucket) = (Vec::from_iter(events.chunk_by(Event::is_labelled_like)), self.labels.bucket);
        let (mut topics, mut rendered) = (IndexSet::<Vec<u8>, RandomState>::default(), Vec::new());
        let topic_of = Vec::from_iter(runs.iter().map(|run| {
            rendered.clear();
            self.labels.topic.render(&run[0], run[0].timestamp(), bucket, &mut rendered);
            topics.get_index_of(&rendered).unwrap_or_else(|| topics.insert_full(rendered.clone()).0)
        }));
        self.identify().await?;
        let (mut failure, leaders) = (None, self.look_up(&topics).await?);
        let leaders = Vec::from_iter(leaders.into_iter().map(|it| it.map_err(|why| worse(&mut failure, why)).ok()));

        let (mut builders, mut batch_of) = (IndexMap::<_, Builder, RandomState>::default(), Vec::new());
        let (mut headers, mut packed, mut free) = (Vec::new(), Vec::new(), vec![None; topics.len()]);
        for (run, topic) in runs.iter().zip(topic_of) {
            let batch = leaders[topic].as_ref().map(|leaders| {
                rendered.clear();
                self.labels
                    .key
                    .iter_mut()
                    .for_each(|key| key.render(&run[0], run[0].timestamp(), bucket, &mut rendered));
                let key = Some(&rendered[..]).filter(|key| !key.is_empty());
                let partition = match key {
                    Some(key) => records::partition_of(key, leaders.len()),
                    None => *free[topic].get_or_insert_with(|| self.free_partition(&topics[topic], leaders)),
                };
                if self.labels.headers {
                    run[0].collect_headers(&mut headers);
                }
                packed.clear();
                records::put_headers(&headers, &mut packed);
                let entry = builders.entry((topic, partition, leaders[partition]));
                let (index, builder, time) =
                    (entry.index(), entry.or_default(), run[0].timestamp().max(0) / MILLISECOND);
                run.iter().for_each(|event| builder.push(time, key, event.body, &packed));
                index
            });
            batch_of.extend(std::iter::repeat_n(batch, run.len()));
        }
        let place = |(topic, partition, _): &(usize, usize, i32)| {
            (String::from_utf8_lossy(&topics[*topic]).into_owned(), *partition as i32)
        };
        let batches = Vec::from_iter(builders.iter().map(|(key, builder)| (place(key), key.2, builder)));
        let stored = self.produce(&batches, &mut failure).await?;
        let mut batch_of = batch_of.into_iter();
        events.retain(|_| batch_of.next().flatten().is_none_or(|batch| !stored[batch]));
        if events.is_empty() {
            self.turn += 1;
            self.free.clear();
            return Ok(0);
        }
        self.leaders.clear();
        Err(failure.unwrap_or(Failure::Down(anyhow!("a broker left a partition out of its answer"))))
    }
}

impl Producer {
    /// Each batch comes with its leader. Returns which of them are stored.
    async fn produce(
        &mut self,
        batches: &[(Place, i32, &Builder)],
        failure: &mut Option<Failure>,
    ) -> Result<Vec<bool>> {
        let hashes = Vec::from_iter(batches.iter().map(|(.., builder)| builder.hash()));
        let clashes = |((place, ..), hash): (&(Place, _, _), &u64)| {
            self.progress.get(place).and_then(|progress| progress.in_doubt).is_some_and(|(old, _)| old != *hash)
        };
        if batches.iter().zip(&hashes).any(clashes) {
            self.identity = None;
        }
        let ((producer, epoch), mut shares) = (self.identify().await?, BTreeMap::<i32, BTreeMap<&str, Vec<_>>>::new());
        for ((place, leader, builder), hash) in batches.iter().zip(hashes) {
            let progress = self.progress.entry(place.clone()).or_default();
            progress.in_doubt = Some((hash, builder.count));
            let batch = builder.finish(self.compression, Stamp { producer, epoch, sequence: progress.sequence });
            let data = PartitionProduceData::default().with_index(place.1).with_records(Some(batch.into()));
            shares.entry(*leader).or_default().entry(&place.0).or_default().push(data);
        }
        let requests = Vec::from_iter(shares.into_iter().map(|(leader, topics)| {
            let topic =
                |(name, data)| TopicProduceData::default().with_name(text(name).into()).with_partition_data(data);
            let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(8000);
            (leader, request.with_topic_data(topics.into_iter().map(topic).collect()))
        }));
        let mut stored = Vec::new();
        for response in self.client.call_each(&requests).await {
            match response {
                Ok(response) => self.settle(response, &mut stored, failure),
                // Another broker is likely to be the leader in a moment.
                Err(error) => worse(failure, Failure::Busy(format!("{error:#}"), None)),
            }
        }
        stored.sort();
        Ok(batches.iter().map(|(place, ..)| stored.binary_search(place).is_ok()).collect())
    }
}
