//! The store's memory on disk: its files, the frames it has written, and the round under way.
//!
//! It is a log of records, rewritten from memory at each start and whenever it has doubled. A power
//! cut can tear one unsynced record and spare the next, so each repeats all changes since the last
//! sync, after the number of those before them.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::naming::Key;
use crate::delivery::{Mark, Seen};
use crate::event::{Nanos, now};
use crate::{disk, observe};

const MAX_UNSYNCED: usize = 16;

/// A file that is not finished.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Current {
    pub seq: u64,
    /// Zero until the file exists.
    pub inode: u64,
    pub size: u64,
    /// Its size before compression.
    pub raw_size: u64,
    pub events: u64,
    pub written: Nanos,
    /// When the clock finishes it.
    pub rotates: Nanos,
    /// The symlink that points at it.
    pub link: Option<Key>,
}

/// Bytes that a round adds to one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub key: Key,
    /// The file before this step.
    pub file: Current,
    /// Which of the pile's records it holds.
    pub records: std::ops::Range<usize>,
    pub size: u64,
    pub raw_size: u64,
    pub checksum: u32,
    pub finishes: bool,
}

impl Step {
    pub fn outcome(&self) -> Current {
        let file = self.file.clone();
        let events = file.events + self.records.len() as u64;
        Current { size: file.size + self.size, raw_size: file.raw_size + self.raw_size, events, ..file }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Intent {
    /// The round's parcels in order, each with its floor.
    pub parcels: Vec<(Mark, u64)>,
    pub steps: Vec<Step>,
}

/// A finished file that retention may delete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    pub path: Key,
    pub inode: u64,
    pub size: u64,
    pub finished: Nanos,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    Intent(Intent),
    /// The intent is carried out; these are its files' inodes.
    Done(Vec<u64>),
    Abandoned,
    /// The files in `finishing` have their final names.
    Published,
    Deleted(usize),
    File(Key, Current),
    Finishing(Key, Current),
    Seen((u64, u64), Seen),
    Kept(Kept),
    Layout(Layout),
}

#[derive(Default)]
pub struct Ledger {
    path: PathBuf,
    /// `None` until the log is rewritten, as after a failure that may have torn it.
    log: Option<File>,
    log_size: u64,
    rewritten_size: u64,
    synced_count: usize,
    unsynced: Vec<Change>,
    pub files: HashMap<Key, Current>,
    /// Written to their ends, and still to be renamed.
    pub finishing: Vec<(Key, Current)>,
    /// Oldest first.
    pub kept: VecDeque<Kept>,
    pub intent: Option<Intent>,
    /// Of those files and that intent.
    layout: Option<Layout>,
    seen: HashMap<(u64, u64), Seen>,
}

impl Ledger {
    pub fn open(path: PathBuf) -> Result<Ledger> {
        let mut ledger = Ledger { path, ..Ledger::default() };
        ledger.load().with_context(|| format!("cannot read {}", ledger.path.display()))?;
        Ok(ledger)
    }

    fn load(&mut self) -> Result<()> {
        let Some(file) = disk::existing(File::open(&self.path))? else { return Ok(()) };
        let (mut offset, end, mut count) = (0, file.metadata()?.len(), 0);
        loop {
            if let Some(((before, changes), next)) = disk::read_record::<(usize, Vec<Change>)>(&file, offset, end)? {
                if before > count {
                    observe::damage(&self.path, "a record is unreadable, so some events may be written twice");
                    self.intent = None;
                }
                let known = count.saturating_sub(before);
                (offset, count) = (next, count.max(before + changes.len()));
                changes.into_iter().skip(known).for_each(|change| self.apply(change));
            } else if let Some(candidate) = disk::find_record(&file, offset + 1, end)? {
                offset = candidate;
            } else {
                if count == 0 {
                    observe::damage(&self.path, "it is unreadable, so some events may be written twice");
                }
                return Ok(());
            }
        }
    }

    pub fn layout(&self) -> Option<Layout> {
        self.layout.clone()
    }

    /// It reaches the disk with the next record.
    pub fn set_layout(&mut self, layout: Layout) {
        (self.layout, self.log) = (Some(layout), None);
    }

