//! What each command does.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::Clients;
use super::subscriber::{Kind, Limits, Subscriber};
use crate::event::{Attribute, Nanos, SECOND, now};
use crate::observe::metrics;
use crate::settings::Secret;
use crate::source::rpc::conversation::{Dialect, Turn};
use crate::spool::Spool;
use crate::wire::Framed;
use crate::wire::resp::{self, put_bulks, put_head};

/// The most that a command may hold before the password is given.
const UNAUTHENTICATED: usize = 16 << 10;
const OK: &str = "+OK";
const WRONG_PASSWORD: &str = "-WRONGPASS invalid username-password pair";

#[derive(Default)]
pub struct Server {
    pub(super) password: Option<Secret>,
    pub(super) remote_control: bool,
    pub(super) started: Nanos,
    pub(super) limits: Limits,
    pub(super) clients: Clients,
}

pub struct Client {
    server: Arc<Server>,
    authenticated: bool,
    /// It has asked for version 3 of the protocol.
    modern: bool,
    /// `None` unless subscribing is allowed.
    subscriber: Option<Subscriber>,
    /// The commands since `MULTI`, and how many they are.
    transaction: Option<(Vec<u8>, usize)>,
    note: Vec<u8>,
}

impl Client {
    pub fn new(server: Arc<Server>, spool: Option<Spool>) -> Client {
        let subscriber = spool.map(|spool| Subscriber::new(spool, server.limits));
        let authenticated = server.password.is_none();
        Client { server, authenticated, modern: false, subscriber, transaction: None, note: Vec::new() }
    }

    fn execute(&mut self, words: &[&[u8]], turn: &mut Turn) -> Result<()> {
        let Some((name, arguments)) = words.split_first() else { return Ok(()) };
        let mut upper = [0; 16];
        let upper = &mut upper[..name.len().min(16)];
        upper.copy_from_slice(&name[..upper.len()]);
        upper.make_ascii_uppercase();
        let out = &mut turn.reply;
        let line = match (&*upper, arguments) {
            // A web page can make a browser send these, with commands of its choice after them.
            (b"POST" | b"HOST:", _) => bail!("it speaks HTTP"),
            (b"AUTH", [password] | [_, password]) => self.authenticate(password),
            (b"HELLO", _) => {
                self.hello(arguments, out);
                return Ok(());
            }
            (b"QUIT", _) => {
                turn.last = true;
                OK
            }
            _ if !self.authenticated => "-NOAUTH Authentication required.",
            (b"EXEC", _) if self.transaction.is_some() => return self.commit(turn),
            (b"DISCARD", _) => self.transaction.take().map_or("-ERR DISCARD without MULTI", |_| OK),
            (b"LOG" | b"PUBLISH", [_, _]) if let Some((queued, count)) = &mut self.transaction => {
                resp::put_command(words, queued);
                *count += 1;
                "+QUEUED"
            }
            _ if self.transaction.is_some() => {
                "-ERR only LOG and PUBLISH, with a topic and a message, can follow MULTI"
            }
            (b"LOG" | b"PUBLISH", [topic, message]) => {
                self.note.clear();
                if !topic.is_empty() {
                    Attribute::Category(topic).pack(&mut self.note);
                }
                turn.events.push(message, &self.note)?;
                ":1"
            }
            (b"MULTI", []) => {
                self.transaction = Some(Default::default());
                OK
            }
            (b"SUBSCRIBE", [_, ..]) => return self.subscriptions(Kind::Exact, true, arguments, out),
            (b"PSUBSCRIBE", [_, ..]) => return self.subscriptions(Kind::Pattern, true, arguments, out),
            (b"UNSUBSCRIBE", _) => return self.subscriptions(Kind::Exact, false, arguments, out),
            (b"PUNSUBSCRIBE", _) => return self.subscriptions(Kind::Pattern, false, arguments, out),
            (b"PING", [] | [_]) if self.may_stay_silent() && !self.modern => {
                resp::put_command(&[b"pong", arguments.first().unwrap_or(&&[][..])], out);
                return Ok(());
            }
            (b"PING", []) => "+PONG",
            (b"PING" | b"ECHO", [text]) => {
                put_bulks(&[text], out);
                return Ok(());
            }
            (b"INFO", [] | [_]) => {
                put_bulks(&[self.info(arguments.first().copied()).as_bytes()], out);
                return Ok(());
            }
            (b"SELECT", [_]) => OK,
            (b"CLIENT", [what, ..]) if what.len() > 3 && what[..3].eq_ignore_ascii_case(b"SET") => OK,
            (b"SHUTDOWN", _) if super::super::obey(self.server.remote_control, rustix::process::Signal::TERM) => {
                turn.last = true;
                return Ok(());
            }
            (b"SHUTDOWN", _) => "-ERR SHUTDOWN is refused unless the source has remote_control = true",
            (b"LOG" | b"PUBLISH" | b"SUBSCRIBE" | b"PSUBSCRIBE" | b"AUTH" | b"PING" | b"ECHO" | b"INFO", _) => {
                &format!("-ERR wrong number of arguments for '{}' command", upper.to_ascii_lowercase().escape_ascii())
            }
            _ => &format!("-ERR unknown command '{}'", upper.escape_ascii()),
        };
        put_line(line, out);
        Ok(())
    }

