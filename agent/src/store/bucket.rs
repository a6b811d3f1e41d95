//! `bucket`: sorts events into numbered buckets by a key at the start of the body, as Scribe does,
//! or by a plugin.

use std::collections::HashMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::mailbox::Delivery;
use super::{Prepared, Site, compose};
use crate::dead_letters;
use crate::delivery::{Parcel, Store};
use crate::event::{Batch, Codec, Frame};
use crate::plugin::{self, OnError, Runner, World};
use crate::settings::Origin;
use crate::spool::Spool;

const MAX_BUCKETS: u32 = 100_000;
/// For children that each cost a connection or a spool.
const MAX_SEPARATE: u32 = 1_000;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// N gives buckets 1 to N, and 0 for events with no key.
    pub buckets: NonZeroU32,
    /// `"key_hash"` (the default), `"key_modulo"`, `"key_range"`, `"random"`, or `{ plugin = ..., config = ... }`.
    #[serde(default)]
    #[schemars(with = "serde_json::Value", title = "word or table", skip_serializing)]
    pub by: By,
    /// For `key_range`: keys are taken modulo this, and that range is cut into equal parts.
    pub range: Option<NonZeroU64>,
    /// The character that ends the key; `":"` by default.
    pub delimiter: Option<char>,
    /// Takes the key and the delimiter out of the body.
    #[serde(default)]
    pub remove_key: bool,
    /// One store for all buckets, with `{bucket}` in its path or host.
    pub store: Option<Box<super::Settings>>,
    /// Or one store for each bucket, from 0 to N.
    #[serde(default)]
    pub stores: Vec<super::Settings>,
}

#[derive(Clone, Debug)]
pub enum By {
    Rule(Rule),
    Plugin(plugin::Settings),
}

impl Default for By {
    fn default() -> By {
        By::Rule(Rule::KeyHash)
    }
}

impl<'de> Deserialize<'de> for By {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<By, D::Error> {
        use serde::de::value::{MapAccessDeserializer, StrDeserializer};
        struct Either;
        impl<'de> serde::de::Visitor<'de> for Either {
            type Value = By;
            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("a word such as \"key_hash\", or a table with `plugin`")
            }
            fn visit_str<E: serde::de::Error>(self, word: &str) -> Result<By, E> {
                Rule::deserialize(StrDeserializer::new(word)).map(By::Rule)
            }
            fn visit_map<A: serde::de::MapAccess<'de>>(self, table: A) -> Result<By, A::Error> {
                plugin::Settings::deserialize(MapAccessDeserializer::new(table)).map(By::Plugin)
            }
        }
        deserializer.deserialize_any(Either)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    KeyHash,
    KeyModulo,
    KeyRange,
    Random,
}

impl Settings {
    pub fn children(&self) -> &[super::Settings] {
        self.store.as_deref().map_or(&self.stores, std::slice::from_ref)
    }