    pub fn has_written(&self, mark: &Mark) -> bool {
        self.seen.get(&(mark.epoch, mark.stream)).is_some_and(|seen| seen.covers(mark))
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Intent(intent) => self.intent = Some(intent),
            Change::Done(inodes) => {
                let Intent { parcels, steps } = self.intent.take().unwrap_or_default();
                for (mark, floor) in parcels {
                    self.seen.entry((mark.epoch, mark.stream)).or_default().add(&mark, floor, now());
                }
                for (step, inode) in steps.into_iter().zip(inodes) {
                    let file = Current { inode, ..step.outcome() };
                    if step.finishes {
                        self.files.remove(&step.key);
                        self.finishing.push((step.key, file));
                    } else {
                        self.files.insert(step.key, file);
                    }
                }
            }
            Change::Abandoned => self.intent = None,
            Change::Published => self.finishing = Vec::new(),
            Change::Deleted(count) => drop(self.kept.drain(..count.min(self.kept.len()))),
            Change::File(key, file) => drop(self.files.insert(key, file)),
            Change::Finishing(key, file) => self.finishing.push((key, file)),
            Change::Seen(stream, seen) => drop(self.seen.insert(stream, seen)),
            Change::Kept(kept) => self.kept.push_back(kept),
            Change::Layout(layout) => self.layout = Some(layout),
        }
    }

    /// Records an intent, durably, in place of any earlier one.
    pub fn intend(&mut self, intent: Intent) -> Result<()> {
        let changes = vec![Change::Intent(intent)];
        self.append(&changes, true).with_context(|| format!("cannot write {}", self.path.display()))?;
        changes.into_iter().for_each(|change| self.apply(change));
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        self.append(&[], true).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Records what has happened. It needs no sync: if it is lost, recovery finds it out again.
    pub fn note(&mut self, changes: Vec<Change>) {
        if let Err(error) = self.append(&changes, self.unsynced.len() + changes.len() > MAX_UNSYNCED) {
            observe::warn_rarely("ledger", format_args!("cannot write {}: {error}", self.path.display()));
        }
        changes.into_iter().for_each(|change| self.apply(change));
    }

    fn append(&mut self, changes: &[Change], sync: bool) -> io::Result<()> {
        let mut log = match self.log.take() {
            Some(log) if !sync || self.log_size < 2 * self.rewritten_size + (1 << 20) => log,
            _ => self.rewrite()?,
        };
        self.unsynced.extend_from_slice(changes);
        let record = disk::encode(&(self.synced_count, &self.unsynced));
        log.write_all(&record)?;
        if sync {
            log.sync_data()?;
            self.synced_count += std::mem::take(&mut self.unsynced).len();
        }
        self.log_size += record.len() as u64;
        self.log = Some(log);
        Ok(())
    }

    fn rewrite(&mut self) -> io::Result<File> {
        let now = now();
        self.seen.retain(|_, seen| !seen.is_expired(now));
        let files = self.files.iter().map(|(key, file)| Change::File(key.clone(), file.clone()));
        let finishing = self.finishing.iter().map(|(key, file)| Change::Finishing(key.clone(), file.clone()));
        let seen = self.seen.iter().map(|(stream, seen)| Change::Seen(*stream, seen.clone()));
        let kept = self.kept.iter().cloned().map(Change::Kept);
        let intent = self.intent.clone().map_or(Change::Abandoned, Change::Intent);
        let layout = self.layout.clone().map(Change::Layout);
        let mut changes =
            layout.into_iter().chain(files).chain(finishing).chain(seen).chain(kept).chain([intent]).peekable();
        let staged = self.path.with_added_extension("new");
        let mut log = BufWriter::new(File::create(&staged)?);
        let mut count = 0;
        while changes.peek().is_some() {
            let some = Vec::from_iter(changes.by_ref().take(256));
            log.write_all(&disk::encode(&(count, &some)))?;
            count += some.len();
        }
        (self.synced_count, self.unsynced) = (count, Vec::new());
        let log = log.into_inner()?;
        log.sync_data()?;
        fs::rename(staged, &self.path)?;
        disk::sync_parent(&self.path)?;
        self.log_size = log.metadata()?.len();
        self.rewritten_size = self.log_size;
        Ok(log)
    }
}
