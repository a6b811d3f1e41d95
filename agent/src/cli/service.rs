//! `service install` and `service uninstall`. Each is a list of steps, so `--print` can show it.

use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;

use super::{Which, say};
use crate::config::Config;
use crate::config::places::{self, own_unit};
use crate::disk;
use crate::process::user_ids;
use crate::update::installation::{BASE, BINARY, Installation, check_only_root_writes};

const UNITS: [&str; 2] =
    [include_str!("../../../conf/edge-agent.service"), include_str!("../../../conf/edge-agent-central.service")];
const UPDATE_UNITS: [(&str, &str); 2] = [
    ("service", include_str!("../../../conf/edge-agent-update.service")),
    ("timer", include_str!("../../../conf/edge-agent-update.timer")),
];
const PACKAGED_BINARY: &str = "/usr/bin/edge-agent";
const LOCAL_BINARY: &str = "/usr/local/bin/edge-agent";
const DEFAULT_USER: &str = "edge-agent";

#[derive(Subcommand)]
pub enum Command {
    /// Check the configuration, then install, enable and start the systemd service
    Install {
        /// The configuration [default: agent.toml or central.toml in /etc/edge-agent]
        #[arg(short, long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Install the collector
        #[arg(long)]
        central: bool,
        /// Whom it runs as; the user is made if need be
        #[arg(long, value_name = "NAME", default_value = DEFAULT_USER)]
        user: String,
        /// Show what would be done, and do nothing
        #[arg(long)]
        print: bool,
    },
    /// Stop and remove the services, and keep the configuration and the data
    Uninstall {
        /// Only the collector
        #[arg(long)]
        central: bool,
        /// Show what would be done, and do nothing
        #[arg(long)]
        print: bool,
    },
}

enum Step {
    Run(Vec<String>),
    Write(PathBuf, String),
    /// A check with the rights that the service will have, and what to do if it fails.
    CheckAs {
        user: String,
        words: Vec<String>,
        advice: String,
    },
}

fn command<const N: usize>(words: [&str; N]) -> Step {
    Step::Run(words.map(Into::into).into())
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let joined = |words: &[String]| shlex::try_join(words.iter().map(String::as_str)).map_err(|_| fmt::Error);
        match self {
            Step::Run(words) => f.write_str(&joined(words)?),
            Step::Write(path, text) => write!(f, "cat > {} <<'EOF'\n{text}EOF", path.display()),
            Step::CheckAs { user, words, .. } => write!(f, "runuser -u {user} -- {}", joined(words)?),
        }
    }
}

impl Step {
    fn take(&self) -> Result<()> {
        let (words, user, advice) = match self {
            Step::Write(path, text) => {
                return disk::replace(path, text.as_bytes(), 0o644)
                    .with_context(|| format!("cannot write {}", path.display()));
            }
            Step::Run(words) => (words, None, ""),
            Step::CheckAs { user, words, advice } => (words, Some(user), advice.as_str()),
        };
        let mut command = process::Command::new(&words[0]);
        if let Some((uid, gid)) = user.and_then(|user| user_ids(user)) {
            command.uid(uid).gid(gid).env_clear().env("HOME", places::SYSTEM_DATA);
        }
        let status = command.args(&words[1..]).status().with_context(|| format!("cannot run {}", words[0]))?;
        ensure!(status.success(), "this failed: {self}{advice}");
        Ok(())
    }
}

pub fn run(command: Command) -> Result<()> {
    let (steps, print, done) = match command {
        Command::Install { config, central, user, print } => {
            (install(config, central, &user, print)?, print, "The service is running; see `edge-agent status`.")
        }
        Command::Uninstall { central, print } => {
            (uninstall(central), print, "The service is removed. Its configuration and data are kept.")
        }
    };
    if print {
        return steps.iter().try_for_each(|step| Ok(say!("{step}")?));
    }
    ensure!(rustix::process::geteuid().is_root(), "this takes root; use sudo, or --print to see the steps");
    ensure!(Path::new("/run/systemd/system").exists(), "systemd is not running here; --print shows the steps");
    steps.iter().try_for_each(Step::take)?;
    Ok(say!("{done}")?)
}

fn packaged_unit(name: &str) -> PathBuf {
    Path::new("/lib/systemd/system").join(name)
}

