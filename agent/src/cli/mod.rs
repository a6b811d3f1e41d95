//! The command line.

mod cert;
mod demo;
mod generate;
mod migrate;
mod once;
mod plugin;
mod release;
mod remote;
mod run;
mod service;
mod setup;
mod status;
mod top;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};

use crate::control::socket::Request;
use crate::control::{Selection, letters};
use crate::observe;
use crate::pipeline::Blueprint;
use crate::update::fetch::Server;

/// Ships logs without losing or repeating a line: an agent on each host, and with --central
/// the collector that stores them.
#[derive(Parser)]
#[command(name = "edge-agent", version = crate::process::version(), args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::Arguments,
}

#[derive(Subcommand)]
enum Command {
    /// Run a small fleet on loopback: an agent, two collectors and a failover
    Demo {
        /// Keep it running, and show the dashboard
        #[arg(long)]
        serve: bool,
    },
    /// Check a configuration, its certificates and its plugins, and open no connection
    Validate(Which),
    /// Say whether the running agent is well and, if not, why
    Status(status::Arguments),
    /// Watch the rates by source, category and store
    Top(Which),
    /// Watch events live, after the interceptors
    Tap {
        /// Only these categories, with * and ?
        #[arg(value_name = "CATEGORY_GLOB")]
        category: Option<String>,
        /// Only from this host or certificate name
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        /// Print each event as JSON, with its category, time and headers
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        which: Which,
    },
    /// Have the running agent read its configuration, plugins and certificates again
    Reload(Which),
    /// Look into the spool, and deal with dead letters
    #[command(mut_args(|argument| argument.global(true)))]
    Spool {
        #[command(subcommand)]
        command: letters::Command,
        #[command(flatten)]
        which: Which,
    },
    /// Make a CA, and certificates for agents and collectors
    #[command(subcommand)]
    Cert(cert::Command),
    /// Write, build and try plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Turn a configuration of Scribe, Flume or Kids into one of edge-agent
    Migrate(migrate::Arguments),
    /// Install or remove the systemd service
    #[command(subcommand)]
    Service(service::Command),
    /// Sign releases, and roll them out to a fleet
    #[command(subcommand)]
    Release(release::Command),
    /// Install the release that this host should run, and take it back if it fails
    Update(release::UpdateArguments),
    /// Make the schema, the reference, manual pages and shell completions
    #[command(subcommand)]
    Generate(generate::Command),
}

/// Which agent is meant.
#[derive(Args, Clone, Default)]
struct Which {
    /// The configuration [default: agent.toml or central.toml, in ~/.config/edge-agent or /etc/edge-agent]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Be, or mean, the collector
    #[arg(long)]
    central: bool,
    /// The data directory, when there is no configuration file
    #[arg(long, value_name = "DIR", conflicts_with = "config")]
    data_dir: Option<PathBuf>,
}

pub fn main(version: &'static str) -> ExitCode {
    crate::process::VERSION.get_or_init(|| version);
    crate::process::tune();
    observe::start_log();
    // A stage that died must not leave the rest looking healthy: the service manager restarts us.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let cli = Cli::parse();
    let outcome = match cli.command {
        None => run::run(cli.run),
        Some(Command::Demo { serve }) => demo::run(serve),
        Some(Command::Validate(which)) => validate(&which),
        Some(Command::Status(arguments)) => status::run(arguments),
        Some(Command::Top(which)) => top::run(&which),
        Some(Command::Tap { category, host, json, which }) => {
            remote::ask(&which, &Request::Tap { selection: Selection { category, host }, json })
        }
        Some(Command::Reload(which)) => remote::ask(&which, &Request::Reload),
        Some(Command::Spool { command, which }) => remote::spool(&which, command),
        Some(Command::Service(command)) => service::run(command),
        Some(Command::Generate(command)) => generate::run(command),
        Some(Command::Release(command)) => release::run(command),
        Some(Command::Update(arguments)) => release::update(arguments),
        Some(Command::Migrate(arguments)) => migrate::run(arguments),
        Some(Command::Cert(command)) => cert::run(command),
        Some(Command::Plugin(command)) => plugin::run(command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output, such as `head`, has had enough.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Like `println!`, but a closed pipe is an error and not a crash.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($text)*)
    }};
}
use say;

fn validated(which: &Which) -> Result<Blueprint> {
    let config = setup::from_file(which)?;
    // The agent's own cache saves compiling, but must not get files that it cannot read.
    let (own, scratch) = (crate::pipeline::plugin_cache(&config.data_dir()?), tempfile::tempdir());
    let is_ours = config
        .data_dir()?
        .symlink_metadata()
        .is_ok_and(|found| std::os::unix::fs::MetadataExt::uid(&found) == rustix::process::geteuid().as_raw());
    let cache = scratch.as_ref().ok().filter(|_| !is_ours).map_or(own.as_path(), |scratch| scratch.path());
    if let Some(update) = &config.update {
        Server::new(update, &config.origin)
            .with_context(|| format!("[update] in {} is wrong", config.origin.file.display()))?;
    }
    let blueprint = Blueprint::prepare(config, cache)?;
    let skipped = Vec::from_iter(blueprint.config.skipped.values().cloned());
    anyhow::ensure!(skipped.is_empty(), "an agent would skip {}", skipped.join("\nand "));
    Ok(blueprint)
}

fn validate(which: &Which) -> Result<()> {
    let Blueprint { config, sources, stores, .. } = validated(which)?;
    let (sources, stores) = (count(sources.len() as u64, "source"), count(stores.len() as u64, "store"));
    Ok(say!("{} is valid: {sources}, {stores}", config.origin.file.display())?)
}

/// "1 event", "12,000 events"
fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}
