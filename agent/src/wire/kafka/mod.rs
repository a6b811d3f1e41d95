//! Connections to a Kafka cluster. The messages are `kafka-protocol`'s, which are generated from
//! Kafka's own schemas; record batches are read and written in place, with no work per record.

pub mod records;
mod sasl;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, Message, StrBytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use super::dialer::{self, Dialer};
use super::outside::Choice;
use super::{Stream, tls};
use crate::settings::{Address, Origin, Place};
pub use sasl::Sasl;

pub const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE: usize = 100 << 20;

pub trait Call: Message + Encodable + Sized {
    const KEY: ApiKey;
    /// The last version before tagged fields and topic ids. Kafka 4 still takes each.
    const NEWEST: i16;
    type Response: Decodable;

    /// The same request without what this version has no field for.
    fn for_version(&self, _: i16) -> Option<Self> {
        None
    }
}

macro_rules! calls {
    ($($key:ident $newest:literal $request:ident $response:ident;)*) => {$(
        impl Call for $request {
            const KEY: ApiKey = ApiKey::$key;
            const NEWEST: i16 = $newest;
            type Response = $response;
        }
    )*};
}

calls! {
    ApiVersions 0 ApiVersionsRequest ApiVersionsResponse;
    SaslHandshake 1 SaslHandshakeRequest SaslHandshakeResponse;
    SaslAuthenticate 1 SaslAuthenticateRequest SaslAuthenticateResponse;
    InitProducerId 1 InitProducerIdRequest InitProducerIdResponse;
    Produce 7 ProduceRequest ProduceResponse;
    Fetch 11 FetchRequest FetchResponse;
    ListOffsets 3 ListOffsetsRequest ListOffsetsResponse;
    FindCoordinator 2 FindCoordinatorRequest FindCoordinatorResponse;
    JoinGroup 5 JoinGroupRequest JoinGroupResponse;
    SyncGroup 3 SyncGroupRequest SyncGroupResponse;
    Heartbeat 3 HeartbeatRequest HeartbeatResponse;
    LeaveGroup 1 LeaveGroupRequest LeaveGroupResponse;
    OffsetFetch 5 OffsetFetchRequest OffsetFetchResponse;
    OffsetCommit 7 OffsetCommitRequest OffsetCommitResponse;
}

impl Call for MetadataRequest {
    const KEY: ApiKey = ApiKey::Metadata;
    const NEWEST: i16 = 8;
    type Response = MetadataResponse;

    fn for_version(&self, version: i16) -> Option<Self> {
        (version < 4).then(|| self.clone().with_allow_auto_topic_creation(true))
    }
}

pub fn check(code: i16) -> Result<(), ResponseError> {
    ResponseError::try_from_code(code).map_or(Ok(()), Err)
}

pub fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

/// By index, each partition's leader; a negative one means none.
pub type Leaders = Vec<i32>;

#[derive(Clone)]
pub struct Settings {
    brokers: Vec<Address>,
    tls: Option<TlsConnector>,
    sasl: Option<Sasl>,
}

impl Settings {
    pub fn new(brokers: &[Address], tls: Option<&Choice>, sasl: Option<&Sasl>, origin: &Origin) -> Result<Settings> {
        ensure!(!brokers.is_empty(), "`brokers` is empty; list at least one, as HOST:PORT");
        let config = tls.and_then(Choice::trust).map(|trust| trust.config(origin)).transpose()?;
        Ok(Settings { brokers: brokers.to_vec(), tls: config.map(|it| Arc::new(it).into()), sasl: sasl.cloned() })
    }

    async fn connect(&self, address: &Address) -> Result<Connection> {
        let greet = |stream| async {
            let mut connection = Connection { stream, versions: HashMap::new() };
            let known = connection.call(&ApiVersionsRequest::default()).await?.api_keys;
            connection.versions = known.iter().map(|api| (api.api_key, api.max_version)).collect();
            if let Some(sasl) = &self.sasl {
                sasl.log_in(&mut connection).await?;
            }
            Ok(connection)
        };
        Dialer::new(Place::Network(address.clone()), self.tls.clone(), Default::default(), TIMEOUT)?.dial(greet).await
    }
}

struct Connection {
    stream: Box<dyn Stream>,
    /// The newest of each call that the broker takes.
    versions: HashMap<i16, i16>,
}

