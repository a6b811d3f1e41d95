//! Carries a round out on disk: plan, intend, write, sync, note. Every step may be tried again.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;

use super::format::Formatter;
use super::layout::Layout;
use super::ledger::{Change, Intent, Ledger, Step};
use super::naming::{Key, Names};
use super::output::Output;
use super::planner::{Planner, Task};
use super::round::{Round, Sorter};
use super::settings::Settings;
use super::staging::{Staged, Staging};
use super::{publish, recovery};
use crate::event::{Bodies, now};
use crate::{disk, observe};

pub struct Executor {
    pub settings: Settings,
    /// Configured, and not yet in `settings`.
    pub new_layout: Option<Layout>,
    pub ledger: Ledger,
    pub names: Names,
    pub sorter: Sorter,
    /// Set if the files are only on their way elsewhere.
    pub staging: Option<Arc<Staging>>,
}

/// A round that is planned.
#[derive(Default)]
pub struct Job {
    pub round: Round,
    pub tasks: Vec<Task>,
    /// Some file has been written to, so the round can no longer be given back.
    pub touched: bool,
}

impl Executor {
    /// It begins in the layout of the files that the ledger has, which [`Executor::take_new_layout`] ends.
    pub fn new(settings: Settings, base: &Path, mut ledger: Ledger, staging: Option<Arc<Staging>>) -> Executor {
        let wanted = Layout::of(&settings);
        let layout = ledger.layout().unwrap_or(wanted.clone());
        ledger.set_layout(layout.clone());
        let new_layout = (wanted != layout).then_some(wanted);
        let settings = layout.applied_to(settings);
        let (names, sorter) = (Names::new(&settings, staging.is_some()), Sorter::new(&settings, base));
        Executor { settings, new_layout, ledger, names, sorter, staging }
    }

    /// No file may be unfinished.
    pub fn take_new_layout(&mut self) {
        let Some(layout) = self.new_layout.take() else { return };
        self.ledger.set_layout(layout.clone());
        self.settings = layout.applied_to(self.settings.clone());
        self.names = Names::new(&self.settings, self.staging.is_some());
        self.sorter.formatter = Formatter::new(&self.settings);
    }

    fn planner(&mut self) -> (Planner<'_>, &Ledger) {
        (
            Planner { settings: &self.settings, formatter: &self.sorter.formatter, names: &mut self.names, now: now() },
            &self.ledger,
        )
    }

    pub fn check_space(&self) -> Result<()> {
        let Some(space) = disk::space(&self.sorter.root) else { return Ok(()) };
        let needed = self.settings.min_free.map_or((space.total / 10).min(256 << 20), |size| size.0);
        if space.free < needed {
            bail!(
                "the disk under {} has less than {} free (`min_free`), so senders are held back; free some space",
                self.sorter.root.display(),
                ByteSize(needed)
            );
        }
        Ok(())
    }

    pub fn plan(&mut self, job: &mut Job) -> Result<()> {
        self.check_space()?;
        self.staging.iter().try_for_each(|staging| staging.check())?;
        let (mut planner, ledger) = self.planner();
        let planned = job.round.piles.iter_mut().try_for_each(|(key, pile)| {
            let all = 0..pile.len();
            let planned = planner.plan(key, pile, all, ledger.files.get(key), &mut job.tasks);
            planned.with_context(|| cannot_write(&planner.names.working(key, 0)))
        });
        planned.inspect_err(|_| self.give_back(&std::mem::take(&mut job.tasks)))
    }

    /// A job that only finishes files.
    pub fn plan_finishing(&mut self, keys: Vec<Key>) -> Job {
        let (planner, ledger) = self.planner();
        let tasks = keys.iter().map(|key| planner.step(key, ledger.files[key].clone(), Vec::new(), 0..0, true));
        Job { tasks: tasks.collect(), ..Job::default() }
    }

    /// Frees the numbers of files that will not be made after all.
    pub fn give_back(&mut self, tasks: &[Task]) {
        for Task { step, .. } in tasks.iter().filter(|task| task.step.file.inode == 0) {
            self.names.unclaim(&step.key, step.file.seq);
        }
    }

