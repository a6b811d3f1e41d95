//! One file, and how far it is read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::listing::Found;
use crate::event::{Batch, Nanos, Shared, now};
use crate::source::files::{Content, Fingerprint, Inode, Stamp, WINDOW};
use crate::source::lines::{Held, Splitter};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Presence {
    /// A scan has to say where it is, and nothing after it is read until then.
    #[default]
    Missing,
    /// The same, but its inode is there with other contents.
    Overwritten,
    Present,
    /// It lives on through our descriptor alone.
    Deleted,
    /// Gone with nothing in its place, since then, as on a disk that is not mounted yet.
    Dormant(Instant),
}

/// What is committed with the trail's lines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Its place in its stream.
    pub order: u64,
    pub inode: Inode,
    pub print: Fingerprint,
    pub held: Held,
    /// As last seen.
    pub stamp: Stamp,
    pub unread: bool,
    /// It no longer has its stream's name, so it will end.
    pub retired: bool,
    /// It is a copy of a file that was truncated under a writer, whose line goes on there.
    pub cut_off: bool,
    /// An archive that `start_at` or `ignore_older` left out.
    pub skipped: bool,
    /// A later generation of the stream was written after this.
    pub live_until: Nanos,
}

/// A trail in the spool's cursors. A path that is `None` equals the stream's.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub name: Option<OsString>,
    pub location: Option<OsString>,
    pub progress: Progress,
}

pub struct Trail {
    pub id: u64,
    /// For the `file` header.
    pub name: Arc<Path>,
    pub location: Arc<Path>,
    pub progress: Progress,
    pub presence: Presence,
    /// When it last grew or was rotated.
    pub active: Instant,
    /// When it lost its stream's name, or was first seen.
    pub rotated: Instant,
    /// It differs from its cursor.
    pub changed: bool,
    open: Option<Descriptor>,
}

/// Across all sources.
static OPEN: AtomicUsize = AtomicUsize::new(0);
static LIMIT: LazyLock<usize> = LazyLock::new(|| (crate::disk::descriptor_limit() / 2).min(8192));

struct Descriptor(Content);

/// Deleted files between a source that has stopped and the one that replaces it, by trail.
static HANDED_OVER: Mutex<BTreeMap<u64, Descriptor>> = Mutex::new(BTreeMap::new());

