//! The one thread that writes a spool: it commits the queue, and frees what readers released.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::{Instant, timeout_at};

use super::recovery::{Snapshot, snapshot_path};
use super::segment::{self, Commit, Scanner};
use super::{Core, Cursor, Entry, Segment, State, Stored, WhenFull};
use crate::event::{Frame, now};
use crate::observe::Problem;
use crate::{disk, observe};

/// This much in the queue is committed at once.
pub const WORTH_A_SYNC: usize = 1 << 20;
/// Less waits this long after the last commit, which bounds a trickle's syncs.
const PACE: Duration = Duration::from_millis(20);
/// The longest that a flood's commit waits for the stores, for each MiB of it.
const PATIENCE: Duration = Duration::from_millis(25);
const RETRY: Duration = Duration::from_millis(500);

pub struct Writer {
    core: Arc<Core>,
    /// The last segment, while it takes commits. Each start and each failure begins a new one,
    /// so nothing is ever written after a torn commit.
    active: Option<File>,
    last_commit: Instant,
    /// Bytes committed since the last snapshot.
    uncovered: u64,
    /// Where the slowest reader stood still for all of a wait.
    stalled_at: Option<u64>,
    failure: Problem,
    fullness: Problem,
}

impl Writer {
    pub fn new(name: &str, core: Arc<Core>) -> Writer {
        let (failure, fullness) = (Problem::new(name), Problem::new(name));
        Writer {
            core,
            active: None,
            last_commit: Instant::now() - PACE,
            uncovered: 0,
            stalled_at: None,
            failure,
            fullness,
        }
    }

    pub async fn run(mut self) {
        loop {
            let closing = self.wait_for_work().await;
            self.wait_for_readers().await;
            // A later commit would move cursors past what this one held.
            if !self.commit_queue().await {
                return self.core.state.lock().queue.clear();
            }
            if let Err(error) = self.free_segments(closing) {
                observe::warn_rarely("spool", format_args!("cannot tidy {}: {error}", self.core.dir.display()));
            }
            self.check_room();
            if closing {
                return;
            }
        }
    }

    /// Returns false if the deadline comes first.
    async fn wait_until(&self, deadline: Instant, ready: impl Fn(&State) -> bool) -> bool {
        while !ready(&self.core.state.lock()) {
            if timeout_at(deadline, self.core.work.notified()).await.is_err() {
                return false;
            }
        }
        true
    }

    /// Returns whether the spool is closing.
    async fn wait_for_work(&self) -> bool {
        loop {
            let deadline = {
                let mut state = self.core.state.lock();
                if std::mem::take(&mut state.poked) || state.is_pressed() || state.queued_bytes >= WORTH_A_SYNC {
                    return state.closing;
                }
                // Nobody tells when the disk has room again.
                let retry = state.full_since.map(|_| Instant::now() + RETRY);
                (!state.queue.is_empty()).then(|| self.last_commit + PACE).or(retry)
            };
            match deadline {
                None => self.core.work.notified().await,
                Some(due) if due > Instant::now() && timeout_at(due, self.core.work.notified()).await.is_ok() => {}
                Some(_) => return self.core.state.lock().closing,
            }
        }
    }

    /// A flood that outran the stores would arrive no sooner. It would be read back from the disk,
    /// and stand before every quiet source's events. A store that does not move is not waited for.
    async fn wait_for_readers(&mut self) {
        let (slowest, patience) = {
            let mut state = self.core.state.lock();
            state.awaiting_readers = state.queued_bytes >= WORTH_A_SYNC && self.stalled_at != Some(state.read_seq());
            (
                state.awaiting_readers.then(|| state.read_seq()),
                PATIENCE * state.queued_bytes.div_ceil(1 << 20).min(8) as u32,
            )
        };
        if slowest.is_some() {
            let moved = self.wait_until(Instant::now() + patience, |it| !it.outruns_readers() || it.is_pressed()).await;
            self.core.state.lock().awaiting_readers = false;
            self.stalled_at = slowest.filter(|_| !moved);
        }
    }

    /// Returns false if the spool closed before the commit could be made.
    async fn commit_queue(&mut self) -> bool {
        let queue = {
            let mut state = self.core.state.lock();
            state.queued_bytes = 0;
            std::mem::take(&mut state.queue)
        };
        self.core.room.notify_waiters();
        let (mut frames, mut cursors, mut waiting) = (Vec::new(), BTreeMap::new(), Vec::new());
        for (Entry { frames: more, cursors: moved, .. }, done) in queue {
            frames.extend(more);
            cursors.extend(moved.into_iter().map(|cursor| (cursor.key, cursor.value)));
            waiting.push(done);
        }
        let cursors: Vec<_> = cursors.into_iter().map(|(key, value)| Cursor { key, value }).collect();
        let synced = (frames.is_empty() && cursors.is_empty()) || self.commit(frames, cursors).await;
        waiting.into_iter().filter(|_| synced).for_each(|done| _ = done.send(()));
        synced
    }