    pub fn carry_out(&mut self, job: &mut Job) -> Result<()> {
        let (mut output, _busy) = (Output::default(), observe::busy("writing a store's files"));
        let written = self.write(job, &mut output);
        job.touched |= output.wrote;
        let synced =
            written.and_then(|()| output.sync().with_context(|| format!("cannot sync {}", self.sorter.root.display())));
        // What was not synced may be gone, so all is written again.
        synced.inspect_err(|_| job.tasks.iter_mut().filter(|task| task.begun).for_each(|task| task.inode = None))?;
        // Only now, so that a link never takes the name of a directory that this round needs.
        for Step { key, file, .. } in job.tasks.iter().map(|task| &task.step).filter(|step| step.file.inode == 0) {
            file.link.iter().for_each(|link| publish::link_to(link, &self.names.working(key, file.seq)));
        }
        self.ledger.note(vec![Change::Done(job.tasks.iter().flat_map(|task| task.inode).collect())]);
        if let Some(staging) = &self.staging {
            for Task { step, .. } in &job.tasks {
                let state = Staged { size: step.outcome().size, finished: false };
                staging.set(&self.names.finished(&step.key, step.file.seq), Some(state));
            }
        }
        Ok(())
    }

    fn write(&mut self, job: &mut Job, output: &mut Output) -> Result<()> {
        const MOST_DETOURS: usize = 20;
        for _ in 0..MOST_DETOURS {
            let steps = job.tasks.iter().map(|task| task.step.clone()).collect();
            self.ledger.intend(Intent { parcels: job.round.parcels.clone(), steps })?;
            let mut blocked = Vec::<(usize, bool)>::new();
            for index in 0..job.tasks.len() {
                let behind_blocked =
                    blocked.last().is_some_and(|(at, _)| job.tasks[*at].step.key == job.tasks[index].step.key);
                let task = &mut job.tasks[index];
                let was_begun = task.begun;
                if task.inode.is_none() && (was_begun || !behind_blocked) && !self.write_task(task, output)? {
                    blocked.push((index, was_begun));
                }
            }
            if blocked.is_empty() {
                return Ok(());
            }
            for (index, was_begun) in blocked.into_iter().rev() {
                self.detour(job, index, was_begun)?;
            }
        }
        bail!(
            "something else keeps changing the files under {}; give this store a path of its own",
            self.sorter.root.display()
        )
    }

    /// Returns false if the file is not as this store left it.
    fn write_task(&mut self, task: &mut Task, output: &mut Output) -> Result<bool> {
        let Step { key, file, size, .. } = &task.step;
        if *size == 0 {
            task.inode = Some(file.inode);
            return Ok(true);
        }
        observe::still_moving();
        let path = self.names.working(key, file.seq);
        let written = match std::mem::replace(&mut task.begun, true) {
            false => output.append(&path, file, &task.chunks),
            true => output.complete(&path, file, &task.chunks),
        };
        task.inode = written.with_context(|| cannot_write(&path))?;
        Ok(task.inode.is_some())
    }

    /// Finishes a file that someone else has changed, and plans its records into the next.
    fn detour(&mut self, job: &mut Job, index: usize, was_begun: bool) -> Result<()> {
        let Task { step, chunks, .. } = &job.tasks[index];
        let (mut step, path) = (step.clone(), self.names.working(&step.key, step.file.seq));
        if !self.settings.appends_by_name() && step.file.inode != 0 {
            observe::warn_rarely(
                "moved",
                format_args!("{} was moved, deleted or changed; going on in the next file", path.display()),
            );
        }
        let pile = job.round.piles.entry(step.key.clone()).or_default();
        if was_begun && self.settings.is_plain() && self.settings.chunk_size.is_none() {
            let mut left = recovery::written_prefix(&step, &chunks.concat(), &self.names)
                .with_context(|| cannot_write(&path))? as u64;
            let present = |record: &&[u8]| {
                left.checked_sub(self.sorter.formatter.size_of(record)).inspect(|rest| left = *rest).is_some()
            };
            step.records.start += pile.slice(&step.records).iter().flat_map(Bodies::iter).take_while(present).count();
        }
        let untouched = |task: &&Task| task.step.key == step.key && task.inode.is_none() && !task.begun;
        let end = index + 1 + job.tasks[index + 1..].iter().take_while(untouched).count();
        let records = step.records.start..job.tasks[end - 1].step.records.end;
        self.give_back(&job.tasks[index + 1..end]);
        let closing = Step { records: 0..0, size: 0, raw_size: 0, checksum: 0, finishes: true, ..step.clone() };
        let mut tasks = Vec::from_iter((step.file.inode != 0).then(|| Task {
            step: closing,
            chunks: Vec::new(),
            inode: None,
            begun: false,
        }));
        if !records.is_empty() {
            self.planner().0.plan(&step.key, pile, records, None, &mut tasks).with_context(|| cannot_write(&path))?;
        }
        if job.tasks.get(end).is_some_and(|later| later.step.key == step.key) {
            tasks.iter_mut().for_each(|task| task.step.finishes = true);
        }
        job.tasks.splice(index..end, tasks);
        Ok(())
    }

