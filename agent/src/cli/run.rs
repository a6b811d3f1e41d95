//! Runs the agent until it is told to stop.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Which, once, say, setup};
use crate::config::Config;
use crate::control::Agent;
use crate::process::version;
use crate::settings::Period;
use crate::source;

/// By then the process ends, whatever hangs. Nothing is lost by that: it is as safe as a kill.
const STOP_DEADLINE: Duration = Duration::from_millis(4500);

#[derive(Args, Clone)]
pub struct Arguments {
    #[command(flatten)]
    which: Which,
    /// Read what exists now, deliver it, print the totals and end
    #[arg(long)]
    once: bool,
    /// Give up on --once after this long [default: after 30s without progress]
    #[arg(long, value_name = "DURATION", requires = "once", value_parser = seconds_or_period)]
    deadline: Option<Period>,
    #[command(flatten)]
    flags: setup::Flags,
}

fn seconds_or_period(text: &str) -> Result<Period> {
    format!("{text}s").parse().ok().filter(|_| text.parse::<f64>().is_ok()).map_or_else(|| text.parse(), Ok)
}

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> Result<Signals> {
        Ok(Signals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn stop(&mut self) {
        tokio::select! { _ = self.terminate.recv() => {}, _ = self.interrupt.recv() => {} }
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.flags.config(&arguments.which)?;
    // Stages that compute have threads of their own, so an app host needs just one for the network.
    let workers = if config.central.is_some() { crate::process::cores() } else { 1 };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(32)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let (signals, mut last_call) = (Signals::new()?, Signals::new()?);
        tokio::spawn(async move {
            last_call.stop().await;
            tokio::time::sleep(STOP_DEADLINE).await;
            tracing::warn!("stopping takes too long; ending now, and the spool keeps the rest");
            std::process::exit(i32::from(arguments.once));
        });
        let only_stdin = config.central.is_none()
            && !config.sources.is_empty()
            && config.skipped.is_empty()
            && config.sources.iter().all(|source| matches!(source.kind, source::Kind::Stdin(_)));
        match arguments.once {
            true => once::run(config, arguments.deadline, signals).await,
            false => serve(config, &arguments, only_stdin, signals).await,
        }
    });
    // A thread may still wait for standard input.
    runtime.shutdown_background();
    outcome
}

async fn serve(config: Config, arguments: &Arguments, ends_with_input: bool, mut signals: Signals) -> Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    let role =
        config.central.as_ref().map_or("an agent".into(), |central| format!("a collector on {}", central.listen));
    let (data_dir, directions) =
        (config.data_dir()?, arguments.flags.is_bare_central(&arguments.which).then(|| setup::directions(&config)));
    let Arguments { flags, which, .. } = arguments.clone();
    let agent = Agent::start(config, Box::new(move || flags.config(&which))).await?;
    crate::process::release_unused_code();
    tokio::spawn(async {
        // The first events and connections run code of their own, and floods and reloads leave memory behind.
        for pause in std::iter::once(2).chain(std::iter::repeat(600)) {
            tokio::time::sleep(Duration::from_secs(pause)).await;
            crate::process::return_memory();
            crate::process::release_unused_code();
        }
    });
    tracing::info!("edge-agent {} is running as {role}, with its data in {}", version(), data_dir.display());
    if let Some(directions) = directions {
        let _ = say!("{}", directions?);
    }
    let input_ended = async {
        // In short looks, so that a reload can have the pipeline in between.
        while tokio::time::timeout(Duration::from_millis(500), agent.pipeline.read().await.drained()).await.is_err() {}
    };
    let reloads = async {
        while hangups.recv().await.is_some() {
            // It reports its own failure, and is never dropped halfway.
            let agent = agent.clone();
            let _ = tokio::spawn(async move { agent.reload().await }).await;
        }
    };
    tokio::select! { () = signals.stop() => {}, () = input_ended, if ends_with_input => {}, () = reloads => {} }
    match agent.stop().await {
        0 => tracing::info!("stopped"),
        events => tracing::info!("stopped; {events} events wait in the spool for the next start"),
    }
    Ok(())
}
