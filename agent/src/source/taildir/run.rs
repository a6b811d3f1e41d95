//! The source's thread: when to scan, when to read, and what to tell the operator.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::{sleep, sleep_until};

use super::listing::{Listing, may_pass};
use super::past::{self, Past};
use super::tailer::{Harvest, Rules, Tailer};
use super::trail::Trail;
use super::{flume, report, stream};
use crate::event::{SECOND, now};
use crate::observe::Problem;
use crate::source::files::{Problems, Watch, unreadable};
use crate::source::{Post, Progress};
use crate::spool::Cursor;

/// After a read that found little, the next waits this long, so a trickle is read in sips.
const PACE: Duration = Duration::from_millis(80);
const POLL: Duration = Duration::from_secs(1);

struct Runner {
    tailer: Tailer,
    post: Post,
    subject: String,
    problems: Problems,
    /// Read errors, until their files change.
    faults: HashMap<PathBuf, String>,
    /// Those, and the paths that the last scan could not read.
    errors: HashMap<PathBuf, String>,
    claim: report::Claim,
    told_of_archive: bool,
    /// Something may pass unannounced, so the next scan is not left to the routine.
    wants_retry: bool,
}

pub fn start(rules: Rules, import: Option<PathBuf>, poll: Option<Duration>, post: Post) {
    let (name, spool) = (post.intake.name(), post.intake.spool());
    let (past, mut updates) = Past::recall(name, spool, &post.sources);
    let mut tailer = Tailer::new(name, rules, past.is_first_start());
    tailer.past = past;
    updates.extend(tailer.restore(spool.cursors(stream::PREFIX.as_bytes()), &post.sources, Instant::now()));
    post.crew.clone().spawn_thread("taildir", run(tailer, updates, import, poll, post));
}

async fn run(tailer: Tailer, updates: Vec<Cursor>, import: Option<PathBuf>, poll: Option<Duration>, post: Post) {
    post.sources.all_started.cancelled().await;
    let name = tailer.owner.clone();
    post.intake.submit(Vec::new(), updates, false);
    let (crew, once) = (post.crew.clone(), post.once.clone());
    let mut runner = Runner {
        tailer,
        post,
        subject: format!("source {name}"),
        problems: Problems::new(format!("source {name}")),
        faults: HashMap::new(),
        errors: HashMap::new(),
        claim: report::Claim(name),
        told_of_archive: false,
        wants_retry: false,
    };
    let work = async {
        if let Some(path) = import.filter(|_| runner.tailer.first_start) {
            let problem = Problem::new(&runner.subject);
            while let Err(error) = flume::import(&mut runner.tailer, &path, Instant::now()) {
                problem.raise(format_args!(
                    "cannot import {}: {error:#}; nothing is read until it can, or `import_positions` is removed",
                    path.display()
                ));
                if let Some(progress) = &once {
                    return progress.fail();
                }
                runner.tailer.streams.clear();
                sleep(POLL).await;
            }
        }
        match &once {
            Some(progress) => runner.read_once(progress).await,
            None => runner.follow(poll).await,
        }
    };
    crew.unless_stopping(work).await;
}

impl Runner {
    fn harvest(&self) -> Harvest {
        let intake = &self.post.intake;
        Harvest {
            shared: intake.shared(),
            budget: intake.read_size(),
            to_the_end: self.post.once.is_some(),
            ..Harvest::default()
        }
    }

    fn commit(&mut self, harvest: Harvest) {
        for (path, error) in harvest.faults {
            let cause = unreadable(&path, &error);
            self.wants_retry |= may_pass(&error);
            self.problems.raise(path.to_path_buf(), &cause);
            self.faults.insert(path.to_path_buf(), cause);
        }
        if !harvest.cursors.is_empty() {
            self.post.intake.submit(harvest.batches, harvest.cursors, false);
        }
    }

    fn scan(&mut self) -> Listing {
        let (mut harvest, _busy) = (self.harvest(), crate::observe::busy("looking for files"));
        let is_changed = self.tailer.past.is_changed;
        let mut listing = self.tailer.scan(&mut harvest, Instant::now());
        if let Some(time) = self.tailer.last_scan.filter(|_| !self.tailer.needs_scan) {
            self.tailer.first_start = false;
            if is_changed || !harvest.cursors.is_empty() {
                harvest.cursors.push(past::watched(&self.tailer.owner, &self.tailer.rules.globs, time));
            }
        }
        if let Some(path) =
            listing.skipped_archive.take().filter(|_| !std::mem::replace(&mut self.told_of_archive, true))
        {
            tracing::warn!(
                "{}: {} and others like it are not read; rotate with gzip, zstd, xz or bzip2",
                self.subject,
                path.display()
            );
        }
        self.commit(harvest);
        if !self.faults.is_empty() {
            let stuck =
                |trail: &&Trail| trail.progress.unread || trail.descriptor().is_some_and(|open| open.fault().is_some());
            let stuck = foldhash::HashSet::from_iter(self.tailer.trails().filter(stuck).map(|trail| &*trail.location));
            self.faults.retain(|path, _| stuck.contains(path.as_path()));
        }
        let idle = listing
            .idle_globs
            .iter()
            .map(|(glob, cause)| (PathBuf::from(glob), format!("{glob} matches no file yet: {cause}")));
        let mut current = HashMap::<_, _>::from_iter(idle.filter(|_| listing.errors.is_empty()));
        self.errors = listing.errors.clone().into_iter().chain(self.faults.clone()).collect();
        current.extend(self.errors.clone());
        current.extend(self.claim.renew(&self.tailer).map(|complaint| (PathBuf::from("\0shared"), complaint)));
        self.problems.replace(current);
        listing.matched = Vec::new();
        self.wants_retry |= listing.worth_retrying;
        listing
    }