    /// Tries until the commit is synced, or returns false if the spool closes first.
    async fn commit(&mut self, frames: Vec<Frame>, cursors: Vec<Cursor>) -> bool {
        self.last_commit = Instant::now();
        let first = {
            let mut state = self.core.state.lock();
            state.writing_since = Some(self.last_commit);
            state.head
        };
        let listed = frames.iter().map(Into::into).collect();
        let mut commit = Commit { place: (0, 0), epoch: self.core.epoch, first, time: now(), frames: listed, cursors };
        let size = loop {
            match self.write(&mut commit, &frames) {
                Ok(size) => break size,
                Err(error) if self.survive(&commit, &error).await => {}
                Err(_) => return false,
            }
        };
        self.failure.clear();
        self.uncovered += size;

        let mut state = self.core.state.lock();
        for frame in frames {
            let stored = Stored { epoch: commit.epoch, at: state.head, committed: commit.time, frame };
            state.head = stored.end();
            state.observers.iter().filter_map(Weak::upgrade).for_each(|observer| observer.committed(&stored));
            state.recent_bytes += stored.frame.bytes().len();
            state.recent.push_back(stored);
        }
        state.trim_recent();
        commit.cursors.into_iter().for_each(|cursor| cursor.apply(&mut state.cursors));
        state.writing_since = None;
        let segment = state.segments.back_mut().expect("the commit went into one");
        segment.size += size;
        if segment.size >= state.limits.segment_size() {
            self.active = None;
        }
        drop(state);
        self.core.committed.notify_waiters();
        true
    }

    fn write(&mut self, commit: &mut Commit, frames: &[Frame]) -> io::Result<u64> {
        let _busy = observe::busy("writing the spool");
        if self.active.is_none() {
            self.active = Some(self.begin_segment(commit.first.seq)?);
        }
        let file = self.active.as_mut().expect("just made");
        let segment = *self.core.state.lock().segments.back().expect("begun");
        commit.place = (segment.first_seq, segment.size);
        let record = disk::encode(commit);
        let parts = std::iter::once(&record[..]).chain(frames.iter().map(|frame| &frame.bytes()[..]));
        let mut slices: Vec<_> = parts.map(IoSlice::new).collect();
        let size = slices.iter().map(|slice| slice.len() as u64).sum();
        disk::write_all(file, &mut slices)?;
        file.sync_data()?;
        // Readers that keep up get these frames from memory.
        if self.core.state.lock().readers_keep_up() {
            disk::uncache(file, segment.size..segment.size + size);
        }
        Ok(size)
    }

    fn begin_segment(&mut self, first_seq: u64) -> io::Result<File> {
        let path = segment::path(&self.core.dir, first_seq);
        // A segment with cursors but no frames has this name already: the snapshot replaces it.
        let taken = self.core.state.lock().segments.back().is_some_and(|last| last.first_seq == first_seq);
        if taken {
            self.snapshot((first_seq, u64::MAX))?;
            disk::existing(fs::remove_file(&path))?;
            disk::sync_parent(&path)?;
            self.core.state.lock().segments.pop_back();
        }
        // The last snapshot may name an offset in an earlier segment of this name.
        if self.core.state.lock().covered_seq >= first_seq {
            self.snapshot((first_seq, 0))?;
        }
        let file = File::create(&path)?;
        disk::sync_parent(&path)?;
        self.core.state.lock().segments.push_back(Segment { first_seq, size: 0 });
        Ok(file)
    }

    /// A failed sync may have dropped the pages, so the commit is written again elsewhere.
    /// Returns whether to try again.
    async fn survive(&mut self, commit: &Commit, error: &io::Error) -> bool {
        if let Some(file) = self.active.take() {
            let _ = file.set_len(commit.place.1);
        }
        let dir = self.core.dir.display();
        self.failure.raise(format_args!("cannot write in {dir}: {error}; sources are paused until it can"));
        let _ = self.free_segments(false);
        self.core.state.lock().full_since.get_or_insert_with(Instant::now);
        if self.core.state.lock().closing {
            return false;
        }
        self.wait_until(Instant::now() + RETRY, |state| state.closing).await;
        true
    }

