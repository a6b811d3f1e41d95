//! Copies staged files out, and deletes each once it is whole on the other side.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::{Instant, sleep};

use super::home::{children, files_under};
use crate::observe::Problem;
use crate::store::file::{Staged, Staging, Uptake, WORKING_SUFFIX};
use crate::task::{Backoff, Crew, blocking};

const AT_ONCE: usize = 4;
const CHUNK: u64 = 512 << 10;
/// Unfinished files are brought up to date this often.
const PACE: Duration = Duration::from_secs(1);
/// How long a stop or a reload waits for the last uploads. The next start does the rest.
const LAST_CALL: Duration = Duration::from_millis(1500);
const PROBE_EVERY: Duration = Duration::from_secs(15);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);

pub trait Remote: Send + Sync + 'static {
    /// How many unfinished files it can show as they grow.
    fn max_open(&self) -> usize;

    /// Whether the service can be reached at all.
    fn probe(&self) -> impl Future<Output = Result<()>> + Send;

    /// Makes `name` hold what the file does, whatever earlier attempts have left.
    fn upload(&self, name: &str, file: &Local) -> impl Future<Output = Result<()>> + Send;
}

pub struct Local {
    file: Arc<File>,
    pub size: u64,
    pub finished: bool,
}

impl Local {
    /// Where the chunks from `offset` on begin.
    pub fn chunks(&self, offset: u64) -> impl Iterator<Item = u64> + use<> {
        (offset..self.size).step_by(CHUNK as usize)
    }

    pub async fn read(&self, offset: u64) -> Result<Bytes> {
        let (file, size) = (self.file.clone(), CHUNK.min(self.size - offset) as usize);
        let bytes = blocking(move || crate::disk::read_at(&file, offset, size)).await?;
        ensure!(bytes.len() == size, "its staged copy has been cut short");
        Ok(bytes.into())
    }
}

pub struct Uploader<R> {
    remote: R,
    home: PathBuf,
    staging: Arc<Staging>,
    problem: Problem,
    backoff: Backoff,
    /// How much of each unfinished file is on the other side.
    shown: HashMap<PathBuf, u64>,
    shown_at: Instant,
}

impl<R: Remote> Uploader<R> {
    pub fn new(name: &str, remote: R, home: PathBuf, staging: Arc<Staging>, max_backoff: Duration) -> Uploader<R> {
        let (problem, backoff) = (Problem::new(format!("store {name}")), Backoff::new(max_backoff));
        Uploader { remote, home, staging, problem, backoff, shown: HashMap::new(), shown_at: Instant::now() - PACE }
    }

    pub async fn run(mut self, crew: Crew, once: bool) {
        let staging = self.staging.clone();
        if crew.unless_stopping(staging.opened.cancelled()).await.is_none() {
            return;
        }
        self.find_leftovers().await;
        let deadline = async {
            crew.stopping().await;
            if once { std::future::pending().await } else { sleep(LAST_CALL).await }
        };
        tokio::select! { () = self.work() => {}, () = deadline => {} }
    }

    async fn scan(&self) -> Vec<(PathBuf, u64)> {
        let roots = children(&self.home).unwrap_or_default();
        blocking(move || roots.iter().flat_map(|root| files_under(root)).collect()).await
    }

    /// The writer has finished all files that it knows, and waits for the first report. So a file
    /// that is still unfinished is inherited, or its ledger was lost.
    async fn find_leftovers(&self) {
        for (path, size) in self.scan().await {
            let finished = path.to_str().and_then(|path| path.strip_suffix(WORKING_SUFFIX)).map(PathBuf::from);
            self.staging.set(&finished.unwrap_or(path), Some(Staged { size, finished: true }));
        }
    }

