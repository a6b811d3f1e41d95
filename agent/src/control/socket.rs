//! The control socket, in the data directory: one line of JSON in, lines of JSON out.

use std::fs::{File, Permissions};
use std::io::{BufRead, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};

use super::tap::Tap;
use super::{Agent, Selection, letters};
use crate::event::json::JsonWriter;
use crate::observe::inert;

const NAME: &str = "control.sock";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status { files: bool, hosts: bool },
    Reload,
    Tap { selection: Selection, json: bool },
    Spool(letters::Command),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// For standard output.
    Out(String),
    /// For standard error.
    Remark(String),
    /// The last, with the error if there was one.
    End(Option<String>),
}

pub trait Sink: Send {
    fn send(&mut self, reply: Reply) -> impl Future<Output = Result<()>> + Send;
}

impl Sink for OwnedWriteHalf {
    async fn send(&mut self, reply: Reply) -> Result<()> {
        Ok(self.write_all((serde_json::to_string(&reply)? + "\n").as_bytes()).await?)
    }
}

/// A socket's path may have only 108 bytes, so it is reached through the open directory.
fn short_path(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd()).into()
}

pub fn listen(agent: &Arc<Agent>, data_dir: &Path) -> Result<()> {
    let bind = || {
        let dir = File::open(data_dir)?;
        // The directory's lock shows that no other agent listens here.
        crate::disk::existing(std::fs::remove_file(short_path(&dir)))?;
        let listener = UnixListener::bind(short_path(&dir))?;
        std::fs::set_permissions(short_path(&dir), Permissions::from_mode(0o600)).map(|()| listener)
    };
    let (listener, agent) =
        (bind().with_context(|| format!("cannot make {}", data_dir.join(NAME).display()))?, agent.clone());
    agent.crew.clone().spawn_until_stop(async move {
        let own = rustix::process::geteuid().as_raw();
        loop {
            match listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| [0, own].contains(&peer.uid())) => {
                    drop(tokio::spawn(serve(agent.clone(), stream)))
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn serve(agent: Arc<Agent>, stream: UnixStream) {
    let (reader, mut sink) = stream.into_split();
    let (mut reader, mut line) = (BufReader::new(reader.take(64 << 10)), String::new());
    let answer = async {
        reader.read_line(&mut line).await?;
        match serde_json::from_str(&line).context("the running agent is of another version; restart it")? {
            Request::Status { files, hosts } => {
                sink.send(Reply::Out(serde_json::to_string_pretty(&agent.status(files, hosts).await)?)).await
            }
            Request::Reload => {
                for cause in agent.reload().await.context("not reloaded, so the old configuration stays")? {
                    sink.send(Reply::Remark(format!("skipped {cause}"))).await?;
                }
                sink.send(Reply::Out("Reloaded.\n".into())).await
            }
            Request::Tap { selection, json } => {
                let tap = Tap::open(&agent.pipeline.read().await.data.spool, selection);
                tokio::select! { ended = follow(&tap, json, &mut sink) => ended, _ = reader.read_u8() => Ok(()) }
            }
            Request::Spool(command) => {
                let view = agent.pipeline.read().await.spool_view();
                letters::run(command, view, &mut sink).await
            }
        }
    };
    let error = answer.await.err().map(|error| format!("{error:#}"));
    let _ = sink.send(Reply::End(error)).await;
}

async fn follow(tap: &Tap, as_json: bool, sink: &mut impl Sink) -> Result<()> {
    let mut json = JsonWriter::default();
    loop {
        let (batches, mut out) = (tap.next().await, Vec::new());
        for event in batches.iter().flat_map(|batch| batch.events()) {
            match as_json {
                true => json.write_line(&event, &mut out),
                false => writeln!(out, "{}", inert(&String::from_utf8_lossy(event.body)))?,
            }
        }
        if let missed @ 1.. = tap.take_missed() {
            sink.send(Reply::Remark(format!(
                "(too slow to show about {missed} events; they are delivered all the same)"
            )))
            .await?;
        }
        if !out.is_empty() {
            sink.send(Reply::Out(String::from_utf8(out)?)).await?;
        }
    }
}

/// The client's end.
pub struct Client(std::os::unix::net::UnixStream);

impl Client {
    /// `None` if no agent runs there.
    pub fn connect(data_dir: &Path) -> Result<Option<Client>> {
        match File::open(data_dir).and_then(|dir| std::os::unix::net::UnixStream::connect(short_path(&dir))) {
            Ok(stream) => Ok(Some(Client(stream))),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
            Err(error) => bail!(
                "cannot reach the agent in {}: {error}; run this as root, or as the agent's user",
                data_dir.display()
            ),
        }
    }

    /// As JSON.
    pub fn status(self, files: bool, hosts: bool) -> Result<String> {
        self.0.set_read_timeout(Some(Duration::from_secs(if files { 30 } else { 8 })))?;
        let mut json = String::new();
        self.ask(&Request::Status { files, hosts }, |reply| {
            if let Reply::Out(text) = reply {
                json = text;
            }
            Ok(())
        })?;
        Ok(json)
    }

    /// Hands each reply but the last to `show`.
    pub fn ask(mut self, request: &Request, mut show: impl FnMut(Reply) -> Result<()>) -> Result<()> {
        writeln!(self.0, "{}", serde_json::to_string(request)?)?;
        for line in std::io::BufReader::new(self.0).lines() {
            match serde_json::from_str(&line.context("the agent runs, and does not answer; it may be frozen")?)? {
                Reply::End(error) => return error.map_or(Ok(()), |error| Err(anyhow!(error))),
                reply => show(reply)?,
            }
        }
        bail!("the agent has stopped")
    }
}
