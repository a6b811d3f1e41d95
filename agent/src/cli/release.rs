//! The `release` commands, and `update`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Subcommand, value_parser};

use super::say;
use crate::config::{Outline, places};
use crate::disk;
use crate::update::manifest;
use crate::update::publish::Directory;
use crate::updater::Updater;

#[derive(Subcommand)]
pub enum Command {
    /// Write release.key, which signs and stays secret, and release.pub, for every host
    Keygen {
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Add a release; what is not given is carried over from the last
    Publish {
        #[command(flatten)]
        signing: Signing,
        /// A new binary; repeat it for each target
        #[arg(long, value_name = "FILE")]
        binary: Vec<PathBuf>,
        /// The binaries' version [default: what this machine's says]
        #[arg(long, requires = "binary")]
        version: Option<String>,
        /// Configuration and plugins, to be laid over each host's configuration directory
        #[arg(long, value_name = "DIR")]
        files: Option<PathBuf>,
        /// How much of the fleet gets it
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u8).range(..=100))]
        percent: u8,
    },
    /// Widen, pause or take back the newest release
    #[command(group(ArgGroup::new("step").required(true)))]
    Rollout {
        #[command(flatten)]
        signing: Signing,
        /// How much of the fleet gets it; this also ends a pause
        #[arg(long, group = "step", value_name = "N", value_parser = value_parser!(u8).range(..=100))]
        percent: Option<u8>,
        /// Let no more hosts change
        #[arg(long, group = "step")]
        pause: bool,
        /// Send every host back to the last release that had reached them all
        #[arg(long, group = "step")]
        revert: bool,
        /// With --revert: the number of another release to go back to
        #[arg(long, value_name = "N", requires = "revert", conflicts_with_all = ["percent", "pause"])]
        to: Option<u64>,
    },
}

#[derive(Args)]
pub struct Signing {
    /// The release.key
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The directory that is served
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// The release.pub of another key that signed it last
    #[arg(long, value_name = "FILE")]
    trust: Vec<PathBuf>,
    /// How long hosts accept the manifest
    #[arg(long, value_name = "N", default_value_t = 90)]
    days: u32,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Keygen { out } => {
            ensure!(
                !out.join("release.key").exists(),
                "{} holds a key already, which hosts may trust; name another directory",
                out.display()
            );
            let (private, public) = manifest::generate_key()?;
            std::fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
            disk::replace(&out.join("release.pub"), public.as_bytes(), 0o644)?;
            disk::replace(&out.join("release.key"), private.as_bytes(), 0o600)?;
            Ok(say!(
                "Wrote release.key and release.pub in {}. Keep the first secret, and give the second to every host.",
                out.display()
            )?)
        }
        Command::Publish { signing, binary, version, files, percent } => {
            sign(&signing, |directory| directory.publish(&binary, version, files.as_deref(), percent))
        }
        Command::Rollout { signing, percent, pause, revert, to } => sign(&signing, |directory| {
            ensure!(
                !directory.manifest.releases.is_empty(),
                "{} has no release yet; publish one first",
                signing.dir.display()
            );
            (directory.manifest.percent, directory.manifest.paused) =
                (percent.unwrap_or(directory.manifest.percent), pause);
            if revert {
                let earlier = directory
                    .revert(to)?
                    .map_or("what hosts had before any release".into(), |release| release.to_string());
                say!("Going back to {earlier}, under a new number.")?;
            }
            Ok(())
        }),
    }
}

fn sign(signing: &Signing, change: impl FnOnce(&mut Directory) -> Result<()>) -> Result<()> {
    let mut directory = Directory::open(&signing.dir, &signing.key, &signing.trust)?;
    change(&mut directory)?;
    directory.save(signing.days)?;
    let manifest = &directory.manifest;
    let (newest, paused) =
        (manifest.releases.last().context("there is no release")?, if manifest.paused { ", paused" } else { "" });
    Ok(say!(
        "Signed: {newest} goes to {}% of hosts{paused}. Sign again within {} days.",
        manifest.percent,
        signing.days
    )?)
}

#[derive(Args)]
pub struct UpdateArguments {
    /// The configuration [default: agent.toml or central.toml in /etc/edge-agent]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Update the collector
    #[arg(long)]
    central: bool,
    /// Fetch and verify, and change nothing
    #[arg(long)]
    check: bool,
}

pub fn update(UpdateArguments { config, central, check }: UpdateArguments) -> Result<()> {
    let mut updater = Updater::new(Outline::read(&config.unwrap_or_else(|| places::system_config(central)), central)?)?;
    Ok(say!("{}", if check { updater.check()? } else { updater.run()? })?)
}
