//! `buffer`: a spool of its own in front of one store.

mod bequest;
mod registry;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::mailbox::{self, Delivery, Mailbox};
use super::{Prepared, Site};
use crate::delivery::{Health, Parcel, Receipt, Store, receipt};
use crate::settings::Size;
use crate::spool::{Limits, WhenFull};
pub use registry::Buffers;
use registry::{Identity, Open, Record};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The store behind it.
    pub store: Box<super::Settings>,
    /// Where it keeps its backlog; under the data directory by default.
    pub dir: Option<PathBuf>,
    /// The most that it holds; 1 GiB by default.
    pub max_size: Option<Size>,
    /// What happens at `max_size`.
    #[serde(default)]
    pub when_full: WhenFull,
}

impl Settings {
    pub fn prepare(&self, outer: &super::Settings, site: &Site) -> Result<Prepared> {
        ensure!(
            self.store.categories.is_empty(),
            "a buffer's store takes all that the buffer does; move `categories` up"
        );
        let (child, codec, bucket) = (self.store.prepare(site)?, self.store.codec(), site.bucket);
        let dir = self
            .dir
            .as_ref()
            .map(|dir| outer.origin.resolve(dir))
            .map(|dir| bucket.map_or(dir.clone(), |bucket| dir.join(bucket.to_string())));
        let limits = Limits { max_size: self.max_size.map_or(1 << 30, |size| size.0), when_full: self.when_full };
        let record = Record { identity: Identity::of(outer, &site.categories), bucket, copied: site.copied };
        Ok(Box::new(move |yard| {
            let buffers = yard.buffers.clone();
            let open = buffers.lock().claim(record.clone(), dir, limits, &yard.dead)?;
            let feeding_epoch = std::mem::replace(&mut yard.epoch, open.spool.epoch());
            let child: Arc<dyn Store> = Arc::new(Numbered(bucket, child(yard)?));
            yard.epoch = feeding_epoch;
            registry::feed(&open.router, child, codec, yard);
            let (store, mailbox) = mailbox::open(&record.label());
            yard.crew.spawn_until_stop(fill(mailbox, open));
            Ok(store)
        }))
    }
}

async fn fill(mut mailbox: Mailbox, Open { spool, inlet, moving_in, .. }: Open) {
    let room = || async { (drop(moving_in.write().await), spool.room().await) };
    while let Some(Delivery { parcel, done }) = mailbox.deliveries.recv().await {
        if tokio::time::timeout(Duration::from_secs(2), room()).await.is_err() {
            mailbox.condition.down("it is full, because the store behind it takes nothing");
            room().await;
            mailbox.condition.up();
        }
        let (mut inlet, mark) = (inlet.lock(), parcel.mark());
        let synced = match inlet.is_repeat("", &mark) {
            _ if done.is_closed() => continue,
            true => inlet.skip(parcel.frame.events()),
            false => inlet.append("", &mark, parcel.floor, vec![parcel.frame]),
        };
        tokio::spawn(async move { _ = (receipt(synced).await, done.send(())) });
    }
}

/// Tells the stores below a buffer which bucket they serve, since a spool does not keep that.
struct Numbered(Option<u32>, Arc<dyn Store>);

impl Store for Numbered {
    fn send(&self, mut parcel: Parcel) -> Receipt {
        parcel.bucket = self.0;
        self.1.send(parcel)
    }

    fn health(&self) -> Health {
        self.1.health()
    }
}