fn install(path: Option<PathBuf>, central: bool, user: &str, print: bool) -> Result<Vec<Step>> {
    let plain = |text: &str| {
        !text.is_empty()
            && !text.starts_with('-')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
    };
    ensure!(plain(user) && !user.contains('/'), "{user:?} is not a user name");

    let path = std::path::absolute(path.unwrap_or(places::system_config(central)))?;
    // The steps can be shown before there is a configuration to check.
    let config = (!print || path.exists())
        .then(|| super::validated(&Which { config: Some(path.clone()), central, data_dir: None }))
        .transpose()?
        .map(|blueprint| blueprint.config);
    let central = config.as_ref().map_or(central, |config| config.central.is_some());
    let path = path
        .to_str()
        .filter(|path| plain(path))
        .context("a service's configuration needs a path of letters, digits and _-./")?;

    let mut steps = Vec::new();
    if user_ids(user).is_none() {
        steps.push(command([
            "useradd",
            "--system",
            "--user-group",
            "--no-create-home",
            "--home-dir",
            places::SYSTEM_DATA,
            "--shell",
            "/usr/sbin/nologin",
            user,
        ]));
    }
    let running = std::env::current_exe()?;
    let binary = if running == Path::new(PACKAGED_BINARY) { PACKAGED_BINARY } else { LOCAL_BINARY };
    let mut changed = running != Path::new(binary) && std::fs::read(&running).ok() != std::fs::read(binary).ok();
    steps.extend(changed.then(|| command(["install", "-D", &running.to_string_lossy(), binary])));
    steps.extend(config.iter().flat_map(|config| grant(config, user)));
    let words = [binary, "validate", "--config", path].into_iter().chain(central.then_some("--central"));
    steps.push(Step::CheckAs { user: user.into(), words: words.map(Into::into).collect(), advice: String::new() });

    let (name, installation) = (places::unit(central), config.as_ref().and_then(Config::installation));
    if let Some((config, installation)) = config.as_ref().zip(installation.as_ref()) {
        let above = written_dirs(config).find(|dir| installation.dir.starts_with(dir));
        ensure!(
            above.is_none(),
            "the service cannot write in {}, since root runs updates from below it; choose a directory inside it",
            above.unwrap_or_default().display()
        );
        check_only_root_writes(&installation.dir)?;
        steps.extend(seed(installation, binary));
    }
    let started =
        installation.as_ref().map_or(binary.into(), |installation| installation.dir.join("current").join(BINARY));
    let unit = UNITS[usize::from(central)]
        .replace(PACKAGED_BINARY, &started.to_string_lossy())
        .replace(&*places::system_config(central).to_string_lossy(), path)
        .replace("User=edge-agent", &format!("User={user}"));
    if [own_unit(name), packaged_unit(name)].iter().find_map(|path| std::fs::read_to_string(path).ok()).as_ref()
        != Some(&unit)
        || print
    {
        steps.extend([Step::Write(own_unit(name), unit), command(["systemctl", "daemon-reload"])]);
        changed = true;
    }
    steps.extend([
        command(["systemctl", "--quiet", "enable", name]),
        command(["systemctl", if changed { "restart" } else { "reload-or-restart" }, name]),
    ]);
    steps.extend(if installation.is_some() { start_updates(central, path) } else { end_updates(central) });
    Ok(steps)
}

/// Makes the installed binary the version that the first update starts from.
fn seed(installation: &Installation, binary: &str) -> Vec<Step> {
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let base = installation.version(BASE);
    let mut steps = vec![
        command(["install", "-d", "-m", "755", &text(base.clone())]),
        command(["ln", "-sfT", binary, &text(base.join(BINARY))]),
    ];
    for link in ["current", "good"].into_iter().filter(|link| installation.linked(link).is_err()) {
        steps.push(command(["ln", "-sT", &format!("versions/{BASE}"), &text(installation.dir.join(link))]));
    }
    steps
}

fn update_unit(central: bool, kind: &str) -> String {
    places::unit(central).replace(".service", &format!("-update.{kind}"))
}

fn start_updates(central: bool, config: &str) -> Vec<Step> {
    let units = UPDATE_UNITS.map(|(kind, unit)| {
        let unit = unit
            .replace("Paths=/etc/edge-agent", &format!("Paths={}", Path::new(config).with_file_name("").display()))
            .replace("updates/agent", &format!("updates/{}", places::tier(central)))
            .replace("/etc/edge-agent/agent.toml", &format!("{config}{}", if central { " --central" } else { "" }));
        Step::Write(own_unit(&update_unit(central, kind)), unit)
    });
    let enable = command(["systemctl", "--quiet", "enable", "--now", &update_unit(central, "timer")]);
    units.into_iter().chain([command(["systemctl", "daemon-reload"]), enable]).collect()
}

fn end_updates(central: bool) -> Vec<Step> {
    let names = ["timer", "service"].map(|kind| update_unit(central, kind));
    let steps = names.iter().filter(|name| own_unit(name).exists()).flat_map(|name| {
        [
            command(["systemctl", "--quiet", "disable", "--now", name]),
            command(["rm", &own_unit(name).to_string_lossy()]),
        ]
    });
    steps.collect()
}

fn written_dirs(config: &Config) -> impl Iterator<Item = PathBuf> {
    let own_data = config.names_data_dir().then(|| config.data_dir().ok()).flatten();
    config.stores.iter().flat_map(|store| store.directories()).chain(own_data)
}

/// Lets the user read its key, and makes the directories that it will write in.
fn grant(config: &Config, user: &str) -> Vec<Step> {
    let (mut steps, group) = (Vec::new(), user_ids(user).map_or(user.to_owned(), |(_, gid)| gid.to_string()));
    if config.tls.key.exists() {
        let key = config.tls.key.to_string_lossy();
        steps.extend([command(["chgrp", &group, &key]), command(["chmod", "g+r", &key])]);
    }
    for dir in written_dirs(config).filter(|dir| !dir.exists()) {
        steps.push(command(["install", "-d", "-m", "750", "-o", user, "-g", &group, &dir.to_string_lossy()]));
    }
    // One that exists may be shared, as /var/log is, so it is not taken over unasked.
    for dir in written_dirs(config).filter(|dir| dir.exists()).map(|dir| dir.to_string_lossy().into_owned()) {
        let advice =
            format!("; the service cannot write there, so name a new directory, or run `chown -R {user}: {dir}`");
        steps.push(Step::CheckAs { user: user.into(), words: vec!["test".into(), "-w".into(), dir], advice });
    }
    steps
}

fn uninstall(only_central: bool) -> Vec<Step> {
    let mut steps = Vec::new();
    for central in [false, true].into_iter().skip(only_central.into()) {
        let name = places::unit(central);
        steps.extend(end_updates(central));
        steps.extend(
            (own_unit(name).exists() || packaged_unit(name).exists())
                .then(|| command(["systemctl", "--quiet", "disable", "--now", name])),
        );
        steps.extend(own_unit(name).exists().then(|| command(["rm", &own_unit(name).to_string_lossy()])));
    }
    steps.push(command(["systemctl", "daemon-reload"]));
    steps
}
