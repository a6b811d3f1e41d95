//! `scribe`: Scribe's `Log`, and the fb303 calls that watch and control it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::conversation::{self, Dialect, Turn};
use crate::event::{Attribute, SECOND, now};
use crate::observe::problems;
use crate::source::{Prepared, Site};
use crate::wire::Framed;
use crate::wire::scribe::{self, Message, Value};

super::settings! {
    /// Lets any client reload or stop the agent, as `scribe_ctrl` can with Scribe.
    #[serde(default)]
    pub remote_control: bool,
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let scribe = Scribe { remote_control: self.remote_control, started: now() / SECOND, counters: Arc::default() };
        self.listener()
            .prepare(site, move |connection, service| conversation::serve(scribe.clone(), connection, service))
    }
}

#[derive(Clone, Default)]
pub(super) struct Scribe {
    remote_control: bool,
    started: i64,
    counters: Arc<Mutex<Counters>>,
}

#[derive(Default)]
struct Counters {
    received: u64,
    denied: u64,
    /// Categories come from clients, so only so many have a counter.
    by_category: BTreeMap<Vec<u8>, u64>,
}

impl Counters {
    fn receive(&mut self, category: &[u8], events: u64) {
        const MOST: usize = 1000;
        self.received += events;
        if let Some(count) = self.by_category.get_mut(category) {
            *count += events;
        } else if events > 0 && self.by_category.len() < MOST && category.len() <= 200 {
            self.by_category.insert(category.into(), events);
        }
    }

    fn list(&self) -> Vec<(Vec<u8>, u64)> {
        let overall = [("received good", self.received), ("denied for queue size", self.denied)];
        let overall = overall.map(|(name, count)| (format!("scribe_overall:{name}").into(), count));
        let own = self.by_category.iter().map(|(name, count)| ([name, &b":received good"[..]].concat(), *count));
        own.chain(overall).collect()
    }
}

impl Scribe {
    fn log(&self, call: &Message, turn: &mut Turn) -> Result<i32> {
        let entries = call.entries().context("its Log call has no list of entries")?;
        if turn.busy {
            self.counters.lock().denied += 1;
            return Ok(scribe::TRY_LATER);
        }
        let (mut note, mut current, mut run) = (Vec::new(), &[][..], 0);
        for (category, message) in entries {
            if category != current {
                self.counters.lock().receive(std::mem::replace(&mut current, category), std::mem::take(&mut run));
                note.clear();
                if !category.is_empty() {
                    Attribute::Category(category).pack(&mut note);
                }
            }
            turn.events.push(message, &note)?;
            run += 1;
        }
        self.counters.lock().receive(current, run);
        Ok(scribe::OK)
    }
}

impl Dialect for Scribe {
    const PATIENCE: Option<Duration> = Some(Duration::ZERO);

    fn request(&mut self, input: &[u8], turn: &mut Turn) -> Result<Framed<()>> {
        const ALIVE: i32 = 2;
        const WARNING: i32 = 5;
        scribe::frame(input)?.then(|message| {
            let call = Message::parse(message)
                .context("it sent something other than Thrift's binary protocol in its framed transport")?;
            let (counters, details);
            let result = match call.name {
                b"Log" => Value::I32(self.log(&call, turn)?),
                b"getStatus" => Value::I32(if problems().is_empty() { ALIVE } else { WARNING }),
                b"getStatusDetails" => {
                    // Clients are not authenticated, and causes name paths and hosts.
                    details = if problems().is_empty() { "" } else { "see `edge-agent status`" };
                    Value::Text(details.as_bytes())
                }
                b"getCounters" => {
                    counters = self.counters.lock().list();
                    Value::Counters(&counters)
                }
                b"getCounter" => {
                    counters = self.counters.lock().list();
                    let found = counters.iter().find(|(name, _)| Some(&name[..]) == call.string(1));
                    Value::I64(found.map_or(0, |(_, count)| *count as i64))
                }
                b"getName" => Value::Text(b"Scribe"),
                b"getVersion" => Value::Text(b"2.2"),
                b"aliveSince" => Value::I64(self.started),
                b"getOptions" => Value::NoOptions,
                b"getOption" => Value::Text(b""),
                b"setOption" => Value::Void,
                // These two are never answered.
                b"reinitialize" => return Ok(_ = super::obey(self.remote_control, Signal::HUP)),
                b"shutdown" => return Ok(_ = super::obey(self.remote_control, Signal::TERM)),
                _ => {
                    call.reply_unknown(&mut turn.reply);
                    return Ok(());
                }
            };
            call.reply(result, &mut turn.reply);
            Ok(())
        })
    }
}
