//! Membership of a consumer group, by Kafka's classic protocol and its `range` assignment.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError::{MemberIdRequired, UnknownMemberId};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use crate::wire::kafka::{Client, TIMEOUT, check, text};

/// By topic and partition, the next offset to read; a negative one is not known.
pub type Offsets = BTreeMap<String, BTreeMap<i32, i64>>;

/// How long the group waits for a member that has fallen silent, or is slow to join again. A fetch
/// from a silent broker must end well before, or another member would read its records again.
const SESSION: Duration = Duration::from_secs(20);
/// Other clients in the group may take this long to join again.
const SLOWEST_JOIN: Duration = Duration::from_secs(310);

pub struct Group {
    name: GroupId,
    coordinator: i32,
    member: StrBytes,
    generation: i32,
}

/// Members' messages to each other begin with their version.
fn pack(message: &impl Encodable) -> Result<Bytes> {
    let mut out = vec![0, 0];
    message.encode(&mut out, 0).map(|()| out.into())
}

/// Later versions only add to the end.
fn unpack<T: Decodable + Default>(mut bytes: Bytes) -> Result<T> {
    if bytes.try_get_i16().is_ok() { T::decode(&mut bytes, 0) } else { Ok(T::default()) }
}

impl Group {
    pub fn new(name: &str) -> Group {
        Group { name: text(name).into(), coordinator: -1, member: StrBytes::default(), generation: -1 }
    }

    /// Takes topics with their partitions. Returns this member's share, with the group's offsets.
    pub async fn join(&mut self, client: &mut Client, topics: &[TopicPartition]) -> Result<Offsets> {
        let found = client.call_any(&FindCoordinatorRequest::default().with_key(self.name.0.clone())).await?;
        check(found.error_code)?;
        client.learn(found.node_id, &found.host, found.port);
        self.coordinator = found.node_id.0;
        // Only a changed subscription makes the coordinator share out new partitions.
        let counts = Bytes::from_iter(topics.iter().flat_map(|it| (it.partitions.len() as u32).to_be_bytes()));
        let wanted = ConsumerProtocolSubscription::default().with_user_data(Some(counts));
        let wanted = wanted.with_topics(topics.iter().map(|it| it.topic.0.clone()).collect());
        let request =
            (JoinGroupRequest::default().with_group_id(self.name.clone()).with_protocol_type("consumer".into()))
                .with_session_timeout_ms(SESSION.as_millis() as i32)
                .with_rebalance_timeout_ms(SESSION.as_millis() as i32)
                .with_protocols(vec![
                    JoinGroupRequestProtocol::default().with_name("range".into()).with_metadata(pack(&wanted)?),
                ]);
        let joined = loop {
            let joined = client
                .call(self.coordinator, &request.clone().with_member_id(self.member.clone()), SLOWEST_JOIN)
                .await?;
            match check(joined.error_code) {
                Err(MemberIdRequired) if self.member.is_empty() && !joined.member_id.is_empty() => {
                    self.member = joined.member_id
                }
                Err(UnknownMemberId) if !self.member.is_empty() => self.member = StrBytes::default(),
                outcome => break outcome.map(|()| joined)?,
            }
        };
        (self.member, self.generation) = (joined.member_id, joined.generation_id);
        let request =
            (SyncGroupRequest::default().with_group_id(self.name.clone()).with_generation_id(self.generation))
                .with_member_id(self.member.clone())
                .with_assignments(assign(client, joined.members).await?);
        let synced = client.call(self.coordinator, &request, SLOWEST_JOIN).await?;
        check(synced.error_code)?;
        self.offsets(client, unpack::<ConsumerProtocolAssignment>(synced.assignment)?.assigned_partitions).await
    }

