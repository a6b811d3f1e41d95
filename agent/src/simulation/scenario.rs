//! One seeded story: a fleet is drawn, suffers for a while, recovers, and is held to its promises.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::disk::{Disk, Fate, Sabotage};
use super::{Process, millis, network, one_in};
use crate::config::Config;
use crate::event::tests::batch;
use crate::event::{Codec, Frame, SECOND};
use crate::pipeline::{Blueprint, Pipeline};
use crate::spool::{Cursor, Entry, Spool};
use crate::task::Crew;

const LINES: u64 = 100;
const CATEGORIES: [&str; 2] = ["a", "b"];
const STORM: Duration = Duration::from_secs(6);

fn line(number: u64) -> String {
    format!("{number:04} {}", "x".repeat(number as usize * 7 % 90))
}

fn category(number: u64) -> &'static str {
    CATEGORIES[(number / 5 % 2) as usize]
}

fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

pub struct Machine {
    dir: PathBuf,
    /// With `NAME` where a reload may rename the store.
    config: String,
    disk: Arc<Mutex<Disk>>,
    process: Mutex<Option<Arc<Process>>>,
    /// On the agent: how many lines the source was told are safe.
    acknowledged: Option<AtomicU64>,
    /// It has nothing left to do.
    idle: AtomicBool,
    broken_promise: Mutex<Option<String>>,
}

impl Machine {
    fn new(home: &Path, name: &str, config: String, sabotage: Option<Sabotage>) -> Arc<Machine> {
        let (dir, max_size) = (home.join(name), pick(&["3KiB", "20KiB", "1GiB"]));
        let mut disk = Disk::new(&dir);
        disk.sabotage = sabotage;
        Arc::new(Machine {
            config: format!("data_dir = 'state'\nspool.max_size = '{max_size}'\n{config}"),
            dir,
            disk: Arc::new(Mutex::new(disk)),
            process: Mutex::default(),
            acknowledged: (name == "agent").then(AtomicU64::default),
            idle: AtomicBool::new(false),
            broken_promise: Mutex::default(),
        })
    }

    pub fn process(&self) -> Option<Arc<Process>> {
        self.process.lock().clone().filter(|process| !process.dead.is_cancelled())
    }

    /// Starts the program again whenever it ends, as a service manager does.
    async fn supervise(self: Arc<Machine>, calm: CancellationToken) {
        let began = Instant::now();
        loop {
            let clock = Mutex::new((began, 1_800_000_000 * SECOND));
            let process = Arc::new(Process { disk: self.disk.clone(), dead: CancellationToken::new(), clock });
            *self.process.lock() = Some(process.clone());
            if !calm.is_cancelled() && one_in(4) {
                self.disk.lock().fuse = Some((fastrand::u32(..40), pick(&[Fate::Kill, Fate::PowerCut])));
            }
            // An error is an exit.
            process.clone().host(async { _ = self.run(&process, &calm).await }).await;
            process.die(Fate::Kill);
            self.idle.store(false, Relaxed);
            sleep(Duration::from_millis(1)).await;
            self.disk.lock().thaw();
            sleep(millis(0..pick(&[10, 1500]))).await;
        }
    }

    fn config(&self) -> Config {
        let text = self.config.replace("NAME", pick(&["first", "first", "second"]));
        tracing::info!("{} reads {text}", self.dir.display());
        Config::parse(&text, &self.dir.join("config.toml"), false).unwrap()
    }

    async fn run(self: &Arc<Machine>, process: &Arc<Process>, calm: &CancellationToken) -> Result<()> {
        let (mut pipeline, source) = (Pipeline::start(self.config(), None).await?, Crew::new());
        source.spawn_until_stop(self.clone().read_lines(pipeline.data.spool.clone(), process.clone()));
        loop {
            sleep(millis(1..if calm.is_cancelled() { 900 } else { 500 })).await;
            let read_all = self.acknowledged.as_ref().is_none_or(|count| count.load(Relaxed) == LINES);
            self.idle.store(read_all && pipeline.undelivered() == 0, Relaxed);
            let fate = pick(&[Fate::Kill, Fate::PowerCut, Fate::PowerCut]);
            match if calm.is_cancelled() { u32::MAX } else { fastrand::u32(..18) } {
                0 => {
                    process.die(fate);
                    return Ok(());
                }
                1..=4 => self.disk.lock().fuse = Some((fastrand::u32(..30), fate)),
                5 | 6 => self.disk.lock().failing = fastrand::u32(1..12),
                7 | 8 => pipeline.apply(Blueprint::prepare(self.config(), Path::new(""))?).await?,
                9 => {
                    source.stop();
                    pipeline.stop().await;
                    return Ok(());
                }
                10 => process.clock.lock().1 += fastrand::i64(-200_000..200_000) * SECOND,
                _ => {}
            }
        }
    }

    /// As a source that follows a file does, it goes on from its cursor.
    async fn read_lines(self: Arc<Machine>, spool: Spool, process: Arc<Process>) {
        let Some(acknowledged) = &self.acknowledged else { return };
        let mut next: u64 = spool.cursor(b"lines").unwrap_or(0);
        if next < acknowledged.load(Relaxed) {
            *self.broken_promise.lock() =
                Some(format!("{acknowledged:?} lines were acknowledged, and {next} are left"));
        }
        while next < LINES {
            sleep(millis(0..pick(&[5, 400]))).await;
            spool.room().await;
            let end = LINES.min(next + fastrand::u64(1..8));
            let frames = Frame::pack((next..end).map(|it| batch(category(it), &[&line(it)])).collect(), Codec::Lz4);
            let synced = spool.append(Entry { frames, cursors: vec![Cursor::set("lines", &end)], urgent: one_in(3) });
            next = end;
            if (next == LINES || fastrand::bool()) && synced.await.is_ok() && !process.dead.is_cancelled() {
                acknowledged.fetch_max(next, Relaxed);
            }
        }
        acknowledged.fetch_max(spool.cursor(b"lines").unwrap_or(0), Relaxed);
    }

