//! The commands that talk to a running agent.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Which, setup};
use crate::config::{Outline, places};
use crate::control::letters;
use crate::control::socket::{Client, Reply, Request, Sink};
use crate::pipeline::status::Status;
use crate::pipeline::{SpoolView, foreign_owner};
use crate::settings::Origin;

/// The data directories that may be meant, the likeliest first.
fn candidates(which: &Which) -> Result<Vec<PathBuf>> {
    if let Some(dir) = &which.data_dir {
        return Ok(vec![dir.clone()]);
    }
    if let Some(path) = &which.config {
        return Ok(vec![Outline::read(path, which.central)?.data_dir()?]);
    }
    let tiers = [which.central, true].into_iter().take(if which.central { 1 } else { 2 });
    let dirs = tiers.flat_map(|central| {
        let configured = places::config_candidates(central)
            .into_iter()
            .filter_map(move |path| Outline::read(&path, central).ok()?.data_dir().ok());
        configured.chain(places::data_dir(None, &Origin::default(), central)).chain([places::system_data(central)])
    });
    Ok(dirs.collect())
}

fn find(which: &Which) -> Result<Option<Client>> {
    candidates(which)?.iter().find_map(|dir| Client::connect(dir).transpose()).transpose()
}

fn connect(which: &Which) -> Result<Client> {
    let looked = candidates(which)?.first().map(|dir| dir.display().to_string()).unwrap_or_default();
    find(which)?.with_context(|| format!("no agent is running with its data in {looked}; start it, see why it ended with `journalctl -u 'edge-agent*'`, or give --config; a new `data_dir` takes a restart"))
}

fn show(reply: Reply) -> Result<()> {
    match reply {
        Reply::Out(text) => std::io::stdout().write_all(text.as_bytes())?,
        Reply::Remark(text) | Reply::End(Some(text)) => eprintln!("{text}"),
        Reply::End(None) => {}
    }
    Ok(())
}

pub fn ask(which: &Which, request: &Request) -> Result<()> {
    connect(which)?.ask(request, show)
}

pub fn fetch_status(which: &Which, files: bool, hosts: bool) -> Result<Status> {
    Ok(serde_json::from_str(&connect(which)?.status(files, hosts)?)?)
}

struct Terminal;

impl Sink for Terminal {
    async fn send(&mut self, reply: Reply) -> Result<()> {
        show(reply)
    }
}

/// Asks the running agent, or else opens the data directory itself.
pub fn spool(which: &Which, command: letters::Command) -> Result<()> {
    if let Some(client) = find(which)? {
        return client.ask(&Request::Spool(command), show);
    }
    let dir = candidates(which)?.into_iter().find(|dir| dir.join("spool").is_dir());
    let dir = dir.context("there is no spool yet; give --config or --data-dir if the agent has run with either")?;
    // Only a replay needs the interceptors and the routes.
    let configured =
        which.config.is_some() || (which.data_dir.is_none() && matches!(command, letters::Command::Replay));
    let config = configured.then(|| setup::from_file(which)).transpose();
    let config = if matches!(command, letters::Command::Replay) { config? } else { config.unwrap_or(None) };
    if let Some((user, group)) = foreign_owner(&dir) {
        // SAFETY: these take integers and an empty list, and the C library applies them to all threads.
        let dropped =
            unsafe { libc::setgroups(0, std::ptr::null()) == 0 && libc::setgid(group) == 0 && libc::setuid(user) == 0 };
        ensure!(dropped, "cannot become user {user}, who owns {}", dir.display());
    }
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?.block_on(async {
        let (data, view) = SpoolView::offline(&dir, config, matches!(command, letters::Command::Replay))?;
        let outcome = letters::run(command, view, &mut Terminal).await;
        data.close();
        outcome
    })
}
