//! How far a leg is confirmed, and how much it still owes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::observe::metrics::Metric;
use crate::spool::{Hold, Position, Spool};
use crate::{disk, observe};

/// It is written at once, which a kill cannot undo, and synced late, since stores drop the
/// repeats that an old position causes.
pub struct Bookmark {
    path: PathBuf,
    file: File,
    position: Mutex<Position>,
    pub hold: Mutex<Option<Arc<Hold>>>,
    /// Where the spool ended when this was opened. Whose the events before that are is not known
    /// without reading them; those after it are counted as they are committed.
    counted_from: Position,
    pub owed: Metric,
    inherited: Metric,
}

impl Bookmark {
    pub fn open(path: &Path, start: Position, spool: &Spool, inherited: Metric) -> Result<Bookmark> {
        // A power cut before its first sync leaves zeros, which are no damage.
        let is_blank = std::fs::read(path).is_ok_and(|bytes| bytes.iter().all(|byte| *byte == 0));
        let saved: Option<Position> = if is_blank { None } else { disk::load(path)? };
        let reader = spool.reader(saved.unwrap_or(start));
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let bookmark = Bookmark {
            path: path.to_owned(),
            file: file.with_context(|| format!("cannot write {}", path.display()))?,
            position: Mutex::new(reader.position()),
            hold: Mutex::new(Some(reader.hold())),
            counted_from: spool.head(),
            owed: Metric::default(),
            inherited,
        };
        // One that lay past the end of a damaged spool must not come back.
        if saved.is_some_and(|saved| saved != reader.position()) {
            bookmark.save();
            bookmark.sync();
        }
        Ok(bookmark)
    }

    pub fn position(&self) -> Position {
        *self.position.lock()
    }

    /// `events` of those up to `position` were this leg's.
    pub fn advance(&self, position: Position, events: u64) {
        let before = std::mem::replace(&mut *self.position.lock(), position);
        self.hold.lock().iter().for_each(|hold| hold.release(position));
        if position > self.counted_from {
            self.owed.subtract(events);
        } else {
            self.inherited.subtract(position.events.saturating_sub(before.events + events));
        }
    }

    /// Events before `end` that the store has yet to confirm. Of those from before this process
    /// began, it counts other stores' too.
    pub fn backlog(&self, end: Position) -> u64 {
        let until = |end: Position| end.events.saturating_sub(self.position().events);
        until(end).min(until(self.counted_from) + self.owed.get())
    }

    pub fn save(&self) {
        self.report(self.file.write_all_at(&disk::encode(&self.position()), 0));
    }

    pub fn sync(&self) {
        self.report(self.file.sync_data());
    }

    pub fn remove(&self) {
        self.report(std::fs::remove_file(&self.path));
    }

    fn report(&self, result: std::io::Result<()>) {
        if let Err(error) = result {
            observe::warn_rarely("position", format_args!("cannot write {}: {error}", self.path.display()));
        }
    }
}
