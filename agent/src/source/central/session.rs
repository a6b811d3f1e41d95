//! One agent's connection: the receiving end of the native protocol.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};

use super::hosts::Visit;
use super::{BUDGET, Collector};
use crate::delivery::WINDOW_FRAMES;
use crate::event::{Frame, MAX_FRAME_SIZE};
use crate::observe::metrics;
use crate::source::listener::{Connection, HANDSHAKE_TIMEOUT};
use crate::spool::Synced;
use crate::wire::Closed;
use crate::wire::native::{ALLOWANCE, Envelope, FromCollector, FromSender, Link, REPORT_EVERY, SMALL_FRAME, VERSION};

/// How often a sender that waits hears that the collector is still there.
const TICK: Duration = Duration::from_secs(1);
/// How long a sender may stall within a frame, or sit on a grant.
const PATIENCE: Duration = Duration::from_secs(15);
/// How long a sender of dead letters waits for room there before it is sent elsewhere.
const DEAD_LETTER_PATIENCE: Duration = Duration::from_secs(5);
/// The most of the budget that one sender holds, and less when many want some.
const SHARE: usize = 4 << 20;
/// Small frames share one turn at the budget, up to this size together.
const TURN: usize = 256 << 10;
const _: () = assert!(MAX_FRAME_SIZE <= BUDGET);

/// What a frame holds until it is synced.
enum Credit {
    Allowance(usize),
    Grant(OwnedSemaphorePermit),
}

struct Session {
    collector: Arc<Collector>,
    link: Link,
    visit: Visit,
    /// The name in its certificate.
    agent: Option<Arc<str>>,
    /// It is a collector itself, so it is believed about where its frames came from.
    relays: bool,
    /// Of the interceptors.
    copy: usize,
    asked: VecDeque<usize>,
    acquiring: Option<BoxFuture<'static, OwnedSemaphorePermit>>,
    granted: VecDeque<OwnedSemaphorePermit>,
    /// The frame that is on its way into the spool. Nothing more is read meanwhile.
    admitting: Option<(BoxFuture<'static, Result<Synced>>, Credit)>,
    unsynced: VecDeque<(Synced, Credit)>,
    budget_held: usize,
    allowance_used: usize,
}

pub async fn serve(collector: Arc<Collector>, connection: Connection) -> Result<()> {
    let (mut link, identity) = (Link::new(connection.stream, PATIENCE), connection.identity);
    let hello = collector.crew.unless_stopping(timeout(HANDSHAKE_TIMEOUT, link.receive(0))).await;
    let (versions, host) = match hello.transpose().context("it sent no greeting")? {
        Some(Ok((FromSender::Hello { oldest_version, newest_version, host }, _))) => {
            (oldest_version..=newest_version, host)
        }
        Some(Ok(_)) => bail!("it sent no greeting"),
        Some(Err(error)) if !error.is::<Closed>() => return Err(error),
        _ => return Ok(()),
    };
    let visit = collector.hosts.visit(identity.as_ref(), &host, connection.peer);
    let refusal = match &identity {
        Some(identity) if collector.denies(identity) => {
            Some(format!("the certificate of {} is listed under `deny`", identity.name))
        }
        _ if !versions.contains(&VERSION) => Some(format!(
            "it speaks version {VERSION} of the protocol and the agent {versions:?}; update the older one"
        )),
        _ => collector.unavailable().map(str::to_owned),
    };
    let mut session = Session {
        relays: identity.as_ref().is_some_and(|identity| identity.is_collector),
        agent: identity.map(|identity| identity.name),
        copy: collector.sessions.fetch_add(1, Relaxed) % collector.turns.len(),
        collector,
        link,
        visit,
        asked: VecDeque::new(),
        acquiring: None,
        granted: VecDeque::new(),
        admitting: None,
        unsynced: VecDeque::new(),
        budget_held: 0,
        allowance_used: 0,
    };
    let outcome = match refusal {
        Some(reason) => Err(anyhow!(reason)).inspect_err(|_| metrics::REFUSED.with(&[super::NAME]).add(1)),
        None => session.run().await,
    };
    match outcome {
        Err(error) if error.is::<Closed>() || error.is::<std::io::Error>() => Ok(()),
        Err(error) => {
            session.visit.refused(&format!("{error:#}"));
            session.part(format!("{error:#}")).await;
            Err(error)
        }
        Ok(()) => {
            session.part("it is stopping or reloading".into()).await;
            Ok(())
        }
    }
}

impl Session {
    /// Returns `Ok` when the collector stops.
    async fn run(&mut self) -> Result<()> {
        self.link.queue(&FromCollector::Welcome { version: VERSION });
        let (crew, mut ticked, mut waiting_since) = (self.collector.crew.clone(), Instant::now(), Instant::now());
        loop {
            self.link.flush().await?;
            self.request_budget();
            let we_owe = self.admitting.is_some()
                || !self.unsynced.is_empty()
                || (self.granted.is_empty() && !self.asked.is_empty());
            let it_owes = !self.granted.is_empty() || self.link.is_mid_message();
            if we_owe {
                waiting_since = Instant::now();
            }
            let max_frame = self.granted.front().map_or(SMALL_FRAME, |grant| SMALL_FRAME.max(grant.num_permits()));
            tokio::select! {
                biased;
                () = crew.stopping() => return Ok(()),
                Some(synced) = OptionFuture::from(self.unsynced.front_mut().map(|(synced, _)| synced)) => self.acknowledge(synced.is_ok())?,
                Some(admitted) = OptionFuture::from(self.admitting.as_mut().map(|(admitting, _)| admitting)) => {
                    let (_, credit) = self.admitting.take().expect("just resolved");
                    self.unsynced.push_back((admitted?, credit));
                }
                Some(permit) = OptionFuture::from(self.acquiring.as_mut()) => {
                    (self.acquiring, waiting_since) = (None, Instant::now());
                    self.grant(permit);
                }
                () = sleep_until(ticked + if we_owe || it_owes { TICK } else { 2 * TICK }) => {
                    ticked = Instant::now();
                    let silence = self.link.heard.max(waiting_since).elapsed();
                    ensure!(silence < if it_owes { PATIENCE } else { 6 * REPORT_EVERY }, "it has been silent for {} s", silence.as_secs());
                    self.collector.unavailable().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
                    if we_owe || it_owes || self.link.is_mid_message() {
                        self.link.queue(&FromCollector::Alive);
                    }
                }
                message = self.link.receive(max_frame), if self.admitting.is_none() => self.hear(message?)?,
            }
        }
    }

