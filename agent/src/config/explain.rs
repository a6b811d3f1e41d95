//! Turns a parser's complaint into the file, the line, the cause and the fix.

use std::ops::Range;
use std::path::Path;

use super::reshape::{SOURCE_KEYS, STORE_KEYS};
use crate::observe::{clip, inert};
use crate::settings::suggestion;

pub struct Document<'a> {
    pub path: &'a Path,
    text: &'a str,
    newlines: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(path: &'a Path, text: &'a str) -> Document<'a> {
        Document { path, text, newlines: memchr::memchr_iter(b'\n', text.as_bytes()).collect() }
    }

    pub fn line(&self, offset: usize) -> usize {
        self.newlines.partition_point(|newline| *newline < offset) + 1
    }

    pub fn error(&self, span: Range<usize>, message: &str) -> anyhow::Error {
        let line = self.line(span.start);
        let text = self.text.lines().nth(line - 1).unwrap_or_default().trim();
        let secret = ["password", "secret", "token", "authorization", "api", "@"]
            .iter()
            .any(|word| text.to_lowercase().contains(word));
        let shown = if secret || text.is_empty() { String::new() } else { format!("\n    {}", inert(clip(text, 200))) };
        match self.path.as_os_str().is_empty() {
            true => anyhow::anyhow!("{message}"),
            false => anyhow::anyhow!("{}:{line}: {message}{shown}", self.path.display()),
        }
    }

    pub fn explain(&self, error: &toml::de::Error) -> anyhow::Error {
        let message = error.message();
        let mut quoted = message.split('`').skip(1).step_by(2);
        let (wrong, known) =
            (quoted.next().unwrap_or_default(), Vec::from_iter(quoted.filter(|name| !name.starts_with('@'))));
        let listed = || if known.is_empty() { "remove it".into() } else { format!("use one of {}", known.join(", ")) };
        let reworded = if message.starts_with("unknown field `") && ["data_dir", "include"].contains(&wrong) {
            format!("`{wrong}` is inside a table here; move it above the first [table]")
        } else if message.starts_with("missing escaped value") {
            "a backslash between double quotes is an escape; put a pattern between 'single quotes'".into()
        } else if message.starts_with("unknown field `") {
            let shared = SOURCE_KEYS.iter().chain(STORE_KEYS).copied().filter(|name| *name != wrong);
            format!(
                "unknown key `{wrong}`; {}",
                suggestion(wrong, known.iter().copied().chain(shared)).unwrap_or_else(listed)
            )
        } else if message.starts_with("unknown variant") {
            format!("`{wrong}` is not known here; {}", suggestion(wrong, known.iter().copied()).unwrap_or_else(listed))
        } else if message.starts_with("missing field") {
            format!("a key is missing; add `{wrong}` to this table")
        } else if message == "invalid type: map, expected a sequence" {
            "this is one table where a list belongs; double its brackets, as in [[source]]".into()
        } else {
            message.to_owned()
        };
        self.error(error.span().unwrap_or(0..0), &reworded)
    }
}
