//! What `netcat` and `syslog` share: connections and datagrams, up to where bytes become events.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncWriteExt, Interest};

use super::funnel::Funnel;
use super::listener::{Connection, Door, Endpoint, ip_of};
use super::stream::{Framing, Reader, Sender};
use super::{Prepared, Site};
use crate::event::{Batch, BatchBuilder, is_piece};
use crate::observe;
use crate::settings::Period;
use crate::wire::tls;

/// Read buffers of all of a source's connections together.
const BUFFERS: usize = 8 << 20;
const MAX_DATAGRAM: usize = 256 << 10;

pub trait Protocol: Clone + Send + Sync + 'static {
    type Framing: Framing;

    fn framing(&self) -> Self::Framing;

    fn datagram(&self, datagram: &[u8], out: &mut BatchBuilder);
}

/// The keys that such sources have in common.
pub struct Options<'a> {
    pub tls: Option<&'a tls::Choice>,
    pub verify_clients: Option<bool>,
    pub max_connections: Option<std::num::NonZeroUsize>,
    pub idle_timeout: Option<Period>,
}

impl Options<'_> {
    /// With a digest of its certificates.
    pub fn door(&self, site: &Site) -> Result<(Door, Option<String>)> {
        let files = self.tls.and_then(|choice| choice.files(site.origin, site.tls));
        let tls = files.as_ref().map(|files| files.acceptor(self.verify_clients.unwrap_or(true))).transpose()?;
        Ok((Door::new(tls, self.max_connections.map_or(10_000, Into::into)), files.map(|files| files.digest())))
    }

    /// A client that is cut off may lose its next line, so the default is patient.
    pub fn idle_timeout(&self) -> Duration {
        self.idle_timeout.map_or(Duration::from_secs(86_400), |period| period.0)
    }
}

pub fn prepare(
    protocol: impl Protocol,
    endpoints: Vec<Endpoint>,
    options: Options,
    ack: bool,
    site: &Site,
) -> Result<Prepared> {
    let datagrams = endpoints.iter().any(|endpoint| endpoint.datagrams);
    let plain = options.tls.is_none_or(|choice| matches!(choice, tls::Choice::Switch(false)));
    ensure!(!datagrams || (plain && !ack), "datagrams have no `tls` and no `ack`; listen on TCP");
    let ((door, credentials), idle_timeout) = (options.door(site)?, options.idle_timeout());
    let own = endpoints.clone();
    let prepared = Prepared::new(move |post| {
        let funnel = Funnel::new(post.intake, &post.crew);
        for endpoint in &own {
            let (protocol, funnel, name) = (protocol.clone(), funnel.clone(), funnel.intake.name().to_owned());
            if endpoint.datagrams {
                let socket = endpoint.bind()?.register()?;
                // Read now, since the task may not run before the first drops.
                let dropped = kernel_drops(socket.get_ref());
                post.crew.spawn(receive(socket, dropped, protocol, funnel));
            } else {
                door.clone().open(&name, endpoint, &post.crew, move |connection| {
                    serve(connection, protocol.framing(), funnel.clone(), idle_timeout, ack)
                })?;
            }
        }
        Ok(())
    });
    Ok(Prepared { endpoints, credentials, ..prepared })
}

async fn serve(
    connection: Connection,
    framing: impl Framing,
    funnel: Funnel,
    idle_timeout: Duration,
    ack: bool,
) -> Result<()> {
    let (share, sender) = (connection.sharer(), Sender::of(&connection));
    let mut reader = Reader::new(connection.stream, framing, funnel.clone());
    reader.sender = sender;
    reader.idle_timeout = Some(idle_timeout);
    let mut replying = ack;
    while let Some(batches) = reader.next(share(BUFFERS), funnel.crew.stopping()).await {
        let pieces = |batch: &Batch| batch.events().filter(|event| is_piece(event.note)).count();
        let lines: usize = batches.iter().filter(|_| replying).map(|batch| batch.len() - pieces(batch)).sum();
        if lines == 0 {
            funnel.send(batches, Vec::new()).await;
            continue;
        }
        funnel.send_for_reply(batches).await.await.context("the agent is stopping")?;
        let reply =
            async { reader.input.write_all("OK\n".repeat(lines).as_bytes()).await.and(reader.input.flush().await) };
        // What a client sent before it stopped listening is still wanted.
        replying = tokio::select! {
            biased;
            sent = tokio::time::timeout(idle_timeout, reply) => matches!(sent, Ok(Ok(()))),
            () = funnel.crew.stopping() => false,
        };
    }
    let _ = tokio::time::timeout(Duration::from_secs(1), reader.input.shutdown()).await;
    reader.outcome()
}

async fn receive(socket: AsyncFd<OwnedFd>, mut dropped: u32, protocol: impl Protocol, funnel: Funnel) {
    let (mut buffer, mut last_rounds) = (vec![0; MAX_DATAGRAM], 256);
    let mut next = |socket: &OwnedFd, out: &mut Vec<(Sender, BatchBuilder)>| {
        let (size, whole_size, peer) = rustix::net::recvfrom(socket, &mut buffer[..], rustix::net::RecvFlags::TRUNC)?;
        if whole_size > size {
            observe::lose(1, "datagram_cut", "the end of a datagram over 256 KiB; send such lines over a stream");
        }
        let peer = peer.and_then(ip_of);
        if out.last().is_none_or(|(sender, _)| sender.peer != peer) {
            out.push((Sender { peer, agent: None }, BatchBuilder::default()));
        }
        protocol.datagram(&buffer[..size], &mut out.last_mut().expect("just pushed").1);
        std::io::Result::Ok(size + 64)
    };
    while last_rounds > 0 {
        let mut builders = Vec::new();
        let first = funnel
            .crew
            .unless_stopping(socket.async_io(Interest::READABLE, |socket| next(socket, &mut builders)))
            .await;
        let (mut size, limit) = (0, funnel.intake.read_size());
        while size < limit
            && let Ok(more) = next(socket.get_ref(), &mut builders)
        {
            size += more;
        }
        if first.is_none() {
            last_rounds = if size == 0 { 0 } else { last_rounds - 1 };
        }
        let shared = funnel.intake.shared();
        funnel
            .send(
                builders.into_iter().map(|(sender, builder)| builder.finish(sender.stamp(shared.clone()))).collect(),
                Vec::new(),
            )
            .await;
        let now = kernel_drops(socket.get_ref());
        if let lost @ 1.. = now.wrapping_sub(std::mem::replace(&mut dropped, now)) {
            observe::lose(
                lost.into(),
                "datagram_overflow",
                format_args!(
                    "datagrams came to {} faster than it could take them; TCP holds senders back",
                    funnel.intake.name()
                ),
            );
        }
    }
}

/// How many datagrams the kernel has dropped for want of room in this socket's buffer.
fn kernel_drops(socket: &OwnedFd) -> u32 {
    const DROPS: usize = 8;
    let mut counters = [0u32; DROPS + 1];
    let mut size = size_of_val(&counters) as libc::socklen_t;
    // SAFETY: the descriptor is open, and the kernel writes at most `size` bytes to `counters`.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            counters.as_mut_ptr().cast(),
            &mut size,
        )
    };
    counters[DROPS]
}
