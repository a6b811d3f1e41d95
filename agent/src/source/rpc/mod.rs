//! Sources whose clients send requests and wait for replies. A positive reply means that the
//! request's events are synced to disk.

pub mod avro;
mod budget;
mod conversation;
pub mod otlp;
pub mod redis;
pub mod scribe;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::funnel::Funnel;
use super::gather::Gatherer;
use super::listener::{Connection, Door, Listen};
use super::socket::Options;
use super::{Prepared, Site};
use crate::event::Batch;
use crate::settings::Size;
use crate::wire::deflate::Deflate;

/// Declares a source's settings, with the keys that all of these have.
macro_rules! settings {
    ($($own:tt)*) => {
        #[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct Settings {
            /// `HOST:PORT`, a port on loopback, or `unix:PATH`.
            pub listen: $crate::source::listener::Listen,
            $($own)*
            /// A client that sends more at once is cut off; 32 MiB by default, 128 MiB at most.
            pub max_request_size: Option<$crate::settings::Size>,
            /// `true` for the files under `[tls]`, or a table with other files. It is off by default.
            pub tls: Option<$crate::wire::tls::Choice>,
            /// With `tls`: whether clients need a certificate from the CA; true by default.
            pub verify_clients: Option<bool>,
            /// More are refused; 10,000 by default.
            pub max_connections: Option<std::num::NonZeroUsize>,
            /// A connection that is silent for this long is closed; 24h by default.
            pub idle_timeout: Option<$crate::settings::Period>,
        }

        impl Settings {
            fn listener(&self) -> $crate::source::rpc::Listener<'_> {
                let Settings { verify_clients, max_connections, idle_timeout, max_request_size, .. } = *self;
                let tls = self.tls.as_ref();
                let options =
                    $crate::source::socket::Options { tls, verify_clients, max_connections, idle_timeout };
                let (listen, deflate) = (&self.listen, Default::default());
                $crate::source::rpc::Listener { listen, options, max_request_size, deflate }
            }
        }
    };
}
use settings;

struct Listener<'a> {
    listen: &'a Listen,
    options: Options<'a>,
    max_request_size: Option<Size>,
    deflate: Deflate,
}

/// What a source's connections share.
#[derive(Clone)]
struct Service {
    funnel: Funnel,
    max_event_size: usize,
    max_request_size: usize,
    idle_timeout: Duration,
}

impl Listener<'_> {
    fn prepare<F>(
        self,
        site: &Site,
        serve: impl Fn(Connection, Service) -> F + Clone + Send + 'static,
    ) -> Result<Prepared>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (door, credentials) = self.options.door(site)?;
        let (door, endpoint) = (Door { deflate: self.deflate, ..door }, self.listen.stream_endpoint(site.origin)?);
        let max_request_size = self.max_request_size.map_or(32 << 20, |size| size.0 as usize);
        ensure!(max_request_size <= budget::REQUESTS_SIZE, "`max_request_size` is 128 MiB at most");
        let (max_event_size, idle_timeout) = (site.max_event_size, self.options.idle_timeout());
        let endpoints = vec![endpoint.clone()];
        let prepared = Prepared::new(move |post| {
            let (name, funnel) = (post.intake.name().to_owned(), Funnel::new(post.intake, &post.crew));
            let service = Service { funnel, max_event_size, max_request_size, idle_timeout };
            door.open(&name, &endpoint, &post.crew, move |connection| serve(connection, service.clone()))
        });
        Ok(Prepared { endpoints, credentials, ..prepared })
    }
}

impl Service {
    fn gatherer(&self, expected_size: usize) -> Gatherer {
        Gatherer::new(self.max_event_size, expected_size)
    }

    /// Whether the source is paused, and still is after `patience`.
    async fn is_busy(&self, patience: Option<Duration>) -> bool {
        let intake = &self.funnel.intake;
        match patience.filter(|_| intake.pause().is_some()) {
            Some(patience) => patience.is_zero() || tokio::time::timeout(patience, intake.ready()).await.is_err(),
            None => false,
        }
    }

    async fn commit(&self, batches: Vec<Batch>) -> Result<()> {
        match batches.is_empty() {
            true => Ok(()),
            false => self.funnel.send_for_reply(batches).await.await.context("the agent is stopping"),
        }
    }
}

/// Carries out a client's request to reload or to stop, as the signal would.
fn obey(allowed: bool, signal: rustix::process::Signal) -> bool {
    if allowed {
        let _ = rustix::process::kill_process(rustix::process::getpid(), signal);
    } else {
        let refusal = "a client asked for a reload or a shutdown, which takes remote_control = true";
        crate::observe::warn_rarely("remote control", refusal);
    }
    allowed
}
