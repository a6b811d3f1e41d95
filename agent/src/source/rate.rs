//! Slows a source to its `rate_limit`.

use std::time::Duration;

use tokio::time::Instant;

use crate::settings::{Size, text_setting};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Events(u64),
    Bytes(u64),
}
text_setting!(Rate, "rate", "a number of events a second, or a size such as \"5MiB/s\"", numeric: true);

impl std::str::FromStr for Rate {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> anyhow::Result<Rate> {
        let amount = text.trim().trim_end_matches("/s").trim();
        let rate = amount.parse().map(Rate::Events).or_else(|_| amount.parse().map(|Size(bytes)| Rate::Bytes(bytes)));
        let rate = rate.ok().filter(|rate| *rate != Rate::Events(0));
        rate.ok_or_else(|| {
            anyhow::anyhow!("{text:?} is not a rate; write events a second, such as 1000, or a size such as \"5MiB/s\"")
        })
    }
}

pub struct Pacer {
    pub rate: Option<Rate>,
    pub not_before: Instant,
    /// Bytes an event, lately.
    event_size: u64,
    /// How much is read at once when nothing limits it.
    most: usize,
}

impl Pacer {
    const STEP: Duration = Duration::from_millis(100);

    pub fn new(rate: Option<Rate>, most: usize) -> Pacer {
        Pacer { rate, not_before: Instant::now(), event_size: 16, most }
    }

    /// About a tenth of a second's worth, so that a limited source flows and does not burst.
    pub fn read_size(&self) -> usize {
        let bytes = match self.rate {
            None => return self.most,
            Some(Rate::Events(events)) => events.saturating_mul(self.event_size),
            Some(Rate::Bytes(bytes)) => bytes,
        };
        (bytes / 10).clamp(32, self.most as u64) as usize
    }

    pub fn spend(&mut self, events: u64, bytes: u64) {
        let seconds = match self.rate {
            None => return,
            Some(Rate::Events(rate)) => events as f64 / rate as f64,
            Some(Rate::Bytes(rate)) => bytes as f64 / rate as f64,
        };
        self.event_size = bytes.checked_div(events).unwrap_or(self.event_size);
        // Time spent idle earns one step of credit at most.
        self.not_before = self.not_before.max(Instant::now() - Pacer::STEP) + Duration::from_secs_f64(seconds);
    }

    pub fn rest(&mut self, duration: Duration) {
        if !duration.is_zero() {
            self.not_before = self.not_before.max(Instant::now() + duration);
        }
    }
}
