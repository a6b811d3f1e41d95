//! A live view of what enters the spool. A viewer that falls behind misses frames, and slows nothing.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::event::{AGENT_HEADER, Batch, Event, Frame, HOST_HEADER};
use crate::spool::{Observer, Spool, Stored};
use crate::wildcard;

const QUEUE_LIMIT: usize = 4 << 20;

/// Patterns, with `*` and `?`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Selection {
    pub category: Option<String>,
    /// Matches the `host` header, or the name in the sender's certificate.
    pub host: Option<String>,
}

impl Selection {
    fn takes_category(&self, category: &[u8]) -> bool {
        self.category.as_ref().is_none_or(|pattern| wildcard::matches(pattern.as_bytes(), category))
    }

    fn takes(&self, event: &Event) -> bool {
        let names = || [HOST_HEADER, AGENT_HEADER].into_iter().filter_map(|name| event.header(name));
        self.takes_category(event.category())
            && self.host.as_ref().is_none_or(|pattern| names().any(|name| wildcard::matches(pattern.as_bytes(), name)))
    }
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    size: usize,
    missed: u64,
}

pub struct Tap {
    selection: Selection,
    queue: Mutex<Queue>,
    arrived: Notify,
}

impl Observer for Tap {
    fn committed(&self, Stored { frame, .. }: &Stored) {
        if frame.is_dead() || !frame.categories().any(|category| self.selection.takes_category(category)) {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.size >= QUEUE_LIMIT {
            queue.missed += frame.events();
            return;
        }
        queue.size += frame.bytes().len();
        queue.frames.push_back(frame.clone());
        self.arrived.notify_one();
    }
}

impl Tap {
    pub fn open(spool: &Spool, selection: Selection) -> Arc<Tap> {
        let tap = Arc::new(Tap { selection, queue: Mutex::default(), arrived: Notify::new() });
        spool.observe(Arc::<Tap>::downgrade(&tap));
        tap
    }

    /// The selected events of the next frame, which may be none.
    pub async fn next(&self) -> Vec<Batch> {
        let frame = loop {
            let popped = self.queue.lock().frames.pop_front();
            match popped {
                Some(frame) => break frame,
                None => self.arrived.notified().await,
            }
        };
        self.queue.lock().size -= frame.bytes().len();
        // A flood must not keep this task on a thread that the pipeline needs.
        tokio::task::yield_now().await;
        frame
            .unpack()
            .unwrap_or_default()
            .iter()
            .map(|batch| batch.select(|event| self.selection.takes(event)))
            .collect()
    }

    /// How many events went by unseen since this was last asked.
    pub fn take_missed(&self) -> u64 {
        std::mem::take(&mut self.queue.lock().missed)
    }
}
