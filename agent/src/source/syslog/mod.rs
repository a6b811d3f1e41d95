//! `syslog`: RFC 3164 and RFC 5424 messages, in datagrams or in either framing of RFC 6587.

mod framing;
mod message;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use super::lines::push_within;
use super::listener::Listen;
use super::socket::{self, Options, Protocol};
use super::{Prepared, Site};
use crate::event::BatchBuilder;
use crate::settings::{Period, Zone};
use crate::wire::tls;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// `HOST:PORT` or a port on loopback, for TCP and UDP; `tcp:` or `udp:` in front for one. `unix:PATH` takes datagrams.
    pub listen: Listen,
    /// What becomes the body: all that was sent, or only the text after the fields that become headers.
    #[serde(default)]
    pub body: Body,
    /// The zone of RFC 3164 times, which name none; this machine's by default.
    pub timezone: Option<Zone>,
    /// `true` for the files under `[tls]`, or a table with other files. It is off by default, and turns UDP off.
    pub tls: Option<tls::Choice>,
    /// With `tls`: whether clients need a certificate from the CA; true by default.
    pub verify_clients: Option<bool>,
    /// More are refused; 10,000 by default.
    pub max_connections: Option<std::num::NonZeroUsize>,
    /// A connection that is silent for this long is closed; 24h by default.
    pub idle_timeout: Option<Period>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    #[default]
    Whole,
    Message,
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let secure = self.tls.as_ref().is_some_and(|choice| choice.files(site.origin, site.tls).is_some());
        let mut endpoints = vec![self.listen.endpoint(site.origin, !secure)];
        endpoints.extend((!endpoints[0].is_unix()).then(|| self.listen.endpoint(site.origin, false)));
        endpoints.dedup();
        let Settings { verify_clients, max_connections, idle_timeout, body, .. } = *self;
        let options = Options { tls: self.tls.as_ref(), verify_clients, max_connections, idle_timeout };
        let zone = self.timezone.clone().map_or_else(jiff::tz::TimeZone::system, |zone| zone.0);
        socket::prepare(Syslog { limit: site.max_event_size, body, zone }, endpoints, options, false, site)
    }
}

#[derive(Clone)]
struct Syslog {
    limit: usize,
    body: Body,
    zone: jiff::tz::TimeZone,
}

impl Syslog {
    /// Adds one message. `note` holds what it is marked with, and gets its fields.
    fn push(&self, message: &[u8], clock: &mut message::Clock, note: &mut Vec<u8>, out: &mut BatchBuilder) {
        let text = message::parse(message, clock, note);
        push_within(self.limit, if self.body == Body::Whole { message } else { text }, note, out);
    }
}

/// Senders end a message with a newline or a NUL whether or not the framing needs one.
fn trimmed(message: &[u8]) -> &[u8] {
    let message = message.strip_suffix(b"\0").unwrap_or(message);
    let message = message.strip_suffix(b"\n").unwrap_or(message);
    message.strip_suffix(b"\r").unwrap_or(message)
}

impl Protocol for Syslog {
    type Framing = framing::Messages;

    fn framing(&self) -> framing::Messages {
        framing::Messages::new(self.clone())
    }

    fn datagram(&self, datagram: &[u8], out: &mut BatchBuilder) {
        self.push(trimmed(datagram), &mut message::Clock::new(self.zone.clone()), &mut Vec::with_capacity(128), out);
    }
}
