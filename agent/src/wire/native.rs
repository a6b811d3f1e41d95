//! The native protocol between an agent and a collector.
//!
//! A message is two little-endian 4-byte lengths, a postcard value, and a frame if it has one.
//! The sender says `Hello` and the collector `Welcome` or `Refuse`. Frames then flow in order,
//! many ahead of their acknowledgements, within credit: small ones within a standing allowance,
//! the others each under a grant from the collector's one memory budget.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::{Closed, Stream, tls};
use crate::delivery::Mark;

pub const DEFAULT_PORT: u16 = 4545;
pub const VERSION: u32 = 1;
/// A frame up to this size needs no grant, so a quiet agent never queues behind a flood.
pub const SMALL_FRAME: usize = 16 << 10;
/// How many bytes of small frames may be unacknowledged.
pub const ALLOWANCE: usize = 64 << 10;
/// How often a sender reports, which also shows that an idle connection is alive.
pub const REPORT_EVERY: Duration = Duration::from_secs(5);
/// The most that a message holds besides its frame.
const MAX_HEAD: usize = 64 << 10;

/// The first variant of each side, and `Refuse`, keep their form in every version.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromSender {
    Hello {
        oldest_version: u32,
        newest_version: u32,
        host: String,
    },
    /// Asks for a grant for a frame that is large, or that the allowance has no room for.
    Ask {
        size: u32,
    },
    Frame(Envelope),
    /// The sender's state, as JSON, for `status --hosts`. The collector answers `Alive`.
    Report(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub mark: Mark,
    pub floor: u64,
    /// The frame was committed by the sender's present process, whose floor never falls.
    pub recent: bool,
    /// Where a collector that forwards got the frame from. It is believed from collectors alone.
    pub agent: Option<Arc<str>>,
    /// It uses the oldest grant, and not the allowance.
    pub granted: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromCollector {
    Welcome {
        version: u32,
    },
    /// The last message: the sender should try another collector, and this one later.
    Refuse(String),
    Grant,
    /// So many more frames are synced.
    Ack(u32),
    /// Busy, or just there.
    Alive,
}

/// What a sender says of itself. It travels as JSON, so that releases can add to it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub version: String,
    pub config_hash: String,
    /// Events in its spool that a store has yet to confirm.
    pub backlog_events: u64,
    /// Seconds since 1970: all that it had to read by then is delivered.
    pub complete_until: Option<i64>,
    pub problems: Vec<String>,
    #[serde(flatten)]
    pub rollout: Rollout,
}

/// Where a host stands with its updates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    pub release: Option<u64>,
    /// What keeps it from the newest release.
    pub update: Option<String>,
    pub update_failed: bool,
}

impl Report {
    pub const MAX_SIZE: usize = 8 << 10;
}

/// One end of a connection.
pub struct Link {
    stream: Box<dyn Stream>,
    inbox: BytesMut,
    outbox: Vec<u8>,
    /// How long a write may make no progress.
    patience: Duration,
    /// When the last byte arrived.
    pub heard: Instant,
}

impl Link {
    pub fn new(stream: Box<dyn Stream>, patience: Duration) -> Link {
        Link { stream, inbox: BytesMut::new(), outbox: Vec::new(), patience, heard: Instant::now() }
    }

    pub fn is_mid_message(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// The next message and its frame. Dropping the future loses nothing.
    pub async fn receive<T: DeserializeOwned>(&mut self, max_frame: usize) -> Result<(T, Bytes)> {
        const READ_AHEAD: usize = 1 << 10;
        loop {
            let mut missing = 0;
            if let Some(mut lengths) = self.inbox.get(..8) {
                let (head, frame) = (lengths.get_u32_le() as usize, lengths.get_u32_le() as usize);
                ensure!(head <= MAX_HEAD, "the other side does not speak this protocol; do both use TLS?");
                ensure!(frame <= max_frame, "a frame of {frame} bytes came without credit");
                missing = (8 + head + frame).saturating_sub(self.inbox.len());
                if missing == 0 {
                    let mut message = self.inbox.split_to(8 + head + frame).freeze();
                    // The next message must not keep this one's buffer alive.
                    self.inbox = BytesMut::from(&self.inbox[..]);
                    let value = postcard::from_bytes(&message[8..8 + head]).context("a message is malformed")?;
                    return Ok((value, message.split_off(8 + head)));
                }
            }
            if self.inbox.capacity() - self.inbox.len() < missing.max(8) {
                self.inbox.reserve(missing + READ_AHEAD);
            }
            match self.stream.read_buf(&mut self.inbox).await {
                Ok(0) => bail!(Closed),
                Ok(_) => self.heard = Instant::now(),
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => bail!(Closed),
                Err(error) => return Err(tls::explain(error)),
            }
        }
    }

    /// Queues a message for the next [`Link::flush`].
    pub fn queue(&mut self, message: &impl Serialize) {
        self.queue_head(message, 0);
    }

    fn queue_head(&mut self, message: &impl Serialize, frame_size: usize) {
        let head = postcard::to_stdvec(message).expect("plain data serializes");
        self.outbox.extend([head.len(), frame_size].map(|size| (size as u32).to_le_bytes()).as_flattened());
        self.outbox.extend(head);
    }

    pub async fn send_frame(&mut self, envelope: Envelope, frame: &[u8]) -> Result<()> {
        self.queue_head(&FromSender::Frame(envelope), frame.len());
        if frame.len() <= SMALL_FRAME {
            self.outbox.extend_from_slice(frame);
            return Ok(());
        }
        let outbox = std::mem::take(&mut self.outbox);
        self.write(Buf::chain(&outbox[..], frame)).await
    }

    pub async fn flush(&mut self) -> Result<()> {
        let outbox = std::mem::take(&mut self.outbox);
        self.write(&outbox[..]).await?;
        timeout(self.patience, self.stream.flush()).await.context(STUCK)?.map_err(tls::explain)
    }

    async fn write(&mut self, mut bytes: impl Buf) -> Result<()> {
        while bytes.has_remaining() {
            let written = timeout(self.patience, self.stream.write_buf(&mut bytes)).await.context(STUCK)?;
            ensure!(written.map_err(tls::explain)? > 0, Closed);
        }
        Ok(())
    }

    /// Closes so that the last messages arrive: unread input would turn the close into a reset.
    pub async fn hang_up(mut self) {
        let _ = timeout(Duration::from_secs(1), async {
            self.flush().await?;
            self.stream.shutdown().await?;
            anyhow::Ok(tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await?)
        })
        .await;
    }
}

const STUCK: &str = "the other side has stopped reading";

#[test]
fn broken_messages_end_the_link() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let link = |bytes: &[u8]| Link::new(Box::new(std::io::Cursor::new(bytes.to_vec())), Duration::ZERO);
    let count = |bytes: &[u8]| {
        let mut link = link(bytes);
        std::iter::from_fn(|| runtime.block_on(link.receive::<FromSender>(100)).ok()).count()
    };
    let mut sender = link(b"");
    sender.queue(&FromSender::Hello { oldest_version: 1, newest_version: 1, host: "web-1".into() });
    sender.queue(&FromSender::Ask { size: 1 << 20 });
    sender.queue(&FromSender::Report("{}".into()));
    assert_eq!(count(&sender.outbox), 3);
    crate::fuzz::mutations(&sender.outbox, |bytes| assert!(count(bytes) <= bytes.len() / 8));
}
