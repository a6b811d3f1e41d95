//! `network`: sends parcels to another machine, and sends them again until they are acknowledged.

mod dialer;
mod native;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;

use super::mailbox::{self, Delivery, Mailbox};
use super::{Prepared, Site};
use crate::event::Codec;
use crate::observe::metrics;
use crate::process::Backoff;
use crate::settings::{Address, Origin, Period};
use crate::wire::tls;
use dialer::Dialer;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The collector, as `HOST:PORT`. The name is resolved at each connection.
    pub address: Address,
    /// What the other side speaks.
    #[serde(default)]
    pub protocol: Protocol,
    /// `"zstd"` sends a third less than `"lz4"`, for more CPU on both sides. The strongest that any store names is used.
    #[serde(default)]
    pub compression: Codec,
    /// `true` (the default) for the files under `[tls]`, a table with other files, or `false` for none.
    pub tls: Option<tls::Choice>,
    /// How long the other side may stay silent, at any step; 10s by default.
    pub timeout: Option<Period>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Native,
}

impl Settings {
    pub fn prepare(&self, name: String, origin: &Origin, site: &Site) -> Result<Prepared> {
        let Protocol::Native = self.protocol;
        let files = self.tls.as_ref().unwrap_or(&tls::Choice::Switch(true)).files(origin, &site.tls);
        let timeout = self.timeout.map_or(Duration::from_secs(10), |period| period.0);
        let numbered =
            |text: &str| site.bucket.map_or(text.to_owned(), |bucket| text.replace("{bucket}", &bucket.to_string()));
        let (address, name) =
            (Address { host: numbered(&self.address.host), port: self.address.port }, numbered(&name));
        let (dialer, backoff) = (Dialer::new(address, files, timeout)?, Backoff::new(site.max_backoff));
        let host = site.host.clone();
        Ok(Box::new(move |yard| {
            let (store, mailbox) = mailbox::open(&name);
            let (report, epoch) = (yard.report.clone(), yard.epoch);
            let sender = Sender { mailbox, dialer, queue: VecDeque::new(), ever_sent: 0, report, epoch, host };
            yard.crew.spawn_until_stop(sender.run(backoff));
            Ok(store)
        }))
    }
}

struct Sender {
    mailbox: Mailbox,
    dialer: Dialer,
    /// Unacknowledged, oldest first.
    queue: VecDeque<Delivery>,
    /// How many at the front of the queue may have reached the other side.
    ever_sent: usize,
    report: std::sync::Arc<dyn Fn() -> String + Send + Sync>,
    epoch: u64,
    host: String,
}

impl Sender {
    /// It connects with nothing to send, too: that is how a standby is known to work, and how a
    /// primary is known to be back.
    async fn run(mut self, mut backoff: Backoff) {
        const STABLE: Duration = Duration::from_secs(1);
        loop {
            let mut connected = None;
            let outcome = async {
                let link = native::greet(&mut self.dialer, self.host.clone()).await?;
                connected = Some(Instant::now());
                self.mailbox.condition.up();
                self.drop_withdrawn();
                native::converse(&mut self, link).await
            };
            if let Err(error) = outcome.await {
                self.mailbox.condition.down(error);
                if connected.is_some_and(|since| since.elapsed() > STABLE) {
                    backoff.reset();
                }
                backoff.wait().await;
                self.drop_withdrawn();
            }
        }
    }

    fn drop_withdrawn(&mut self) {
        while let Ok(delivery) = self.mailbox.deliveries.try_recv() {
            self.queue.push_back(delivery);
        }
        for delivery in self.queue.iter().take(self.ever_sent).filter(|delivery| delivery.done.is_closed()) {
            metrics::MAYBE_REPEATED.with(&[]).add(delivery.parcel.frame.events());
            self.ever_sent -= 1;
        }
        self.queue.retain(|delivery| !delivery.done.is_closed());
        self.ever_sent = self.ever_sent.min(self.queue.len());
    }

    fn acknowledge_oldest(&mut self) {
        self.ever_sent -= 1;
        self.queue.pop_front().map(|delivery| delivery.done.send(()));
    }
}
