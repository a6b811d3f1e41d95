//! The store's thread: when to gather, write, try again and tidy up.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout_at};

use super::executor::{Executor, Job};
use super::ledger::{Change, Current, Intent};
use super::retention;
use super::round::Round;
use super::settings::Compression;
use crate::dead_letters;
use crate::event::{Nanos, SECOND, now};
use crate::observe::{self, metrics};
use crate::spool::Spool;
use crate::store::mailbox::{Delivery, Mailbox};
use crate::task::{Backoff, Crew};

const DEFAULT_IDLE: Nanos = 3600 * SECOND;
/// Unfinished files cost memory. Past this many, the least recently written are finished early.
const MAX_UNFINISHED: usize = 200_000;
const MAX_FINISHED_AT_ONCE: usize = 20_000;
/// How long recovery waits for the next parcel of the interrupted round.
const REDELIVERY: Duration = Duration::from_secs(5);

pub struct Writer {
    pub executor: Executor,
    pub mailbox: Mailbox,
    pub dead: Spool,
    pub crew: Crew,
    pub max_backoff: Duration,
    /// Parcels that came during recovery and wait for their turn.
    pub held: VecDeque<Delivery>,
    /// How many parcels came that were written already.
    pub skipped: u64,
}

impl Writer {
    pub async fn run(mut self) {
        let _closing = self.executor.staging.as_ref().map(|staging| staging.closed.clone().drop_guard());
        if self.recover().await.is_some() && self.change_layout().await.is_some() && self.open_staging().await.is_some()
        {
            self.mailbox.condition.up();
            self.serve().await;
            // A working name would otherwise stay for as long as the agent is stopped.
            if self.executor.settings.has_working_name() {
                self.finish_all().await;
            }
        }
    }

    async fn change_layout(&mut self) -> Option<()> {
        if self.executor.new_layout.is_some() {
            self.finish_all().await?;
            self.executor.take_new_layout();
        }
        Some(())
    }

    /// What a crash left unfinished goes out first.
    async fn open_staging(&mut self) -> Option<()> {
        let Some(staging) = self.executor.staging.clone() else { return Some(()) };
        self.finish_all().await?;
        self.persist(&mut Job::default(), |executor, _| executor.ledger.sync()).await?;
        staging.opened.cancel();
        self.crew.unless_stopping(staging.room()).await?;
        self.persist(&mut Job::default(), |_, _| staging.check()).await?;
        Some(())
    }

    async fn make_room(&mut self) -> Option<()> {
        let Some(staging) = self.executor.staging.clone() else { return Some(()) };
        if staging.is_overfull() || self.executor.check_space().is_err() {
            self.finish_all().await?;
        }
        self.crew.unless_stopping(staging.room()).await
    }

    async fn finish_all(&mut self) -> Option<()> {
        while !self.executor.ledger.files.is_empty() && self.executor.ledger.intent.is_none() {
            self.finish(Nanos::MAX).await?;
        }
        Some(())
    }

    /// Like all that follows, it returns `None` when the store is told to stop.
    async fn serve(&mut self) -> Option<()> {
        let (crew, mut tidy_at) = (self.crew.clone(), Some(now()));
        loop {
            let wait =
                tidy_at.map(|due| Instant::now() + Duration::from_nanos((due - now()).clamp(0, 60 * SECOND) as u64));
            if let Some(first) = crew.unless_stopping(self.next(wait)).await? {
                self.make_room().await?;
                let round = self.gather(first).await;
                let keys = Vec::from_iter(round.piles.keys().cloned());
                self.store(round).await?;
                let Executor { ledger, settings, .. } = &self.executor;
                let dues = keys.iter().filter_map(|key| ledger.files.get(key)).map(|file| self.due(file));
                let retention = settings.has_retention().then(|| now() + SECOND);
                let overfull = (ledger.files.len() > MAX_UNFINISHED).then(now);
                tidy_at = dues.chain(retention).chain(overfull).chain(tidy_at).min();
            }
            if tidy_at.is_some_and(|due| due <= now()) {
                tidy_at = self.tidy().await?;
            }
        }
    }

