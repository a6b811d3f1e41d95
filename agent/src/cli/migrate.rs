//! `migrate`: TOML on standard output, and remarks on standard error.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::count;
use crate::config::{self, Config};
use crate::migrate::{self, System, Verdict};
use crate::pipeline::Blueprint;

#[derive(Args)]
pub struct Arguments {
    /// Whose configuration it is
    #[arg(long, value_name = "SYSTEM", ignore_case = true)]
    from: System,
    /// The configuration
    file: PathBuf,
    /// Which of a Flume file's agents
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
}

pub fn run(Arguments { from, file, agent }: Arguments) -> Result<()> {
    let translation = migrate::translate(from, &config::read(&file)?, agent.as_deref())
        .with_context(|| format!("cannot translate {}", file.display()))?;
    std::io::stdout().write_all(translation.toml.as_bytes())?;
    for remark in &translation.remarks {
        eprintln!("{}:{}: {remark}", file.display(), remark.line);
    }
    let unsupported = translation.remarks.iter().filter(|remark| remark.verdict == Verdict::Unsupported).count();
    ensure!(
        unsupported == 0,
        "{} unsupported; see TODO at the top of the output",
        count(unsupported as u64, "setting")
    );
    // The environment that it will run in is not this one.
    if !translation.toml.contains("${") {
        let config = Config::parse(&translation.toml, "output".as_ref(), false);
        config.and_then(|config| Blueprint::prepare(config, "".as_ref())).context("the output needs a correction")?;
    }
    Ok(())
}