    pub async fn offsets(&self, client: &mut Client, own: Vec<TopicPartition>) -> Result<Offsets> {
        let topic = |it: TopicPartition| {
            OffsetFetchRequestTopic::default().with_name(it.topic).with_partition_indexes(it.partitions)
        };
        let request = OffsetFetchRequest::default().with_group_id(self.name.clone());
        let request =
            request.with_topics(Some(own.into_iter().filter(|it| !it.partitions.is_empty()).map(topic).collect()));
        let (response, mut offsets) = (client.call(self.coordinator, &request, TIMEOUT).await?, Offsets::new());
        check(response.error_code)?;
        for topic in response.topics {
            for partition in topic.partitions {
                check(partition.error_code)?;
                offsets
                    .entry(topic.name.0.to_string())
                    .or_default()
                    .insert(partition.partition_index, partition.committed_offset);
            }
        }
        Ok(offsets)
    }

    pub async fn heartbeat(&self, client: &mut Client) -> Result<()> {
        let request = HeartbeatRequest::default().with_group_id(self.name.clone()).with_generation_id(self.generation);
        Ok(check(
            client.call(self.coordinator, &request.with_member_id(self.member.clone()), TIMEOUT).await?.error_code,
        )?)
    }

    pub async fn commit(&self, client: &mut Client, offsets: &Offsets) -> Result<()> {
        let topics = offsets.iter().map(|(topic, offsets)| {
            let partitions = offsets.iter().map(|(partition, offset)| {
                OffsetCommitRequestPartition::default().with_partition_index(*partition).with_committed_offset(*offset)
            });
            OffsetCommitRequestTopic::default().with_name(text(topic).into()).with_partitions(partitions.collect())
        });
        let request =
            (OffsetCommitRequest::default().with_group_id(self.name.clone()).with_member_id(self.member.clone()))
                .with_generation_id_or_member_epoch(self.generation)
                .with_topics(topics.collect());
        let response = client.call(self.coordinator, &request, TIMEOUT).await?;
        let mut partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.try_for_each(|partition| check(partition.error_code)).context("cannot commit offsets")
    }

    /// Lets the others have its partitions at once.
    pub async fn leave(&self, client: &mut Client) {
        let request = LeaveGroupRequest::default().with_group_id(self.name.clone()).with_member_id(self.member.clone());
        let _ = client.call(self.coordinator, &request, TIMEOUT).await;
    }
}

/// Only the leader is told of members. It cuts each topic into equal ranges for those who want it.
async fn assign(
    client: &mut Client,
    mut members: Vec<JoinGroupResponseMember>,
) -> Result<Vec<SyncGroupRequestAssignment>> {
    if members.is_empty() {
        return Ok(Vec::new());
    }
    members.sort_by(|a, b| a.member_id.cmp(&b.member_id));
    let wishes = members.iter().map(|member| unpack::<ConsumerProtocolSubscription>(member.metadata.clone()));
    let (wishes, mut shares) = (wishes.collect::<Result<Vec<_>>>()?, vec![Vec::new(); members.len()]);
    let topics = BTreeSet::from_iter(wishes.iter().flat_map(|wish| &wish.topics).map(|topic| topic.to_string()));
    for (topic, leaders) in client.leaders(topics, false).await? {
        let takers = Vec::from_iter((0..members.len()).filter(|member| wishes[*member].topics.contains(&text(&topic))));
        let count = leaders.map_or(0, |leaders| leaders.len());
        for (rank, member) in takers.iter().enumerate() {
            let range = (rank * count / takers.len()) as i32..((rank + 1) * count / takers.len()) as i32;
            shares[*member]
                .push(TopicPartition::default().with_topic(text(&topic).into()).with_partitions(range.collect()));
        }
    }
    let assignments = members.into_iter().zip(shares).map(|(member, share)| {
        let share = pack(&ConsumerProtocolAssignment::default().with_assigned_partitions(share))?;
        Ok(SyncGroupRequestAssignment::default().with_member_id(member.member_id).with_assignment(share))
    });
    assignments.collect()
}