    /// The next parcel that is not written yet, or `None` at the deadline.
    async fn next(&mut self, deadline: Option<Instant>) -> Option<Delivery> {
        loop {
            let delivery = match (self.held.pop_front().or_else(|| self.mailbox.deliveries.try_recv().ok()), deadline) {
                (Some(delivery), _) => delivery,
                (None, Some(deadline)) if deadline <= Instant::now() => return None,
                (None, Some(deadline)) => timeout_at(deadline, self.mailbox.next()).await.ok()?,
                (None, None) => self.mailbox.next().await,
            };
            if self.executor.ledger.has_written(&delivery.parcel.mark()) {
                metrics::REPEATS_DROPPED.with(&[]).add(delivery.parcel.frame.events());
                self.skipped += 1;
                let _ = delivery.done.send(());
            } else if !delivery.done.is_closed() {
                return Some(delivery);
            }
        }
    }

    /// Takes what is there. It waits for more only where a larger round is much cheaper: each
    /// file costs system calls, and each compressed write starts its dictionary anew.
    async fn gather(&mut self, first: Delivery) -> Round {
        let (began, mut round, mut next) = (Instant::now(), Round::default(), Some(first));
        let least = if self.executor.settings.compression == Compression::None {
            Duration::ZERO
        } else {
            Duration::from_millis(250)
        };
        while let Some(delivery) = next {
            self.executor.sorter.add(delivery, &mut round);
            let linger = (Duration::from_micros(200) * round.piles.len().saturating_sub(1) as u32)
                .clamp(least, Duration::from_millis(500));
            next = if round.is_full() { None } else { self.next(Some(began + linger)).await };
        }
        round
    }

    async fn store(&mut self, mut round: Round) -> Option<()> {
        if !round.refused.is_empty() {
            let reason = "the file's format cannot hold it: Thrift takes no empty event and none larger than a chunk, and a batch may grow to 256 MiB";
            self.crew
                .unless_stopping(dead_letters::refuse(&self.dead, std::mem::take(&mut round.refused), reason))
                .await?;
        }
        let mut job = Job { round, ..Job::default() };
        if self.persist(&mut job, Executor::plan).await? {
            self.complete(job).await?;
        }
        Some(())
    }

    async fn complete(&mut self, mut job: Job) -> Option<()> {
        if !self.persist(&mut job, Executor::carry_out).await? {
            self.executor.give_back(&job.tasks);
            self.executor.ledger.note(vec![Change::Abandoned]);
            return Some(());
        }
        // Names first, so that whoever learns of the delivery finds the files under them.
        self.persist(&mut Job::default(), |executor, _| executor.publish()).await?;
        self.mailbox.condition.up();
        let withdrawn = job.round.waiting.into_iter().filter_map(|(done, events)| done.send(()).err().map(|()| events));
        metrics::MAYBE_REPEATED.with(&[]).add(withdrawn.sum());
        Some(())
    }

    /// Tries until it works. Returns false if the parcels were withdrawn before any was written.
    async fn persist(
        &mut self,
        job: &mut Job,
        mut attempt: impl FnMut(&mut Executor, &mut Job) -> Result<()>,
    ) -> Option<bool> {
        let mut backoff = Backoff::new(self.max_backoff);
        while let Err(error) = attempt(&mut self.executor, job) {
            self.mailbox.condition.down(error);
            let Executor { settings, ledger, .. } = &mut self.executor;
            retention::enforce(settings, ledger, now());
            self.crew.unless_stopping(backoff.wait()).await?;
            let waiting = &job.round.waiting;
            if !job.touched && !waiting.is_empty() && waiting.iter().all(|(done, _)| done.is_closed()) {
                // Only real events can show whether it works again.
                self.crew.unless_stopping(sleep(self.max_backoff)).await?;
                self.mailbox.condition.offer();
                return Some(false);
            }
        }
        Some(true)
    }

