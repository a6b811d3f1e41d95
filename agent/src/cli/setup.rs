//! Where a run's configuration comes from: a file, or a few flags.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use toml::{Table, Value, toml};

use super::Which;
use crate::config::{Config, places};
use crate::process::HOST_NAME;
use crate::settings::Origin;
use crate::wire::certificates::{self, Request};
use crate::wire::tls::Files;

#[derive(Args, Clone)]
#[command(next_help_heading = "With no configuration file")]
pub struct Flags {
    /// Follow the files that match; may be repeated
    #[arg(long, value_name = "GLOB", requires = "to", conflicts_with_all = ["config", "central"], num_args = 1..)]
    tail: Vec<String>,
    /// Send to this collector; several fail over in order
    #[arg(long, value_name = "HOST:PORT", requires = "tail", num_args = 1..)]
    to: Vec<String>,
    /// The category of what --tail reads
    #[arg(long, value_name = "NAME", requires = "tail")]
    category: Option<String>,
    /// Where ca.pem, cert.pem and key.pem are [default: ./tls, or ~/.config/edge-agent/tls]
    #[arg(long, value_name = "DIR", conflicts_with = "config")]
    tls_dir: Option<PathBuf>,
    /// Where the collector listens [default: 0.0.0.0:4545]
    #[arg(long, value_name = "HOST:PORT", requires = "central", conflicts_with = "config")]
    listen: Option<String>,
}

pub fn from_file(which: &Which) -> Result<Config> {
    let Some(path) = which.config.clone().or_else(|| places::find_config(which.central)) else {
        let looked =
            Vec::from_iter(places::config_candidates(which.central).iter().map(|path| path.display().to_string()));
        bail!(
            "there is no configuration at {}; give --config FILE, use --tail and --to, or try `edge-agent demo`",
            looked.join(" or ")
        );
    };
    Config::load(&path, which.central)
}

impl Flags {
    /// Whether a collector runs on its defaults, with a CA of its own.
    pub fn is_bare_central(&self, which: &Which) -> bool {
        let told = which.data_dir.is_some() || self.listen.is_some() || self.tls_dir.is_some();
        which.central && which.config.is_none() && (told || places::find_config(true).is_none())
    }

    pub fn config(&self, which: &Which) -> Result<Config> {
        let mut table = match self.is_bare_central(which) {
            true => self.central(which)?,
            false if !self.tail.is_empty() => self.agent()?,
            false if which.data_dir.is_some() => {
                bail!("--data-dir goes with --tail or --central; in a file, set `data_dir`")
            }
            false => return from_file(which),
        };
        table.extend(which.data_dir.as_deref().map(|dir| ("data_dir".into(), text(dir))));
        // What was typed has been through the shell already.
        Config::parse(&table.to_string().replace("${", "$${"), Path::new(""), which.central)
    }

    fn agent(&self) -> Result<Table> {
        let near = Some(PathBuf::from("tls")).filter(|dir| dir.exists());
        let tls = tls_table(
            &self.tls_dir.clone().or(near).map_or_else(|| places::user_config_dir().map(|dir| dir.join("tls")), Ok)?,
        );
        let stores =
            Vec::from_iter(self.to.iter().cloned().map(|address| toml! { type = "network" address = address }));
        let (paths, category) = (self.tail.clone(), self.category.as_deref().unwrap_or("default"));
        Ok(toml! {
            tls = tls
            [[source]]
            type = "taildir"
            paths = paths
            category = category
            [[store]]
            name = "collectors"
            type = "failover"
            stores = stores
        })
    }

    fn central(&self, which: &Which) -> Result<Table> {
        let data_dir = places::data_dir(which.data_dir.as_deref(), &Origin::default(), true)?;
        let tls_dir = self.tls_dir.clone().unwrap_or(data_dir.join("tls"));
        if self.tls_dir.is_none() {
            crate::disk::make_private_dir(&data_dir)?;
            equip(&data_dir.join("ca"), &tls_dir)?;
        }
        let logs =
            crate::template::literal(data_dir.join("logs").to_str().context("the data directory's path is not UTF-8")?);
        let (tls, path) = (tls_table(&tls_dir), format!("{logs}/{{category}}/%Y-%m-%d_{{seq}}.log"));
        let listen = self.listen.clone().unwrap_or(format!("0.0.0.0:{}", crate::wire::native::DEFAULT_PORT));
        Ok(toml! {
            tls = tls
            [central]
            listen = listen
            [[store]]
            name = "files"
            type = "file"
            path = path
            rotate_size = "1GiB"
        })
    }
}

fn text(path: &Path) -> Value {
    path.to_string_lossy().as_ref().into()
}

fn tls_table(dir: &Path) -> Table {
    let Files { ca, cert, key } = Files::in_dir(dir);
    Table::from_iter([("ca", ca), ("cert", cert), ("key", key)].map(|(name, path)| (name.to_owned(), text(&path))))
}

/// Keeps the CA, and issues the collector's certificate anew, since addresses change.
fn equip(ca_dir: &Path, tls_dir: &Path) -> Result<()> {
    if !certificates::exists(ca_dir) {
        certificates::init(ca_dir)?;
    }
    let names = [HOST_NAME.clone(), "localhost".into(), "127.0.0.1".into(), "::1".into()].into_iter();
    let addresses =
        if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(|interface| !interface.is_loopback());
    let other_names = names
        .chain(addresses.map(|interface| interface.ip().to_string()))
        .filter(|name| certificates::is_host(name))
        .collect();
    certificates::issue(
        &Request { name: HOST_NAME.clone(), collector: true, other_names, days: certificates::DEFAULT_DAYS },
        ca_dir,
        tls_dir,
    )
}

/// How to connect an agent to a collector that runs on its defaults.
pub fn directions(config: &Config) -> Result<String> {
    let (data_dir, port) =
        (config.data_dir()?, config.central.as_ref().and_then(|central| central.listen.port()).unwrap_or(0));
    let ca = data_dir.join("ca");
    Ok(format!(
        "Logs are stored under {}\n\nTo connect an agent, issue its certificate here:\n\n    edge-agent cert issue web-1 --ca {} --out web-1\n\n\
         then copy the directory web-1 to that host, and run there:\n\n    edge-agent --tail '/var/log/*.log' --to {}:{port} --tls-dir web-1\n",
        data_dir.join("logs").display(),
        shlex::try_quote(&ca.to_string_lossy())?,
        *HOST_NAME,
    ))
}
