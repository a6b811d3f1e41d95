//! A segment file: commits, each a record that describes it followed by its frames.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Cursor, Position, Stored};
use crate::disk;
use crate::event::{Frame, Nanos};

#[derive(Serialize, Deserialize)]
pub struct Commit {
    /// The segment and offset of this record, so that a look-alike inside a frame is not taken
    /// for a commit when searching past damage.
    pub place: (u64, u64),
    pub epoch: u64,
    pub first: Position,
    pub time: Nanos,
    pub frames: Vec<Listed>,
    pub cursors: Vec<Cursor>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    size: u32,
    events: u32,
    checksum: u32,
    agent: Option<Arc<str>>,
}

impl From<&Frame> for Listed {
    fn from(frame: &Frame) -> Listed {
        Listed {
            size: frame.bytes().len() as u32,
            events: frame.events() as u32,
            checksum: frame.checksum(),
            agent: frame.agent.clone(),
        }
    }
}

impl Commit {
    pub fn end(&self) -> Position {
        self.frames.iter().fold(self.first, |at, frame| at.after(frame.events.into()))
    }
}

pub fn path(dir: &Path, first_seq: u64) -> PathBuf {
    dir.join(format!("{first_seq:020}.segment"))
}

pub fn first_seq(path: &Path) -> Option<u64> {
    path.file_name()?.to_str()?.strip_suffix(".segment")?.parse().ok()
}

/// Walks the commits of one segment, stepping over damage.
pub struct Scanner {
    pub first_seq: u64,
    pub file: File,
    pub offset: u64,
}

/// A commit and the offset of its first frame.
pub struct Found(pub Commit, pub u64);

impl Scanner {
    pub fn open(dir: &Path, first_seq: u64) -> std::io::Result<Scanner> {
        Ok(Scanner { first_seq, file: File::open(path(dir, first_seq))?, offset: 0 })
    }

    /// The next commit whose record lies before `end`.
    pub fn next(&mut self, end: u64) -> Result<Option<Found>> {
        let mut at = self.offset;
        loop {
            if let Some((commit, frames_at)) = disk::read_record::<Commit>(&self.file, at, end)?
                && commit.place == (self.first_seq, at)
            {
                self.offset = frames_at + commit.frames.iter().map(|f| u64::from(f.size)).sum::<u64>();
                return Ok(Some(Found(commit, frames_at)));
            }
            match disk::find_record(&self.file, at + 1, end)? {
                Some(candidate) => at = candidate,
                None => return Ok(None),
            }
        }
    }

    /// The intact frames of a commit, from `from_seq` on.
    pub fn frames(&self, Found(commit, start): &Found, from_seq: u64, end: u64) -> Result<Vec<Stored>> {
        let (mut at, mut offset, mut frames) = (commit.first, *start, Vec::new());
        for listed in &commit.frames {
            if at.seq >= from_seq && offset + u64::from(listed.size) <= end {
                let bytes = disk::read_at(&self.file, offset, listed.size as usize)?;
                if let Ok(frame) = Frame::parse(bytes.into(), listed.agent.clone())
                    && frame.checksum() == listed.checksum
                {
                    frames.push(Stored { epoch: commit.epoch, at, committed: commit.time, frame });
                }
            }
            at = at.after(listed.events.into());
            offset += u64::from(listed.size);
        }
        Ok(frames)
    }
}

/// Keeps a damaged segment for a person to look at, under a second name that outlives the first.
pub fn set_aside(dir: &Path, first_seq: u64) {
    const MOST_KEPT: usize = 4;
    let aside = dir.join("damaged");
    let _ = std::fs::create_dir(&aside);
    if aside.read_dir().is_ok_and(|kept| kept.count() < MOST_KEPT) {
        let _ = std::fs::hard_link(path(dir, first_seq), path(&aside, first_seq));
    }
}

#[test]
fn a_broken_segment_gives_only_frames_that_were_written() {
    use crate::event::{Codec, tests::batch};
    let (dir, mut segment) = (tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap(), Vec::new());
    let frame = Frame::pack(vec![batch("web", &["one", "two"])], Codec::Plain).remove(0);
    for _ in 0..3 {
        let (place, frames) = ((0, segment.len() as u64), vec![(&frame).into()]);
        segment.extend(disk::encode(&Commit {
            place,
            epoch: 1,
            first: Position::default(),
            time: 0,
            frames,
            cursors: Vec::new(),
        }));
        segment.extend(frame.bytes());
    }
    let read = |bytes: &[u8]| {
        std::fs::write(path(dir.path(), 0), bytes).unwrap();
        let (mut scanner, end, mut frames) = (Scanner::open(dir.path(), 0).unwrap(), bytes.len() as u64, Vec::new());
        while let Some(found) = scanner.next(end).unwrap() {
            frames.extend(scanner.frames(&found, 0, end).unwrap());
        }
        assert!(frames.iter().all(|stored| stored.frame.bytes() == frame.bytes()));
        frames.len()
    };
    assert_eq!(read(&segment), 3);
    crate::fuzz::mutations(&segment, |bytes| assert!(read(bytes) <= 3));
}