impl Connection {
    async fn call<C: Call>(&mut self, request: &C) -> Result<C::Response> {
        let version = self.versions.get(&(C::KEY as i16)).map_or(0, |newest| C::NEWEST.min(*newest));
        ensure!(version >= C::VERSIONS.min, "it is older than Kafka 1.0");
        let older = request.for_version(version);
        let request = older.as_ref().unwrap_or(request);
        let header = RequestHeader::default().with_request_api_key(C::KEY as i16).with_request_api_version(version);
        let (mut out, mut encoded) = (Vec::with_capacity(request.compute_size(version)? + 64), Ok(()));
        super::put_sized(&mut out, |out| {
            let header = header.with_client_id(Some("edge-agent".into()));
            encoded = header.encode(out, 1).and_then(|()| request.encode(out, version));
        });
        encoded?;
        let broken = |error| anyhow!("{}; are `tls` and `sasl` as it needs them?", tls::explain(error));
        self.stream.write_all(&out).await.and(self.stream.flush().await).map_err(broken)?;
        let size = self.stream.read_u32().await.map_err(broken)? as usize;
        ensure!((4..=MAX_RESPONSE).contains(&size), "it does not answer as Kafka does; is `tls` as it needs it?");
        let mut response = vec![0; size];
        self.stream.read_exact(&mut response).await.map_err(broken)?;
        // One call is under way at a time, so its number says nothing.
        C::Response::decode(&mut Bytes::from(response).slice(4..), version)
    }
}

pub struct Client {
    settings: Settings,
    brokers: HashMap<i32, Address>,
    /// One that fails, or whose call is dropped, does not come back here.
    idle: HashMap<String, Connection>,
}

impl Client {
    pub fn new(settings: Settings) -> Client {
        Client { settings, brokers: HashMap::new(), idle: HashMap::new() }
    }

    pub fn learn(&mut self, broker: BrokerId, host: &str, port: i32) {
        self.brokers.insert(broker.0, Address { host: host.into(), port: port as u16 });
    }

    async fn call_at<C: Call>(
        &mut self,
        calls: Vec<(Option<Address>, &C)>,
        limit: Duration,
    ) -> Vec<Result<C::Response>> {
        let settings = &self.settings;
        let calls = Vec::from_iter(calls.into_iter().map(|(address, request)| {
            let idle = address.as_ref().and_then(|address| self.idle.remove(&address.to_string()));
            async move {
                let address = address.context("a partition has no leader")?;
                let exchange = async {
                    let open = idle.and_then(|mut idle| dialer::is_open(&mut idle.stream).then_some(idle));
                    let mut connection = if let Some(open) = open { open } else { settings.connect(&address).await? };
                    let response = crate::task::within(limit, connection.call(request)).await?;
                    anyhow::Ok((address.to_string(), connection, response))
                };
                exchange.await.with_context(|| format!("broker {address}"))
            }
        }));
        let keep = |(address, connection, response)| (self.idle.insert(address, connection), response).1;
        let (results, mut keep) = (futures_util::future::join_all(calls).await, keep);
        results.into_iter().map(|result| result.map(&mut keep)).collect()
    }

    /// Calls several brokers at once.
    pub async fn call_each<C: Call>(&mut self, calls: &[(i32, C)]) -> Vec<Result<C::Response>> {
        let calls = calls.iter().map(|(broker, request)| (self.brokers.get(broker).cloned(), request)).collect();
        self.call_at(calls, TIMEOUT).await
    }

    pub async fn call<C: Call>(&mut self, broker: i32, request: &C, limit: Duration) -> Result<C::Response> {
        self.call_at(vec![(self.brokers.get(&broker).cloned(), request)], limit).await.remove(0)
    }

    /// Asks whichever broker answers, those with a connection first.
    pub async fn call_any<C: Call>(&mut self, request: &C) -> Result<C::Response> {
        let mut addresses = Vec::from_iter(self.settings.brokers.iter().chain(self.brokers.values()).cloned());
        addresses.sort_by_cached_key(|it| (!self.idle.contains_key(&it.to_string()), it.to_string()));
        addresses.dedup();
        let mut first_error = None;
        for address in addresses {
            match self.call_at(vec![(Some(address), request)], TIMEOUT).await.remove(0) {
                Ok(response) => return Ok(response),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.expect("there is a broker"))
    }

    /// With `create`, a broker that makes topics on demand makes these.
    pub async fn leaders(
        &mut self,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
        create: bool,
    ) -> Result<HashMap<String, Result<Leaders, ResponseError>>> {
        let named = |topic: &str| MetadataRequestTopic::default().with_name(Some(text(topic).into()));
        let request =
            MetadataRequest::default().with_topics(Some(topics.into_iter().map(|it| named(it.as_ref())).collect()));
        let response = self.call_any(&request.with_allow_auto_topic_creation(create)).await?;
        response.brokers.iter().for_each(|broker| self.learn(broker.node_id, &broker.host, broker.port));
        let topics = response.topics.into_iter().map(|mut topic| {
            topic.partitions.sort_by_key(|partition| partition.partition_index);
            let leaders = Vec::from_iter(topic.partitions.iter().map(|partition| partition.leader_id.0));
            let leaders = Some(leaders).filter(|it| !it.is_empty()).ok_or(ResponseError::LeaderNotAvailable);
            (topic.name.map_or(String::new(), |name| name.0.to_string()), check(topic.error_code).and(leaders))
        });
        Ok(topics.collect())
    }
}
