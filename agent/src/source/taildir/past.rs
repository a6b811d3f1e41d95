//! What earlier configurations knew, so that a change of the globs neither repeats nor skips.
//! Only the first scan needs it.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::path::Path;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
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

const PREFIX: &str = "tail-started/";
/// How long a source is remembered after it is gone.
const REMEMBERED: Nanos = 30 * 86_400 * SECOND;

/// A source's globs, and when a scan of them last found anything new.
#[derive(Serialize, Deserialize)]
struct Watch {
    patterns: Patterns,
    until: Nanos,
    /// The source has been out of the configuration since.
    is_away: bool,
    #[serde(skip)]
    globs: OnceCell<Option<Globs>>,
}

impl Watch {
    fn covers(&self, path: &Path) -> bool {
        let Patterns { paths, exclude, base } = &self.patterns;
        let globs = self.globs.get_or_init(|| Globs::new(paths, exclude, Path::new(base)).ok());
        globs.as_ref().is_some_and(|globs| globs.covers(path))
    }
}

pub fn watched(source: &str, globs: &Globs, until: Nanos) -> Cursor {
    let watch = Watch { patterns: globs.patterns.clone(), until, is_away: false, globs: OnceCell::new() };
    Cursor::set(format!("{PREFIX}{source}"), &watch)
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
    own: Option<Watch>,
    others: Vec<Watch>,
    /// This source is new or back, or has other globs than before.
    pub is_changed: bool,
    /// So is some source, which may yet want any position.
    pub any_changed: bool,
    pub formers: Vec<Former>,
}

impl Past {
    /// Also returns what to commit about the sources that are gone.
    pub fn recall(source: &str, spool: &Spool, sources: &Roster) -> (Past, Vec<Cursor>) {
        let mut watches = HashMap::from_iter(spool.cursors::<Watch>(PREFIX.as_bytes()));
        let key = |name: &str| Bytes::from(format!("{PREFIX}{name}"));
        let changed = Vec::from_iter(sources.globs.iter().filter_map(|(name, globs)| {
            let before = watches.get(&key(name)).filter(|watch| !watch.is_away).map(|watch| &watch.patterns);
            (before != Some(&globs.as_ref()?.patterns)).then_some(name.as_str())
        }));
        let mut updates = Vec::new();
        for (key, watch) in watches.iter_mut().filter(|(key, _)| sources.lacks(&key[PREFIX.len()..])) {
            if now() - watch.until > REMEMBERED && watch.is_away && !sources.has_gaps {
                updates.push(Cursor::forget(key.clone()));
            } else if !std::mem::replace(&mut watch.is_away, true) {
                updates.push(Cursor::set(key.clone(), watch));
            }
        }
        let past = Past {
            own: watches.remove(&key(source)),
            others: watches.into_values().collect(),
            is_changed: changed.contains(&source),
            any_changed: !changed.is_empty(),
            formers: Vec::new(),
        };
        (past, updates)
    }

    pub fn is_first_start(&self) -> bool {
        self.own.is_none()
    }

    /// Whatever had this name after that is news. Under a name that is new, rotated files are history.
    pub fn watched_until(&self, path: &Path) -> Option<Nanos> {
        let others = || self.others.iter().filter(|watch| watch.covers(path)).map(|watch| watch.until).max();
        self.own.as_ref().filter(|own| own.covers(path)).map(|own| own.until).or_else(others)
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
        let by_location = HashMap::from_iter(by_location);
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
