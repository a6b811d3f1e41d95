//! `kafka`: produces a record for each event, idempotently, acknowledged by all in-sync replicas.

mod producer;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::courier::{self, Portion};
use super::{Prepared, Site};
use crate::settings::{Address, List, Origin};
use crate::template::{Renderer, Template};
use crate::wire::kafka::records::Compression;
use crate::wire::kafka::{self, Client, Sasl};
use crate::wire::outside::Choice;
use producer::{Labels, Producer};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Some of the cluster's brokers, as `HOST:PORT`.
    pub brokers: List<Address>,
    /// The topic of each event, such as `"logs.{category}"`.
    pub topic: Template,
    /// Events with the same key go to one partition, in order. An empty one counts as none.
    pub key: Option<Template>,
    /// Whether the events' headers become the records'; true by default.
    pub send_headers: Option<bool>,
    /// Of each batch of records.
    #[serde(default)]
    pub compression: Compression,
    /// `true` to trust the system's CAs, or a table with any of `ca`, `cert` and `key`. It is off by default.
    pub tls: Option<Choice>,
    /// `username`, `password`, and `mechanism`: `plain` (the default), `scram-sha-256` or `scram-sha-512`.
    pub sasl: Option<Sasl>,
}

/// So that each partition's share is one batch, within what a broker takes by default.
const PORTION: Portion = Portion { events: usize::MAX, bytes: 960 << 10 };
const TOPIC_RULE: &str = "a topic's name is 1 to 249 letters, digits, dots, dashes and underscores";

impl Settings {
    pub fn prepare(&self, name: String, origin: &Origin, site: &Site) -> Result<Prepared> {
        let client = Client::new(kafka::Settings::new(&self.brokers, self.tls.as_ref(), self.sasl.as_ref(), origin)?);
        ensure!(is_topic(self.topic.sample("a").as_bytes()), "`topic` is not valid: {TOPIC_RULE}");
        ensure!(site.bucket.is_some() || !self.has_bucket(), "{{bucket}} has a value only below a bucket store");
        let renderer = |template: &Template| {
            ensure!(template.seq_widths().count() == 0, "{{seq}} belongs in a path");
            Ok(Renderer::for_text(template, jiff::tz::TimeZone::UTC))
        };
        let labels = Labels {
            topic: renderer(&self.topic)?,
            key: self.key.as_ref().map(renderer).transpose()?,
            headers: self.send_headers.unwrap_or(true),
            bucket: site.bucket,
            senders_choose: self.topic.has_values(),
        };
        Ok(courier::prepare(name, Producer::new(client, labels, self.compression), PORTION, site))
    }

    pub fn has_bucket(&self) -> bool {
        self.topic.has_bucket() || self.key.as_ref().is_some_and(Template::has_bucket)
    }
}

fn is_topic(name: &[u8]) -> bool {
    let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
    (1..=249).contains(&name.len()) && name.iter().all(allowed) && name != b"." && name != b".."
}