    pub fn prepare(&self, codec: Codec, origin: &Origin, site: &Site) -> Result<Prepared> {
        let buckets = self.buckets.get();
        ensure!(buckets <= MAX_BUCKETS, "`buckets` is {MAX_BUCKETS} at most");
        ensure!(
            matches!(self.by, By::Rule(Rule::KeyRange)) == self.range.is_some(),
            "`range` and by = \"key_range\" go together"
        );
        ensure!(
            self.children().iter().all(|child| child.categories.is_empty()),
            "a bucket's store takes all of the bucket; move `categories` up"
        );
        let delimiter = u8::try_from(self.delimiter.unwrap_or(':'))
            .ok()
            .filter(u8::is_ascii)
            .context("`delimiter` is one ASCII character")?;
        let at = |bucket| Site { bucket: Some(bucket), ..site.clone() };
        let children: Vec<Prepared> = match (&self.store, self.stores.len() as u32) {
            (Some(store), 0) if store.differs_by_bucket() => {
                ensure!(
                    buckets <= MAX_SEPARATE,
                    "with a connection or a buffer for each, `buckets` is {MAX_SEPARATE} at most"
                );
                (0..=buckets).map(|bucket| store.prepare(&at(bucket))).collect::<Result<_>>()?
            }
            (Some(store), 0) => vec![store.prepare(&at(0))?],
            (None, count) if count == buckets + 1 => {
                self.stores.iter().zip(0..).map(|(store, bucket)| store.prepare(&at(bucket))).collect::<Result<_>>()?
            }
            _ => bail!("give either one `store`, or {} `stores`: one for each bucket from 0 to {buckets}", buckets + 1),
        };
        let method = match &self.by {
            By::Rule(rule) => Method::Rule(*rule),
            By::Plugin(plugin) => Method::Plugin(
                Box::new(plugin.load(origin, &site.plugin_cache, Some(World::Bucketer))?),
                plugin.on_error,
            ),
        };
        let keys = Keys {
            delimiter,
            buckets: buckets.into(),
            range: self.range.map_or(1, Into::into),
            remove: self.remove_key,
        };
        Ok(Box::new(move |yard| {
            let children = super::start_children(children, yard)?;
            let count = children.len();
            let health = compose::combined_health(
                children.iter().map(|child| child.health()).collect(),
                &yard.crew,
                move |up| up == count,
            );
            let ((deliveries, queue), crew) = (mpsc::unbounded_channel(), yard.crew.clone());
            let sorter = Sorter { keys, method, codec, children, dead: yard.dead.clone() };
            yard.crew.spawn_thread("bucket store", async move { _ = crew.unless_stopping(sorter.run(queue)).await });
            Ok(super::mailbox::slot(deliveries, health))
        }))
    }
}

enum Method {
    Rule(Rule),
    Plugin(Box<Runner>, OnError),
}

struct Keys {
    delimiter: u8,
    buckets: u64,
    range: u64,
    remove: bool,
}

impl Keys {
    /// The key and what follows the delimiter.
    fn split<'a>(&self, body: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        memchr::memchr(self.delimiter, body).map(|at| (&body[..at], &body[at + 1..]))
    }

    /// The arithmetic is Scribe's, quirks included, so that keys stay in their buckets.
    fn bucket(&self, rule: Rule, body: &[u8], random: &mut fastrand::Rng) -> u32 {
        let key = self.split(body).map_or(&[][..], |(key, _)| &key[..memchr::memchr(0, key).unwrap_or(key.len())]);
        let index = match rule {
            Rule::Random => random.u64(..self.buckets),
            _ if key.is_empty() => return 0,
            Rule::KeyHash => u64::from(djb2(key)) % self.buckets,
            Rule::KeyModulo => leading_integer(key) % self.buckets,
            Rule::KeyRange => {
                ((leading_integer(key) % self.range) as f64 / self.range as f64 * self.buckets as f64) as u64
            }
        };
        index.min(self.buckets - 1) as u32 + 1
    }
}

/// Bytes count as signed, as they do in C on x86.
fn djb2(key: &[u8]) -> u32 {
    key.iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(*byte as i8 as u32))
}

/// As C's `atol`, taken as unsigned.
fn leading_integer(key: &[u8]) -> u64 {
    let (sign, digits) = match key.trim_ascii_start() {
        [b'-', digits @ ..] => (-1, digits),
        [b'+', digits @ ..] | digits => (1, digits),
    };
    let digits = digits.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0i64, |number, digit| number.saturating_mul(10).saturating_add(sign * i64::from(digit - b'0'))) as u64
}

struct Sorter {
    keys: Keys,
    method: Method,
    codec: Codec,
    /// One for each bucket, or one for all.
    children: Vec<Arc<dyn Store>>,
    dead: Spool,
}

