//! The `spool` commands. They give the same answers with the agent running or stopped.

use std::collections::BTreeMap;

use anyhow::Result;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::socket::{Reply, Sink};
use crate::dead_letters::{self, Stage};
use crate::event::json::JsonWriter;
use crate::event::{Attribute, Nanos, to_timestamp};
use crate::observe::inert;
use crate::pipeline::{DeadLetters, SpoolView};

#[derive(Clone, Copy, clap::Subcommand, Serialize, Deserialize)]
pub enum Command {
    /// Show what the spool holds, and for which store
    Inspect {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the events that nothing could take, with the reasons
    DeadLetters {
        /// Delete them all
        #[arg(long)]
        purge: bool,
        /// Print every one, as JSON
        #[arg(long, conflicts_with = "purge")]
        json: bool,
    },
    /// Put the dead letters back, each at the stage where it failed
    Replay,
}

pub async fn run(command: Command, view: SpoolView, sink: &mut impl Sink) -> Result<()> {
    let text = match command {
        Command::Inspect { json: true } => serde_json::to_string_pretty(&view.summary)?,
        Command::Inspect { .. } => inspect(&view),
        Command::DeadLetters { purge: true, .. } => format!("Deleted {} dead letters.", view.letters.purge().await?),
        Command::DeadLetters { json: true, .. } => return export(&view.letters, sink).await,
        Command::DeadLetters { .. } => list(&view.letters).await,
        Command::Replay => {
            let replayed = view.letters.replay(view.intakes, &view.routes).await?;
            format!("Replayed {} dead letters; {} of them failed again.", replayed.events, replayed.failed)
        }
    };
    sink.send(Reply::Out(text + "\n")).await
}

fn inspect(SpoolView { summary, .. }: &SpoolView) -> String {
    let mut text = format!("{}: {} of {}\n", summary.dir, ByteSize(summary.bytes), ByteSize(summary.limit_bytes));
    text.extend(
        summary.backlog.iter().map(|backlog| format!("{:>12} events wait for {}\n", backlog.events, backlog.store)),
    );
    text + &format!("{:>12} dead letters", summary.dead_letters)
}

#[derive(Default)]
struct Kind {
    events: u64,
    first: Nanos,
    samples: Vec<String>,
}

async fn list(letters: &DeadLetters) -> String {
    const MOST_KINDS: usize = 200;
    const SAMPLES: usize = 3;
    let (mut kinds, mut waiting) = (BTreeMap::<(Stage, String), Kind>::new(), letters.waiting());
    while let Some(batches) = waiting.next().await {
        for (batch, stage, reason) in batches {
            let key = Some((stage.clone(), reason)).filter(|key| kinds.len() < MOST_KINDS || kinds.contains_key(key));
            let kind = kinds
                .entry(key.unwrap_or((stage, "other reasons".into())))
                .or_insert(Kind { first: batch.shared.timestamp, ..Kind::default() });
            kind.events += batch.len() as u64;
            let shown = |bytes: &[u8]| inert(&crate::observe::excerpt(bytes, 200));
            let samples = batch.events().take(SAMPLES - kind.samples.len());
            kind.samples
                .extend(samples.map(|event| format!("    [{}] {}\n", shown(event.category()), shown(event.body))));
        }
    }
    if kinds.is_empty() {
        return "There are no dead letters.".into();
    }
    let shown = kinds.iter().map(|((stage, reason), kind)| {
        let (since, samples) = (to_timestamp(kind.first).strftime("%F %TZ"), kind.samples.concat());
        format!("{} at {}, since {since}\n  {}\n{samples}\n", kind.events, inert(&stage.to_string()), inert(reason))
    });
    String::from_iter(shown)
        + "Fix the cause and run `edge-agent spool replay`; or add --json to see all, or --purge to delete them."
}

async fn export(letters: &DeadLetters, sink: &mut impl Sink) -> Result<()> {
    let (mut waiting, mut json) = (letters.waiting(), JsonWriter::default());
    while let Some(batches) = waiting.next().await {
        let mut out = Vec::new();
        for (mut batch, stage, reason) in batches {
            let stage = stage.to_string();
            batch.shared = batch.shared.with([
                Attribute::Header(dead_letters::STAGE_HEADER, stage.as_bytes()),
                Attribute::Header(dead_letters::REASON_HEADER, reason.as_bytes()),
            ]);
            batch.events().for_each(|event| json.write_line(&event, &mut out));
        }
        sink.send(Reply::Out(String::from_utf8(out)?)).await?;
    }
    Ok(())
}
