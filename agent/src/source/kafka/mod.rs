//! `kafka`: reads topics as a member of a consumer group, and commits offsets only after the
//! spool has synced their records.

mod fetch;
mod group;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::ResponseError::{
    self, IllegalGeneration, RebalanceInProgress, UnknownMemberId, UnknownTopicOrPartition,
};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};

use super::funnel::Funnel;
use super::{Prepared, Progress, Site, StartAt};
use crate::event::Batch;
use crate::observe::Problem;
use crate::settings::{Address, List};
use crate::task::Backoff;
use crate::wire::kafka::{self, Client, Sasl};
use crate::wire::outside::Choice;
use fetch::Fetcher;
use group::{Group, Offsets};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Some of the cluster's brokers, as `HOST:PORT`.
    pub brokers: List<Address>,
    /// What to read. An event's category is its topic, unless `category` is set.
    #[serde(alias = "topic")]
    pub topics: List<String>,
    /// The consumer group, whose members share the partitions; `edge-agent` by default.
    pub group: Option<String>,
    /// Where to begin in a partition for which the group has no offset.
    #[serde(default)]
    pub start_at: StartAt,
    /// `true` to trust the system's CAs, or a table with any of `ca`, `cert` and `key`. It is off by default.
    pub tls: Option<Choice>,
    /// `username`, `password`, and `mechanism`: `plain` (the default), `scram-sha-256` or `scram-sha-512`.
    pub sasl: Option<Sasl>,
}

const HEARTBEAT: Duration = Duration::from_secs(2);

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        ensure!(!self.topics.is_empty(), "`topics` is empty; list at least one");
        let client =
            Client::new(kafka::Settings::new(&self.brokers, self.tls.as_ref(), self.sasl.as_ref(), site.origin)?);
        let fetcher =
            Fetcher { leaders: HashMap::new(), max_event_size: site.max_event_size, has_category: site.has_category };
        let (settings, group) = (self.clone(), Group::new(self.group.as_deref().unwrap_or("edge-agent")));
        Ok(Prepared::new(move |post| {
            let problem = Problem::new(format!("source {}", post.intake.name()));
            let (funnel, (uncommitted, parked, refusal, awaited)) =
                (Funnel::new(post.intake, &post.crew), Default::default());
            let member =
                Member { settings, client, group, fetcher, funnel, problem, uncommitted, parked, refusal, awaited };
            post.crew.spawn(member.run(post.once));
            Ok(())
        }))
    }
}

struct Member {
    settings: Settings,
    client: Client,
    group: Group,
    fetcher: Fetcher,
    funnel: Funnel,
    problem: Problem,
    /// Synced here, and not yet known to the group.
    uncommitted: Offsets,
    /// The same for topics that are refused for now.
    parked: Offsets,
    /// Why a topic cannot be read. The others are, meanwhile.
    refusal: Option<String>,
    /// Topics that were made after the start, and so have nothing to skip.
    awaited: HashSet<String>,
}

fn merge(into: &mut Offsets, from: &Offsets) {
    from.iter().for_each(|(topic, offsets)| into.entry(topic.clone()).or_default().extend(offsets));
}

impl Member {
    async fn run(mut self, once: Option<Arc<Progress>>) {
        let (crew, mut backoff) = (self.funnel.crew.clone(), Backoff::new(Duration::from_secs(5)));
        while let Err(error) = self.consume(once.is_some(), &mut backoff).await {
            // Members come and go.
            if !matches!(error.downcast_ref(), Some(RebalanceInProgress | IllegalGeneration | UnknownMemberId)) {
                let may_pass = error.downcast_ref().is_some_and(ResponseError::is_retriable);
                self.problem.raise(error);
                if let Some(progress) = once.as_ref().filter(|_| !may_pass) {
                    progress.fail();
                    break;
                }
            }
            crew.unless_stopping(backoff.wait()).await;
        }
        let _ = timeout(Duration::from_secs(1), async {
            let _ = self.commit().await;
            self.group.leave(&mut self.client).await;
        })
        .await;
    }