    fn commit(&mut self, turn: &mut Turn) -> Result<()> {
        let (queued, count) = self.transaction.take().unwrap_or_default();
        put_head('*', count, &mut turn.reply);
        let (mut rest, mut words) = (&queued[..], Vec::new());
        while let Framed::Whole((), size) = resp::command(rest, &mut words)? {
            self.execute(&words, turn)?;
            rest = &rest[size..];
        }
        Ok(())
    }

    fn authenticate(&mut self, given: &[u8]) -> &'static str {
        let Some(password) = &self.server.password else { return "-ERR AUTH was sent, and no password is set" };
        let is_right = password.is(given);
        self.authenticated |= is_right;
        if is_right { OK } else { WRONG_PASSWORD }
    }

    fn hello(&mut self, arguments: &[&[u8]], out: &mut Vec<u8>) {
        let modern = match arguments.first().copied() {
            None => self.modern,
            Some(version @ (b"2" | b"3")) => version == b"3",
            Some(_) => return put_line("-NOPROTO unsupported protocol version", out),
        };
        if let Some(login) = arguments.windows(3).find(|words| words[0].eq_ignore_ascii_case(b"AUTH"))
            && self.authenticate(login[2]) == WRONG_PASSWORD
        {
            return put_line(WRONG_PASSWORD, out);
        }
        if !self.authenticated {
            return put_line("-NOAUTH HELLO must be called with AUTH", out);
        }
        self.modern = modern;
        if modern {
            put_head('%', 5, out)
        } else {
            put_head('*', 10, out)
        }
        put_bulks(&[b"server", b"edge-agent", b"version", crate::process::version().as_bytes()], out);
        put_bulks(&[b"mode", b"standalone", b"role", b"master", b"proto"], out);
        put_head(':', if modern { 3 } else { 2 }, out);
    }

    fn subscriptions(&mut self, kind: Kind, adding: bool, names: &[&[u8]], out: &mut Vec<u8>) -> Result<()> {
        match &mut self.subscriber {
            Some(subscriber) => subscriber.change(kind, adding, names, self.modern, out),
            None => {
                put_line("-ERR subscribing is refused unless the source has subscribe = true", out);
                Ok(())
            }
        }
    }

    /// Under Kids' names.
    fn info(&self, section: Option<&[u8]>) -> String {
        let wants = |start: &[&[u8]]| {
            let section = section.unwrap_or(b"all").to_ascii_lowercase();
            start.iter().chain([&b"all"[..], b"default"].iter()).any(|start| section.starts_with(start))
        };
        let (mut lines, uptime) = (Vec::new(), (now() - self.server.started) / SECOND);
        if wants(&[b"server"]) {
            lines.extend([
                "# Server".into(),
                format!("kids_version:edge-agent {}", crate::process::version()),
                format!("server_hostname:{}", *crate::process::HOST_NAME),
                format!("process_id:{}", std::process::id()),
                format!("uptime_in_seconds:{uptime}"),
                format!("uptime_in_days:{}", uptime / 86_400),
                format!("connected_clients:{}", self.server.clients.count()),
            ]);
        }
        if wants(&[b"message", b"msg"]) {
            let (taken, stored) = (metrics::READ.total(), metrics::DELIVERED.total());
            let (dropped, set_aside) = (metrics::LOST.total(), metrics::FILTERED.total() + metrics::DEAD.total());
            lines.extend([
                "# Messages".into(),
                format!("message_in:{taken}"),
                format!("message_in_traffic:{}", metrics::READ_BYTES.total()),
                format!("message_out:{}", metrics::PUBLISHED.total()),
                format!("message_store:{stored}"),
                format!("message_buffer:{}", (taken + metrics::added()).saturating_sub(stored + dropped + set_aside)),
                format!("message_drop:{dropped}"),
            ]);
        }
        lines.into_iter().map(|line: String| line + "\r\n").collect()
    }
}

fn put_line(line: &str, out: &mut Vec<u8>) {
    out.extend_from_slice(line.as_bytes());
    out.extend_from_slice(b"\r\n");
}

impl Dialect for Client {
    /// Kids' agents take any reply for a success, so they are held back and never refused.
    const PATIENCE: Option<Duration> = None;

    fn request(&mut self, input: &[u8], turn: &mut Turn) -> Result<Framed<()>> {
        let mut words = Vec::with_capacity(4);
        let framed = resp::command(input, &mut words);
        let framed = framed.inspect_err(|error| _ = write!(turn.reply, "-ERR Protocol error: {error}\r\n"))?;
        if let Framed::Needs(size) = framed {
            ensure!(self.authenticated || size <= UNAUTHENTICATED, "it sends much, and has not given the password");
        }
        framed.then(|()| self.execute(&words, turn))
    }

    fn held(&self) -> usize {
        self.transaction.as_ref().map_or(0, |(queued, _)| queued.len())
    }

    async fn announce(&mut self, unread: usize) -> Result<Vec<u8>> {
        match &mut self.subscriber {
            Some(subscriber) => subscriber.next(unread, self.modern).await,
            None => std::future::pending().await,
        }
    }

    fn may_stay_silent(&self) -> bool {
        self.subscriber.as_ref().is_some_and(Subscriber::is_active)
    }
}