    /// The numbers in a category's files, in the order of their names.
    fn stored(&self, category: &str) -> Result<Vec<u64>> {
        let entries = self.dir.join("out").join(category).read_dir().into_iter().flatten();
        let (mut paths, mut text) = (Vec::from_iter(entries.map(|entry| entry.unwrap().path())), String::new());
        paths.sort();
        for path in paths {
            let mut file = std::fs::File::open(&path)?;
            match path.to_string_lossy().contains(".gz") && file.metadata()?.len() > 0 {
                true => flate2::read::MultiGzDecoder::new(file).read_to_string(&mut text)?,
                false => file.read_to_string(&mut text)?,
            };
        }
        let number = |text: &str| text.get(..4)?.parse().ok().filter(|number| line(*number) == text);
        text.lines().map(|it| number(it).ok_or_else(|| anyhow::anyhow!("{it:?} is not a whole line"))).collect()
    }
}

fn file_store() -> String {
    let keys = pick(&[
        "path = 'out/{category}/log'",
        "path = 'out/{category}/{seq}', rotate_size = 900",
        "path = 'out/{category}/{seq}', rotate_events = 3, in_progress_suffix = '.tmp'",
        "path = 'out/{category}/{seq}.gz', compression = 'gzip', rotate_every = '3s'",
    ]);
    format!("type = 'file', min_free = 0, {keys}")
}

pub fn play(seed: u64, sabotage: Option<Sabotage>) -> Result<()> {
    let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build()?;
    fastrand::seed(seed);
    runtime.block_on(story(home.path(), sabotage))
}

async fn story(home: &Path, sabotage: Option<Sabotage>) -> Result<()> {
    let to = |number| format!("type = 'network', tls = false, address = 'unix:../link-{number}'");
    let both = format!("stores = [{{ {} }}, {{ {} }}]", to(0), to(1));
    let (store, count, keeps_copy) = match fastrand::u8(..6) {
        0 => (format!("type = 'failover', {both}"), 2, false),
        1 => (format!("type = 'round_robin', {both}"), 2, false),
        2 => (
            format!(
                "type = 'multi', stores = [{{ {} }}, {{ type = 'buffer', store = {{ {} }} }}]",
                file_store(),
                to(0)
            ),
            1,
            true,
        ),
        _ => (to(0), 1, false),
    };
    let agent =
        Machine::new(home, "agent", format!("include = 'none/*'\nstore = [{{ name = 'NAME', {store} }}]"), sabotage);
    let (calm, mut collectors) = (CancellationToken::new(), Vec::new());
    for number in 0..count {
        let central = format!("central = {{ tls = false, listen = 'unix:../port-{number}' }}");
        let config = format!("{central}\nstore = [{{ name = 'NAME', {} }}]", file_store());
        collectors.push(Machine::new(home, &format!("collector-{number}"), config, sabotage));
        let (listener, ends) =
            (tokio::net::UnixListener::bind(home.join(format!("link-{number}")))?, [&agent, &collectors[number]]);
        tokio::spawn(network::link(listener, home.join(format!("port-{number}")), ends.map(Arc::clone), calm.clone()));
    }
    let machines = Vec::from_iter(collectors.iter().chain([&agent]).cloned());
    machines.iter().for_each(|machine| drop(tokio::spawn(machine.clone().supervise(calm.clone()))));
    sleep(STORM).await;
    calm.cancel();
    machines.iter().map(|machine| machine.disk.lock()).for_each(|mut disk| (disk.fuse, disk.failing) = (None, 0));
    settle(&machines).await?;
    // What is delivered must outlast a power cut too.
    machines.iter().filter_map(|machine| machine.process()).for_each(|process| process.die(Fate::PowerCut));
    settle(&machines).await?;
    agent.broken_promise.lock().take().map_or(Ok(()), |what| Err(anyhow::anyhow!(what)))?;
    check(&collectors)?;
    if keeps_copy { check(&[agent]) } else { Ok(()) }
}

async fn settle(machines: &[Arc<Machine>]) -> Result<()> {
    let quiet = async {
        let mut looks = 0;
        while looks < 2 {
            sleep(Duration::from_secs(1)).await;
            looks = if machines.iter().all(|machine| machine.idle.load(Relaxed)) { looks + 1 } else { 0 };
        }
    };
    timeout(Duration::from_secs(200), quiet).await.map_err(|_| anyhow::anyhow!("it does not recover"))
}

/// One machine has each line once and in order. Two have each line between them, and neither twice.
fn check(machines: &[Arc<Machine>]) -> Result<()> {
    for name in CATEGORIES {
        let (expected, mut all) = (Vec::from_iter((0..LINES).filter(|number| category(*number) == name)), Vec::new());
        for machine in machines {
            let mut stored = machine.stored(name)?;
            if machines.len() > 1 {
                stored.sort();
            }
            let wrong = stored.windows(2).find(|pair| pair[0] >= pair[1]);
            ensure!(wrong.is_none(), "{} has {wrong:?}, repeated or out of order", machine.dir.display());
            all.extend(stored);
        }
        let lost = Vec::from_iter(expected.iter().filter(|number| !all.contains(number)));
        ensure!(lost.is_empty(), "{lost:?} are lost");
    }
    Ok(())
}
