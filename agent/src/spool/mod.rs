//! The only queue: an append-only log of commits, in segment files.
//!
//! - A commit holds frames and the source cursors that they advance, so after a crash a source
//!   resumes exactly where the surviving frames end.
//! - At most one commit is unsynced. Readers and acknowledgements see a commit only once it is
//!   synced, and a torn last commit is dropped whole.
//! - A segment goes once every reader has released it and a snapshot holds its cursors.
//! - Damage costs the damaged frames, counted, and never the rest.

mod reader;
mod recovery;
mod segment;
mod settings;
mod tap;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::event::{Frame, Nanos};
pub use reader::{Hold, Reader};
pub use settings::{Limits, Settings, WhenFull};
pub use tap::Tap;

/// Sources wait while this much is queued for the next commit.
const QUEUE_LIMIT: usize = 2 << 20;
const RECENT_LIMIT: usize = 4 << 20;

/// A place between frames, as counts of all that came before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    pub events: u64,
}

impl Position {
    fn after(self, events: u64) -> Position {
        Position { seq: self.seq + 1, events: self.events + events }
    }
}

/// Fixed at the commit. The epoch is drawn at each start, so a clone or a restored backup of
/// the data directory never gives a new frame an old id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameId {
    pub epoch: u64,
    pub seq: u64,
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub epoch: u64,
    pub at: Position,
    pub committed: Nanos,
    pub frame: Frame,
}

impl Stored {
    pub fn id(&self) -> FrameId {
        FrameId { epoch: self.epoch, seq: self.at.seq }
    }

    pub fn end(&self) -> Position {
        self.at.after(self.frame.events())
    }
}

/// A change to what a source remembers. Keys start with the kind of source, as in `tail/`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor {
    key: Bytes,
    value: Option<Bytes>,
}

impl Cursor {
    pub fn set(key: impl Into<Bytes>, value: &impl Serialize) -> Cursor {
        let value = postcard::to_stdvec(value).expect("plain data serializes");
        Cursor { key: key.into(), value: Some(value.into_boxed_slice().into()) }
    }

    pub fn forget(key: impl Into<Bytes>) -> Cursor {
        Cursor { key: key.into(), value: None }
    }

    pub(crate) fn apply(self, cursors: &mut BTreeMap<Bytes, Bytes>) {
        match self.value {
            Some(value) => cursors.insert(self.key, value),
            None => cursors.remove(&self.key),
        };
    }
}

/// Frames and cursors that reach the disk together or not at all.
#[derive(Default)]
pub struct Entry {
    pub frames: Vec<Frame>,
    pub cursors: Vec<Cursor>,
    /// A client waits for the sync, so it does not wait for company.
    pub urgent: bool,
}

/// Resolves once an entry, and every entry before it, is on disk; fails if the spool closed first.
pub type Synced = oneshot::Receiver<()>;

/// Is shown each frame as it is committed. It must be quick, and must not call the spool.
pub trait Observer: Send + Sync {
    fn committed(&self, stored: &Stored);
}

#[derive(Clone, Copy)]
struct Segment {
    first_seq: u64,
    size: u64,
}

#[derive(Default)]
struct State {
    limits: Limits,
    queue: Vec<(Entry, oneshot::Sender<()>)>,
    queued_bytes: usize,
    /// The end of what is synced.
    head: Position,
    /// Segments before this were deleted on purpose.
    floor_seq: u64,
    /// Where the count of dropped frames began. Those before it were on their way to a store,
    /// and are lost too if a reader has to start among them again.
    dropped_from: Option<Position>,
    /// The segment in which the last snapshot was taken.
    covered_seq: u64,
    segments: VecDeque<Segment>,
    /// The newest frames, for readers that keep up.
    recent: VecDeque<Stored>,
    recent_bytes: usize,
    readers: BTreeMap<u64, reader::Progress>,
    /// The writer wants to hear when a reader moves.
    awaiting_readers: bool,
    /// Losses before this are counted already, by whichever reader met them first.
    counted: Position,
    cursors: BTreeMap<Bytes, Bytes>,
    observers: Vec<Weak<dyn Observer>>,
    /// The segment being written should be ended, so that it can go too.
    seal: bool,
    full_since: Option<Instant>,
    writing_since: Option<Instant>,
    /// Something other than the queue needs the writer.
    poked: bool,
    closing: bool,
}

struct Core {
    dir: PathBuf,
    epoch: u64,
    state: Mutex<State>,
    work: Notify,
    committed: Notify,
    room: Notify,
    writer: Mutex<Option<std::thread::JoinHandle<()>>>,
}

#[derive(Clone)]
pub struct Spool(Arc<Core>);

impl Spool {
    /// Recovers what `dir` holds. `name` is how messages call this spool.
    pub fn open(name: &str, dir: &Path, limits: Limits) -> Result<Spool> {
        crate::disk::make_private_dir(dir)?;
        let lock = crate::disk::lock_dir(dir)?;
        let state = recovery::recover(dir).with_context(|| format!("cannot open {}", dir.display()))?;
        let core = Arc::new(Core {
            dir: dir.to_owned(),
            epoch: crate::process::random(),
            state: Mutex::new(State { limits, ..state }),
            work: Notify::new(),
            committed: Notify::new(),
            room: Notify::new(),
            writer: Mutex::new(None),
        });
        let mut writer = writer::Writer::new(name, core.clone());
        writer.check_room();
        *core.writer.lock() = crate::task::detach("spool", async move { (writer.run().await, drop(lock)).0 });
        Ok(Spool(core))
    }

    pub fn epoch(&self) -> u64 {
        self.0.epoch
    }

