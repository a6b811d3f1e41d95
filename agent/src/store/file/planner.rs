//! Decides which of a pile's records go into which file.

use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;

use super::clock::next_rotation;
use super::format::Formatter;
use super::ledger::{Current, Step};
use super::naming::{Key, Names};
use super::round::Pile;
use super::settings::Settings;
use crate::disk;
use crate::event::{Bodies, BodiesBuilder, Nanos};

/// A step with its bytes, and how far it has come.
pub struct Task {
    pub step: Step,
    pub chunks: Vec<Bytes>,
    /// Known once it is written.
    pub inode: Option<u64>,
    /// Some of it may be in the file already.
    pub begun: bool,
}

pub struct Planner<'a> {
    pub settings: &'a Settings,
    pub formatter: &'a Formatter,
    pub names: &'a mut Names,
    pub now: Nanos,
}

impl Planner<'_> {
    /// The steps that store a range of a pile. `current` is the key's unfinished file.
    pub fn plan(
        &mut self,
        key: &Key,
        pile: &mut Pile,
        range: Range<usize>,
        current: Option<&Current>,
        out: &mut Vec<Task>,
    ) -> io::Result<()> {
        let (mut rest, mut start, total) = (pile.slice(&range), range.start, range.end);
        let mut file = current.cloned().map_or_else(|| self.next_file(key, 0, pile), Ok)?;
        loop {
            let records = if file.rotates <= self.now { Vec::new() } else { self.take_fitting(&mut rest, &file) };
            let end = start + records.iter().map(Bodies::len).sum::<usize>();
            let raw_size = file.raw_size + records.iter().map(|run| run.data().len() as u64).sum::<u64>();
            let full =
                self.settings.rotate_events.is_some_and(|limit| file.events + (end - start) as u64 >= limit.get())
                    || self.settings.rotate_size.is_some_and(|limit| raw_size >= limit.0);
            let seq = file.seq;
            out.push(self.step(key, file, records, start..end, full || end < total || self.settings.appends_by_name()));
            if end == total {
                return Ok(());
            }
            (file, start) = (self.next_file(key, seq + 1, pile)?, end);
        }
    }

    fn next_file(&mut self, key: &Key, at_least: u64, pile: &Pile) -> io::Result<Current> {
        let Settings { rotate_every, rotate_offset, timezone, .. } = self.settings;
        let shift = rotate_offset.map_or(0, |span| span.nanos());
        let rotates =
            rotate_every.map_or(Nanos::MAX, |period| next_rotation(self.now, period.nanos(), shift, &timezone.0));
        let file = Current { rotates, link: pile.link.clone(), ..Current::default() };
        if !self.settings.appends_by_name() {
            return Ok(Current { seq: self.names.claim(key, at_least)?, ..file });
        }
        let path = self.names.working(key, 0);
        Ok(match disk::existing(path.metadata())? {
            Some(found) if found.is_file() => {
                Current { inode: found.ino(), size: found.len(), raw_size: found.len(), ..file }
            }
            None if !path.is_symlink() => file,
            _ => return Err(io::Error::other("it is not a regular file")),
        })
    }

    /// Removes from `runs` what the file has room for. An empty file takes at least one record.
    fn take_fitting(&self, runs: &mut Vec<Bodies>, file: &Current) -> Vec<Bodies> {
        let mut events = self.settings.rotate_events.map_or(u64::MAX, |limit| limit.get().saturating_sub(file.events));
        let mut bytes = self.settings.rotate_size.map_or(u64::MAX, |limit| limit.0.saturating_sub(file.raw_size));
        let whole = runs.iter().take_while(|run| {
            let fits = run.len() as u64 <= events && run.data().len() as u64 <= bytes;
            if fits {
                (events, bytes) = (events - run.len() as u64, bytes - run.data().len() as u64);
            }
            fits
        });
        let mut taken = Vec::from_iter(runs.drain(..whole.count()));
        if let Some(run) = runs.first_mut() {
            let fits = |record: &&[u8]| {
                bytes.checked_sub(self.formatter.size_of(record)).inspect(|left| bytes = *left).is_some()
            };
            let count = run.iter().take(events as usize).take_while(fits).count();
            let count = count.max(usize::from(file.events == 0 && taken.is_empty()));
            taken.extend((count > 0).then(|| run.split_to(count)));
        }
        runs.retain(|run| !run.is_empty());
        taken
    }

    pub fn step(
        &self,
        key: &Key,
        file: Current,
        mut records: Vec<Bodies>,
        range: Range<usize>,
        finishes: bool,
    ) -> Task {
        if finishes && self.settings.write_meta {
            let next = self.names.finished(key, file.seq + 1);
            let mut trailer = BodiesBuilder::default();
            trailer.push(&[b"scribe_meta<new_logfile>: ", next.as_os_str().as_bytes()].concat());
            records.push(trailer.finish());
        }
        let laid = self.formatter.lay(&records, file.raw_size, key);
        let mut checksum = crc32fast::Hasher::new();
        laid.chunks.iter().for_each(|chunk| checksum.update(chunk));
        let step = Step {
            key: key.clone(),
            file: Current { written: self.now, ..file },
            records: range,
            size: laid.chunks.iter().map(|chunk| chunk.len() as u64).sum(),
            raw_size: laid.raw_size,
            checksum: checksum.finalize(),
            finishes,
        };
        Task { step, chunks: laid.chunks, inode: None, begun: false }
    }
}
