//! The sending ends of Scribe's, Flume's and Kids' protocols.

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::event::Event;
use crate::observe::{metrics, quote};
use crate::settings::Secret;
use crate::store::courier::{Courier, Failure};
use crate::wire::Closed;
use crate::wire::dialer::{self, Dialer};
use crate::wire::{Framed, Stream, avro, resp, scribe, tls};

const MAX_REPLY: usize = 4 << 20;

pub enum Dialect {
    Scribe,
    Avro,
    Redis(Option<Secret>),
}

pub struct Sender {
    dialect: Dialect,
    dialer: Dialer,
    connection: Option<Box<dyn Stream>>,
    /// Nothing has been sent on the connection.
    fresh: bool,
}

impl Sender {
    pub fn new(dialect: Dialect, dialer: Dialer) -> Sender {
        Sender { dialect, dialer, connection: None, fresh: true }
    }

    async fn connect(&mut self) -> Result<Box<dyn Stream>> {
        if let Some(mut stream) = self.connection.take()
            && dialer::is_open(&mut stream)
        {
            return Ok(stream);
        }
        self.fresh = true;
        self.dialer.dial(|stream| async { Ok(stream) }).await
    }

    /// Returns the other side's complaint, if it has one.
    async fn exchange(&mut self, stream: &mut Box<dyn Stream>, events: &mut Vec<Event<'_>>) -> Result<Option<String>> {
        let (mut request, mut reply) = (Vec::with_capacity(events.iter().map(|it| it.size() + 64).sum()), Vec::new());
        self.dialect.write(events, self.fresh, &mut request);
        stream.write_all(&request).await.and(stream.flush().await).map_err(tls::explain)?;
        loop {
            reply.reserve(4096);
            ensure!(stream.read_buf(&mut reply).await.map_err(tls::explain)? > 0, Closed);
            ensure!(reply.len() <= MAX_REPLY, "its reply has no end; is `protocol` right?");
            if let Framed::Whole(complaint, _) = self.dialect.read(&reply, self.fresh, events)? {
                return Ok(complaint);
            }
        }
    }
}

impl Courier for Sender {
    async fn check(&mut self) -> Result<()> {
        self.connection = Some(self.connect().await?);
        Ok(())
    }

    async fn send(&mut self, events: &mut Vec<Event<'_>>) -> Result<u64, Failure> {
        let (mut stream, limit) = (self.connect().await?, self.dialer.timeout);
        let answer = crate::task::within(limit, self.exchange(&mut stream, events)).await;
        let complaint = answer.inspect_err(|_| metrics::MAYBE_REPEATED.with(&[]).add(events.len() as u64))?;
        (self.connection, self.fresh) = (Some(stream), false);
        complaint.map_or(Ok(0), |complaint| Err(Failure::Busy(format!("it answers {complaint}"), None)))
    }
}

impl Dialect {
    pub(super) fn write(&self, events: &[Event], fresh: bool, out: &mut Vec<u8>) {
        match self {
            Dialect::Scribe => scribe::put_log(events, out),
            Dialect::Avro => avro::put_frame([0; 4], out, |out| {
                if fresh {
                    avro::put_handshake(out);
                }
                avro::put_batch(events, out);
            }),
            Dialect::Redis(password) => {
                if let Some(password) = password.as_ref().filter(|_| fresh) {
                    resp::put_command(&[b"AUTH", password.0.as_bytes()], out);
                }
                events.iter().for_each(|event| resp::put_command(&[b"LOG", event.category(), event.body], out));
            }
        }
    }

    /// Where events are answered one by one, only those that failed stay in `events`.
    pub(super) fn read(&self, reply: &[u8], fresh: bool, events: &mut Vec<Event>) -> Result<Framed<Option<String>>> {
        const FOREIGN: &str = "its reply is not in this `protocol`";
        match self {
            Dialect::Scribe => scribe::frame(reply)?.then(|message| {
                let message = scribe::Message::parse(message).filter(|message| message.kind == scribe::REPLY);
                let code = message.and_then(|message| message.result_code()).context(FOREIGN)?;
                Ok((code != scribe::OK).then(|| "TRY_LATER".into()))
            }),
            Dialect::Avro => avro::frame(reply)?.then(|(_, message)| {
                let mut input = &message[..];
                ensure!(!fresh || avro::take_handshake(&mut input).is_some(), FOREIGN);
                Ok(avro::take_complaint(&mut input).context(FOREIGN)?.map(quote))
            }),
            Dialect::Redis(password) => {
                let logging_in = fresh && password.is_some();
                ensure!(reply.first().is_none_or(|mark| b"+-:".contains(mark)), FOREIGN);
                if memchr::memchr_iter(b'\n', reply).count() < events.len() + usize::from(logging_in) {
                    return Ok(Framed::Needs(reply.len() + 1));
                }
                let (mut lines, mut complaint) = (reply.split(|byte| *byte == b'\n'), None);
                let login = logging_in.then(|| lines.next()).flatten();
                events.retain(|_| {
                    let line = lines.next().filter(|line| !matches!(line, [b'+' | b':', ..]));
                    line.inspect(|line| _ = complaint.get_or_insert_with(|| quote(line))).is_some()
                });
                // The server's words may repeat the password.
                ensure!(
                    complaint.is_none() || login.is_none_or(|line| line.starts_with(b"+")),
                    "it refuses `password`"
                );
                Ok(Framed::Whole(complaint, reply.len()))
            }
        }
    }
}

#[test]
fn no_reply_makes_a_sender_panic() {
    let batch = crate::event::tests::batch("c", &["a", "b"]);
    let mut avro_reply = Vec::new();
    avro::put_frame([0; 4], &mut avro_reply, |out| out.extend([0, 0, 0, 0, 0, 1, 0, 4, b'n', b'o']));
    let samples = [
        (Dialect::Scribe, b"\0\0\0\x14\0\0\0\x03Log\x02\0\0\0\0\x08\0\0\0\0\0\x01\0".to_vec(), "TRY_LATER"),
        (Dialect::Avro, avro_reply, "no"),
        (Dialect::Redis(None), b":1\r\n-ERR full\r\n".to_vec(), "-ERR full"),
    ];
    for (dialect, reply, complaint) in samples {
        let read = |reply: &[u8]| dialect.read(reply, true, &mut batch.events().collect());
        assert_eq!(read(&reply).unwrap(), Framed::Whole(Some(complaint.into()), reply.len()));
        crate::fuzz::mutations(&reply, |reply| drop(read(reply)));
    }
}