    /// Returns how many bytes it read.
    fn read(&mut self) -> usize {
        let (mut harvest, _busy) = (self.harvest(), crate::observe::busy("reading files"));
        self.tailer.read(&mut harvest, Instant::now());
        let bytes_read = harvest.bytes_read;
        self.commit(harvest);
        bytes_read
    }

    fn answer(&self, reply: tokio::sync::oneshot::Sender<Vec<report::FileState>>) {
        let _ = reply.send(report::files(&self.tailer, &self.errors, self.post.intake.pause()));
    }

    async fn read_once(&mut self, progress: &Progress) {
        let mut unreadable = self.scan().errors.len();
        let total = self.tailer.trails().map(Trail::lag).sum::<u64>();
        progress.total_bytes.fetch_add(total, Relaxed);
        // A writer that never rests must not keep the run alive.
        let ends = foldhash::HashMap::from_iter(
            self.tailer
                .trails()
                .filter(|trail| !trail.found().is_packed())
                .map(|trail| (trail.id, trail.progress.stamp.size)),
        );
        self.tailer.stop_at = ends;
        while self.tailer.has_work() || self.tailer.needs_scan {
            if self.tailer.needs_scan {
                sleep(PACE).await;
                unreadable = self.scan().errors.len();
            }
            self.post.intake.ready().await;
            progress.read_bytes.fetch_add(self.read() as u64, Relaxed);
        }
        progress.failures.fetch_add((unreadable + self.faults.len()) as u64, Relaxed);
    }

    async fn follow(&mut self, poll: Option<Duration>) {
        let (mut watch, intake) = (Watch::new(&self.subject), self.post.intake.clone());
        let (mut may_scan, mut must_scan, mut may_read) = (Instant::now(), Instant::now(), Instant::now());
        loop {
            let news = watch.take();
            self.tailer.needs_scan |= news.rearranged;
            news.written.iter().for_each(|path| self.tailer.wake(path));
            let began = Instant::now();
            if began >= if self.tailer.needs_scan { may_scan } else { must_scan } {
                let listing = self.scan();
                self.tailer.needs_scan |= watch.follow(listing.watched);
                let polling = poll.or(watch.is_deaf().then_some(POLL));
                if polling.is_some() {
                    // Cached attributes may hide what a read would find.
                    self.tailer.wake_open();
                }
                // Scans take a bounded share of the time, however many files there are.
                let (ended, cost) = (Instant::now(), began.elapsed());
                let routine = (cost * 5000).clamp(Duration::from_secs(10), Duration::from_secs(120));
                may_scan = ended + (cost * 4).max(Duration::from_millis(2));
                must_scan = ended + polling.map_or(routine, |interval| interval.max(cost * 10).min(routine));
            }
            if std::mem::take(&mut self.wants_retry) {
                must_scan = must_scan.min(may_scan.max(Instant::now() + POLL));
            }
            let alarm = self.tailer.ring_alarms(Instant::now());
            let wants_to_read = self.tailer.has_work();
            intake.set_behind((wants_to_read || !self.errors.is_empty()).then(|| now() - SECOND));
            if let Ok(reply) = self.post.inquiries.try_recv() {
                self.answer(reply);
            }
            if wants_to_read && Instant::now() >= may_read && intake.ready().now_or_never().is_some() {
                let bytes_read = self.read();
                if self.post.crew.is_stopping() {
                    return;
                }
                if !self.tailer.has_work() && bytes_read < intake.read_size() / 4 {
                    may_read = Instant::now() + PACE;
                }
                continue;
            }
            let wake = alarm
                .into_iter()
                .chain([if self.tailer.needs_scan { may_scan } else { must_scan }])
                .min()
                .expect("not empty");
            // While it cannot read it still scans, so that rotated files are held open in time.
            let resting = may_read > Instant::now();
            tokio::select! {
                () = sleep_until(may_read.into()), if resting => {}
                () = intake.ready(), if wants_to_read && !resting => {}
                () = watch.arrival(), if !resting => {
                    if wants_to_read {
                        tokio::select! { () = sleep(PACE) => {}, () = intake.ready() => {} }
                    }
                }
                () = sleep_until(wake.into()) => {}
                Some(reply) = self.post.inquiries.recv() => self.answer(reply),
            }
        }
    }
}
