//! A source's way into the spool: interceptors, framing, and the waits that hold it back.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, sleep_until};

use super::rate::{Pacer, Rate};
use crate::event::{Batch, Codec, Frame, Nanos, Shared, now};
use crate::interceptor::Chain;
use crate::observe::metrics::{self, Metric};
use crate::spool::{Cursor, Entry, Spool, Synced};

/// Whether some store takes a category.
pub type Deliverable = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// The part of a source's settings that a reload changes while the source runs on.
pub struct Processor {
    pub shared: Shared,
    /// Copies of one chain, which can run side by side.
    pub chains: Vec<Mutex<Chain>>,
    pub rate_limit: Option<Rate>,
    pub codec: Codec,
    pub deliverable: Deliverable,
}

/// What is looked at often, apart from the chain, which a slow plugin may hold for seconds.
struct Gate {
    shared: Shared,
    deliverable: Deliverable,
    interceptors: Vec<String>,
    pacer: Pacer,
    /// The last events included dead letters, so the next wait for room there.
    offends: bool,
}

struct Core {
    name: String,
    spool: Spool,
    dead: Spool,
    processor: RwLock<Processor>,
    gate: Mutex<Gate>,
    events: Metric,
    bytes: Metric,
    /// All that existed at this time is read, and newer events wait; `None` while nothing does.
    behind_since: Mutex<Option<Nanos>>,
}

#[derive(Clone)]
pub struct Intake(Arc<Core>);

impl Gate {
    fn new(processor: &Processor) -> Gate {
        let Processor { shared, chains, rate_limit, deliverable, codec } = processor;
        let interceptors = chains[0].lock().names.clone();
        // Each frame on a link costs a grant and an acknowledgement. A plugin's deadline is for a whole read.
        let read_size = if *codec != Codec::Plain && interceptors.is_empty() { 512 << 10 } else { 256 << 10 };
        Gate {
            shared: shared.clone(),
            deliverable: deliverable.clone(),
            interceptors,
            pacer: Pacer::new(*rate_limit, read_size),
            offends: false,
        }
    }
}

impl Intake {
    pub fn new(name: &str, processor: Processor, spool: Spool, dead: Spool) -> Intake {
        let (events, bytes) = (metrics::READ.with(&[name]), metrics::READ_BYTES.with(&[name]));
        let gate = Mutex::new(Gate::new(&processor));
        Intake(Arc::new(Core {
            name: name.to_owned(),
            spool,
            dead,
            processor: RwLock::new(processor),
            gate,
            events,
            bytes,
            behind_since: Mutex::new(None),
        }))
    }

    pub fn reconfigure(&self, processor: Processor) {
        *self.0.gate.lock() = Gate::new(&processor);
        *self.0.processor.write() = processor;
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn spool(&self) -> &Spool {
        &self.0.spool
    }

    pub fn dead(&self) -> &Spool {
        &self.0.dead
    }

    pub fn behind_since(&self) -> Option<Nanos> {
        *self.0.behind_since.lock()
    }

    /// `since` counts only if it was not behind already.
    pub fn set_behind(&self, since: Option<Nanos>) {
        let mut behind_since = self.0.behind_since.lock();
        *behind_since = since.and(behind_since.or(since));
    }

    pub fn interceptor_names(&self) -> Vec<String> {
        self.0.gate.lock().interceptors.clone()
    }

    pub fn intercepts(&self) -> bool {
        !self.0.gate.lock().interceptors.is_empty()
    }

    /// What events that are read now start with.
    pub fn shared(&self) -> Shared {
        Shared { timestamp: now(), ..self.0.gate.lock().shared.clone() }
    }

    pub fn read_size(&self) -> usize {
        self.0.gate.lock().pacer.read_size()
    }

    /// Resolves when the source may read again.
    pub async fn ready(&self) {
        self.rested().await;
        let offends = self.0.gate.lock().offends;
        if offends {
            self.0.dead.disk_room().await;
        }
        self.0.spool.room().await;
    }

    /// Why the source may not read now, if it may not.
    pub fn pause(&self) -> Option<&'static str> {
        let gate = self.0.gate.lock();
        let reasons = [
            (self.0.spool.full_for().is_some(), "the spool is full"),
            (gate.offends && self.0.dead.full_for().is_some(), "it makes dead letters, and those are full"),
            (gate.pacer.not_before > Instant::now() && gate.pacer.rate.is_some(), "rate_limit"),
            (gate.pacer.not_before > Instant::now(), "a plugin fails on everything"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    pub async fn rested(&self) {
        let not_before = self.0.gate.lock().pacer.not_before;
        if not_before > Instant::now() {
            sleep_until(not_before).await;
        }
    }

    pub fn count(&self, events: u64, bytes: u64) {
        self.0.events.add(events);
        self.0.bytes.add(bytes);
        self.0.gate.lock().pacer.spend(events, bytes);
    }

    /// Whether some of these frames will end as dead letters.
    pub fn offends(&self, frames: &[Frame]) -> bool {
        let deliverable = self.0.gate.lock().deliverable.clone();
        frames.iter().any(|frame| frame.is_dead() || !frame.categories().all(&*deliverable))
    }

    /// The frames that the batches become, from the interceptor that `first` picks. Dead letters go
    /// into the same commit as the rest, so that a crash neither loses nor repeats them.
    pub fn process(&self, batches: Vec<Batch>, copy: usize, first: impl FnOnce(&Chain) -> usize) -> Vec<Frame> {
        let (result, codec) = {
            let processor = self.0.processor.read();
            let (mut chain, _busy) = (processor.chains[copy].lock(), crate::observe::busy("running interceptors"));
            let first = first(&chain);
            (chain.run(batches, first), processor.codec)
        };
        self.0.gate.lock().pacer.rest(result.rest);
        let mut frames = Frame::pack(result.passed, codec);
        frames.extend(Frame::pack_dead(result.dead));
        frames
    }

    /// Commits events with the cursors that they advance. It may compute for long.
    pub fn submit(&self, batches: Vec<Batch>, cursors: Vec<Cursor>, urgent: bool) -> Synced {
        let (events, bytes) = batches
            .iter()
            .fold((0, 0), |(events, bytes), batch| (events + batch.len(), bytes + batch.bodies.data().len()));
        self.count(events as u64, bytes as u64);
        let frames = self.process(batches, 0, |_| 0);
        if events > 0 {
            let offends = self.offends(&frames);
            self.0.gate.lock().offends = offends;
        }
        self.0.spool.append(Entry { frames, cursors, urgent })
    }
}