    /// Ends after the writer has, once there is nothing more that it can do.
    async fn work(&mut self) {
        let (staging, mut reachable, mut swept) = (self.staging.clone(), false, Instant::now());
        loop {
            let is_last = staging.closed.is_cancelled();
            let outcome = match reachable {
                true => self.pass().await,
                false => self.remote.probe().await.map(|()| staging.report(Uptake::Working)).map_err(Setback::Outage),
            };
            let worked = std::mem::replace(&mut reachable, !matches!(outcome, Err(Setback::Outage(_))));
            match outcome {
                Ok(()) if !worked => continue,
                Ok(()) => {
                    staging.report(Uptake::Working);
                    self.problem.clear();
                    self.backoff.reset();
                }
                Err(Setback::Outage(error) | Setback::File(error)) => {
                    self.problem.raise(error);
                    staging.report(if reachable { Uptake::Troubled } else { Uptake::Down });
                    if is_last {
                        return;
                    }
                    staging.closed.run_until_cancelled(self.backoff.wait()).await;
                    continue;
                }
            }
            if is_last {
                return;
            }
            if swept.elapsed() > SWEEP_EVERY {
                (_, swept) = (self.scan().await, Instant::now());
            }
            let grown = async {
                tokio::time::sleep_until(self.shown_at + PACE).await;
                staging.grew.notified().await;
            };
            tokio::select! {
                () = staging.finished_some.notified() => {}
                () = staging.closed.cancelled() => {}
                () = grown, if self.remote.max_open() > 0 => {}
            }
        }
    }

    /// A file that fails holds up no other.
    async fn pass(&mut self) -> Result<(), Setback> {
        let (mut room, show) = (self.remote.max_open() - self.shown.len(), self.shown_at.elapsed() >= PACE);
        let mut due = self.staging.list(|path, file| {
            file.finished || (show && self.remote.max_open() > 0 && self.shown.get(path) != Some(&file.size))
        });
        due.retain(|(path, file)| {
            file.finished || self.shown.contains_key(path) || room.checked_sub(1).map(|left| room = left).is_some()
        });
        if show {
            self.shown_at = Instant::now();
        }
        let (remote, home, mut failure) = (&self.remote, &self.home, None);
        let uploads = due.into_iter().map(|(path, file)| async move {
            let outcome = upload(remote, home, &path, file).await;
            // Asked here, so that the other uploads go on meanwhile.
            let outage = if outcome.is_err() { remote.probe().await.err() } else { None };
            (path, file, outcome, outage)
        });
        let mut uploads = futures_util::stream::iter(Vec::from_iter(uploads)).buffer_unordered(AT_ONCE);
        let mut watch = std::pin::pin!(watch(remote, &self.problem, &self.staging));
        while let Some((path, file, outcome, outage)) =
            tokio::select! { next = uploads.next() => next, never = &mut watch => match never {} }
        {
            match outcome {
                Ok(()) if file.finished => {
                    self.shown.remove(&path);
                    self.staging.set(&path, None);
                }
                Ok(()) => drop(self.shown.insert(path, file.size)),
                Err(_) if let Some(error) = outage => return Err(Setback::Outage(error)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.map_or(Ok(()), |error| Err(Setback::File(error)))
    }
}

/// An upload may be only slow, and has long. A service that has frozen is told of meanwhile.
async fn watch(remote: &impl Remote, problem: &Problem, staging: &Staging) -> std::convert::Infallible {
    let mut was_down = false;
    loop {
        sleep(PROBE_EVERY).await;
        let failure = remote.probe().await.err();
        if let Some(error) = &failure {
            problem.raise(error);
            staging.report(Uptake::Down);
        } else if was_down {
            problem.clear();
            staging.report(Uptake::Working);
        }
        was_down = failure.is_some();
    }
}

enum Setback {
    Outage(anyhow::Error),
    File(anyhow::Error),
}

async fn upload(remote: &impl Remote, home: &Path, path: &Path, Staged { size, finished }: Staged) -> Result<()> {
    let name = PathBuf::from_iter(path.strip_prefix(home)?.components().skip(1)).display().to_string();
    let mut working = path.as_os_str().to_owned();
    working.push(WORKING_SUFFIX);
    // In this order, since it may be renamed between the two.
    for local in [Path::new(&working), path] {
        let Some(file) = crate::disk::existing(File::open(local))? else { continue };
        let file = Local { file: file.into(), size, finished };
        remote.upload(&name, &file).await.with_context(|| format!("cannot upload {name}"))?;
        if finished {
            std::fs::remove_file(local)?;
        }
        return Ok(());
    }
    crate::observe::damage(path, "it was deleted before its upload");
    Ok(())
}