    async fn recover(&mut self) -> Option<()> {
        let Some(intent) = self.executor.ledger.intent.clone() else {
            return self.persist(&mut Job::default(), |executor, _| executor.publish()).await.map(drop);
        };
        let mut found = Vec::new();
        self.persist(&mut Job::default(), |executor, _| executor.survey(&intent).map(|survey| found = survey)).await?;
        let whole = found.iter().all(Option::is_some);
        let crew = self.crew.clone();
        let deliveries = if whole { Vec::new() } else { crew.unless_stopping(self.await_again(&intent)).await? };
        let mut round = Round::default();
        let spares = Vec::from_iter(deliveries.iter().map(|delivery| delivery.parcel.clone()));
        deliveries.into_iter().for_each(|delivery| self.executor.sorter.add(delivery, &mut round));
        if let Some(tasks) = self.executor.resume(&intent, &found, &mut round) {
            round.parcels = intent.parcels;
            return self.complete(Job { round, tasks, touched: true }).await;
        }
        observe::warn_rarely(
            "recovery",
            "a write that a crash interrupted cannot be completed, so its events may be stored twice",
        );
        metrics::MAYBE_REPEATED.with(&[]).add(intent.steps.iter().map(|step| step.records.len() as u64).sum());
        self.persist(&mut Job::default(), |executor, _| {
            executor.abandon(intent.clone(), &found).and_then(|()| executor.publish())
        })
        .await?;
        for (parcel, (done, _)) in spares.into_iter().zip(round.waiting).rev() {
            self.held.push_front(Delivery { parcel, done });
        }
        Some(())
    }

    /// The interrupted round's parcels, in its order, as far as they come again.
    async fn await_again(&mut self, intent: &Intent) -> Vec<Delivery> {
        let (mut members, mut others) = (Vec::from_iter(intent.parcels.iter().map(|_| None)), VecDeque::new());
        let (mut deadline, mut skipped) = (Some(Instant::now() + REDELIVERY), self.skipped);
        while members.iter().any(Option::is_none) {
            let Some(Delivery { parcel, done }) = self.next(deadline).await else {
                // Older parcels are coming again, so these follow, however long a sibling holds them up.
                if others.is_empty() && std::mem::replace(&mut skipped, self.skipped) != self.skipped {
                    deadline = None;
                    continue;
                }
                break;
            };
            deadline = deadline.or(Some(Instant::now() + REDELIVERY));
            let mark = parcel.mark();
            match intent.parcels.iter().position(|(member, _)| *member == mark).filter(|at| members[*at].is_none()) {
                Some(at) => {
                    (members[at], deadline) =
                        (Some(Delivery { parcel: parcel.without_lease(), done }), Some(Instant::now() + REDELIVERY))
                }
                None => others.push_back(Delivery { parcel, done }),
            }
        }
        self.held = others;
        members.into_iter().flatten().collect()
    }

    fn due(&self, file: &Current) -> Nanos {
        file.rotates.min(file.written + self.executor.settings.close_idle.map_or(DEFAULT_IDLE, |period| period.nanos()))
    }

    /// Finishes the files that are due by `time`, a bounded number of them.
    async fn finish(&mut self, time: Nanos) -> Option<usize> {
        let due = self.executor.ledger.files.iter().filter(|(_, file)| self.due(file) <= time);
        let keys = Vec::from_iter(due.map(|(key, _)| key.clone()).take(MAX_FINISHED_AT_ONCE));
        let count = keys.len();
        if count > 0 {
            let job = self.executor.plan_finishing(keys);
            self.complete(job).await?;
        }
        Some(count)
    }

    /// Finishes and deletes what is due, and returns when to do so again.
    async fn tidy(&mut self) -> Option<Option<Nanos>> {
        let (files, mut time) = (&self.executor.ledger.files, now());
        if files.len() > MAX_UNFINISHED {
            time = time.max(
                *Vec::from_iter(files.values().map(|file| self.due(file))).select_nth_unstable(MAX_FINISHED_AT_ONCE).1,
            );
        }
        let finished = self.finish(time).await?;
        let Executor { settings, ledger, names, .. } = &mut self.executor;
        let expiry = retention::enforce(settings, ledger, now());
        names.forget_above(if ledger.files.len() < 1000 { 20_000 } else { 4_000_000 });
        if finished > 0 && ledger.files.capacity() > 1000 + 4 * ledger.files.len() {
            ledger.files.shrink_to_fit();
            crate::process::return_memory();
        }
        // Each look at the files costs in proportion to their number.
        let soonest = now() + SECOND / 20 + 1000 * ledger.files.len() as Nanos;
        let next = self.executor.ledger.files.values().map(|file| self.due(file)).chain(expiry).min();
        Some(next.map(|due| due.max(soonest)))
    }
}
