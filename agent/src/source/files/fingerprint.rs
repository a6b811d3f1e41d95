//! Knows a file by its content: hashes of its head, and of the bytes before a few offsets.

use std::io;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Content;
use crate::event::{Nanos, SECOND};

/// How many bytes a hash covers at most.
pub const WINDOW: usize = 1024;
/// The head is hashed to several lengths, so that a shorter copy can still be compared.
const HEAD_LENGTHS: [usize; 4] = [16, 64, 256, WINDOW];
/// Older marks are kept about this old. A power cut takes back what the application wrote in the
/// last half minute, and reading then resumes at the newest mark that is still there.
const MARK_AGES: [Nanos; 3] = [SECOND, 8 * SECOND, 45 * SECOND];

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Mark {
    offset: u64,
    /// Of the window that ends at `offset`.
    hash: u64,
    time: Nanos,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The head grows with the file, so a tiny file is known from its first byte.
    head_size: usize,
    head: [u32; 4],
    newest: Mark,
    /// Newest first.
    older: Vec<Mark>,
}

fn head_hashes(head: &[u8]) -> [u32; 4] {
    HEAD_LENGTHS.map(|length| xxh3_64(&head[..length.min(head.len())]) as u32)
}

impl Mark {
    fn is_in(&self, content: &mut Content) -> io::Result<bool> {
        let size = self.offset.min(WINDOW as u64);
        Ok(size == 0 || xxh3_64(&content.read(self.offset - size, size as usize)?) == self.hash)
    }
}

impl Fingerprint {
    /// For a file that is read up to `offset`.
    pub fn at(content: &mut Content, offset: u64) -> io::Result<Fingerprint> {
        let mut print = Fingerprint::default();
        print.extend_head(&content.read(0, WINDOW)?);
        if offset > 0 {
            let size = offset.min(WINDOW as u64);
            print.advance(offset, &content.read(offset - size, size as usize)?, 0);
        }
        Ok(print)
    }

    pub fn offset(&self) -> u64 {
        self.newest.offset
    }

    /// When the offset last moved.
    pub fn read_at(&self) -> Nanos {
        self.newest.time
    }

    /// How many of the file's bytes it has seen.
    pub fn known(&self) -> u64 {
        self.offset().max(self.head_size as u64)
    }

    /// Whether a file that begins with `head` may be this one, or what it grew into.
    pub fn begins(&self, head: &[u8]) -> bool {
        self.head_size == 0 || head.get(..self.head_size).is_some_and(|head| head_hashes(head) == self.head)
    }

    pub fn extend_head(&mut self, head: &[u8]) {
        // Zeros at the end may be space that is yet to be written.
        let head = &head[..head.iter().take(WINDOW).rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
        if head.len() > self.head_size {
            (self.head_size, self.head) = (head.len(), head_hashes(head));
        }
    }

    /// A key that [`Fingerprint::head_keys`] also gives for any file that begins like this one.
    pub fn head_key(&self) -> Option<(usize, u32)> {
        HEAD_LENGTHS.into_iter().zip(self.head).rfind(|(length, _)| *length <= self.head_size)
    }

    pub fn head_keys(head: &[u8]) -> impl Iterator<Item = (usize, u32)> + use<> {
        let size = head.len();
        HEAD_LENGTHS.into_iter().zip(head_hashes(head)).filter(move |(length, _)| *length <= size)
    }

    /// Whether `window` is what was last read.
    pub fn ends_with(&self, window: &[u8]) -> bool {
        self.offset() == 0 || xxh3_64(window) == self.newest.hash
    }

    /// `read` ends at `offset`, and has a whole window unless it begins the file.
    pub fn advance(&mut self, offset: u64, read: &[u8], now: Nanos) {
        let previous = std::mem::replace(
            &mut self.newest,
            Mark { offset, hash: xxh3_64(&read[read.len().saturating_sub(WINDOW)..]), time: now },
        );
        let mut passed_down = Some(previous).filter(|mark| mark.offset > 0);
        for (index, age) in MARK_AGES.into_iter().enumerate() {
            let Some(mark) = passed_down else { break };
            passed_down = match self.older.get_mut(index) {
                Some(kept) => (mark.time - kept.time >= age).then(|| std::mem::replace(kept, mark)),
                None => {
                    self.older.push(mark);
                    None
                }
            };
        }
    }

    /// Whether the content has all that was read, as far as the hashes tell.
    pub fn matches(&self, content: &mut Content) -> io::Result<bool> {
        Ok(self.begins(&content.read(0, WINDOW)?) && self.newest.is_in(content)?)
    }

    /// Whether the content, of this size, is a part of what was read and no more.
    pub fn contains(&self, content: &mut Content, size: u64) -> io::Result<bool> {
        let head = content.read(0, WINDOW)?;
        let comparable = Fingerprint::head_keys(&head).filter(|(length, _)| *length <= self.head_size).last();
        if size >= self.offset()
            || !comparable.is_some_and(|key| HEAD_LENGTHS.into_iter().zip(self.head).any(|own| own == key))
        {
            return Ok(false);
        }
        self.older.iter().find(|mark| mark.offset <= size).map_or(Ok(true), |mark| mark.is_in(content))
    }

    /// The newest earlier offset up to which the content is still what was read.
    pub fn surviving_offset(&self, content: &mut Content) -> io::Result<Option<u64>> {
        let head = content.read(0, WINDOW)?;
        for mark in &self.older {
            if (mark.offset <= WINDOW as u64 || self.begins(&head)) && mark.is_in(content)? {
                return Ok(Some(mark.offset));
            }
        }
        Ok(None)
    }
}
