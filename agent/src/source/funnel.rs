//! Brings what many tasks read to one intake, on a thread of its own, so that small reads share
//! a frame and a slow plugin holds up no network thread.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Intake;
use crate::event::Batch;
use crate::spool::{Cursor, Synced};
use crate::task::Crew;

const QUEUE_LIMIT: usize = 1 << 20;
/// A trickle becomes a frame at most this often.
const PACE: Duration = Duration::from_millis(10);

struct Load {
    batches: Vec<Batch>,
    cursors: Vec<Cursor>,
    synced: Option<oneshot::Sender<()>>,
    size: usize,
    _place: Option<OwnedSemaphorePermit>,
}

#[derive(Clone)]
pub struct Funnel {
    pub intake: Intake,
    pub crew: Crew,
    queue: mpsc::UnboundedSender<Load>,
    places: Arc<Semaphore>,
}

impl Funnel {
    /// The thread ends once every clone is dropped and all that they sent is committed.
    pub fn new(intake: Intake, crew: &Crew) -> Funnel {
        let (queue, loads) = mpsc::unbounded_channel();
        crew.spawn_thread("intake", drain(loads, intake.clone(), crew.clone()));
        Funnel { intake, crew: crew.clone(), queue, places: Arc::new(Semaphore::new(QUEUE_LIMIT)) }
    }

    /// Waits for room, in turn with the others. When the source is stopping it waits for nothing,
    /// since what was read must not be dropped.
    pub async fn send(&self, batches: Vec<Batch>, cursors: Vec<Cursor>) {
        self.enqueue(batches, cursors, None).await;
    }

    /// Like [`Funnel::send`], for a client that waits to hear that its events are safe.
    pub async fn send_for_reply(&self, batches: Vec<Batch>) -> Synced {
        let (done, synced) = oneshot::channel();
        self.enqueue(batches, Vec::new(), Some(done)).await;
        synced
    }

    async fn enqueue(&self, batches: Vec<Batch>, cursors: Vec<Cursor>, synced: Option<oneshot::Sender<()>>) {
        let size = batches.iter().map(Batch::size).sum::<usize>();
        if cursors.is_empty() && synced.is_none() && batches.iter().all(Batch::is_empty) {
            return;
        }
        let weight = (size + 256).min(QUEUE_LIMIT) as u32;
        let place = self.crew.unless_stopping(self.places.clone().acquire_many_owned(weight)).await;
        let _ = self.queue.send(Load { batches, cursors, synced, size, _place: place.and_then(Result::ok) });
    }
}

async fn drain(mut loads: mpsc::UnboundedReceiver<Load>, intake: Intake, crew: Crew) {
    let mut last = Instant::now() - PACE;
    while let Some(first) = loads.recv().await {
        crew.unless_stopping(intake.ready()).await;
        let (limit, mut size, mut taken) = (intake.read_size(), first.size, vec![first]);
        let mut take = |taken: &mut Vec<Load>| {
            while size < limit
                && let Ok(load) = loads.try_recv()
            {
                size += load.size;
                taken.push(load);
            }
            size
        };
        if take(&mut taken) < limit / 32 && taken.iter().all(|load| load.synced.is_none()) && last.elapsed() < PACE {
            sleep_until(last + PACE).await;
            take(&mut taken);
        }
        last = Instant::now();
        let (mut batches, mut cursors, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
        for load in taken {
            batches.extend(load.batches);
            cursors.extend(load.cursors);
            waiting.extend(load.synced);
        }
        let synced = intake.submit(batches, cursors, !waiting.is_empty());
        if !waiting.is_empty() {
            tokio::spawn(async move {
                if synced.await.is_ok() {
                    waiting.into_iter().for_each(|done| _ = done.send(()));
                }
            });
        }
    }
}
