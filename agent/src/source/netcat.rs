//! `netcat`: each line that a client sends is an event.

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use super::lines::{Charset, Held, Splitter};
use super::listener::Listen;
use super::socket::{self, Options, Protocol};
use super::stream::Lines;
use super::{Prepared, Site};
use crate::event::BatchBuilder;
use crate::settings::Period;
use crate::wire::tls;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// `HOST:PORT`, a port on loopback, `udp:HOST:PORT`, `unix:PATH` or `unixgram:PATH`.
    pub listen: Listen,
    /// Replies `OK` to each line, once it is on disk.
    #[serde(default)]
    pub ack: bool,
    /// The lines' encoding, which is turned into UTF-8. Without it, bytes pass as they are.
    pub encoding: Option<Charset>,
    /// `true` for the files under `[tls]`, or a table with other files. It is off by default.
    pub tls: Option<tls::Choice>,
    /// With `tls`: whether clients need a certificate from the CA; true by default.
    pub verify_clients: Option<bool>,
    /// More are refused; 10,000 by default.
    pub max_connections: Option<std::num::NonZeroUsize>,
    /// A connection that is silent for this long is closed; 24h by default.
    pub idle_timeout: Option<Period>,
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let Settings { verify_clients, max_connections, idle_timeout, ack, .. } = *self;
        let options = Options { tls: self.tls.as_ref(), verify_clients, max_connections, idle_timeout };
        socket::prepare(
            Splitter::new(site.max_event_size, self.encoding),
            vec![self.listen.endpoint(site.origin, false)],
            options,
            ack,
            site,
        )
    }
}

impl Protocol for Splitter {
    type Framing = Lines;

    fn framing(&self) -> Lines {
        Lines::new(*self, None)
    }

    /// A datagram's end is its last line's end.
    fn datagram(&self, datagram: &[u8], out: &mut BatchBuilder) {
        let mut held = Held::default();
        self.feed(&mut held, datagram.to_vec(), 0, Default::default())
            .events()
            .for_each(|event| out.push_event(&event));
        self.end_line(&mut held, &[], out);
    }
}
