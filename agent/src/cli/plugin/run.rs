//! `plugin run`: lines in, the plugin's result out.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::cli::count;
use crate::event::json::JsonWriter;
use crate::event::{Attribute, Batch, Shared, now};
use crate::observe::{inert, metrics};
use crate::plugin::{self, Filtered, Runner, World};
use crate::settings::{Origin, Period, Size};
use crate::source::lines::{Held, Splitter};

#[derive(Args)]
pub struct Arguments {
    /// A bundled plugin's name, or a .wasm file
    plugin: String,
    /// The lines [default: standard input]
    file: Option<PathBuf>,
    /// A key of the plugin's config; the value is TOML, or else a string
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print each event as JSON, with its category, time and headers
    #[arg(long)]
    json: bool,
    /// For a bucketer: how many there are
    #[arg(long, value_name = "N", default_value = "8")]
    buckets: std::num::NonZeroU32,
    /// As in the configuration
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<Size>,
    /// As in the configuration
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Period>,
}

fn config(pairs: &[String]) -> Result<toml::Table> {
    let entry = |pair: &String| {
        let (key, text) =
            pair.split_once('=').with_context(|| format!("--set {pair} has no value; write KEY=VALUE"))?;
        let value = text.trim().parse().ok().filter(|value: &toml::Value| !value.is_datetime());
        Ok((key.trim().to_owned(), value.unwrap_or_else(|| text.into())))
    };
    pairs.iter().map(entry).collect()
}

#[derive(Default)]
struct Totals {
    read: u64,
    written: u64,
    failed: u64,
    in_plugin: Duration,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { max_memory, timeout, .. } = arguments;
    let settings = plugin::Settings {
        plugin: arguments.plugin.clone(),
        config: config(&arguments.set)?,
        max_memory,
        timeout,
        ..Default::default()
    };
    let scratch = tempfile::tempdir()?;
    let cache = crate::config::places::plugin_cache().filter(|dir| crate::disk::make_private_dir(dir).is_ok());
    let mut runner = settings.load(&Origin::default(), cache.as_deref().unwrap_or(scratch.path()), None)?;
    let mut input: Box<dyn Read> = match arguments.file.as_ref().filter(|path| *path != "-") {
        Some(path) => Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?),
        None => Box::new(io::stdin()),
    };
    let (splitter, mut held, mut totals) = (Splitter::new(1 << 20, None), Held::default(), Totals::default());
    loop {
        let (mut buffer, shared) = (
            vec![0; 256 << 10],
            Shared::default().with([Attribute::Category(b"default"), Attribute::Timestamp(now())]),
        );
        let size = input.read(&mut buffer).context("cannot read the input")?;
        buffer.truncate(size);
        let batch =
            if size > 0 { splitter.feed(&mut held, buffer, 0, shared) } else { splitter.release(&mut held, shared) };
        if !batch.is_empty() {
            io::stdout().write_all(&apply(&mut runner, batch, &arguments, &mut totals))?;
        }
        if size == 0 {
            break;
        }
    }
    let each = totals.in_plugin.as_nanos() / u128::from(totals.read.max(1));
    eprintln!("{} in, {} out, {each} ns per event", count(totals.read, "event"), totals.written);
    metrics::PLUGIN.series().iter().for_each(|(labels, amount)| eprintln!("{}: {amount}", inert(&labels[1])));
    ensure!(
        totals.failed == 0,
        "the plugin failed on {}, which an agent would keep as dead letters",
        count(totals.failed, "event")
    );
    Ok(())
}

/// What to print for a batch. A bucketer's lines begin with the bucket and a tab.
fn apply(runner: &mut Runner, batch: Batch, arguments: &Arguments, totals: &mut Totals) -> Vec<u8> {
    totals.read += batch.len() as u64;
    let (began, world) = (Instant::now(), runner.world());
    let results = runner.run(batch, |instance, batch| match world {
        World::Interceptor => Ok((plugin::process(instance, batch, false)?, Vec::new())),
        World::Bucketer => Ok((
            Filtered { passed: batch.clone(), failed: Vec::new() },
            plugin::assign(instance, batch, arguments.buckets.get())?,
        )),
    });
    totals.in_plugin += began.elapsed();
    let (mut out, mut json) = (Vec::new(), JsonWriter::default());
    for (piece, result) in results {
        let (Filtered { passed, failed }, buckets) = result
            .unwrap_or_else(|reason| (Filtered { failed: vec![(piece, reason)], ..Filtered::default() }, Vec::new()));
        totals.written += passed.len() as u64;
        for (index, event) in passed.events().enumerate() {
            out.extend(buckets.get(index).into_iter().flat_map(|bucket| format!("{bucket}\t").into_bytes()));
            if arguments.json {
                json.write(&event, &mut out)
            } else {
                out.extend_from_slice(event.body)
            }
            out.push(b'\n');
        }
        for (batch, reason) in failed {
            totals.failed += batch.len() as u64;
            let body = batch.bodies.iter().next().unwrap_or_default();
            crate::observe::warn_rarely(
                "failures",
                format_args!("failed on {:?}: {reason}", crate::observe::excerpt(body, 200)),
            );
        }
    }
    out
}
