//! A live view of what enters the spool. A viewer that falls behind misses frames, and slows nothing.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Observer, Spool, Stored};
use crate::event::Frame;

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    size: usize,
    missed: u64,
}

pub struct Tap {
    wants: Box<dyn Fn(&Frame) -> bool + Send + Sync>,
    limit: usize,
    queue: Mutex<Queue>,
    arrived: Notify,
}

impl Observer for Tap {
    fn committed(&self, Stored { frame, .. }: &Stored) {
        if frame.is_dead() || !(self.wants)(frame) {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.size >= self.limit {
            queue.missed += frame.events();
            return;
        }
        queue.size += frame.bytes().len();
        queue.frames.push_back(frame.clone());
        self.arrived.notify_one();
    }
}

impl Tap {
    /// It keeps up to `limit` bytes of the frames that it `wants`.
    pub fn open(spool: &Spool, limit: usize, wants: impl Fn(&Frame) -> bool + Send + Sync + 'static) -> Arc<Tap> {
        let tap = Arc::new(Tap { wants: Box::new(wants), limit, queue: Mutex::default(), arrived: Notify::new() });
        spool.observe(Arc::<Tap>::downgrade(&tap));
        tap
    }

    /// Dropping the future loses nothing.
    pub async fn next(&self) -> Frame {
        // A flood must not keep the viewer on a thread that the pipeline needs.
        tokio::task::yield_now().await;
        loop {
            if let mut queue = self.queue.lock()
                && let Some(frame) = queue.frames.pop_front()
            {
                queue.size -= frame.bytes().len();
                return frame;
            }
            self.arrived.notified().await;
        }
    }

    /// How many events went by unseen since this was last asked.
    pub fn take_missed(&self) -> u64 {
        std::mem::take(&mut self.queue.lock().missed)
    }
}
