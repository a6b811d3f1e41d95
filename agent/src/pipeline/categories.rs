//! Counts events by category. Categories come from other machines, so only so many get a label.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::observe::{self, metrics, metrics::Metric};
use crate::spool::{Observer, Spool, Stored};

#[derive(Default)]
pub struct Categories(Mutex<HashMap<Vec<u8>, Metric, foldhash::fast::RandomState>>);

impl Categories {
    pub fn count(spool: &Spool) -> Arc<Categories> {
        let categories = Arc::new(Categories::default());
        spool.observe(Arc::<Categories>::downgrade(&categories));
        categories
    }
}

impl Observer for Categories {
    fn committed(&self, stored: &Stored) {
        const MOST: usize = 200;
        let (mut counters, mut others) = (self.0.lock(), 0);
        for (category, events) in stored.frame.census() {
            if counters.len() < MOST && category.len() <= 200 && !counters.contains_key(category) {
                counters.insert(
                    category.to_vec(),
                    metrics::CATEGORY.with(&[&observe::inert(&String::from_utf8_lossy(category))]),
                );
            }
            match counters.get(category) {
                Some(counter) => counter.add(events),
                None => others += events,
            }
        }
        if others > 0 {
            metrics::CATEGORY.with(&["(other)"]).add(others);
        }
    }
}