    /// For each step of the interrupted round, the inode of the file that has it, now synced.
    pub fn survey(&self, intent: &Intent) -> Result<Vec<Option<u64>>> {
        let mut output = Output::default();
        let found = intent.steps.iter().map(|step| recovery::find_written(step, &self.names, &mut output));
        let found = found.collect::<Result<Vec<_>, _>>().and_then(|found| output.sync().map(|()| found));
        found.with_context(|| format!("cannot check the files under {} after a crash", self.sorter.root.display()))
    }

    /// The interrupted round's tasks, if its parcels still give the very bytes that it intended.
    pub fn resume(&mut self, intent: &Intent, found: &[Option<u64>], round: &mut Round) -> Option<Vec<Task>> {
        let (planner, _) = self.planner();
        let tasks = intent.steps.iter().zip(found).map(|(step, inode)| {
            let records = round.piles.get_mut(&step.key).map_or(Vec::new(), |pile| pile.slice(&step.records));
            let task = planner.step(&step.key, step.file.clone(), records, step.records.clone(), step.finishes);
            let same = (task.step.size, task.step.checksum) == (step.size, step.checksum);
            (inode.is_some() || same).then(|| Task {
                step: step.clone(),
                inode: *inode,
                begun: inode.is_none(),
                ..task
            })
        });
        tasks.collect()
    }

    /// Gives up the interrupted round. Its files are finished as they are, and its parcels count
    /// as not written.
    pub fn abandon(&mut self, intent: Intent, found: &[Option<u64>]) -> Result<()> {
        let (mut steps, mut inodes) = (Vec::new(), Vec::new());
        for (step, inode) in intent.steps.into_iter().zip(found) {
            let path = self.names.working(&step.key, step.file.seq);
            if inode.is_none() {
                recovery::mend(&step, &self.names, self.settings.is_plain()).with_context(|| cannot_write(&path))?;
            }
            let made = || path.metadata().ok().map(|found| std::os::unix::fs::MetadataExt::ino(&found));
            inodes.push(inode.or((step.file.inode != 0).then_some(step.file.inode)).or_else(made).unwrap_or(0));
            steps.push(Step { finishes: true, ..step });
        }
        self.ledger.note(vec![Change::Intent(Intent { parcels: Vec::new(), steps }), Change::Done(inodes)]);
        Ok(())
    }

    pub fn publish(&mut self) -> Result<()> {
        let Some(staging) = self.staging.as_ref().filter(|_| !self.ledger.finishing.is_empty()) else {
            return publish::publish(&self.settings, &mut self.names, &mut self.ledger);
        };
        // The files are about to go, and then recovery could not find out that they were written.
        self.ledger.sync()?;
        let finishing = self.ledger.finishing.iter().filter(|(_, file)| file.inode != 0);
        let files = Vec::from_iter(finishing.map(|(key, file)| self.names.finished(key, file.seq)));
        publish::publish(&self.settings, &mut self.names, &mut self.ledger)?;
        for path in files {
            staging.set(&path, path.metadata().ok().map(|found| Staged { size: found.len(), finished: true }));
        }
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
