//! The events that an operator asks to watch.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::event::{AGENT_HEADER, Batch, Event, HOST_HEADER};
use crate::spool::{self, Spool};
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

pub struct Tap {
    selection: Selection,
    frames: Arc<spool::Tap>,
}

impl Tap {
    pub fn open(spool: &Spool, selection: Selection) -> Tap {
        let wanted = selection.clone();
        let frames = spool::Tap::open(spool, QUEUE_LIMIT, move |frame| {
            frame.categories().any(|category| wanted.takes_category(category))
        });
        Tap { selection, frames }
    }

    /// The selected events of the next frame, which may be none.
    pub async fn next(&self) -> Vec<Batch> {
        let batches = self.frames.next().await.unpack().unwrap_or_default();
        batches.iter().map(|batch| batch.select(|event| self.selection.takes(event))).collect()
    }

    pub fn take_missed(&self) -> u64 {
        self.frames.take_missed()
    }
}
