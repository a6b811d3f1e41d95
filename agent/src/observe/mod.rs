//! What the agent tells about itself: counters, current problems and its own log.

pub mod metrics;
mod problem;
mod pulse;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use problem::{Problem, Report, problems};
pub use pulse::{busy, longest_busy, still_moving};

/// Libraries are left out: their errors reach the log through ours, at a limited rate.
pub fn start_log() {
    use tracing_subscriber::{filter::Targets, fmt, prelude::*};
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry()
        .with(Targets::new().with_target("edge_agent", tracing::Level::INFO))
        .with(lines)
        .init();
}

/// Logs a warning, unless ten on the same `topic` were logged in the last ten seconds.
pub fn warn_rarely(topic: &str, message: impl Display) {
    if may_log(topic) {
        tracing::warn!("{}", inert(&message.to_string()));
    }
}

/// Keeps a flood of one kind of message from filling the disk or hiding the others.
/// Topics come from the code or the configuration, never from events.
pub fn may_log(topic: &str) -> bool {
    const PERIOD: Duration = Duration::from_secs(10);
    const BURST: u64 = 10;
    static TOPICS: Mutex<BTreeMap<String, (Instant, u64)>> = Mutex::new(BTreeMap::new());
    let mut topics = TOPICS.lock();
    let (since, count) = topics.entry(topic.to_owned()).or_insert((Instant::now(), 0));
    if since.elapsed() > PERIOD {
        if *count > BURST {
            tracing::warn!("{topic}: {} more messages were left out", *count - BURST);
        }
        (*since, *count) = (Instant::now(), 0);
    }
    *count += 1;
    *count <= BURST
}

/// Counts and logs events that will never be delivered.
pub fn lose(events: u64, reason: &'static str, detail: impl Display) {
    metrics::LOST.with(&[reason]).add(events);
    warn_rarely(reason, format_args!("lost {events} events: {detail}"));
}

/// Counts and logs damage to a file in the data directory.
pub fn damage(path: &Path, detail: impl Display) {
    metrics::DAMAGE.with(&[]).add(1);
    warn_rarely("damage", format_args!("{} is damaged: {detail}; going on without it", path.display()));
}

/// The start of a text, of at most `size` bytes.
pub fn clip(text: &str, size: usize) -> &str {
    &text[..text.floor_char_boundary(size)]
}

/// The start of some bytes, as text.
pub fn excerpt(bytes: &[u8], size: usize) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(size)])
}

/// What another machine said, fit for a message.
pub fn quote(bytes: &[u8]) -> String {
    inert(excerpt(bytes, 400).trim())
}

/// Text from elsewhere, with the characters that could steer a terminal or forge a line escaped.
pub fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() && character != '\t' {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
    }
    safe
}
