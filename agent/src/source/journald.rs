//! `journald`: reads the journal through `journalctl`, and commits its cursor with the entries.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use memchr::memchr;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::process::{ChildStdout, Command};

use super::child::{self, Group};
use super::funnel::Funnel;
use super::lines::push_within;
use super::{Prepared, Site, StartAt};
use crate::event::SEVERITIES;
use crate::event::{Attribute, BatchBuilder, HOST_HEADER, Nanos, SECOND, now};
use crate::observe::Problem;
use crate::settings::List;
use crate::spool::Cursor;
use crate::task::Backoff;
use crate::wildcard;

const PREFIX: &str = "journald/";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Only these units.
    #[serde(default)]
    pub units: List<String>,
    /// Only entries with these fields, as `FIELD=value`.
    #[serde(default)]
    pub matches: List<String>,
    /// A journal other than this machine's.
    pub dir: Option<PathBuf>,
    /// Where to begin at the very first start.
    #[serde(default)]
    pub start_at: StartAt,
}

#[derive(Clone, Serialize, Deserialize)]
enum Place {
    /// Microseconds since 1970, until an entry has been read.
    Since(i64),
    After(String),
}

/// A source's cursor, with what tells its heir if it is renamed.
#[derive(Serialize, Deserialize)]
struct Saved {
    dir: Option<OsString>,
    units: Vec<String>,
    matches: Vec<String>,
    category: Bytes,
    place: Place,
    /// When it was saved.
    time: Nanos,
}

impl Saved {
    fn new(settings: &Settings, category: Bytes) -> Saved {
        Saved {
            dir: settings.dir.clone().map(Into::into),
            units: settings.units.iter().map(|unit| unit.trim_end_matches(".service").to_owned()).collect(),
            matches: settings.matches.to_vec(),
            category,
            place: Place::Since(if settings.start_at == StartAt::End { now() / 1000 } else { 1 }),
            time: now(),
        }
    }

    fn overlaps(&self, other: &Saved) -> bool {
        let takes_some_of = |one: &Saved, other: &Saved| match (one.units.is_empty(), one.matches.is_empty()) {
            (true, true) => true,
            (true, false) => one.matches.iter().any(|term| term != "+" && other.matches.contains(term)),
            (false, _) => other.units.iter().any(|unit| wildcard::admits(&one.units, unit.as_bytes())),
        };
        self.dir == other.dir && (takes_some_of(self, other) || takes_some_of(other, self))
    }

    fn likeness(&self, other: &Saved) -> u8 {
        u8::from((&self.units, &self.matches) == (&other.units, &other.matches))
            + u8::from(self.category == other.category)
    }
}

impl Settings {
    pub fn default_name(&self) -> String {
        let dir = self.dir.iter().map(|dir| dir.display().to_string());
        Vec::from_iter(
            ["journald".to_owned()]
                .into_iter()
                .chain(dir)
                .chain(self.units.iter().chain(self.matches.iter()).min().cloned()),
        )
        .join(":")
    }

    /// `matches`, held to this machine, since --merge also opens the journals received from others.
    fn terms(&self) -> Vec<String> {
        let machine = crate::process::machine_id().filter(|id| self.dir.is_none() && id.len() == 32);
        let own = machine.map(|id| format!("_MACHINE_ID={}", id.trim()));
        let alternatives =
            self.matches.split(|term| term == "+").map(|terms| Vec::from_iter(terms.iter().chain(&own).cloned()));
        Vec::from_iter(alternatives).join(&"+".to_owned())
    }

    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        ensure!(
            self.matches.iter().all(|term| term == "+" || term.contains('=')),
            "each of `matches` is FIELD=value, such as \"_TRANSPORT=kernel\""
        );
        let (settings, limit) = (
            Settings { dir: self.dir.as_ref().map(|dir| site.origin.resolve(dir)), ..self.clone() },
            site.max_event_size,
        );
        Ok(Prepared::new(move |post| {
            let (name, spool) = (post.intake.name(), post.intake.spool());
            let key = format!("{PREFIX}{name}");
            let mut saved = Saved::new(&settings, post.intake.shared().category);
            let mut cursors = Vec::new();
            // Its units and its category are in its default name, and a change of them must not start the journal over.
            if let Some(own) = spool.cursor::<Saved>(key.as_bytes()) {
                saved.place = own.place;
            } else if let Some((old, donor)) = (spool.cursors::<Saved>(PREFIX.as_bytes()).into_iter())
                .filter(|(key, other)| post.sources.lacks(&key[PREFIX.len()..]) && saved.overlaps(other))
                .max_by_key(|(_, other)| (saved.likeness(other), other.time))
            {
                saved.place = donor.place;
                cursors.extend((!post.sources.has_gaps).then(|| Cursor::forget(old)));
            }
            cursors.push(Cursor::set(key.clone(), &saved));
            let subject = format!("source {name}");
            let mut follower = Follower {
                problem: Problem::new(&subject),
                settings,
                limit,
                key,
                saved,
                subject,
                funnel: Funnel::new(post.intake, &post.crew),
            };
            post.crew.spawn(async move {
                post.sources.all_started.cancelled().await;
                follower.funnel.intake.submit(Vec::new(), cursors, false);
                let (crew, mut backoff) = (follower.funnel.crew.clone(), Backoff::new(Duration::from_secs(30)));
                loop {
                    let failure = follower.run(post.once.is_none()).await.filter(|_| !crew.is_stopping());
                    failure.iter().for_each(|failure| follower.problem.raise(failure));
                    if let Some(progress) = &post.once {
                        return failure.into_iter().for_each(|_| progress.fail());
                    }
                    if crew.unless_stopping(backoff.wait()).await.is_none() {
                        return;
                    }
                }
            });
            Ok(())
        }))
    }
}

