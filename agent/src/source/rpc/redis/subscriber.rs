//! One client's subscriptions. It gets every event that they match, or is cut off: it never
//! misses one unawares, and never slows the pipeline.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep_until};

use crate::event::Frame;
use crate::observe::metrics;
use crate::spool::{Spool, Tap};
use crate::wildcard;
use crate::wire::resp::{put_bulks, put_head};

/// Of all of one client's topics and patterns.
const MAX_NAMES_SIZE: usize = 256 << 10;
const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_SIZE: usize = 256;

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub hard: usize,
    pub soft: usize,
    pub soft_time: Duration,
    pub ignore_case: bool,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Exact,
    Pattern,
}

pub struct Subscriber {
    spool: Spool,
    limits: Limits,
    /// By [`Kind`].
    names: [BTreeSet<Vec<u8>>; 2],
    names_size: usize,
    tap: Option<Arc<Tap>>,
    behind_since: Option<Instant>,
}

impl Subscriber {
    pub fn new(spool: Spool, limits: Limits) -> Subscriber {
        Subscriber { spool, limits, names: Default::default(), names_size: 0, tap: None, behind_since: None }
    }

    pub fn is_active(&self) -> bool {
        self.tap.is_some()
    }

    fn count(&self) -> usize {
        self.names.iter().map(BTreeSet::len).sum()
    }

    /// Removing none removes all.
    pub fn change(&mut self, kind: Kind, adding: bool, names: &[&[u8]], modern: bool, out: &mut Vec<u8>) -> Result<()> {
        let verb = ["unsubscribe", "subscribe", "punsubscribe", "psubscribe"][2 * kind as usize + usize::from(adding)];
        let names = match names {
            [] => Vec::from_iter(self.names[kind as usize].clone()),
            names => names.iter().map(|name| name.to_vec()).collect(),
        };
        for name in names.iter().map(Some).chain(names.is_empty().then_some(None)) {
            put_head(push_mark(modern), 3, out);
            put_bulks(&[verb.as_bytes()], out);
            match name {
                Some(name) => self.set(kind, name, adding).map(|()| put_bulks(&[name], out))?,
                None => out.extend_from_slice(if modern { b"_\r\n" } else { b"$-1\r\n" }),
            }
            put_head(':', self.count(), out);
        }
        let open = || Tap::open(&self.spool, self.limits.hard, |_| true);
        self.tap = (self.count() > 0).then(|| self.tap.clone().unwrap_or_else(open));
        Ok(())
    }

    fn set(&mut self, kind: Kind, name: &[u8], wanted: bool) -> Result<()> {
        /// Roughly what a name costs besides its bytes.
        const OVERHEAD: usize = 48;
        let names = &mut self.names[kind as usize];
        match wanted {
            true if names.insert(name.into()) => self.names_size += name.len() + OVERHEAD,
            false if names.remove(name) => self.names_size -= name.len() + OVERHEAD,
            _ => {}
        }
        let fits = matches!(kind, Kind::Exact) || (names.len() <= MAX_PATTERNS && name.len() <= MAX_PATTERN_SIZE);
        ensure!(fits && self.names_size <= MAX_NAMES_SIZE, "it has too many subscriptions, or too long ones");
        Ok(())
    }

    /// The messages of the next frame, which may be none. Dropping the future loses nothing.
    pub async fn next(&mut self, unread: usize, modern: bool) -> Result<Vec<u8>> {
        let Some(tap) = &self.tap else { return std::future::pending().await };
        self.behind_since = (unread >= self.limits.soft).then(|| self.behind_since.unwrap_or_else(Instant::now));
        let deadline = self.behind_since.map(|since| since + self.limits.soft_time);
        let frame = tokio::select! {
            biased;
            Some(()) = futures_util::future::OptionFuture::from(deadline.map(sleep_until)) => {
                bail!("it stayed over `soft_output_limit` for `soft_output_time`")
            }
            frame = tap.next() => frame,
        };
        let messages = self.render(&frame, self.limits.hard.saturating_sub(unread), modern);
        messages.filter(|_| tap.take_missed() == 0).ok_or_else(|| anyhow::anyhow!("it fell `hard_output_limit` behind"))
    }

    /// What stands before the body, in each message that an event of this category makes.
    fn heads(&self, category: &[u8], modern: bool) -> Vec<Vec<u8>> {
        let [topics, patterns] = &self.names;
        let exact = topics.contains(category).then(|| vec![b"message", category]);
        let matching = patterns.iter().filter(|pattern| wildcard::glob(pattern, category, self.limits.ignore_case));
        let heads = exact.into_iter().chain(matching.map(|pattern| vec![b"pmessage", &pattern[..], category]));
        let render = |words: Vec<&[u8]>| {
            let mut head = Vec::new();
            put_head(push_mark(modern), words.len() + 1, &mut head);
            put_bulks(&words, &mut head);
            head
        };
        heads.map(render).collect()
    }

    /// `None` if the messages are larger than `room`.
    fn render(&self, frame: &Frame, room: usize, modern: bool) -> Option<Vec<u8>> {
        let (mut wanted, mut left) = (foldhash::HashMap::default(), room);
        for category in frame.categories() {
            let heads = self.heads(category, modern);
            left = left.checked_sub(heads.iter().map(|head| size_of_val(head) + head.capacity()).sum())?;
            wanted.extend((!heads.is_empty()).then_some((category, heads)));
        }
        let (mut out, mut count) = (Vec::new(), 0);
        let batches = if wanted.is_empty() { Vec::new() } else { frame.unpack().unwrap_or_default() };
        for event in batches.iter().flat_map(|batch| batch.events()) {
            for head in wanted.get(event.category()).into_iter().flatten() {
                out.extend_from_slice(head);
                put_bulks(&[event.body], &mut out);
                count += 1;
                if out.len() > room {
                    return None;
                }
            }
        }
        metrics::PUBLISHED.with(&[]).add(count);
        Some(out)
    }
}

fn push_mark(modern: bool) -> char {
    if modern { '>' } else { '*' }
}
