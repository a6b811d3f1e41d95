//! What the stores that talk to other programs share: portions, retries and dead letters.
//!
//! One portion is under way at a time, so a retry never overtakes. Delivery is at least once.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::mailbox::{self, Delivery, Mailbox};
use super::{Prepared, Site};
use crate::dead_letters;
use crate::event::{Batch, Event};
use crate::spool::Spool;
use crate::task::Backoff;

pub trait Courier: Send + 'static {
    /// Finds out what it can about the other side without sending events.
    fn check(&mut self) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Returns how many the other side threw away without saying which. On a failure, `events`
    /// keeps those that are not known to be stored.
    fn send(&mut self, events: &mut Vec<Event>) -> impl Future<Output = Result<u64, Failure>> + Send;
}

pub enum Failure {
    Down(anyhow::Error),
    /// It asks for patience, perhaps for a given time.
    Busy(String, Option<Duration>),
    /// It will never take one or more of these, and does not say which.
    Suspect(String),
    /// It will never take any of these.
    Refused(String),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        Failure::Down(error)
    }
}

/// The most that is sent at once; one event may be larger.
#[derive(Clone, Copy)]
pub struct Portion {
    pub events: usize,
    pub bytes: usize,
}

/// Being busy for longer counts as being down.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn prepare(name: String, courier: impl Courier, portion: Portion, site: &Site) -> Prepared {
    let max_backoff = site.max_backoff;
    Box::new(move |yard| {
        let ((store, mailbox), dead) = (mailbox::open(&name), yard.dead.clone());
        let backoff = Backoff::new(max_backoff);
        yard.crew.spawn_until_stop(Driver { courier, portion, mailbox, dead, backoff }.run(max_backoff));
        Ok(store)
    })
}

struct Driver<C> {
    courier: C,
    portion: Portion,
    mailbox: Mailbox,
    dead: Spool,
    backoff: Backoff,
}

impl<C: Courier> Driver<C> {
    async fn run(mut self, rest: Duration) {
        loop {
            let mut failed = false;
            while let Err(error) = self.courier.check().await {
                self.mailbox.condition.down(error);
                self.backoff.wait().await;
                failed = true;
            }
            if failed {
                self.mailbox.condition.up()
            } else {
                self.mailbox.condition.offer()
            }
            while let load = self.gather().await
                && self.deliver(&load).await
            {
                load.into_iter().for_each(|delivery| _ = delivery.done.send(()));
            }
            // Only real events can show whether it works again.
            sleep(rest).await;
        }
    }

    /// Small parcels travel together.
    async fn gather(&mut self) -> Vec<Delivery> {
        let (mut load, mut size) = (Vec::new(), 0);
        while size < self.portion.bytes / 2 {
            let delivery = match load.is_empty() {
                true => self.mailbox.next().await,
                false if let Ok(delivery) = self.mailbox.deliveries.try_recv() => delivery,
                false => break,
            };
            if !delivery.done.is_closed() {
                size += delivery.parcel.frame.payload_size();
                load.push(delivery);
            }
        }
        load
    }

    /// Returns false if the parcels were withdrawn first.
    async fn deliver(&mut self, load: &[Delivery]) -> bool {
        let batches = Vec::from_iter(load.iter().flat_map(|it| dead_letters::unpack_or_count(&it.parcel.frame)));
        let (mut portions, mut refused, mut worked) = (self.portion.cut(&batches), Vec::new(), Instant::now());
        portions.reverse();
        let diverted = &load[0].parcel.diverted;
        while let Some(mut events) = portions.pop() {
            let wait = match self.courier.send(&mut events).await {
                Ok(lost) => {
                    diverted.add(lost);
                    self.mailbox.condition.up();
                    self.backoff.reset();
                    worked = Instant::now();
                    continue;
                }
                Err(Failure::Suspect(_)) if events.len() > 1 => {
                    portions.extend([events.split_off(events.len() / 2), events]);
                    continue;
                }
                Err(Failure::Suspect(reason) | Failure::Refused(reason)) => {
                    self.mailbox.condition.up();
                    refused.push((reason, copy(&events)));
                    continue;
                }
                Err(Failure::Busy(cause, wait)) => {
                    if worked.elapsed() + wait.unwrap_or_default() >= PATIENCE {
                        self.mailbox.condition.down(cause);
                    }
                    wait
                }
                Err(Failure::Down(error)) => {
                    self.mailbox.condition.down(error);
                    None
                }
            };
            tokio::join!(sleep(wait.unwrap_or_default()), self.backoff.wait());
            if load.iter().all(|delivery| delivery.done.is_closed()) {
                return false;
            }
            portions.push(events);
        }
        for alike in refused.chunk_by(|a, b| a.0 == b.0) {
            let batches = Vec::from_iter(alike.iter().flat_map(|(_, batches)| batches.clone()));
            diverted.add(batches.iter().map(|batch| batch.len() as u64).sum());
            dead_letters::refuse(&self.dead, batches, &alike[0].0).await;
        }
        true
    }
}

impl Portion {
    fn cut<'a>(&self, batches: &'a [Batch]) -> Vec<Vec<Event<'a>>> {
        /// Roughly what a protocol adds to each event.
        const OVERHEAD: usize = 32;
        let (mut portions, mut size) = (Vec::<Vec<Event>>::new(), 0);
        for event in batches.iter().flat_map(Batch::events) {
            let weight = event.size() + event.shared.category.len() + event.shared.headers.len() + OVERHEAD;
            size += weight;
            match portions.last_mut() {
                Some(last) if last.len() < self.events && size <= self.bytes => last.push(event),
                _ => (_, size) = (portions.push(vec![event]), weight),
            }
        }
        portions
    }
}

fn copy(events: &[Event]) -> Vec<Batch> {
    let runs = events.chunk_by(|a, b| std::ptr::eq(a.shared, b.shared));
    runs.map(|run| Batch::of(run[0].shared, run.iter().copied())).collect()
}
