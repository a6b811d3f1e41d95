//! Reads a stream that cannot be read twice, such as a pipe or a connection, into a funnel.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::funnel::Funnel;
use super::lines::{Charset, Held, Joiner, Joining, Multiline, Splitter};
use crate::event::{Attribute, Batch, BatchBuilder, HOST_HEADER, PARTIAL, Shared};
use crate::wire::tls;

/// Room before each read for the line that the last one left unfinished.
const HEADROOM: usize = 1024;
/// How much of what has already arrived is still taken when the source stops.
const LAST_CALL: usize = 8 << 20;

/// Unfinished lines longer than this share one budget, past which they go out in pieces.
const ALWAYS_HELD: usize = 8 << 10;
static LONG_LINES: Semaphore = Semaphore::const_new(64 << 20);

/// Turns one stream's bytes into events.
pub trait Framing: Send {
    /// The events that `buffer[start..]` completes.
    fn feed(&mut self, buffer: Vec<u8>, start: usize, shared: Shared) -> Batch;

    /// What is left at the end.
    fn finish(&mut self, shared: Shared) -> Vec<Batch>;

    /// How much of an unfinished event it holds.
    fn held(&self) -> usize;

    /// Lets that go as a piece, to free its memory.
    fn spill(&mut self, shared: Shared) -> Batch;

    /// Whether a second of silence completes an event.
    fn is_pending(&self) -> bool {
        false
    }

    fn after_silence(&mut self, _: Shared) -> Batch {
        Batch::default()
    }
}

#[derive(Clone)]
pub struct Lines {
    splitter: Splitter,
    joiner: Option<Joiner>,
    pub held: Held,
    pub joining: Joining,
}

impl Lines {
    pub fn of(site: &super::Site, encoding: Option<Charset>, multiline: Option<Multiline>) -> Lines {
        Lines::new(Splitter::new(site.max_event_size, encoding), Joiner::new(None, multiline, site.max_event_size))
    }

    pub fn new(splitter: Splitter, joiner: Option<Joiner>) -> Lines {
        Lines { splitter, joiner, held: Held::default(), joining: Joining::default() }
    }

    fn join(&mut self, lines: Batch) -> Batch {
        match &self.joiner {
            Some(joiner) => joiner.join(&mut self.joining, lines),
            None => lines,
        }
    }
}

impl Framing for Lines {
    fn feed(&mut self, buffer: Vec<u8>, start: usize, shared: Shared) -> Batch {
        let lines = self.splitter.feed(&mut self.held, buffer, start, shared);
        self.join(lines)
    }

    fn finish(&mut self, shared: Shared) -> Vec<Batch> {
        let last = self.splitter.release(&mut self.held, shared.clone());
        vec![self.join(last), self.joining.release(true, shared)]
    }

    fn held(&self) -> usize {
        self.held.len()
    }

    fn spill(&mut self, shared: Shared) -> Batch {
        let mut out = BatchBuilder::default();
        self.splitter.end_line(&mut self.held, &Attribute::packed([PARTIAL]), &mut out);
        self.join(out.finish(shared))
    }

    fn is_pending(&self) -> bool {
        self.joining.has_record()
    }

    fn after_silence(&mut self, shared: Shared) -> Batch {
        self.joining.release(false, shared)
    }
}

/// Who is at the other end, as far as events show it.
#[derive(Clone, Default)]
pub struct Sender {
    pub peer: Option<std::net::IpAddr>,
    pub agent: Option<std::sync::Arc<str>>,
}

impl Sender {
    pub fn of(connection: &super::listener::Connection) -> Sender {
        Sender { peer: connection.peer, agent: connection.identity.as_ref().map(|identity| identity.name.clone()) }
    }

    pub fn stamp(&self, shared: Shared) -> Shared {
        let shared = Shared { agent: self.agent.clone(), ..shared };
        match self.peer.filter(|peer| !peer.is_loopback()) {
            Some(peer) => shared.with([Attribute::Header(HOST_HEADER, peer.to_string().as_bytes())]),
            None => shared,
        }
    }
}

pub struct Reader<R, F> {
    pub input: R,
    framing: F,
    funnel: Funnel,
    pub sender: Sender,
    pub idle_timeout: Option<Duration>,
    /// A read starts small and grows while it is filled, so an idle stream holds little.
    size: usize,
    last_call: usize,
    holding: Option<SemaphorePermit<'static>>,
    ended: Option<Result<()>>,
}

impl<R: AsyncRead + Unpin, F: Framing> Reader<R, F> {
    const SMALLEST: usize = 2 << 10;

    pub fn new(input: R, framing: F, funnel: Funnel) -> Self {
        Reader {
            input,
            framing,
            funnel,
            sender: Sender::default(),
            idle_timeout: None,
            size: Self::SMALLEST,
            last_call: LAST_CALL,
            holding: None,
            ended: None,
        }
    }

    /// The next events, from a read of at most `most` bytes; `None` after the last.
    /// It stops at `stop`, but only after what has arrived.
    pub async fn next(&mut self, most: usize, stop: impl Future<Output = ()>) -> Option<Vec<Batch>> {
        if self.ended.is_some() {
            return None;
        }
        let size = self.size.min(most.max(Self::SMALLEST)).min(self.funnel.intake.read_size());
        let mut buffer = Vec::with_capacity(HEADROOM + size);
        buffer.resize(HEADROOM, 0);
        let patience = if self.framing.is_pending() { Some(Duration::from_secs(1)) } else { self.idle_timeout };
        let silence = async {
            match patience {
                Some(patience) => tokio::time::sleep(patience).await,
                None => std::future::pending().await,
            }
        };
        let read = tokio::select! {
            biased;
            () = stop => {
                let arrived = (self.last_call > 0).then(|| tokio::task::coop::unconstrained(self.input.read_buf(&mut buffer)).now_or_never());
                self.last_call = self.last_call.saturating_sub(size);
                Some(arrived.flatten().unwrap_or(Ok(0)))
            }
            read = self.input.read_buf(&mut buffer) => Some(read),
            () = silence => None,
        };
        let shared = self.sender.stamp(self.funnel.intake.shared());
        self.ended = Some(match read {
            Some(Ok(count @ 1..)) => {
                self.size = (count * 4).max(Self::SMALLEST);
                let mut batches = vec![self.framing.feed(buffer, HEADROOM, shared.clone())];
                self.holding = None;
                if self.framing.held() > ALWAYS_HELD {
                    self.holding = LONG_LINES.try_acquire_many(self.framing.held() as u32).ok();
                    batches.extend(self.holding.is_none().then(|| self.framing.spill(shared)));
                }
                return Some(batches);
            }
            None if self.framing.is_pending() => return Some(vec![self.framing.after_silence(shared)]),
            None => Err(anyhow::anyhow!("it was idle for longer than `idle_timeout`")),
            Some(Err(error)) if error.kind() != std::io::ErrorKind::UnexpectedEof => {
                Err(tls::explain(error)).context("cannot read")
            }
            Some(_) => Ok(()),
        });
        Some(self.framing.finish(shared))
    }

    /// Why it ended.
    pub fn outcome(self) -> Result<()> {
        self.ended.unwrap_or(Ok(()))
    }

    /// Reads to the end, or to `stop`.
    pub async fn pour(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let stop = stop.shared();
        while let Some(batches) = self.next(usize::MAX, stop.clone()).await {
            self.funnel.send(batches, Vec::new()).await;
        }
        self.outcome()
    }
}
