//! The interceptors that match a regular expression: `filter`, `replace` and `extract`.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use regex::bytes::{CaptureLocations, Regex};
use schemars::JsonSchema;
use serde::Deserialize;

use super::rewrite::rewrite;
use super::{Interceptor, Outcome};
use crate::event::{AGENT_HEADER, Attribute, Batch, Event, MAX_EVENT_SIZE, is_piece};
use crate::settings::Pattern;

/// The body, or the named header, which counts as empty if it is missing.
pub fn subject<'a>(event: &Event<'a>, header: &Option<String>) -> &'a [u8] {
    header.as_ref().map_or(event.body, |name| event.header(name.as_bytes()).unwrap_or_default())
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Only events that match go on.
    pub keep: Option<Pattern>,
    /// Events that match are dropped, even if `keep` matches too.
    pub drop: Option<Pattern>,
    /// Matches this header in place of the body.
    pub header: Option<String>,
}

impl Filter {
    pub fn build(&self) -> Result<Box<dyn Interceptor>> {
        ensure!(self.keep.is_some() || self.drop.is_some(), "a filter needs `keep` or `drop`");
        Ok(Box::new(Judge { settings: self.clone(), verdicts: HashMap::new() }))
    }
}

struct Judge {
    settings: Filter,
    /// The pieces of an over-long line share the fate of the first. By the headers of the file or
    /// sender whose line is not over yet.
    verdicts: HashMap<Vec<u8>, bool>,
}

impl Interceptor for Judge {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome) {
        const MOST_OPEN_LINES: usize = 10_000;
        let (Filter { keep, drop, header }, mut earlier) =
            (&self.settings, self.verdicts.remove(&batch.shared.headers[..]));
        outcome.passed.push(batch.select(|event| {
            let matches = |pattern: &Pattern| pattern.0.is_match(subject(event, header));
            let kept =
                earlier.unwrap_or_else(|| keep.as_ref().is_none_or(matches) && !drop.as_ref().is_some_and(matches));
            earlier = is_piece(event.note).then_some(kept);
            kept
        }));
        self.verdicts.extend(
            earlier.filter(|_| self.verdicts.len() < MOST_OPEN_LINES).map(|kept| (batch.shared.headers.to_vec(), kept)),
        );
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Replace {
    /// Every match in the body is replaced.
    pub pattern: Pattern,
    /// `$1` or `${name}` stands for a group, and `$$` for a dollar sign.
    pub with: String,
}

enum Piece {
    Text(Vec<u8>),
    Group(usize),
}

struct Replacer {
    regex: Regex,
    groups: CaptureLocations,
    pieces: Vec<Piece>,
}

impl Replace {
    /// The library's own expansion reads `$1a` as a group named `1a`, and leaves an unknown one empty.
    pub fn build(&self) -> Result<Box<dyn Interceptor>> {
        let (regex, mut pieces, mut rest) = (self.pattern.0.clone(), Vec::new(), self.with.as_str());
        while let Some((text, after)) = rest.split_once('$') {
            pieces.push(Piece::Text(text.into()));
            let run = |belongs: fn(char) -> bool| {
                Some(after.split_at(after.find(|c| !belongs(c)).unwrap_or(after.len())))
                    .filter(|(name, _)| !name.is_empty())
            };
            let braced = after.strip_prefix('{').and_then(|inside| inside.split_once('}'));
            let Some((name, after)) =
                braced.or(run(|c| c.is_ascii_digit())).or(run(|c| c.is_alphanumeric() || c == '_'))
            else {
                pieces.push(Piece::Text("$".into()));
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            let numbered = name.parse().ok().filter(|index| *index < regex.captures_len());
            match numbered.or_else(|| regex.capture_names().position(|group| group == Some(name))) {
                Some(index) => pieces.push(Piece::Group(index)),
                None => bail!("`with` uses ${name}, and `pattern` has no such group; write $$ for a plain dollar sign"),
            }
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Box::new(Replacer { groups: regex.capture_locations(), regex, pieces }))
    }
}

impl Interceptor for Replacer {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome) {
        let uses_groups = self.pieces.iter().any(|piece| matches!(piece, Piece::Group(_)));
        rewrite(batch, outcome, |event, edit| {
            let (body, mut copied, mut from) = (event.body, 0, 0);
            while from <= body.len() && edit.body.len() <= MAX_EVENT_SIZE {
                let found = if uses_groups {
                    self.regex.captures_read_at(&mut self.groups, body, from)
                } else {
                    self.regex.find_at(body, from)
                };
                let Some(found) = found else { break };
                from = found.end() + usize::from(found.is_empty());
                if found.is_empty() && edit.replaces && found.start() == copied {
                    continue;
                }
                edit.body.extend_from_slice(&body[copied..found.start()]);
                for piece in &self.pieces {
                    edit.body.extend_from_slice(match piece {
                        Piece::Text(text) => text,
                        Piece::Group(index) => self.groups.get(*index).map_or(&[], |(start, end)| &body[start..end]),
                    });
                }
                (copied, edit.replaces) = (found.end(), true);
            }
            edit.body.extend_from_slice(if edit.replaces { &body[copied..] } else { &[] });
        });
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Extract {
    /// Each named group of its first match becomes a header.
    pub pattern: Pattern,
    /// Matches this header in place of the body.
    pub header: Option<String>,
}

impl Extract {
    pub fn build(&self) -> Result<Box<dyn Interceptor>> {
        let names = Vec::from_iter(self.pattern.0.capture_names().flatten());
        ensure!(!names.is_empty(), "`pattern` has no named group; write one as (?<level>\\w+)");
        ensure!(
            !names.iter().any(|name| name.as_bytes() == AGENT_HEADER),
            "the collector sets the `agent` header; give the group another name"
        );
        Ok(Box::new(self.clone()))
    }
}

impl Interceptor for Extract {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome) {
        let (regex, mut groups) = (&self.pattern.0, self.pattern.0.capture_locations());
        let names = Vec::from_iter(regex.capture_names().enumerate().filter_map(|(index, name)| Some((index, name?))));
        rewrite(batch, outcome, |event, edit| {
            let text = subject(event, &self.header);
            if regex.captures_read(&mut groups, text).is_some() {
                for (name, (start, end)) in names.iter().filter_map(|(index, name)| Some((name, groups.get(*index)?))) {
                    Attribute::Header(name.as_bytes(), &text[start..end]).pack(&mut edit.note);
                }
            }
        });
    }
}
