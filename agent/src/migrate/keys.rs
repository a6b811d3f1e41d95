//! Some keys of an old configuration, each of which is taken, dismissed or reported.

use std::fmt::Display;

use indexmap::IndexMap;

use super::{Remarks, Verdict};

#[derive(Clone)]
struct Entry {
    /// As it was written, for remarks.
    key: String,
    value: String,
    line: usize,
    settled: bool,
}

/// Names are matched in any letter case. Dropping it reports the keys that nothing asked for.
pub struct Keys<'r> {
    entries: IndexMap<String, Entry>,
    remarks: &'r Remarks,
    /// What these keys belong to, and where that begins.
    pub owner: (String, usize),
}

impl<'r> Keys<'r> {
    pub(super) fn new(owner: &str, line: usize, remarks: &'r Remarks) -> Keys<'r> {
        Keys { entries: IndexMap::new(), remarks, owner: (owner.into(), line) }
    }

    /// The last of one name counts.
    pub fn insert(&mut self, name: &str, written: &str, value: &str, line: usize) {
        let entry = Entry { key: written.into(), value: value.into(), line, settled: false };
        let Some(old) = self.entries.insert(name.to_lowercase(), entry) else { return };
        let (verdict, reason) = match old.key == written || old.value == value {
            true => (Verdict::NotNeeded, format!("line {line} gives it again, and only the last ever counted")),
            false => (Verdict::Unsupported, format!("line {line} differs from it in letter case alone, and was taken")),
        };
        self.remarks.add(verdict, old.line, &old.key, reason);
    }

    /// Adds another's keys that begin with `prefix`, without it, where this has none of that name.
    pub fn inherit(&mut self, from: &mut Keys, prefix: &str) {
        for (name, entry) in &mut from.entries {
            if let Some(name) = name.strip_prefix(prefix).filter(|name| !self.entries.contains_key(*name)) {
                self.entries.insert(
                    name.into(),
                    Entry { key: format!("{} in {}", entry.key, self.owner.0), settled: false, ..entry.clone() },
                );
                entry.settled = true;
            }
        }
    }

    /// Moves out the keys that begin with `prefix`, which they lose.
    pub fn split_off(&mut self, prefix: &str) -> Keys<'r> {
        let (mut part, lower) = (Keys::new(prefix.trim_end_matches('.'), 0, self.remarks), prefix.to_lowercase());
        let moved = self.entries.extract_if(.., |name, _| name.starts_with(&lower));
        part.entries = moved.map(|(name, entry)| (name[lower.len()..].to_owned(), entry)).collect();
        part.owner.1 = part.entries.values().map(|entry| entry.line).min().unwrap_or(self.owner.1);
        part
    }

    pub fn peek(&self, name: &str) -> Option<&str> {
        self.entries.get(&name.to_lowercase()).map(|entry| entry.value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        let entry = self.entries.get_mut(&name.to_lowercase())?;
        entry.settled = true;
        Some(entry.value.clone()).filter(|value| !value.is_empty())
    }

    /// Each key's name, in its own letter case, and its value.
    pub fn take_all(&mut self) -> Vec<(String, String)> {
        let entries = self.entries.iter_mut().map(|(name, entry)| {
            entry.settled = true;
            let written = entry.key.get(entry.key.len().saturating_sub(name.len())..);
            (written.unwrap_or(name).to_owned(), entry.value.clone())
        });
        entries.collect()
    }

    pub fn word(&mut self, name: &str) -> Option<String> {
        self.take(name).map(|word| word.to_lowercase())
    }

    pub fn list(&mut self, name: &str) -> Vec<String> {
        self.take(name).unwrap_or_default().split_whitespace().map(Into::into).collect()
    }

    /// A value that `parse` does not understand is reported, and counts as absent.
    pub fn parsed<T>(&mut self, name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let value = self.take(name)?;
        let parsed = parse(&value);
        if parsed.is_none() {
            self.remark(Verdict::Unsupported, name, format_args!("{value:?} is not {expected}"));
        }
        parsed
    }

    pub fn number(&mut self, name: &str) -> Option<i64> {
        self.parsed(name, "a whole number", |text| text.parse::<u64>().ok()?.try_into().ok())
    }

    pub fn flag(&mut self, name: &str) -> Option<bool> {
        self.parsed(name, "a yes or a no", |text| match &*text.to_lowercase() {
            "yes" | "true" | "on" | "1" => Some(true),
            "no" | "false" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    pub fn require(&mut self, name: &str) -> Option<String> {
        let value = self.take(name);
        if value.is_none() {
            self.remark(Verdict::Unsupported, name, "it is missing");
        }
        value
    }

    /// About a key, whether or not it is there.
    pub fn remark(&mut self, verdict: Verdict, name: &str, reason: impl Display) {
        match self.entries.get_mut(&name.to_lowercase()) {
            Some(entry) => {
                entry.settled = true;
                self.remarks.add(verdict, entry.line, &entry.key, reason);
            }
            None => self.remarks.add(verdict, self.owner.1, &format!("{name} of {}", self.owner.0), reason),
        }
    }

    /// `names` are separated by spaces, and may have `*`.
    pub fn dismiss(&mut self, names: &str, reason: &str) {
        self.settle(names, Verdict::NotNeeded, reason);
    }

    pub fn settle(&mut self, names: &str, verdict: Verdict, reason: &str) {
        let names = names.to_lowercase();
        for (name, entry) in self.entries.iter_mut().filter(|(_, entry)| !entry.settled) {
            if names.split_whitespace().any(|pattern| crate::wildcard::matches(pattern.as_bytes(), name.as_bytes())) {
                entry.settled = true;
                self.remarks.add(verdict, entry.line, &entry.key, reason);
            }
        }
    }
}

impl Drop for Keys<'_> {
    fn drop(&mut self) {
        self.settle("*", Verdict::Unsupported, "edge-agent has nothing like it, or it is misspelt");
    }
}