    /// One generation of the group. Returns `Ok` at the source's end.
    async fn consume(&mut self, once: bool, backoff: &mut Backoff) -> Result<()> {
        let (crew, intake) = (self.funnel.crew.clone(), self.funnel.intake.clone());
        let Some(mut offsets) = crew.unless_stopping(self.join()).await.transpose()? else { return Ok(()) };
        let (mut beaten, mut wait) = (Instant::now(), false);
        loop {
            let next = async {
                self.commit().await?;
                loop {
                    if beaten.elapsed() >= HEARTBEAT {
                        beaten = Instant::now();
                        self.group.heartbeat(&mut self.client).await?;
                        // New partitions are shared out by joining again.
                        self.find_leaders().await?.then_some(()).ok_or(RebalanceInProgress)?;
                    }
                    if timeout(HEARTBEAT / 2, intake.ready()).await.is_ok() {
                        break anyhow::Ok(
                            self.fetcher.fetch(&mut self.client, &offsets, wait, || intake.shared()).await,
                        );
                    }
                }
            };
            let Some(haul) = crew.unless_stopping(next).await.transpose()? else { return Ok(()) };
            if !haul.batches.is_empty() && !self.spool(haul.batches).await {
                return Ok(());
            }
            merge(&mut offsets, &haul.moved);
            merge(&mut self.uncommitted, &haul.moved);
            let rests = haul.moved.is_empty() && (haul.error.is_some() || offsets.is_empty());
            match haul.error {
                Some(error) if once => return Err(error),
                Some(error) => self.problem.raise(error),
                None if once && haul.caught_up => return self.refusal.take().map_or(Ok(()), |refusal| bail!(refusal)),
                None if let Some(refusal) = &self.refusal => self.problem.raise(refusal),
                None => (self.problem.clear(), backoff.reset()).0,
            }
            if rests {
                crew.unless_stopping(sleep(HEARTBEAT / 2)).await;
            }
            wait = haul.caught_up;
        }
    }

    /// Returns whether they are synced. It keeps its place in the group meanwhile, or another member
    /// would read them too.
    async fn spool(&mut self, batches: Vec<Batch>) -> bool {
        let mut synced = std::pin::pin!(async { self.funnel.send_for_reply(batches).await.await });
        loop {
            if let Ok(synced) = timeout(HEARTBEAT, &mut synced).await {
                return synced.is_ok();
            }
            // The next round meets the same error.
            self.funnel.crew.unless_stopping(self.group.heartbeat(&mut self.client)).await;
        }
    }

    /// Returns whether each topic has as many partitions as before. One that is refused has none.
    async fn find_leaders(&mut self) -> Result<bool> {
        let mut same = true;
        self.refusal = None;
        for (topic, leaders) in self.client.leaders(self.settings.topics.iter(), false).await? {
            if let Err(error) = leaders {
                self.refusal = Some(format!("Kafka refuses the topic {topic}: {error}"));
                self.awaited.extend((error == UnknownTopicOrPartition).then(|| topic.clone()));
            }
            let leaders = leaders.unwrap_or_default();
            let count = leaders.len();
            same &= self.fetcher.leaders.insert(topic, leaders).is_some_and(|old| old.len() == count);
        }
        match &self.refusal {
            Some(refusal) if self.fetcher.leaders.values().all(Vec::is_empty) => bail!("{refusal}"),
            _ => Ok(same),
        }
    }

    async fn join(&mut self) -> Result<Offsets> {
        self.find_leaders().await?;
        let topics = Vec::from_iter(self.settings.topics.iter().map(|topic| {
            let count = self.fetcher.leaders.get(topic).map_or(0, |leaders| leaders.len() as i32);
            TopicPartition::default().with_topic(kafka::text(topic).into()).with_partitions((0..count).collect())
        }));
        let mut offsets = self.group.join(&mut self.client, &topics).await.context("cannot join the group")?;
        let everyones = self.group.offsets(&mut self.client, topics).await?;
        merge(&mut self.uncommitted, &std::mem::take(&mut self.parked));
        let mut starts = Offsets::new();
        for (topic, partitions) in &everyones {
            // Whoever finds a topic new to the group marks the end of all its partitions. So one
            // with no offset beside others that have one was added later, and is read whole.
            let at_end = self.settings.start_at == StartAt::End
                && !self.awaited.contains(topic)
                && partitions.values().all(|offset| *offset < 0);
            let from = if at_end { fetch::LATEST } else { fetch::EARLIEST };
            for (partition, committed) in partitions {
                let own = offsets.get_mut(topic).and_then(|own| own.get_mut(partition));
                let start = match self.uncommitted.get(topic).and_then(|offsets| offsets.get(partition)) {
                    _ if own.is_none() && !at_end => continue,
                    Some(synced) if synced > committed => *synced,
                    _ if *committed >= 0 => *committed,
                    _ => self.fetcher.end(&mut self.client, topic, *partition, from).await?,
                };
                own.into_iter().for_each(|own| *own = start);
                starts.entry(topic.clone()).or_default().insert(*partition, start);
            }
        }
        self.parked = std::mem::replace(&mut self.uncommitted, starts);
        self.parked.retain(|topic, _| !everyones.contains_key(topic));
        Ok(offsets)
    }

    async fn commit(&mut self) -> Result<()> {
        if !self.uncommitted.is_empty() {
            self.group.commit(&mut self.client, &self.uncommitted).await?;
            self.uncommitted.clear();
        }
        Ok(())
    }
}
