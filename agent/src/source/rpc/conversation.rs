//! One client's connection. Each turn takes all requests that have arrived, commits their events
//! together, and only then lets their replies go.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::Service;
use super::budget::{self, Charge};
use crate::source::gather::Gatherer;
use crate::source::listener::Connection;
use crate::source::stream::Sender;
use crate::wire::{Framed, tls};

/// Read buffers of all of a source's connections together.
const BUFFERS: usize = 8 << 20;
const SMALLEST_READ: usize = 2 << 10;
const REPLIES_OF_A_TURN: usize = 256 << 10;
/// A client may send this many bytes of replies' worth before it reads the first.
const MAX_UNREAD: usize = 16 << 20;

pub struct Turn {
    pub events: Gatherer,
    pub reply: Vec<u8>,
    /// The source cannot take events now, and the client should be told so.
    pub busy: bool,
    /// The client has said goodbye.
    pub last: bool,
}

/// One protocol's side of one connection.
pub trait Dialect: Send + 'static {
    /// How long events wait for a source that is paused before they are refused; `None` is for ever.
    const PATIENCE: Option<Duration>;

    /// Handles the request that `input` begins with. An error ends the connection.
    fn request(&mut self, input: &[u8], turn: &mut Turn) -> Result<Framed<()>>;

    /// What it keeps of earlier requests.
    fn held(&self) -> usize {
        0
    }

    /// What it says unasked, given how much the client has yet to read.
    fn announce(&mut self, _unread: usize) -> impl Future<Output = Result<Vec<u8>>> + Send {
        std::future::pending()
    }

    fn may_stay_silent(&self) -> bool {
        false
    }
}

/// Handles whole requests until the turn is full. Returns their size, and what the next one needs.
pub fn handle(dialect: &mut impl Dialect, input: &[u8], most: usize, turn: &mut Turn) -> Result<(usize, usize)> {
    let mut used = 0;
    while turn.reply.len() < REPLIES_OF_A_TURN && !turn.last {
        // A request is never seen whole if it is too large.
        let window = &input[used..input.len().min(used + most.saturating_sub(dialect.held()))];
        match dialect.request(window, turn)? {
            Framed::Whole((), size) => used += size,
            Framed::Needs(size) => {
                ensure!(
                    size + dialect.held() <= most,
                    "it sends {size} bytes or more at once, which is over `max_request_size`; or it speaks another protocol"
                );
                return Ok((used, size));
            }
        }
    }
    Ok((used, 1))
}

#[derive(Default)]
struct Outbox {
    bytes: VecDeque<u8>,
    unflushed: bool,
}

impl Outbox {
    fn add(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.unflushed |= !bytes.is_empty();
    }

    /// One step, which can be dropped.
    async fn send(&mut self, output: &mut (impl AsyncWrite + Unpin)) -> std::io::Result<()> {
        if self.bytes.is_empty() {
            output.flush().await?;
            *self = Outbox::default();
        } else if output.write_buf(&mut self.bytes).await? == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
        Ok(())
    }
}

pub async fn serve<D: Dialect>(mut dialect: D, connection: Connection, service: Service) -> Result<()> {
    let (share, sender) = (connection.sharer(), Sender::of(&connection));
    let ((mut input, mut output), mut outbox) = (tokio::io::split(connection.stream), Outbox::default());
    let (mut requests, mut replies) = (Charge::on(&budget::REQUESTS), Charge::on(&budget::REPLIES));
    let (mut inbox, mut needed, mut read_size, mut heard) = (Vec::new(), 1, SMALLEST_READ, Instant::now());
    let (crew, intake) = (&service.funnel.crew, &service.funnel.intake);
    let talk = async {
        loop {
            if inbox.len() >= needed && outbox.bytes.len() < MAX_UNREAD {
                let (events, busy) = (service.gatherer(inbox.len()), service.is_busy(D::PATIENCE).await);
                let mut turn = Turn { events, reply: Vec::new(), busy, last: false };
                let handled = handle(&mut dialect, &inbox, service.max_request_size, &mut turn);
                service.commit(turn.events.finish(sender.stamp(intake.shared()))).await?;
                outbox.add(&turn.reply);
                let used;
                (used, needed) = handled?;
                if turn.last {
                    return Ok(());
                }
                if used > 0 {
                    (inbox, heard) = (inbox[used..].to_vec(), Instant::now());
                }
                crew.unless_stopping(requests.set(needed + dialect.held())).await.transpose()?;
            }
            replies.set_now(outbox.bytes.len())?;
            let lacks = needed.saturating_sub(inbox.len());
            if lacks > inbox.capacity() - inbox.len() {
                inbox.reserve(lacks.max(read_size.min(share(BUFFERS)).min(intake.read_size())).max(SMALLEST_READ));
            }
            let patience = if requests.is_held() { budget::ARRIVAL } else { service.idle_timeout };
            let listening = dialect.may_stay_silent() && !requests.is_held();
            let unread = outbox.bytes.len();
            tokio::select! {
                biased;
                () = crew.stopping() => return Ok(()),
                sent = outbox.send(&mut output), if outbox.unflushed => sent?,
                read = input.read_buf(&mut inbox), if lacks > 0 => match read? {
                    0 if inbox.is_empty() => return Ok(()),
                    0 => bail!("it left in the middle of a request"),
                    count => read_size = 4 * count,
                },
                () = std::future::ready(()), if lacks == 0 && unread < MAX_UNREAD => {}
                said = dialect.announce(unread) => outbox.add(&said?),
                () = sleep_until(heard + patience), if !listening => bail!("no whole request came for {patience:?}"),
            }
        }
    };
    let outcome: Result<()> = talk.await;
    let _ = timeout(Duration::from_secs(1), async {
        output.write_all_buf(&mut outbox.bytes).await?;
        output.shutdown().await
    })
    .await;
    match outcome.map_err(|error| error.downcast::<std::io::Error>()) {
        Err(Ok(error)) if error.kind() != ErrorKind::InvalidData && error.kind() != ErrorKind::Other => Ok(()),
        Err(Ok(error)) => Err(anyhow!("{}; are `tls` and `compression` alike on both sides?", tls::explain(error))),
        Err(Err(error)) => Err(error),
        Ok(()) => Ok(()),
    }
}
