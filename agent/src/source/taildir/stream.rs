//! One log under its live name: its files in order, and the record that may span them.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::tailer::{Harvest, Rules};
use super::trail::{self, Presence, Trail};
use crate::event::{Attribute, Batch, Shared};
use crate::source::lines::Joining;
use crate::spool::Cursor;

pub const PREFIX: &str = "tail/";

/// Silence after which a multiline record is taken to be complete.
const RECORD_PATIENCE: Duration = Duration::from_secs(1);
/// Silence after which a line goes out without its newline: in a rotated file, and in a live
/// one, where a slow writer must not have its line cut.
const RETIRED_PATIENCE: Duration = Duration::from_secs(5);
const LIVE_PATIENCE: Duration = Duration::from_secs(120);
/// Silence after which a deleted file is let go.
const DELETED_PATIENCE: Duration = Duration::from_secs(10);

/// The value of a cursor.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    /// The source's name.
    pub owner: String,
    /// Its category, by which a source that was renamed knows its own.
    pub category: Bytes,
    pub stream: OsString,
    pub part: Part,
}

#[derive(Serialize, Deserialize)]
pub enum Part {
    Trail(trail::Saved),
    Joining(Joining),
}

pub fn key(id: u64) -> String {
    format!("{PREFIX}{id:x}")
}

pub struct Stream {
    pub name: Arc<Path>,
    /// Where the live file is or was, with no links in the path. Its rotations lie beside it.
    pub home: Arc<Path>,
    pub trails: Vec<Trail>,
    /// With the id of its cursor.
    pub joining: Option<Box<(u64, Joining)>>,
    pub joining_changed: bool,
    pub queued: bool,
    /// The timer that is set for it.
    pub alarm: Option<Instant>,
}

pub enum Turn {
    Done,
    More,
    NeedsScan,
}

impl Stream {
    pub fn new(name: Arc<Path>) -> Stream {
        Stream {
            home: name.clone(),
            name,
            trails: Vec::new(),
            joining: None,
            joining_changed: false,
            queued: false,
            alarm: None,
        }
    }

    pub fn at(self, home: Arc<Path>) -> Stream {
        Stream { home, ..self }
    }

    /// Reads from the oldest file that has anything new.
    pub fn take_turn(
        &mut self,
        rules: &Rules,
        harvest: &mut Harvest,
        now: Instant,
    ) -> Result<Turn, (Arc<Path>, io::Error)> {
        for index in 0..self.trails.len() {
            let trail = &mut self.trails[index];
            // An old file's late lines come before the new file's, with or without a notification.
            if trail.is_readable()
                && !trail.progress.skipped
                && (trail.progress.unread || trail.descriptor().is_some_and(|open| !open.is_packed()))
            {
                let read = trail.read(&rules.splitter, harvest.room(), labelled(trail, &harvest.shared), now);
                let (batch, size) = read.map_err(|error| (trail.location.clone(), error))?;
                harvest.bytes_read += size;
                self.emit(batch, rules, harvest);
            }
            let trail = &mut self.trails[index];
            if trail.is_lost() {
                return Ok(Turn::NeedsScan);
            }
            let fault = trail
                .descriptor()
                .and_then(|open| open.fault())
                .map(|fault| io::Error::new(fault.kind(), fault.to_string()));
            trail.close_if_over_budget();
            if trail.is_readable() && trail.progress.unread {
                return Ok(Turn::More);
            }
            if let Some(fault) = fault {
                harvest.faults.push((trail.location.clone(), fault));
            } else if trail.is_readable() && !trail.progress.held.is_empty() {
                let finished = line_deadline(trail) <= now
                    && (trail.active + LIVE_PATIENCE <= now || trail.has_writer() != Some(true));
                let holds_up_the_next = trail.progress.retired && now < trail.rotated + RETIRED_PATIENCE;
                let at_once = harvest.to_the_end || trail.found().is_packed();
                if self.carry_line(index) {
                    continue;
                } else if at_once || finished {
                    self.release_line(index, rules, harvest);
                } else if holds_up_the_next {
                    return Ok(Turn::Done);
                }
            }
        }
        Ok(self.expire(harvest, now))
    }

    fn expire(&mut self, harvest: &mut Harvest, now: Instant) -> Turn {
        let silence =
            self.trails.iter().map(|trail| now.saturating_duration_since(trail.active)).min().unwrap_or(Duration::MAX);
        if harvest.to_the_end || silence >= RECORD_PATIENCE {
            self.release_records(harvest.to_the_end || silence >= LIVE_PATIENCE, harvest);
        }
        let mut turn = Turn::Done;
        for trail in self
            .trails
            .iter_mut()
            .filter(|trail| trail.presence == Presence::Deleted && trail.active + DELETED_PATIENCE <= now)
        {
            trail.close();
            (trail.presence, turn) = (Presence::Missing, Turn::NeedsScan);
        }
        turn
    }