    /// One request at a time waits in the budget's queue, so senders take turns.
    fn request_budget(&mut self) {
        let Some(first) = self.asked.front().filter(|_| self.acquiring.is_none()) else { return };
        let totals = self.asked.iter().scan(0, |total, size| (*total += size, Some(*total)).1);
        let size = totals.take_while(|total| *total <= TURN).last().unwrap_or(*first);
        let scarce = self.collector.budget.available_permits() < BUDGET / 2;
        if self.budget_held == 0 || (!scarce && self.budget_held + size <= SHARE) {
            let permits = self.collector.budget.clone().acquire_many_owned(size as u32);
            self.acquiring = Some(permits.map(|permit| permit.expect("never closed")).boxed());
        }
    }

    fn grant(&mut self, mut permit: OwnedSemaphorePermit) {
        self.budget_held += permit.num_permits();
        while let Some(part) = self.asked.front().and_then(|size| permit.split(*size)) {
            self.asked.pop_front();
            self.granted.push_back(part);
            self.link.queue(&FromCollector::Grant);
        }
    }

    fn hear(&mut self, (message, frame): (FromSender, Bytes)) -> Result<()> {
        self.visit.heard();
        match message {
            FromSender::Ask { size } => {
                let fits = (1..=MAX_FRAME_SIZE).contains(&(size as usize));
                ensure!(fits && self.asked.len() <= WINDOW_FRAMES, "it asks for more than the protocol allows");
                self.asked.push_back(size as usize);
            }
            FromSender::Frame(envelope) => {
                let credit = match envelope.granted {
                    true => {
                        let grant = self.granted.pop_front().filter(|grant| frame.len() <= grant.num_permits());
                        Credit::Grant(grant.context("it sent a frame without a grant")?)
                    }
                    false => {
                        self.allowance_used += frame.len();
                        Credit::Allowance(frame.len())
                    }
                };
                ensure!(self.allowance_used <= ALLOWANCE, "it sent more than its allowance");
                let relayed = envelope.agent.clone().filter(|agent| self.relays && agent.len() <= 255);
                let frame = Frame::parse(frame, relayed.or_else(|| self.agent.clone()))?;
                ensure!(!frame.is_dead(), "it sent dead letters");
                self.visit.received(frame.events());
                let admission = admit(
                    self.collector.clone(),
                    self.copy,
                    self.agent.clone(),
                    self.visit.standing(),
                    envelope,
                    frame,
                );
                self.admitting = Some((admission.boxed(), credit));
            }
            FromSender::Report(report) => {
                self.visit.report(&report);
                self.link.queue(&FromCollector::Alive);
            }
            FromSender::Hello { .. } => bail!("it greeted twice"),
        }
        Ok(())
    }

