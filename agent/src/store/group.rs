//! `failover` and `round_robin`: each parcel goes to one child, and to another if that one fails.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::mailbox::Delivery;
use super::{Prepared, Site, compose};
use crate::dead_letters;
use crate::delivery::{Health, Parcel, Receipt, Store};
use crate::event::Codec;
use crate::route::Categories;
use crate::settings::Period;
use crate::task::Crew;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The children, at most 64. One with `categories` takes only those.
    pub stores: Vec<super::Settings>,
    /// The longest wait between attempts to reach a failed child; 5s by default.
    pub max_backoff: Option<Period>,
}

impl Settings {
    pub fn prepare(&self, policy: Policy, codec: Codec, site: &Site) -> anyhow::Result<Prepared> {
        anyhow::ensure!(
            (1..=Choices::BITS as usize).contains(&self.stores.len()),
            "`stores` lists 1 to 64; for more, nest groups"
        );
        let site = Site { max_backoff: self.max_backoff.map_or(site.max_backoff, |period| period.0), ..site.clone() };
        let children = self.stores.iter().map(|store| store.prepare(&site)).collect::<anyhow::Result<_>>()?;
        let categories = Vec::from_iter(self.stores.iter().map(|store| (store.place(), store.categories.to_vec())));
        let salt = self.stores.iter().flat_map(super::Settings::family).count() as u64;
        Ok(Box::new(move |yard| {
            let children = categories.into_iter().zip(super::start_children(children, yard)?);
            Ok(start(policy, salt, children.collect(), codec, yard.dead_end.clone(), &yard.crew))
        }))
    }
}

/// A child that comes back is preferred again after a time in this range, in milliseconds: long
/// enough to see that it stays, and different on each host, so that a fleet returns gradually.
const SETTLING: std::ops::Range<u64> = 3_000..8_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    Failover,
    RoundRobin,
}

/// One bit for each child that may take a parcel.
type Choices = u64;

struct Group {
    /// Each child's, after its place.
    categories: Vec<(String, Categories)>,
    codec: Codec,
    dead_end: Arc<dyn Store>,
    arrivals: mpsc::UnboundedSender<(Choices, Delivery)>,
    health: Health,
}

fn start(
    policy: Policy,
    salt: u64,
    children: Vec<((String, Categories), Arc<dyn Store>)>,
    codec: Codec,
    dead_end: Arc<dyn Store>,
    crew: &Crew,
) -> Arc<dyn Store> {
    let (categories, stores): (Vec<_>, Vec<_>) = children.into_iter().unzip();
    let healths: Vec<_> = stores.iter().map(|store| store.health()).collect();
    let (arrivals, queue) = mpsc::unbounded_channel();
    let children =
        stores.into_iter().map(|store| Child { store, up_since: Some(Instant::now()), flights: VecDeque::new() });
    crew.spawn_until_stop(Dispatcher { policy, salt, children: children.collect() }.run(queue, healths.clone()));
    let health = compose::combined_health(healths, crew, |up| up > 0);
    Arc::new(Group { categories, codec, dead_end, arrivals, health })
}

impl Group {
    fn choices(&self, parcel: &Parcel, category: &[u8]) -> Choices {
        let takers =
            self.categories.iter().enumerate().filter(|(_, (place, list))| parcel.is_for(place, list, category));
        takers.map(|(index, _)| 1 << index).sum()
    }

    fn dispatch(&self, choices: Choices, parcel: Parcel) -> Receipt {
        if choices == 0 {
            return self.dead_end.send(parcel);
        }
        let (done, stored) = oneshot::channel();
        let _ = self.arrivals.send((choices, Delivery { parcel, done }));
        crate::delivery::receipt(stored)
    }
}

impl Store for Group {
    fn send(&self, parcel: Parcel) -> Receipt {
        let parts = parcel.frame.partition_by_category(self.codec, |category| Some(self.choices(&parcel, category)));
        let parts = parts.unwrap_or_else(|error| dead_letters::count_malformed(&parcel.frame, error));
        // The parts differ in content, which is enough to tell them apart within one stream.
        let parts = parts.into_iter().map(|(choices, frame)| self.dispatch(choices, parcel.part(frame)));
        compose::all(parts.collect())
    }

    fn health(&self) -> Health {
        self.health.clone()
    }
}

struct Flight {
    /// Its place among the parcels that arrived, which a move to another child keeps.
    order: u64,
    choices: Choices,
    delivery: Delivery,
    receipt: Receipt,
}

struct Child {
    store: Arc<dyn Store>,
    /// From when it counts as settled; `None` while it is down.
    up_since: Option<Instant>,
    flights: VecDeque<Flight>,
}

impl Child {
    /// Passes confirmations up, and withdrawals down.
    fn settle(&mut self, context: &mut Context) {
        while let Some(flight) = self.flights.front_mut()
            && (flight.receipt.poll_unpin(context).is_ready() || flight.delivery.done.poll_closed(context).is_ready())
        {
            self.flights.pop_front().map(|flight| flight.delivery.done.send(()));
        }
    }
}

struct Dispatcher {
    policy: Policy,
    /// Differs from that of any group inside, which would otherwise get only one child's turns.
    salt: u64,
    children: Vec<Child>,
}