impl Sorter {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Delivery>) {
        while let Some(Delivery { parcel, mut done }) = queue.recv().await {
            let mut refused = Vec::new();
            let parts = self.sort(&parcel, &mut refused).into_iter().map(|(bucket, frame)| {
                let mut part = parcel.branch(&bucket.to_le_bytes(), frame);
                part.bucket = Some(bucket);
                self.children[bucket as usize % self.children.len()].send(part)
            });
            let stored = compose::all(parts.collect());
            for (reason, batches) in refused {
                dead_letters::refuse(&self.dead, batches, &reason).await;
            }
            tokio::spawn(async move {
                tokio::select! { () = stored => drop(done.send(())), () = done.closed() => {} }
            });
            if let Method::Plugin(runner, _) = &mut self.method
                && let Some(rest) = Some(runner.take_rest()).filter(|rest| !rest.is_zero())
            {
                tokio::time::sleep(rest).await;
            }
        }
    }

    fn sort(&mut self, parcel: &Parcel, refused: &mut Vec<(String, Vec<Batch>)>) -> Vec<(u32, Frame)> {
        let batches = dead_letters::unpack_or_count(&parcel.frame);
        // From the frame, so that a second attempt sorts it alike and is known for a repeat.
        let mut random = fastrand::Rng::with_seed(parcel.id.epoch ^ parcel.id.seq.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let (mut assigned, mut failed) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for batch in &batches {
            match &mut self.method {
                Method::Rule(rule) => {
                    assigned.extend(batch.bodies.iter().map(|body| Some(self.keys.bucket(*rule, body, &mut random))))
                }
                Method::Plugin(runner, on_error) => {
                    for (piece, result) in runner
                        .run(batch.clone(), |instance, batch| plugin::assign(instance, batch, self.keys.buckets as u32))
                    {
                        let (count, pass) = (piece.len(), *on_error == OnError::Pass);
                        match result {
                            Ok(buckets) => assigned.extend(buckets.into_iter().map(Some)),
                            Err(reason) => {
                                assigned.extend(std::iter::repeat_n(pass.then_some(0), count));
                                match on_error {
                                    OnError::DeadLetter => {
                                        failed.entry(format!("the bucketer failed: {reason}")).or_default().push(piece)
                                    }
                                    OnError::Drop => crate::observe::lose(count as u64, "bucketer_failed", &reason),
                                    OnError::Pass => crate::observe::warn_rarely(
                                        "bucketer",
                                        format_args!("{count} events go to bucket 0: {reason}"),
                                    ),
                                }
                            }
                        }
                    }
                }
            }
        }
        refused.extend(failed);
        parcel.diverted.add(assigned.iter().filter(|bucket| bucket.is_none()).count() as u64);
        let mut assigned = assigned.into_iter();
        Frame::partition(batches, self.codec, |event| {
            event.body = self.keys.split(event.body).filter(|_| self.keys.remove).map_or(event.body, |(_, rest)| rest);
            assigned.next().flatten()
        })
    }
}

#[test]
fn keys_fall_into_the_buckets_that_scribe_gives_them() {
    assert_eq!((djb2(b"abc"), djb2("é".as_bytes())), (193_485_963, 5_857_809));
    let keys = Keys { delimiter: b':', buckets: 10, range: 100, remove: false };
    for (rule, body, bucket) in [
        (Rule::KeyHash, "abc:x:y", 4),
        (Rule::KeyHash, "abc\0def:x", 4),
        (Rule::KeyHash, "no key", 0),
        (Rule::KeyHash, ":empty", 0),
        (Rule::KeyModulo, " 27th:x", 8),
        (Rule::KeyModulo, "word:x", 1),
        (Rule::KeyModulo, "-1:x", 6),
        (Rule::KeyRange, "199:x", 10),
        (Rule::KeyRange, "210:x", 2),
    ] {
        assert_eq!(keys.bucket(rule, body.as_bytes(), &mut fastrand::Rng::new()), bucket, "{body:?}");
    }
}
