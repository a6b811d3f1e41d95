//! All of a source's streams, and whose turn it is. It neither waits nor commits, so tests drive
//! it step by step.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foldhash::HashMap;

use super::StartAt;
use super::claim::{Claim, claims};
use super::glob::Globs;
use super::past::{Former, Past};
use super::stream::{self, Part, Saved, Stream, Turn};
use super::trail::Trail;
use crate::event::{Batch, Nanos, Shared};
use crate::settings::Period;
use crate::source::Roster;
use crate::source::lines::{Joiner, Splitter};
use crate::spool::Cursor;

pub struct Rules {
    pub globs: Arc<Globs>,
    pub splitter: Splitter,
    pub joiner: Option<Joiner>,
    pub start_at: StartAt,
    pub ignore_older: Option<Period>,
    pub max_pinned: u64,
}

/// What goes into one commit.
#[derive(Default)]
pub struct Harvest {
    pub shared: Shared,
    /// About how many bytes to read.
    pub budget: usize,
    /// Nothing is held back at the end of a file, since nobody will come back for it.
    pub to_the_end: bool,
    pub batches: Vec<Batch>,
    pub cursors: Vec<Cursor>,
    pub bytes_read: usize,
    pub faults: Vec<(Arc<Path>, io::Error)>,
}

impl Harvest {
    pub fn room(&self) -> usize {
        self.budget.saturating_sub(self.bytes_read).max(self.budget / 2)
    }
}

pub struct Tailer {
    pub owner: String,
    pub rules: Rules,
    pub streams: HashMap<Arc<Path>, Stream>,
    /// Which stream a notification is about.
    pub by_location: HashMap<Arc<Path>, Arc<Path>>,
    /// No scan of this source was ever committed.
    pub first_start: bool,
    /// When the last scan of this process began, by the clock that stamps files.
    pub last_scan: Option<Nanos>,
    pub past: Past,
    pub needs_scan: bool,
    /// By trail: the offset past which it is not read on. Only a run that ends sets any.
    pub stop_at: HashMap<u64, u64>,
    /// Only streams with something to do are here, so idle ones cost nothing.
    turns: VecDeque<Arc<Path>>,
    alarms: BinaryHeap<Reverse<(Instant, Arc<Path>)>>,
}

/// A reload must not cost the unread lines of deleted files.
impl Drop for Tailer {
    fn drop(&mut self) {
        self.streams.values_mut().flat_map(|stream| &mut stream.trails).for_each(Trail::hand_over);
    }
}

impl Tailer {
    pub fn new(owner: &str, rules: Rules, first_start: bool) -> Tailer {
        let (streams, by_location, stop_at, turns, alarms) = Default::default();
        Tailer {
            owner: owner.to_owned(),
            rules,
            streams,
            by_location,
            first_start,
            last_scan: None,
            past: Past::default(),
            needs_scan: true,
            stop_at,
            turns,
            alarms,
        }
    }

    /// Takes up its own cursors, and those for its files that a source of another name left.
    /// Returns the ones to forget.
    pub fn restore(&mut self, cursors: Vec<(Bytes, Saved)>, sources: &Roster, now: Instant) -> Vec<Cursor> {
        let (claims, mut obsolete) = (claims(&self.owner, &self.rules.globs, &cursors, sources), Vec::new());
        let mut formers = HashMap::default();
        for ((key, Saved { owner, category, stream, part }), claim) in cursors.into_iter().zip(claims) {
            let id =
                str::from_utf8(&key[stream::PREFIX.len()..]).ok().and_then(|hex| u64::from_str_radix(hex, 16).ok());
            obsolete.extend((claim == Claim::Forget && !self.past.any_changed).then(|| Cursor::forget(key.clone())));
            let Some(saved_id) = id.filter(|_| claim != Claim::Leave) else { continue };
            let id = if claim == Claim::Take { saved_id } else { fastrand::u64(..) };
            let (name, own) = (Arc::<Path>::from(Path::new(&stream)), claim == Claim::Take && owner == self.owner);
            let stream = if matches!(claim, Claim::Take | Claim::Copy) {
                self.first_start = false;
                self.streams.entry(name.clone()).or_insert_with(|| Stream::new(name))
            } else if self.past.is_changed {
                let new = || Former { stream: Stream::new(name), category, spare: Vec::new() };
                let former = formers.entry((owner, stream)).or_insert_with(new);
                former.spare.extend((claim != Claim::Recall).then_some(key));
                &mut former.stream
            } else {
                continue;
            };
            match part {
                Part::Joining(joining) => {
                    (stream.joining, stream.joining_changed) = (Some(Box::new((id, joining))), !own)
                }
                Part::Trail(saved) => {
                    let [name, location] = [saved.name, saved.location]
                        .map(|path| path.map_or(stream.name.clone(), |path| Path::new(&path).into()));
                    if !saved.progress.retired {
                        stream.home = location.clone();
                    }
                    let mut trail = Trail::new(id, name, location, saved.progress, now);
                    trail.changed = !own;
                    trail.take_over(saved_id);
                    stream.trails.reserve_exact(1);
                    stream.trails.push(trail);
                    stream.trails.sort_by_key(|trail| trail.progress.order);
                }
            }
        }
        self.past.formers = formers.into_values().collect();
        obsolete
    }