    /// The oldest frame is synced, and perhaps more.
    fn acknowledge(&mut self, synced: bool) -> Result<()> {
        ensure!(synced, "its spool has closed");
        let count =
            1 + self.unsynced.iter_mut().skip(1).map(|(synced, _)| synced.try_recv()).take_while(Result::is_ok).count();
        for (_, credit) in self.unsynced.drain(..count) {
            match credit {
                Credit::Allowance(size) => self.allowance_used -= size,
                Credit::Grant(permit) => self.budget_held -= permit.num_permits(),
            }
        }
        self.link.queue(&FromCollector::Ack(count as u32));
        Ok(())
    }

    /// Acknowledges all that was taken before it closes, so that the next collector gets no repeat.
    async fn part(mut self, reason: String) {
        (self.admitting, self.acquiring, self.granted) = Default::default();
        while let Some((synced, _)) = self.unsynced.front_mut()
            && let Ok(synced) = timeout(2 * TICK, synced).await
            && self.acknowledge(synced.is_ok()).is_ok()
        {}
        self.link.queue(&FromCollector::Refuse(reason));
        self.link.hang_up().await;
    }
}

/// Puts a frame into the spool, unless it is there already. Only its last step changes anything.
async fn admit(
    collector: Arc<Collector>,
    copy: usize,
    agent: Option<Arc<str>>,
    standing: super::hosts::Standing,
    envelope: Envelope,
    frame: Frame,
) -> Result<Synced> {
    let (intake, sender, Envelope { mark, floor, recent, .. }) =
        (&collector.intake, agent.as_deref().unwrap_or(""), envelope);
    let mark = crate::delivery::Mark { checksum: frame.checksum(), ..mark };
    let is_repeat = |inlet: &crate::delivery::Inlet| match inlet.seen(sender, &mark) {
        Some(seen) if seen.holds(&mark) => Ok(true),
        // A running sender's floor never falls. So this is the echo of a connection that it has
        // given up, or new events from a machine that was put back to a snapshot of its memory.
        Some(seen) if seen.is_confirmed(&mark) && recent => {
            standing.is_newest().then_some(false).context("a newer connection has overtaken it")
        }
        seen => Ok(seen.is_some_and(|seen| seen.is_confirmed(&mark))),
    };
    let (events, size) = (frame.events(), frame.payload_size() as u64);
    let mut frames = vec![frame];
    if intake.intercepts() && !is_repeat(&collector.inlet.lock())? {
        let _turn = collector.turns[copy].lock().await;
        intake.rested().await;
        let (intake, frame) = (intake.clone(), frames.remove(0));
        frames =
            crate::task::blocking(move || frame.unpack().map(|batches| intake.process(batches, copy, |_| 0))).await?;
    }
    if intake.offends(&frames) {
        let reason =
            "these events would be dead letters, and those are full; run `edge-agent spool dead-letters` there";
        timeout(DEAD_LETTER_PATIENCE, intake.dead().disk_room()).await.context(reason)?;
    }
    intake.spool().disk_room().await;
    let mut inlet = collector.inlet.lock();
    if is_repeat(&inlet)? {
        return Ok(inlet.skip(events));
    }
    intake.count(events, size);
    Ok(inlet.append(sender, &mark, floor, frames))
}
