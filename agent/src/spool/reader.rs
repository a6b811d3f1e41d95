//! Reads frames in order: from memory while it keeps up, from disk when it is behind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::segment::{self, Scanner};
use super::{Core, Position, Segment, Stored};
use crate::observe::{self, Problem};

#[derive(Clone, Copy)]
pub struct Progress {
    pub next: Position,
    pub released_seq: u64,
}

/// Keeps a reader's unreleased frames on disk, for as long as it lives.
pub struct Hold {
    core: Arc<Core>,
    id: u64,
}

impl Hold {
    /// Lets everything before `position` go.
    pub fn release(&self, position: Position) {
        let mut state = self.core.state.lock();
        state.readers.get_mut(&self.id).expect("listed while held").released_seq = position.seq;
        let frees_a_segment = state.segments.len() > 1 || state.full_since.is_some();
        if frees_a_segment && state.segment_end(0) <= state.released_seq() {
            state.poked = true;
            self.core.work.notify_one();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.core.state.lock().readers.remove(&self.id);
    }
}

pub struct Reader {
    hold: Arc<Hold>,
    next: Position,
    loaded: VecDeque<Stored>,
    scanner: Option<Scanner>,
    /// The segment from which nothing more could be read, if the next frame should be in it.
    suspect: Option<u64>,
}

enum Place {
    Memory(Stored),
    Disk { segment: Segment, end_seq: u64 },
    Nowhere { until_seq: u64 },
    Future,
}

impl Reader {
    pub(super) fn new(core: Arc<Core>, from: Position) -> Reader {
        let id = fastrand::u64(..);
        let mut state = core.state.lock();
        let next = from.min(state.head);
        if let Some(counted) = state.dropped_from.take_if(|counted| next < *counted) {
            observe::lose(
                counted.events - next.events,
                "spool_full",
                "they were dropped from the spool, and no store had confirmed them",
            );
        }
        state.readers.insert(id, Progress { next, released_seq: next.seq });
        drop(state);
        Reader { hold: Arc::new(Hold { core, id }), next, loaded: VecDeque::new(), scanner: None, suspect: None }
    }

    pub fn hold(&self) -> Arc<Hold> {
        self.hold.clone()
    }

    pub fn position(&self) -> Position {
        self.next
    }

    /// Waits for the next frame. `None` means that the position moved over frames that are gone.
    pub async fn next(&mut self) -> Option<Stored> {
        let core = self.hold.core.clone();
        let (mut seq, mut problem) = (self.next.seq, None);
        loop {
            if let Some(stored) = self.loaded.pop_front() {
                return Some(self.reach(stored));
            }
            let committed = core.committed.notified();
            match self.locate(seq) {
                Place::Memory(stored) => return Some(self.reach(stored)),
                Place::Nowhere { until_seq } => seq = until_seq,
                Place::Future if seq > self.next.seq => {
                    let head = core.state.lock().head;
                    if head.seq == seq {
                        self.move_to(head, head);
                        return None;
                    }
                }
                Place::Future => committed.await,
                Place::Disk { segment, end_seq } => match self.load(segment, seq, end_seq).await {
                    Ok(()) if self.loaded.is_empty() => (seq, self.suspect) = (end_seq, Some(segment.first_seq)),
                    Ok(()) => {}
                    // Not damage: the same read may work later.
                    Err(error) => {
                        let path = segment::path(&core.dir, segment.first_seq);
                        let problem = problem.get_or_insert_with(|| Problem::new("spool"));
                        problem.raise(format_args!("cannot read {}: {error:#}", path.display()));
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                },
            }
        }
    }

    fn locate(&mut self, seq: u64) -> Place {
        let state = self.hold.core.state.lock();
        if seq >= state.head.seq {
            // An open file would keep a deleted segment's space.
            self.scanner.take_if(|scanner| Some(scanner.first_seq) != state.segments.back().map(|last| last.first_seq));
            return Place::Future;
        }
        if let Some(index) = state.recent.front().and_then(|oldest| seq.checked_sub(oldest.at.seq)) {
            self.scanner.take_if(|scanner| scanner.first_seq < state.floor_seq);
            return Place::Memory(state.recent[index as usize].clone());
        }
        match state.segments.partition_point(|segment| segment.first_seq <= seq).checked_sub(1) {
            Some(index) => Place::Disk { segment: state.segments[index], end_seq: state.segment_end(index) },
            None => {
                Place::Nowhere { until_seq: state.segments.front().map_or(state.head.seq, |first| first.first_seq) }
            }
        }
    }

    async fn load(&mut self, segment: Segment, from_seq: u64, end_seq: u64) -> Result<()> {
        const READ_AHEAD: usize = 256 << 10;
        let open = self.scanner.take().filter(|scanner| scanner.first_seq == segment.first_seq);
        let core = self.hold.core.clone();
        let load = move || {
            let opened = open.map_or_else(|| Scanner::open(&core.dir, segment.first_seq), Ok);
            let Some(mut scanner) = crate::disk::existing(opened)? else { return Ok((None, VecDeque::new())) };
            let end = segment.size.min(scanner.file.metadata()?.len());
            let (mut frames, mut size) = (VecDeque::new(), 0);
            while size < READ_AHEAD
                && let Some(found) = scanner.next(end)?
                && found.0.end().seq <= end_seq
            {
                for stored in scanner.frames(&found, from_seq, end)? {
                    size += stored.frame.bytes().len();
                    frames.push_back(stored);
                }
            }
            anyhow::Ok((Some(scanner), frames))
        };
        (self.scanner, self.loaded) = crate::task::blocking(load).await?;
        Ok(())
    }

    fn reach(&mut self, stored: Stored) -> Stored {
        self.move_to(stored.at, stored.end());
        stored
    }

    /// Counts what is missing before `found`, and goes on from `next`.
    fn move_to(&mut self, found: Position, next: Position) {
        let core = &self.hold.core;
        let mut state = core.state.lock();
        // Frames below the floor were delivered, or counted when they were dropped.
        let missing = found.seq > self.next.seq.max(state.floor_seq);
        let lost = if missing { state.newly_lost(self.next, found) } else { 0 };
        self.next = next;
        state.readers.get_mut(&self.hold.id).expect("listed while held").next = next;
        state.trim_recent();
        if state.awaiting_readers && !state.outruns_readers() {
            core.work.notify_one();
        }
        drop(state);
        let suspect = self.suspect.take().or(self.scanner.as_ref().map(|scanner| scanner.first_seq));
        if lost > 0 {
            observe::metrics::DAMAGE.with(&[]).add(1);
            observe::lose(lost, "spool_damage", format_args!("part of {} is damaged or missing", core.dir.display()));
            suspect.inspect(|first_seq| segment::set_aside(&core.dir, *first_seq));
        }
    }
}
