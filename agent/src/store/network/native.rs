//! The sending end of the native protocol.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep_until};

use crate::observe::{inert, metrics};
use crate::store::mailbox::{self, Delivery, Mailbox};
use crate::store::{Prepared, Site};
use crate::task::Backoff;
use crate::wire::dialer::Dialer;
use crate::wire::native::{ALLOWANCE, Envelope, FromCollector, FromSender, Link, REPORT_EVERY, SMALL_FRAME, VERSION};

pub fn prepare(name: String, dialer: Dialer, site: &Site) -> Prepared {
    let (host, backoff) = (site.host.clone(), Backoff::new(site.max_backoff));
    Box::new(move |yard| {
        let (store, mailbox) = mailbox::open(&name);
        let (report, epoch) = (yard.report.clone(), yard.epoch);
        let sender = Sender { mailbox, dialer, queue: VecDeque::new(), ever_sent: 0, report, epoch, host };
        yard.crew.spawn_until_stop(sender.run(backoff));
        Ok(store)
    })
}

struct Sender {
    mailbox: Mailbox,
    dialer: Dialer,
    /// Unacknowledged, oldest first.
    queue: VecDeque<Delivery>,
    /// How many at the front of the queue may have reached the other side.
    ever_sent: usize,
    report: std::sync::Arc<dyn Fn() -> String + Send + Sync>,
    epoch: u64,
    host: String,
}

impl Sender {
    /// It connects with nothing to send, too: that is how a standby is known to work, and how a
    /// primary is known to be back.
    async fn run(mut self, mut backoff: Backoff) {
        const STABLE: Duration = Duration::from_secs(1);
        loop {
            let mut connected = None;
            let outcome = async {
                let link = greet(&mut self.dialer, self.host.clone()).await?;
                connected = Some(Instant::now());
                self.mailbox.condition.up();
                self.drop_withdrawn();
                converse(&mut self, link).await
            };
            if let Err(error) = outcome.await {
                self.mailbox.condition.down(error);
                if connected.is_some_and(|since| since.elapsed() > STABLE) {
                    backoff.reset();
                }
                backoff.wait().await;
                self.drop_withdrawn();
            }
        }
    }

    fn drop_withdrawn(&mut self) {
        while let Ok(delivery) = self.mailbox.deliveries.try_recv() {
            self.queue.push_back(delivery);
        }
        for delivery in self.queue.iter().take(self.ever_sent).filter(|delivery| delivery.done.is_closed()) {
            metrics::MAYBE_REPEATED.with(&[]).add(delivery.parcel.frame.events());
            self.ever_sent -= 1;
        }
        self.queue.retain(|delivery| !delivery.done.is_closed());
        self.ever_sent = self.ever_sent.min(self.queue.len());
    }

    fn acknowledge_oldest(&mut self) {
        self.ever_sent -= 1;
        self.queue.pop_front().map(|delivery| delivery.done.send(()));
    }
}

async fn greet(dialer: &mut Dialer, host: String) -> Result<Link> {
    let patience = dialer.timeout;
    let greet = move |stream| async move {
        let mut link = Link::new(stream, patience);
        link.queue(&FromSender::Hello { oldest_version: VERSION, newest_version: VERSION, host });
        link.flush().await?;
        match link.receive(0).await?.0 {
            FromCollector::Welcome { version: VERSION } => Ok(link),
            FromCollector::Refuse(reason) => bail!("the collector refuses: {}", inert(&reason)),
            other => bail!("the collector greets with {other:?}; is it an edge-agent?"),
        }
    };
    dialer.dial(greet).await
}

/// What may be sent on one connection. It follows the queue from its front.
#[derive(Default)]
struct Credit {
    /// For each frame, whether a grant was asked for it. The others are within the allowance.
    asked: VecDeque<bool>,
    sent: usize,
    grants: usize,
    allowance_used: usize,
}

impl Credit {
    /// Returns whether the next frame needs a grant.
    fn plan(&mut self, size: usize) -> bool {
        let needs_grant = size > SMALL_FRAME || self.allowance_used + size > ALLOWANCE;
        self.allowance_used += if needs_grant { 0 } else { size };
        self.asked.push_back(needs_grant);
        needs_grant
    }