    pub fn head(&self) -> Position {
        self.0.state.lock().head
    }

    /// Bytes on disk, and the most there may be.
    pub fn usage(&self) -> (u64, u64) {
        let state = self.0.state.lock();
        (state.size(), state.limits.max_size)
    }

    pub fn set_limits(&self, limits: Limits) {
        let mut state = self.0.state.lock();
        (state.limits, state.poked) = (limits, true);
        self.0.work.notify_one();
    }

    /// The synced cursors whose keys start with `prefix`.
    pub fn cursors<T: DeserializeOwned>(&self, prefix: &[u8]) -> Vec<(Bytes, T)> {
        let state = self.0.state.lock();
        let from = state.cursors.range(Bytes::copy_from_slice(prefix)..);
        from.take_while(|(key, _)| key.starts_with(prefix))
            .filter_map(|(key, value)| Some((key.clone(), postcard::from_bytes(value).ok()?)))
            .collect()
    }

    pub fn cursor<T: DeserializeOwned>(&self, key: &[u8]) -> Option<T> {
        postcard::from_bytes(self.0.state.lock().cursors.get(key)?).ok()
    }

    /// Queues an entry behind all earlier ones. It never waits or refuses, so that a source can
    /// always hand over what it has read: sources wait for [`Spool::room`] before they read.
    pub fn append(&self, entry: Entry) -> Synced {
        let (done, synced) = oneshot::channel();
        let mut state = self.0.state.lock();
        let frames = entry.frames.iter().map(|frame| frame.bytes().len());
        let cursors = entry.cursors.iter().flat_map(|cursor| &cursor.value).map(Bytes::len);
        state.queued_bytes += frames.chain(cursors).sum::<usize>();
        let wake = state.queue.is_empty() || entry.urgent || state.queued_bytes >= writer::WORTH_A_SYNC;
        state.queue.push((entry, done));
        drop(state);
        if wake {
            self.0.work.notify_one();
        }
        synced
    }

    /// Resolves once all that was appended before is on disk.
    pub fn flush(&self) -> Synced {
        self.append(Entry { urgent: true, ..Entry::default() })
    }

    pub async fn room(&self) {
        self.wait_until(|state| state.full_since.is_none() && state.queued_bytes < QUEUE_LIMIT).await;
    }

    /// Like [`Spool::room`], for callers that bound their own memory.
    pub async fn disk_room(&self) {
        self.wait_until(|state| state.full_since.is_none()).await;
    }

    async fn wait_until(&self, ready: impl Fn(&State) -> bool) {
        loop {
            let changed = self.0.room.notified();
            if ready(&self.0.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// How long the spool has been full, or unable to write.
    pub fn full_for(&self) -> Option<Duration> {
        self.0.state.lock().full_since.map(|since| since.elapsed())
    }

    /// How long the commit under way has taken so far.
    pub fn writing_for(&self) -> Duration {
        self.0.state.lock().writing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Reads from `from`, or from the nearest place that exists, and keeps what is not released.
    pub fn reader(&self, from: Position) -> Reader {
        Reader::new(self.0.clone(), from)
    }

    /// Shows `observer` every frame from the returned position on, for as long as it lives.
    pub fn observe(&self, observer: Weak<dyn Observer>) -> Position {
        let mut state = self.0.state.lock();
        state.observers.retain(|observer| observer.strong_count() > 0);
        state.observers.push(observer);
        state.head
    }

    /// Frees all that is released now, and not only once its segment is full.
    pub fn compact(&self) -> Synced {
        self.0.state.lock().seal = true;
        self.flush()
    }

    /// Commits what is queued and waits for the writer to end.
    pub fn close(&self) {
        self.0.state.lock().closing = true;
        self.0.work.notify_one();
        if let Some(writer) = self.0.writer.lock().take() {
            writer.join().expect("the spool's writer does not panic");
        }
    }
}

impl State {
    fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// The sequence number after the last frame of the segment at `index`.
    fn segment_end(&self, index: usize) -> u64 {
        self.segments.get(index + 1).map_or(self.head.seq, |next| next.first_seq)
    }

    /// With no reader, as between two configurations, nothing is released.
    fn released_seq(&self) -> u64 {
        self.readers.values().map(|reader| reader.released_seq).min().unwrap_or(self.floor_seq)
    }

    /// Someone waits for the next commit.
    fn is_pressed(&self) -> bool {
        self.closing || self.queue.iter().any(|(entry, _)| entry.urgent)
    }

    fn readers_keep_up(&self) -> bool {
        let in_memory = self.recent.front().map_or(self.head, |oldest| oldest.at);
        self.readers.values().all(|reader| reader.next >= in_memory)
    }

    /// Whether committing the queue now would send a reader to the disk, or leave one there.
    fn outruns_readers(&self) -> bool {
        !self.readers_keep_up() || (self.recent_bytes > 0 && self.recent_bytes + self.queued_bytes > RECENT_LIMIT)
    }

    fn read_seq(&self) -> u64 {
        self.readers.values().map(|reader| reader.next.seq).min().unwrap_or(u64::MAX)
    }

    fn trim_recent(&mut self) {
        let read = self.read_seq();
        while let Some(oldest) = self.recent.front()
            && (oldest.at.seq < read || self.recent_bytes > RECENT_LIMIT)
        {
            self.recent_bytes -= oldest.frame.bytes().len();
            self.recent.pop_front();
        }
    }

    /// How many of the events from `from` to `to` have not been counted as lost before.
    fn newly_lost(&mut self, from: Position, to: Position) -> u64 {
        let lost = to.events.saturating_sub(from.events.max(self.counted.events));
        self.counted = self.counted.max(to);
        lost
    }
}