    /// Moves the start of a line that a truncation cut to the file where it goes on.
    fn carry_line(&mut self, index: usize) -> bool {
        let [copy, next, ..] = &mut self.trails[index..] else { return false };
        let carries = copy.progress.cut_off && next.progress.print.offset() == 0 && next.progress.held.is_empty();
        if carries {
            next.progress.held = std::mem::take(&mut copy.progress.held);
            (copy.changed, next.changed) = (true, true);
        }
        carries
    }

    pub fn release_line(&mut self, index: usize, rules: &Rules, harvest: &mut Harvest) {
        let trail = &mut self.trails[index];
        let shared = labelled(trail, &harvest.shared);
        let batch = rules.splitter.release(&mut trail.progress.held, shared);
        trail.changed = true;
        self.emit(batch, rules, harvest);
    }

    pub fn release_records(&mut self, lines_too: bool, harvest: &mut Harvest) {
        if let Some(joining) = &mut self.joining {
            let name = self.trails.last().map_or(&self.name, |trail| &trail.name);
            let batch = joining.1.release(lines_too, with_file(name, &harvest.shared));
            self.joining_changed |= !batch.is_empty();
            harvest.batches.push(batch);
        }
    }

    fn emit(&mut self, lines: Batch, rules: &Rules, harvest: &mut Harvest) {
        match &rules.joiner {
            _ if lines.is_empty() => {}
            Some(joiner) => {
                let joining = self.joining.get_or_insert_with(|| Box::new((fastrand::u64(..), Joining::default())));
                harvest.batches.push(joiner.join(&mut joining.1, lines));
                self.joining_changed = true;
            }
            None => {
                // What an earlier configuration left open.
                self.release_records(true, harvest);
                harvest.batches.push(lines);
            }
        }
    }

    /// When something that is held back falls due.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let readable = self.trails.iter().filter(|trail| trail.is_readable());
        let lines = readable.clone().filter(|trail| !trail.progress.held.is_empty()).map(line_deadline);
        let queue = readable
            .clone()
            .filter(|trail| !trail.progress.held.is_empty() && trail.progress.retired)
            .map(|trail| trail.rotated + RETIRED_PATIENCE);
        let deleted =
            readable.filter(|trail| trail.presence == Presence::Deleted).map(|trail| trail.active + DELETED_PATIENCE);
        let active = self.trails.iter().map(|trail| trail.active).max().unwrap_or(now);
        let open = self.joining.as_ref().map(|joining| &joining.1).filter(|joining| !joining.is_empty());
        let record = open.map(|joining| active + if joining.has_record() { RECORD_PATIENCE } else { LIVE_PATIENCE });
        // One that is past waits behind another, or behind a fault, and is looked at now and then.
        lines
            .chain(queue.filter(|due| *due > now))
            .chain(deleted)
            .chain(record)
            .min()
            .map(|due| if due <= now { now + RECORD_PATIENCE } else { due })
    }

    /// Adds a cursor for all that has changed.
    pub fn save(&mut self, owner: &str, Harvest { shared, cursors, .. }: &mut Harvest) {
        let saved = |part| Saved {
            owner: owner.to_owned(),
            category: shared.category.clone(),
            stream: self.name.as_os_str().into(),
            part,
        };
        for trail in &mut self.trails {
            if std::mem::take(&mut trail.changed) {
                cursors.push(Cursor::set(key(trail.id), &saved(Part::Trail(trail.saved(&self.name)))));
            }
        }
        if let Some(joining) = self.joining.take_if(|joining| joining.1.is_empty()) {
            cursors.push(Cursor::forget(key(joining.0)));
        }
        if let Some(joining) = self.joining.as_ref().filter(|_| self.joining_changed) {
            cursors.push(Cursor::set(key(joining.0), &saved(Part::Joining(joining.1.clone()))));
        }
        self.joining_changed = false;
    }
}

fn line_deadline(trail: &Trail) -> Instant {
    trail.active + if trail.progress.retired { RETIRED_PATIENCE } else { LIVE_PATIENCE }
}

fn labelled(trail: &Trail, shared: &Shared) -> Shared {
    with_file(&trail.name, shared)
}

fn with_file(name: &Path, shared: &Shared) -> Shared {
    shared.with([Attribute::Header(b"file", name.as_os_str().as_bytes())])
}
