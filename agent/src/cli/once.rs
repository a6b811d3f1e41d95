//! `--once`: reads what exists, delivers it, and says how that went.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::run::Signals;
use super::{count, say};
use crate::config::Config;
use crate::observe::{metrics, problems};
use crate::pipeline::Pipeline;
use crate::settings::Period;
use crate::source::Progress;

const WITHOUT_PROGRESS: Duration = Duration::from_secs(30);

pub async fn run(config: Config, deadline: Option<Period>, mut signals: Signals) -> Result<()> {
    let (progress, began) = (Arc::new(Progress::default()), Instant::now());
    let prints_events = config.stores.iter().any(|store| store.prints());
    let mut pipeline = Pipeline::start(config, Some(progress.clone())).await?;
    // It hides itself unless standard error is a terminal.
    let bar = if prints_events { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} read, {msg} delivered")?);
    let watch = async {
        let (mut last, mut moved) = (None, Instant::now());
        while deadline.map_or(moved.elapsed() < WITHOUT_PROGRESS, |deadline| began.elapsed() < deadline.0) {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let now @ (read, delivered, ..) = (
                progress.read_bytes.load(Relaxed),
                metrics::DELIVERED.total(),
                metrics::READ.total(),
                metrics::DEAD.total(),
            );
            if last.replace(now) != Some(now) {
                moved = Instant::now();
            }
            bar.set_length(progress.total_bytes.load(Relaxed).max(read));
            bar.set_position(read);
            bar.set_message(count(delivered, "event"));
        }
    };
    let finished =
        tokio::select! { () = pipeline.drained() => true, () = watch => false, () = signals.stop() => false };
    bar.finish_and_clear();
    let causes =
        String::from_iter(problems().iter().map(|problem| format!("\n  {}: {}", problem.subject, problem.cause)));
    pipeline.stop().await;

    let mut totals = format!(
        "read {}, delivered {}, filtered {}",
        metrics::READ.total(),
        metrics::DELIVERED.total(),
        metrics::FILTERED.total()
    );
    let rare = [
        ("added", metrics::added()),
        ("dead letters", metrics::DEAD.total()),
        ("lost", metrics::LOST.total()),
        ("undelivered", pipeline.undelivered()),
    ];
    totals.extend(rare.iter().filter(|(_, events)| *events > 0).map(|(fate, events)| format!(", {fate} {events}")));
    totals +=
        &format!(" ({} in {:.2} s)", bytesize::ByteSize(metrics::READ_BYTES.total()), began.elapsed().as_secs_f64());
    if prints_events {
        eprintln!("{totals}")
    } else {
        // A closed pipe must not hide a failure.
        let _ = say!("{totals}");
    }
    if !finished {
        bail!(
            "not all was read and delivered in time; what was read stays in the spool, and the next run goes on from there{causes}"
        );
    }
    ensure!(metrics::STAGED.total() == 0, "not all files could be uploaded; the next run goes on with them{causes}");
    ensure!(pipeline.config.skipped.is_empty(), "some included files were skipped{causes}");
    ensure!(progress.failures.load(Relaxed) == 0, "some input could not be read; the warnings above say why");
    Ok(())
}