impl Dispatcher {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<(Choices, Delivery)>, mut healths: Vec<Health>) {
        for order in 0.. {
            let arrival = poll_fn(|context| {
                self.children.iter_mut().for_each(|child| child.settle(context));
                match queue.poll_recv(context) {
                    Poll::Ready(Some(arrival)) => Poll::Ready(arrival),
                    _ => Poll::Pending,
                }
            });
            tokio::select! {
                biased;
                () = compose::any_change(&mut healths) => self.observe(&mut healths),
                (choices, delivery) = arrival => self.launch(order, choices, delivery),
            }
        }
    }

    /// The child for a parcel: one that has settled, else one that is up.
    fn pick(&self, choices: Choices, seq: u64) -> Option<usize> {
        let (count, now) = (self.children.len(), Instant::now());
        let allowed = || (0..count).filter(|index| choices & (1 << index) != 0);
        // By the frame and not by a counter, so that after a crash it goes to the same child again.
        let turn = |candidates: Vec<usize>| match self.policy {
            Policy::Failover => candidates.first().copied(),
            Policy::RoundRobin => {
                // Each round begins anywhere, or two sources that take turns would each keep to one child.
                let count = candidates.len().max(1) as u64;
                let first = xxhash_rust::xxh3::xxh3_64_with_seed(&(seq / count).to_le_bytes(), self.salt) % count;
                candidates.get(((first + seq) % count) as usize).copied()
            }
        };
        let settled = |index: &usize| self.children[*index].up_since.is_some_and(|since| since <= now);
        turn(allowed().collect())
            .filter(settled)
            .or_else(|| turn(allowed().filter(settled).collect()))
            .or_else(|| turn(allowed().filter(|index| self.children[*index].up_since.is_some()).collect()))
    }

    fn launch(&mut self, order: u64, choices: Choices, delivery: Delivery) {
        // With every child down, it waits at the first, and moves when one comes up.
        let index = self.pick(choices, delivery.parcel.id.seq).unwrap_or(choices.trailing_zeros() as usize);
        let receipt = self.children[index].store.send(delivery.parcel.clone());
        self.children[index].flights.push_back(Flight { order, choices, delivery, receipt });
    }

    fn observe(&mut self, healths: &mut [Health]) {
        for (child, health) in self.children.iter_mut().zip(healths) {
            let settled = Instant::now() + Duration::from_millis(fastrand::u64(SETTLING));
            child.up_since = health.borrow_and_update().then(|| child.up_since.unwrap_or(settled));
        }
        let mut moving = Vec::new();
        for index in 0..self.children.len() {
            if self.children[index].up_since.is_some() {
                continue;
            }
            for mut flight in std::mem::take(&mut self.children[index].flights) {
                if tokio::task::coop::unconstrained(&mut flight.receipt).now_or_never().is_some() {
                    let _ = flight.delivery.done.send(());
                } else if self.pick(flight.choices, 0).is_some() {
                    moving.push(flight);
                } else {
                    self.children[index].flights.push_back(flight);
                }
            }
        }
        moving.sort_by_key(|flight| flight.order);
        for Flight { order, choices, delivery, .. } in moving {
            self.launch(order, choices, delivery);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::mailbox::{self, Mailbox};
    use super::*;

    fn group(policy: Policy) -> (Arc<dyn Store>, [Mailbox; 2]) {
        let dead = Arc::new(super::super::console::Null {});
        let ((a, first), (b, second)) = (mailbox::open("a"), mailbox::open("b"));
        (
            start(policy, 0, vec![(Default::default(), a), (Default::default(), b)], Codec::Plain, dead, &Crew::new()),
            [first, second],
        )
    }

    async fn arrived(mailbox: &mut Mailbox) -> Vec<Delivery> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        std::iter::from_fn(|| mailbox.deliveries.try_recv().ok()).collect()
    }

    fn seqs(deliveries: &[Delivery]) -> Vec<u64> {
        deliveries.iter().map(|delivery| delivery.parcel.id.seq).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn only_unconfirmed_parcels_move_and_the_primary_gets_its_place_back() {
        let (store, [mut primary, mut standby]) = group(Policy::Failover);
        let mut receipts = Vec::from_iter((0..3).map(|seq| store.send(Parcel::of(seq, "c", &["x"]))));
        let mut taken = arrived(&mut primary).await;
        taken.remove(0).done.send(()).unwrap();
        primary.condition.down("refused");
        assert_eq!(seqs(&arrived(&mut standby).await), [1, 2]);
        assert!(taken.iter().all(|delivery| delivery.done.is_closed()));
        receipts.remove(0).await;

        primary.condition.up();
        tokio::time::sleep(Duration::from_secs(1)).await;
        receipts.push(store.send(Parcel::of(3, "c", &["x"])));
        assert_eq!(seqs(&arrived(&mut standby).await), [3]);
        tokio::time::sleep(Duration::from_secs(8)).await;
        receipts.push(store.send(Parcel::of(4, "c", &["x"])));
        assert_eq!(seqs(&arrived(&mut primary).await), [4]);
    }

    #[tokio::test(start_paused = true)]
    async fn with_every_child_down_parcels_wait_for_the_first_to_return() {
        let (store, [primary, mut standby]) = group(Policy::Failover);
        primary.condition.down("refused");
        standby.condition.down("refused");
        let _receipt = store.send(Parcel::of(0, "c", &["x"]));
        assert!(arrived(&mut standby).await.is_empty() && !*store.health().borrow());
        standby.condition.up();
        assert_eq!(seqs(&arrived(&mut standby).await), [0]);
    }

    #[tokio::test(start_paused = true)]
    async fn round_robin_shares_frames_and_skips_a_dead_child() {
        let (store, [mut first, mut second]) = group(Policy::RoundRobin);
        let _receipts = Vec::from_iter((0..4).map(|seq| store.send(Parcel::of(seq, "c", &["x"]))));
        assert_eq!((seqs(&arrived(&mut first).await), seqs(&arrived(&mut second).await)), (vec![1, 2], vec![0, 3]));
        second.condition.down("refused");
        assert_eq!(seqs(&arrived(&mut first).await), [0, 3]);
    }
}
