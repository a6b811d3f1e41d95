//! Which lines belong to the record before them.

use std::sync::LazyLock;

use memchr::{memmem, memrchr};
use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::Pattern;

/// `{ start = REGEX }`, or a preset's name.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline, title = "table or preset")]
pub enum Multiline {
    Start(Pattern),
    Java,
    Python,
    Go,
}

macro_rules! matches_regex {
    ($pattern:literal, $text:expr) => {{
        static REGEX: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(concat!("(?-u)", $pattern)).expect("a valid pattern"));
        REGEX.is_match($text)
    }};
}

impl Multiline {
    #[inline]
    pub fn continues(&self, record: &[u8], line: &[u8]) -> bool {
        match self {
            Multiline::Start(pattern) => !pattern.0.is_match(line),
            _ if is_indented(line) => true,
            Multiline::Java => java(record, line),
            Multiline::Python => python(record, line),
            Multiline::Go => go(record, line),
        }
    }
}

fn is_indented(line: &[u8]) -> bool {
    matches!(line, [b' ' | b'\t', ..])
}

fn last_line(record: &[u8]) -> &[u8] {
    &record[memrchr(b'\n', record).map_or(0, |at| at + 1)..]
}

/// Loggers print a trace under the message that reports it. After any other line it stands alone.
fn announces_trace(record: &[u8]) -> bool {
    memrchr(b'\n', record).is_none() && matches_regex!(r"(?i)error|warn|fatal|severe|critical|exception|fail", record)
}

fn java(record: &[u8], line: &[u8]) -> bool {
    line.starts_with(b"Caused by: ")
        || line.starts_with(b"Suppressed: ")
        || (matches_regex!(r"^(?:[A-Za-z_$][\w$]*\.)+[\w$]*(?:Exception|Error|Throwable)[\w$]*(?::|$)", line)
            && announces_trace(record))
}

fn python(record: &[u8], line: &[u8]) -> bool {
    const TRACEBACK: &[u8] = b"Traceback (most recent call last):";
    let chains =
        |line: &[u8]| line.starts_with(b"During handling of the above") || line.starts_with(b"The above exception was");
    if line.starts_with(TRACEBACK) {
        return chains(last_line(record.trim_ascii_end())) || announces_trace(record);
    }
    // The exception itself is the first line after the frames that is not indented.
    (line.is_empty() || chains(line) || is_indented(last_line(record))) && memmem::find(record, TRACEBACK).is_some()
}

fn go(record: &[u8], line: &[u8]) -> bool {
    matches_regex!(
        r"^(?:$|goroutine \d+ |created by |\[signal |exit status \d|runtime stack:|\.\.\.|[\w./*()\[\]{},%-]+\(.*\)$)",
        line
    ) && matches_regex!(r"^[^\n]*(?:panic|fatal error: |goroutine \d+ |SIG[A-Z]+: )", record)
}
