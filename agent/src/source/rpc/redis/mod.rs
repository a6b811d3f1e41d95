//! `redis`: Kids' commands, in Redis's protocol, and enough of Redis for its usual clients.

mod commands;
mod subscriber;

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use super::conversation;
use crate::observe::metrics;
use crate::settings::{Period, Secret, Size};
use crate::source::{Prepared, Site};
pub(super) use commands::{Client, Server};
use subscriber::Limits;

super::settings! {
    /// Lets clients subscribe to all that passes through this process, from any source.
    #[serde(default)]
    pub subscribe: bool,
    /// Clients must give it with `AUTH`.
    pub password: Option<Secret>,
    /// The most connections from one address.
    pub max_clients: Option<NonZeroUsize>,
    /// A subscriber that is this far behind is cut off; 32 MiB by default.
    pub hard_output_limit: Option<Size>,
    /// So is one that stays this far behind for `soft_output_time`; 8 MiB by default.
    pub soft_output_limit: Option<Size>,
    /// 60s by default.
    pub soft_output_time: Option<Period>,
    /// Has the patterns of `PSUBSCRIBE` match in any letter case.
    #[serde(default)]
    pub ignore_case: bool,
    /// Lets any client stop the agent with `SHUTDOWN`.
    #[serde(default)]
    pub remote_control: bool,
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let limits = Limits {
            hard: self.hard_output_limit.map_or(32 << 20, |size| size.0 as usize),
            soft: self.soft_output_limit.map_or(8 << 20, |size| size.0 as usize),
            soft_time: self.soft_output_time.map_or(Duration::from_secs(60), |period| period.0),
            ignore_case: self.ignore_case,
        };
        let Settings { subscribe, max_clients, remote_control, .. } = *self;
        let (password, started) = (self.password.clone(), crate::event::now());
        let server = Arc::new(Server { password, remote_control, started, limits, clients: Clients::default() });
        self.listener().prepare(site, move |mut connection, service| {
            let server = server.clone();
            async move {
                let intake = &service.funnel.intake;
                let Some(_seat) = server.clients.seat(connection.peer, max_clients) else {
                    metrics::REFUSED.with(&[intake.name()]).add(1);
                    let _ = connection.stream.write_all(b"-ERR max number of clients reached\r\n").await;
                    bail!("its address has `max_clients` connections already");
                };
                let client = Client::new(server.clone(), subscribe.then(|| intake.spool().clone()));
                conversation::serve(client, connection, service).await
            }
        })
    }
}

/// How many connections each address has.
#[derive(Default)]
struct Clients(Mutex<HashMap<Option<IpAddr>, usize>>);

struct Seat<'a>(&'a Clients, Option<IpAddr>);

impl Clients {
    /// Clients on a Unix socket have no address, and so no limit.
    fn seat(&self, peer: Option<IpAddr>, most: Option<NonZeroUsize>) -> Option<Seat<'_>> {
        let mut counts = self.0.lock();
        let count = counts.entry(peer).or_default();
        peer.and(most).is_none_or(|most| *count < most.get()).then(|| {
            *count += 1;
            Seat(self, peer)
        })
    }

    fn count(&self) -> usize {
        self.0.lock().values().sum()
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(others @ 1..) = counts.remove(&self.1).map(|count| count - 1) {
            counts.insert(self.1, others);
        }
    }
}
