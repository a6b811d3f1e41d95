//! `network`: sends to another machine, and sends again until it is acknowledged.

mod legacy;
mod native;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::courier::{self, Portion};
use super::{Prepared, Site};
use crate::event::Codec;
use crate::settings::{Origin, Period, Place, Secret};
use crate::wire::deflate::Deflate;
use crate::wire::dialer::Dialer;
use crate::wire::tls;
use legacy::Dialect;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The other side, as `HOST:PORT` or `unix:PATH`. The name is resolved at each connection.
    pub address: Place,
    /// What it speaks: edge-agent's protocol, Scribe's, Flume's or Kids'.
    #[serde(default)]
    pub protocol: Protocol,
    /// For `native`, `lz4` by default; `zstd` sends a third less, for more CPU, and the strongest that any store
    /// names is used. For `avro`, as its source has it; with `tls`, Flume 1.10 and later need `deflate_outside_tls`.
    pub compression: Option<Compression>,
    /// `true` for the files under `[tls]`, a table with other files, or `false`. It is on by default for `native` only.
    pub tls: Option<tls::Choice>,
    /// How long the other side may stay silent, at any step; 10s by default.
    pub timeout: Option<Period>,
    /// The most events in a request; 100 by default for `avro`, as a Flume channel takes, and 5,000 for the others.
    pub batch_size: Option<NonZeroUsize>,
    /// For `redis`: what to give with `AUTH`.
    pub password: Option<Secret>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Native,
    Scribe,
    Avro,
    Redis,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    None,
    Lz4,
    Zstd,
    Deflate,
    DeflateOutsideTls,
}

impl Settings {
    /// Of frames, and of the connection.
    fn compression(&self) -> Result<(Codec, Deflate)> {
        Ok(match (self.protocol, self.compression) {
            (Protocol::Native, None | Some(Compression::Lz4)) => (Codec::Lz4, Deflate::None),
            (Protocol::Native, Some(Compression::Zstd)) => (Codec::Zstd, Deflate::None),
            (Protocol::Avro, Some(Compression::Deflate)) => (Codec::Plain, Deflate::InsideTls),
            (Protocol::Avro, Some(Compression::DeflateOutsideTls)) => (Codec::Plain, Deflate::OutsideTls),
            (_, None | Some(Compression::None)) => (Codec::Plain, Deflate::None),
            _ => anyhow::bail!("this `protocol` has no such `compression`; native has lz4 and zstd, and avro deflate"),
        })
    }

    pub fn codec(&self) -> Codec {
        self.compression().map_or(Codec::Plain, |(codec, _)| codec)
    }

    pub fn has_bucket(&self) -> bool {
        self.address.to_string().contains("{bucket}")
    }

    pub fn prepare(&self, name: String, origin: &Origin, site: &Site) -> Result<Prepared> {
        let is_native = self.protocol == Protocol::Native;
        ensure!(!is_native || self.batch_size.is_none(), "`batch_size` is for the protocols other than native");
        ensure!(self.protocol == Protocol::Redis || self.password.is_none(), "`password` needs protocol = \"redis\"");
        ensure!(site.bucket.is_some() || !self.has_bucket(), "{{bucket}} has a value only below a bucket store");
        let numbered = |text: &str| text.replace("{bucket}", &site.bucket.unwrap_or(0).to_string());
        let place = match self.address.resolved(origin) {
            Place::Unix(path) => Place::Unix(numbered(&path.to_string_lossy()).into()),
            network => numbered(&network.to_string()).parse()?,
        };
        let files = self.tls.as_ref().unwrap_or(&tls::Choice::Switch(is_native)).files(origin, &site.tls);
        let connector = files.map(|files| if is_native { files.connector() } else { files.modest_connector() });
        let timeout = self.timeout.map_or(Duration::from_secs(10), |period| period.0);
        let dialer = Dialer::new(place, connector.transpose()?, self.compression()?.1, timeout)?;
        let (dialect, events) = match self.protocol {
            Protocol::Native => return Ok(native::prepare(numbered(&name), dialer, site)),
            Protocol::Scribe => (Dialect::Scribe, 5000),
            Protocol::Avro => (Dialect::Avro, 100),
            Protocol::Redis => (Dialect::Redis(self.password.clone()), 5000),
        };
        let portion = Portion { events: self.batch_size.map_or(events, Into::into), bytes: 1 << 20 };
        Ok(courier::prepare(numbered(&name), legacy::Sender::new(dialect, dialer), portion, site))
    }
}