    /// If the next frame may go, whether that is under a grant.
    fn spend(&mut self) -> Option<bool> {
        let granted = *self.asked.get(self.sent)?;
        self.grants = self.grants.checked_sub(granted.into())?;
        self.sent += 1;
        Some(granted)
    }

    fn acknowledged(&mut self, size: usize) {
        self.sent -= 1;
        if self.asked.pop_front() == Some(false) {
            self.allowance_used -= size;
        }
    }
}

/// Works until the connection fails, or until it is idle and the collector's name has moved.
async fn converse(sender: &mut Sender, mut link: Link) -> Result<()> {
    let (mut credit, timeout) = (Credit::default(), sender.dialer.timeout);
    let (mut report_at, mut waiting_since) = (Instant::now(), None::<Instant>);
    let (mut moved, mut leaving) = (std::pin::pin!(sender.dialer.moved()), false);
    while !(leaving && sender.queue.is_empty()) {
        if report_at <= Instant::now() {
            link.queue(&FromSender::Report((sender.report)()));
            report_at = Instant::now() + REPORT_EVERY;
            waiting_since.get_or_insert_with(Instant::now);
        }
        if !sender.queue.is_empty() {
            waiting_since.get_or_insert_with(Instant::now);
        }
        transmit(sender, &mut link, &mut credit).await?;
        let deadline = waiting_since.map(|since| since + timeout);
        tokio::select! {
            biased;
            message = link.receive(0) => {
                waiting_since = None;
                hear(sender, &mut credit, message?.0)?;
            }
            () = sleep_until(deadline.map_or(report_at, |deadline| deadline.min(report_at))) => {
                ensure!(deadline.is_none_or(|deadline| deadline > Instant::now()), "the collector has been silent for {timeout:?}");
            }
            () = &mut moved, if !leaving => leaving = true,
            Some(delivery) = sender.mailbox.deliveries.recv(), if !leaving => sender.queue.push_back(delivery),
        }
    }
    Ok(())
}

async fn transmit(sender: &mut Sender, link: &mut Link, credit: &mut Credit) -> Result<()> {
    for delivery in sender.queue.range(credit.asked.len()..) {
        let size = delivery.parcel.frame.bytes().len();
        if credit.plan(size) {
            link.queue(&FromSender::Ask { size: size as u32 });
        }
    }
    while let Some(granted) = credit.spend() {
        let parcel = &sender.queue[credit.sent - 1].parcel;
        sender.ever_sent = sender.ever_sent.max(credit.sent);
        let (recent, agent) = (parcel.id.epoch == sender.epoch, parcel.frame.agent.clone());
        link.send_frame(
            Envelope { mark: parcel.mark(), floor: parcel.floor, recent, agent, granted },
            parcel.frame.bytes(),
        )
        .await?;
    }
    link.flush().await
}

fn hear(sender: &mut Sender, credit: &mut Credit, message: FromCollector) -> Result<()> {
    match message {
        FromCollector::Grant => credit.grants += 1,
        FromCollector::Ack(count) => {
            ensure!(count as usize <= credit.sent, "the collector acknowledges frames that were not sent");
            for _ in 0..count {
                credit.acknowledged(sender.queue[0].parcel.frame.bytes().len());
                sender.acknowledge_oldest();
            }
        }
        FromCollector::Refuse(reason) => bail!("the collector refuses: {}", inert(&reason)),
        FromCollector::Alive | FromCollector::Welcome { .. } => {}
    }
    Ok(())
}

#[test]
fn a_flood_of_small_frames_goes_on_under_grants() {
    let mut credit = Credit::default();
    assert_eq!([SMALL_FRAME; 6].map(|size| credit.plan(size)), [false, false, false, false, true, true]);
    credit.grants = 1;
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| credit.spend())), [false, false, false, false, true]);
    credit.acknowledged(SMALL_FRAME);
    assert!(!credit.plan(SMALL_FRAME) && credit.plan(1));
}