struct Follower {
    settings: Settings,
    limit: usize,
    key: String,
    saved: Saved,
    subject: String,
    problem: Problem,
    funnel: Funnel,
}

impl Follower {
    async fn run(&mut self, follow: bool) -> Option<String> {
        const FIELDS: &str = "--output-fields=MESSAGE,PRIORITY,SYSLOG_IDENTIFIER,_PID,_SYSTEMD_UNIT,_HOSTNAME";
        let mut command = Command::new("journalctl");
        command
            .args(["--output=export", FIELDS, "--all", "--no-pager", "--no-tail"])
            .args(follow.then_some("--follow"));
        // Alone, --follow skips all but one boot. Some versions take the first cure, and some the second.
        command.args(["--boot=all", "--merge"]);
        // Not --after-cursor, which skips an entry if the cursor's own is filtered out or gone.
        command.arg(match &self.saved.place {
            Place::Since(micros) => format!("--since=@{}.{:06}", micros / 1_000_000, micros % 1_000_000),
            Place::After(cursor) => format!("--cursor={cursor}"),
        });
        command.args(self.settings.dir.iter().map(|dir| format!("--directory={}", dir.display())));
        command
            .args(self.settings.units.iter().map(|unit| format!("--unit={unit}")))
            .arg("--")
            .args(self.settings.terms());
        match Group::spawn(command, &self.subject).await {
            Ok((mut group, stdout)) => {
                let crew = self.funnel.crew.clone();
                self.read(stdout).await;
                crew.unless_stopping(group.exited()).await;
                child::describe_failure(group.finish().await)
            }
            Err(error) => Some(format!("cannot run journalctl: {error}; install systemd, or remove this source")),
        }
    }

    async fn read(&mut self, mut stdout: ChildStdout) {
        let (mut buffer, mut note) = (Vec::new(), Vec::new());
        loop {
            let size = self.funnel.intake.read_size().max(buffer.len());
            buffer.reserve(size);
            let Some(Ok(1..)) =
                self.funnel.crew.unless_stopping((&mut stdout).take(size as u64).read_buf(&mut buffer)).await
            else {
                return;
            };
            let (mut rest, mut out, mut newest) = (&buffer[..], BatchBuilder::default(), None);
            while let Some(entry) = take_entry(&mut rest, &mut note) {
                if !matches!(&self.saved.place, Place::After(last) if last.as_bytes() == entry.cursor) {
                    push_within(self.limit, entry.message, &note, &mut out);
                    newest = Some(entry.cursor);
                }
            }
            if let Some(cursor) = newest {
                (self.saved.place, self.saved.time) =
                    (Place::After(String::from_utf8_lossy(cursor).into_owned()), now());
                self.problem.clear();
                self.funnel
                    .send(
                        vec![out.finish(self.funnel.intake.shared())],
                        vec![Cursor::set(self.key.clone(), &self.saved)],
                    )
                    .await;
            }
            buffer = rest.to_vec();
        }
    }
}

#[derive(Default)]
struct Entry<'a> {
    cursor: &'a [u8],
    message: &'a [u8],
}

/// One entry of the export format, if all of it is there: fields until an empty line, each
/// `NAME=value`, or its name, a 64-bit length and that many bytes.
fn take_entry<'a>(input: &mut &'a [u8], note: &mut Vec<u8>) -> Option<Entry<'a>> {
    let (mut rest, mut entry) = (*input, Entry::default());
    note.clear();
    loop {
        let line = rest.split_off(..memchr(b'\n', rest)? + 1)?.split_last()?.1;
        let (name, value) = match memchr(b'=', line) {
            _ if line.is_empty() => break,
            Some(equals) => (&line[..equals], &line[equals + 1..]),
            None => {
                let length = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
                (line, rest.split_off(..usize::try_from(length).ok()?.checked_add(1)?)?.split_last()?.1)
            }
        };
        let number = || str::from_utf8(value).ok()?.parse::<i64>().ok();
        let attribute = match name {
            b"__REALTIME_TIMESTAMP" => {
                number().map(|micros| Attribute::Timestamp(micros.saturating_mul(SECOND / 1_000_000)))
            }
            b"PRIORITY" => number()
                .and_then(|level| SEVERITIES.get(level as usize))
                .map(|name| Attribute::Header(b"severity", name.as_bytes())),
            b"SYSLOG_IDENTIFIER" => Some(Attribute::Header(b"app", value)),
            b"_PID" => Some(Attribute::Header(b"pid", value)),
            b"_SYSTEMD_UNIT" => Some(Attribute::Header(b"unit", value)),
            b"_HOSTNAME" => Some(Attribute::Header(HOST_HEADER, value)),
            _ => None,
        };
        attribute.into_iter().filter(|_| value.len() <= 4096).for_each(|attribute| attribute.pack(note));
        match name {
            b"__CURSOR" => entry.cursor = value,
            b"MESSAGE" => entry.message = value,
            _ => {}
        }
    }
    *input = rest;
    Some(entry)
}

#[test]
fn an_entry_is_taken_only_when_whole() {
    let export = b"__CURSOR=c1\nPRIORITY=3\nMESSAGE\n\x04\0\0\0\0\0\0\0a\n\nb\n\n";
    let mut note = Vec::new();
    (0..export.len()).for_each(|cut| assert!(take_entry(&mut &export[..cut], &mut note).is_none()));
    let entry = take_entry(&mut &export[..], &mut note).unwrap();
    assert_eq!((entry.cursor, entry.message), (&b"c1"[..], &b"a\n\nb"[..]));
    assert_eq!(note, Attribute::packed([Attribute::Header(b"severity", b"err")]));
}
