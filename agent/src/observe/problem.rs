//! Conditions that last: each is logged when it begins and ends, and listed while it holds.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::event::{Nanos, SECOND, now};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub subject: String,
    pub cause: String,
    /// Seconds since 1970.
    pub since: Option<Nanos>,
}

static CURRENT: Mutex<BTreeMap<u64, Report>> = Mutex::new(BTreeMap::new());

pub fn problems() -> Vec<Report> {
    CURRENT.lock().values().cloned().collect()
}

/// One thing that can go wrong. Dropping it takes it off the list.
pub struct Problem {
    id: u64,
    subject: String,
}

impl Problem {
    pub fn new(subject: impl Into<String>) -> Problem {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Problem { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), subject: subject.into() }
    }

    pub fn raise(&self, cause: impl Display) {
        let cause = super::inert(&format!("{cause:#}"));
        let mut current = CURRENT.lock();
        let known = current.get(&self.id);
        if known.is_some_and(|report| report.cause == cause) {
            return;
        }
        let since = known.map_or(Some(now() / SECOND), |report| report.since);
        current.insert(self.id, Report { subject: self.subject.clone(), cause: cause.clone(), since });
        drop(current);
        super::warn_rarely(&self.subject, format_args!("{}: {cause}", self.subject));
    }

    pub fn clear(&self) {
        let was_raised = CURRENT.lock().remove(&self.id).is_some();
        if was_raised && super::may_log(&self.subject) {
            tracing::info!("{}: working again", self.subject);
        }
    }
}

impl Drop for Problem {
    fn drop(&mut self) {
        CURRENT.lock().remove(&self.id);
    }
}