    fn snapshot(&mut self, covers: (u64, u64)) -> io::Result<()> {
        let state = self.core.state.lock();
        let cursors = Cow::Borrowed(&state.cursors);
        let record = disk::encode(&Snapshot {
            covers,
            head: state.head,
            floor_seq: state.floor_seq,
            dropped_from: state.dropped_from,
            cursors,
        });
        drop(state);
        disk::save_twice(&snapshot_path(&self.core.dir), &record)?;
        self.core.state.lock().covered_seq = covers.0;
        self.uncovered = 0;
        Ok(())
    }

    fn free_segments(&mut self, closing: bool) -> io::Result<()> {
        let short_of_disk = self.short_of_disk().is_some();
        let mut state = self.core.state.lock();
        let all_released = state.released_seq() >= state.head.seq;
        if closing || (all_released && (short_of_disk || std::mem::take(&mut state.seal))) {
            self.active = None;
        }
        let sealed = state.segments.len() - usize::from(self.active.is_some());
        let mut spent = (0..sealed).take_while(|index| state.segment_end(*index) <= state.released_seq()).count();
        if state.limits.when_full == WhenFull::DropOldest {
            spent = self.drop_oldest(&mut state, spent, short_of_disk);
        }
        // Snapshots also bound how much the next start has to scan.
        let overdue = self.uncovered > 4 * state.limits.segment_size() || (closing && self.uncovered > 0);
        if spent == 0 && !overdue {
            return Ok(());
        }
        let covers = state.segments.back().map_or((state.head.seq, 0), |last| (last.first_seq, last.size));
        if spent > 0 {
            state.floor_seq = state.floor_seq.max(state.segment_end(spent - 1));
        }
        drop(state);
        self.snapshot(covers)?;
        for _ in 0..spent {
            let oldest = self.core.state.lock().segments.pop_front().expect("counted above");
            disk::existing(fs::remove_file(segment::path(&self.core.dir, oldest.first_seq)))?;
        }
        Ok(())
    }

    /// Extends `spent` until the rest fits, and counts what no store has read.
    fn drop_oldest(&self, state: &mut State, mut spent: usize, short_of_disk: bool) -> usize {
        let released = spent;
        let kept = |spent| state.segments.iter().skip(spent).map(|segment| segment.size).sum::<u64>();
        while spent + 1 < state.segments.len()
            && (kept(spent) >= state.limits.max_size || (short_of_disk && spent == 0))
        {
            spent += 1;
        }
        if spent > released {
            let oldest_kept = state.segments[spent];
            let scanner = Scanner::open(&self.core.dir, oldest_kept.first_seq).ok();
            let first = scanner.and_then(|mut scanner| scanner.next(oldest_kept.size).ok()?);
            let to = first.map_or(state.head, |found| found.0.first);
            let from = state.readers.values().map(|reader| reader.next).min().unwrap_or(to);
            state.dropped_from =
                state.dropped_from.filter(|earlier| earlier.seq > state.released_seq()).or(Some(from.min(to)));
            match state.newly_lost(from, to) {
                0 => {}
                lost => observe::lose(lost, "spool_full", "the spool is full and when_full is \"drop_oldest\""),
            }
        }
        spent
    }

    /// The free space, if it is below the reserve that snapshots and the stores' journals need.
    fn short_of_disk(&self) -> Option<u64> {
        let space = disk::space(&self.core.dir)?;
        (space.free < (space.total / 10).min(64 << 20)).then_some(space.free)
    }

    pub fn check_room(&mut self) {
        /// A spool that fills and drains at once is only pacing its sources.
        const WORTH_TELLING: Duration = Duration::from_secs(2);
        let short_of_disk = self.short_of_disk();
        let mut state = self.core.state.lock();
        let (max_size, dir) = (state.limits.max_size, self.core.dir.display());
        let over = state.size() >= max_size && state.limits.when_full == WhenFull::Pause;
        if !over && short_of_disk.is_none() {
            if state.full_since.take().is_some() {
                drop(state);
                self.core.room.notify_waiters();
                self.fullness.clear();
            }
            return;
        }
        if state.full_since.get_or_insert_with(Instant::now).elapsed() >= WORTH_TELLING {
            self.fullness.raise(match short_of_disk {
                Some(_) => format!("the disk under {dir} is nearly full, so sources are paused; free some space"),
                None => format!(
                    "{dir} is at its limit of {}, so what feeds it is paused until it drains",
                    ByteSize(max_size)
                ),
            });
        }
    }
}
