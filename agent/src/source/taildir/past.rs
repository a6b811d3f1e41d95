//! What earlier configurations knew, so that a change of the globs neither repeats nor skips.
//! Only the first scan needs it.

use std::cmp::Reverse;
use std::path::Path;

use bytes::Bytes;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::glob::{Globs, Patterns};
use super::listing::{Found, file_name};
use super::locate::Survey;
use super::rotation;
use super::stream::Stream;
use super::tailer::{Harvest, Tailer};
use crate::event::{Nanos, SECOND, now};
use crate::source::Roster;
use crate::spool::{Cursor, Spool};

const PREFIX: &str = "tail-span/";
/// How long globs are remembered after their last use.
const REMEMBERED: Nanos = 30 * 86_400 * SECOND;

/// When some globs were first scanned, and when a scan of them last found anything new.
#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    patterns: Patterns,
    first: Nanos,
    last: Nanos,
}

impl Span {
    pub fn extend_to(&mut self, time: Nanos) -> Cursor {
        (self.first, self.last) = (self.first.min(time), time);
        let name = postcard::to_stdvec(&self.patterns).expect("plain data serializes");
        Cursor::set(format!("{PREFIX}{:x}", xxhash_rust::xxh3::xxh3_64(&name)), self)
    }
}

/// A stream that its source follows no longer, and whose name these globs do not cover.
pub struct Former {
    pub stream: Stream,
    pub category: Bytes,
    /// Its cursors, if nobody else needs them.
    pub spare: Vec<Bytes>,
}

#[derive(Default)]
pub struct Past {
    spans: Vec<(Globs, Span)>,
    pub formers: Vec<Former>,
}

impl Past {
    /// Returns the spans to forget.
    pub fn recall_spans(&mut self, spool: &Spool, sources: &Roster) -> Vec<Cursor> {
        let mut obsolete = Vec::new();
        for (key, span) in spool.cursors::<Span>(PREFIX.as_bytes()) {
            let in_use = sources.has_gaps || sources.globs.values().flatten().any(|it| it.patterns == span.patterns);
            obsolete.extend((!in_use && now() - span.last > REMEMBERED).then(|| Cursor::forget(key)));
            let Patterns { paths, exclude, base } = &span.patterns;
            self.spans.extend(Globs::new(paths, exclude, Path::new(base)).ok().map(|globs| (globs, span)));
        }
        obsolete
    }

    pub fn span_of(&self, globs: &Globs) -> Span {
        let known = self.spans.iter().map(|(_, span)| span).find(|span| span.patterns == globs.patterns);
        known.cloned().unwrap_or(Span { patterns: globs.patterns.clone(), first: Nanos::MAX, last: 0 })
    }

    fn covering(&self, path: &Path) -> impl Iterator<Item = &Span> {
        self.spans.iter().filter(move |(globs, _)| globs.covers(path)).map(|(_, span)| span)
    }

    /// Whatever had this name after that is news. Under a name that is new, rotated files are history.
    pub fn watched_until(&self, path: &Path) -> Option<Nanos> {
        self.covering(path).map(|span| span.last).max()
    }

    /// Whether a rotated file that no glob matched before was read as the stream's live file.
    pub fn has_read(&self, stream: &Stream, rotated: &Found) -> bool {
        let modified = rotated.stamp.modified;
        stream.trails.iter().any(|trail| modified < trail.progress.live_until)
            && self.covering(&stream.name).any(|span| span.first <= modified)
            && self.watched_until(&rotated.name).is_none_or(|time| time < modified)
    }
}

impl Tailer {
    /// Goes on with files that were read under other names: through a link, before their directory
    /// was moved, or as rotations of a file that is now excluded.
    pub fn adopt_formers(&mut self, survey: &Survey, harvest: &mut Harvest) {
        let mut formers = std::mem::take(&mut self.past.formers);
        if formers.is_empty() {
            return;
        }
        formers.sort_by_key(|Former { stream, category, .. }| {
            let read_at = stream.trails.iter().map(|trail| trail.progress.print.read_at()).max();
            Reverse((*category == harvest.shared.category, read_at))
        });
        let mut followed = HashSet::from_iter(self.trails().map(|trail| trail.progress.inode));
        let by_location = survey.listing.matched.iter().rev().map(|found| (&found.location, found));
        let by_location = foldhash::HashMap::from_iter(by_location);
        for Former { mut stream, spare, .. } in formers {
            let is_rotation = |found: &Found| {
                rotation::bases(file_name(&found.name)).iter().any(|base| base.name == file_name(&stream.name))
            };
            let live = stream.trails.iter().find(|trail| !trail.progress.retired);
            let moved = live.and_then(|live| survey.matched(live.progress.inode)).filter(|found| !is_rotation(found));
            let is_free = |tailer: &Tailer, followed: &HashSet<_>, found: &Found| {
                !tailer.streams.contains_key(&found.name) && !followed.contains(&found.inode)
            };
            if let Some(found) = by_location.get(&stream.home).copied().or(moved) {
                if is_free(self, &followed, found) {
                    followed.extend(stream.trails.iter().map(|trail| trail.progress.inode));
                    harvest.cursors.extend(spare.into_iter().map(Cursor::forget));
                    self.first_start = false;
                    self.adopt(stream, found);
                }
                continue;
            }
            for trail in std::mem::take(&mut stream.trails) {
                if let Some(found) =
                    survey.matched(trail.progress.inode).filter(|found| is_free(self, &followed, found))
                {
                    followed.insert(found.inode);
                    self.adopt(Stream { trails: vec![trail], ..Stream::new(found.name.clone()) }, found);
                }
            }
        }
    }

    fn adopt(&mut self, mut stream: Stream, found: &Found) {
        let name = &found.name;
        stream.trails.iter_mut().for_each(|trail| trail.name = name.clone());
        self.streams.insert(name.clone(), Stream { name: name.clone(), ..stream }.at(found.location.clone()));
    }
}
