//! The commands that talk to a running agent.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::Which;
use crate::config::{Config, Outline, places};
use crate::control::letters;
use crate::control::socket::{Client, Reply, Request, Sink};
use crate::pipeline::status::Status;
use crate::pipeline::{SpoolView, foreign_owner};
use crate::settings::Origin;

/// A data directory that may be meant, and the file that names it.
struct Candidate {
    dir: PathBuf,
    file: Option<PathBuf>,
    central: bool,
}

/// The likeliest first.
fn candidates(which: &Which) -> Result<Vec<Candidate>> {
    let configured = |file: PathBuf, central| {
        anyhow::Ok(Candidate { dir: Outline::read(&file, central)?.data_dir()?, file: Some(file), central })
    };
    if let Some(dir) = &which.data_dir {
        return Ok(vec![Candidate { dir: dir.clone(), file: which.config.clone(), central: which.central }]);
    }
    if let Some(file) = &which.config {
        return Ok(vec![configured(file.clone(), which.central)?]);
    }
    let tiers = [which.central, true].into_iter().take(if which.central { 1 } else { 2 });
    let found = tiers.flat_map(|central| {
        let files =
            places::config_candidates(central).into_iter().filter_map(move |file| configured(file, central).ok());
        let usual =
            places::data_dir(None, &Origin::default(), central).into_iter().chain([places::system_data(central)]);
        files.chain(usual.map(move |dir| Candidate { dir, file: None, central }))
    });
    Ok(found.collect())
}

fn find(which: &Which) -> Result<Option<Client>> {
    candidates(which)?.iter().find_map(|candidate| Client::connect(&candidate.dir).transpose()).transpose()
}

fn connect(which: &Which) -> Result<Client> {
    let looked = candidates(which)?.first().map(|first| first.dir.display().to_string()).unwrap_or_default();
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
    let found = candidates(which)?.into_iter().find(|candidate| candidate.dir.join("spool").is_dir());
    let Candidate { dir, file, central } =
        found.context("there is no spool yet; give --config or --data-dir if the agent has run with either")?;
    // Only a replay needs the interceptors and the routes.
    let replaying = matches!(command, letters::Command::Replay);
    let config = file.map(|file| Config::load(&file, central)).transpose();
    let config = if replaying { config? } else { config.unwrap_or(None) };
    if let Some((user, group)) = foreign_owner(&dir) {
        // SAFETY: these take integers and an empty list, and the C library applies them to all threads.
        let dropped =
            unsafe { libc::setgroups(0, std::ptr::null()) == 0 && libc::setgid(group) == 0 && libc::setuid(user) == 0 };
        ensure!(dropped, "cannot become user {user}, who owns {}", dir.display());
    }
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?.block_on(async {
        let (data, view) = SpoolView::offline(&dir, config, replaying)?;
        let outcome = letters::run(command, view, &mut Terminal).await;
        if replaying {
            data.settle_dead_letters().await;
        }
        data.close();
        outcome
    })
}