    /// Notes that a file was written to.
    pub fn wake(&mut self, location: &Path) {
        let Some(stream) = self.by_location.get(location).and_then(|name| self.streams.get_mut(name)) else { return };
        let written = stream.trails.iter_mut().filter(|trail| *trail.location == *location && !trail.progress.skipped);
        written.for_each(|trail| trail.progress.unread = true);
        let name = stream.name.clone();
        self.enqueue(name);
    }

    pub fn wake_open(&mut self) {
        let open =
            self.streams.values().filter(|stream| stream.trails.iter().any(|trail| trail.descriptor().is_some()));
        Vec::from_iter(open.map(|stream| stream.name.clone())).into_iter().for_each(|name| self.enqueue(name));
    }

    pub fn enqueue(&mut self, name: Arc<Path>) {
        if self.streams.get_mut(&name).is_some_and(|stream| !std::mem::replace(&mut stream.queued, true)) {
            self.turns.push_back(name);
        }
    }

    /// Gives a turn to the streams whose timers are due, and returns when the next one is.
    pub fn ring_alarms(&mut self, now: Instant) -> Option<Instant> {
        while self.alarms.peek()?.0.0 <= now {
            let Reverse((due, name)) = self.alarms.pop()?;
            if self.streams.get_mut(&name).is_some_and(|stream| stream.alarm.take_if(|alarm| *alarm == due).is_some()) {
                self.enqueue(name);
            }
        }
        Some(self.alarms.peek()?.0.0)
    }

    pub fn has_work(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Lets streams take turns until the harvest's budget is spent.
    pub fn read(&mut self, harvest: &mut Harvest, now: Instant) {
        const MOST_TURNS: usize = 512;
        for _ in 0..MOST_TURNS {
            let Some(name) = self.turns.pop_front_if(|_| harvest.bytes_read < harvest.budget) else { break };
            let Some(stream) = self.streams.get_mut(&name) else { continue };
            stream.queued = false;
            let turn = stream.take_turn(&self.rules, harvest, now);
            stream.save(&self.owner, harvest);
            if let Some(due) = stream.deadline(now).filter(|due| stream.alarm.is_none_or(|alarm| *due < alarm)) {
                stream.alarm = Some(due);
                self.alarms.push(Reverse((due, name.clone())));
            }
            match turn {
                Ok(Turn::Done) => {}
                Ok(Turn::More) => {
                    let due = |trail: &Trail| {
                        trail.progress.unread
                            && self.stop_at.get(&trail.id).is_none_or(|end| trail.progress.print.offset() <= *end)
                    };
                    if stream.trails.iter().any(due) {
                        self.enqueue(name);
                    }
                }
                Ok(Turn::NeedsScan) => self.needs_scan = true,
                // The next scan gives it another turn.
                Err(fault) => harvest.faults.push(fault),
            }
        }
    }

    pub fn trails(&self) -> impl Iterator<Item = &Trail> {
        self.streams.values().flat_map(|stream| &stream.trails)
    }
}