/// Closes a file that nobody took over.
pub fn abandon(id: u64) {
    HANDED_OVER.lock().remove(&id);
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

impl Trail {
    pub fn new(id: u64, name: Arc<Path>, location: Arc<Path>, progress: Progress, now: Instant) -> Trail {
        Trail {
            id,
            name,
            location,
            progress,
            presence: Presence::Missing,
            active: now,
            rotated: now,
            changed: false,
            open: None,
        }
    }

    pub fn saved(&self, stream: &Path) -> Saved {
        let unless_stream = |path: &Path| (path != stream).then(|| path.into());
        Saved {
            name: unless_stream(&self.name),
            location: unless_stream(&self.location),
            progress: self.progress.clone(),
        }
    }

    pub fn found(&self) -> Found {
        Found {
            name: self.name.clone(),
            location: self.location.clone(),
            inode: self.progress.inode,
            stamp: self.progress.stamp,
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.presence, Presence::Missing | Presence::Overwritten)
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.presence, Presence::Present | Presence::Deleted)
    }

    /// Bytes known to be there and not read; an archive's are counted as stored.
    pub fn lag(&self) -> u64 {
        let Progress { unread, stamp, print, .. } = &self.progress;
        let read = if self.found().is_packed() { 0 } else { print.offset() };
        if *unread { stamp.size.saturating_sub(read) } else { 0 }
    }

    pub fn descriptor(&self) -> Option<&Content> {
        self.open.as_ref().map(|open| &open.0)
    }

    pub fn hold(&mut self, content: Content) {
        OPEN.fetch_add(1, Relaxed);
        self.open = Some(Descriptor(content));
    }

    pub fn hand_over(&mut self) {
        let deleted = |open: &mut Descriptor| open.0.file.metadata().is_ok_and(|found| found.nlink() == 0);
        if let (Some(open), id) = (self.open.take_if(deleted), self.id) {
            HANDED_OVER.lock().insert(id, open);
            tokio::runtime::Handle::try_current().iter().for_each(|runtime| {
                runtime.spawn(async move { (tokio::time::sleep(Duration::from_secs(60)).await, abandon(id)) });
            });
        }
    }

    /// From the trail that this one continues, or is a copy of.
    pub fn take_over(&mut self, id: u64) {
        let mut handed_over = HANDED_OVER.lock();
        if id == self.id {
            self.open = handed_over.remove(&id);
        } else if let Some(content) = handed_over.get(&id).and_then(|open| open.0.duplicate().ok()) {
            OPEN.fetch_add(1, Relaxed);
            self.open = Some(Descriptor(content));
        }
    }

    /// `None` if that cannot be told.
    pub fn has_writer(&self) -> Option<bool> {
        self.descriptor().map_or_else(|| self.found().open().ok()?.has_writer(), Content::has_writer)
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    /// An open descriptor saves what is deleted before it is read, so files with a backlog get
    /// more of the budget than files that are merely recent.
    pub fn close_if_over_budget(&mut self) {
        let share = if self.progress.unread { *LIMIT } else { *LIMIT / 2 };
        // An archive would have to be unpacked again from its start.
        let mid_archive = self.progress.unread
            && self.progress.print.offset() > 0
            && self.descriptor().is_some_and(Content::is_packed);
        if self.presence != Presence::Deleted && OPEN.load(Relaxed) > share + if mid_archive { 32 } else { 0 } {
            self.close();
        }
    }

    fn ensure_open(&mut self) -> io::Result<bool> {
        if self.open.is_none() {
            match crate::disk::existing(self.found().open())? {
                Some(content) => self.hold(content),
                None => self.presence = Presence::Missing,
            }
        }
        Ok(self.open.is_some())
    }

    fn overwritten(&mut self) {
        self.presence = if self.presence == Presence::Deleted { Presence::Missing } else { Presence::Overwritten };
        self.close();
    }

    /// Checks that the file still has what was read, without reading on.
    pub fn verify(&mut self) -> io::Result<()> {
        if self.ensure_open()?
            && let Some(Descriptor(content)) = &mut self.open
        {
            let head = content.read(0, WINDOW)?;
            match self.progress.print.matches(content)? {
                true => {
                    let known = self.progress.print.known();
                    self.progress.print.extend_head(&head);
                    self.changed |= self.progress.print.known() > known;
                }
                false => self.overwritten(),
            }
        }
        Ok(())
    }

    /// The lines in the next `size` bytes, and how many bytes there were. Each read takes in the
    /// end of the last one, so a file that was overwritten is noticed whatever its size says.
    pub fn read(
        &mut self,
        splitter: &Splitter,
        size: usize,
        shared: Shared,
        instant: Instant,
    ) -> io::Result<(Batch, usize)> {
        let nothing = Ok((Batch::default(), 0));
        self.ensure_open()?;
        let Some(Descriptor(content)) = &mut self.open else { return nothing };
        let Progress { print, held, stamp, unread, retired, .. } = &mut self.progress;
        let (found, offset) = (content.file.metadata()?, print.offset());
        let back = offset.min(WINDOW as u64) as usize;
        let mut buffer = content.read(offset - back as u64, back + size)?;
        let touched =
            buffer.iter().take(WINDOW).any(|byte| *byte != 0) || (buffer.is_empty() && *stamp != (&found).into());
        if print.known() == 0 && !*retired && found.nlink() > 0 && touched {
            // An empty file shows no sign of having been copied and truncated; only a scan does.
            self.presence = Presence::Missing;
            return nothing;
        }
        let same = buffer.get(..back).is_some_and(|window| print.ends_with(window))
            && (content.is_packed() || print.begins(&content.read(0, WINDOW)?));
        if !same {
            self.overwritten();
            return nothing;
        }
        if offset == back as u64 {
            print.extend_head(&buffer);
        }
        let fresh = buffer.len() - back;
        (*stamp, *unread) = ((&found).into(), fresh == size);
        if fresh == 0 {
            return nothing;
        }
        self.changed = true;
        match hole(content, &found, &buffer, back, offset, held.is_empty(), *unread) {
            Hole::None => {}
            Hole::After(length) => {
                (*unread, _) = (true, buffer.truncate(back + length.next_multiple_of(splitter.unit(held))))
            }
            Hole::ToTheEnd => {
                *unread = false;
                return nothing;
            }
            Hole::Until(end) => {
                crate::observe::warn_rarely(
                    "holes",
                    format_args!("{}: skipping a hole; does its writer append?", self.name.display()),
                );
                *print = Fingerprint::at(content, end - end % splitter.unit(held) as u64)?;
                *unread = true;
                return Ok((Batch::default(), fresh));
            }
        }
        print.advance(offset + (buffer.len() - back) as u64, &buffer, now());
        self.active = instant;
        Ok((splitter.feed(held, buffer, back, shared), fresh))
    }
}

enum Hole {
    None,
    /// One begins after so many bytes of data.
    After(usize),
    Until(u64),
    /// Its writer may yet fill it.
    ToTheEnd,
}

/// Zeros that were never written are not log lines. A writer that does not append leaves them
/// at the start of a file that was truncated under it.
fn hole(
    content: &Content,
    found: &std::fs::Metadata,
    buffer: &[u8],
    back: usize,
    offset: u64,
    at_line_start: bool,
    more: bool,
) -> Hole {
    const RUN: [u8; 512] = [0; 512];
    let (behind, fresh) = buffer.split_at(back);
    let (zeros, sparse) = (fresh.iter().take_while(|byte| **byte == 0).count(), content.is_sparse(found));
    // One zero may be half of a UTF-16 character.
    let leading = at_line_start && zeros >= if back == 0 { 4 } else { 2 } && behind.iter().all(|byte| *byte == 0);
    // Space that a writer has set aside and not filled yet looks the same.
    let unwritten = sparse || fresh.ends_with(&RUN);
    if !(leading || (unwritten && zeros >= RUN.len())) {
        return unwritten.then(|| memchr::memmem::find(fresh, &RUN)).flatten().map_or(Hole::None, Hole::After);
    }
    let end = offset + zeros as u64;
    match zeros == fresh.len() {
        false => Hole::Until(end),
        true if more => content.next_data(end).map_or(Hole::ToTheEnd, Hole::Until),
        true => Hole::ToTheEnd,
    }
}
