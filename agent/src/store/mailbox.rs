//! The two ends of a store that works in a task or thread of its own.

use std::fmt::Display;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};

use crate::delivery::{Health, Parcel, Receipt, Store};
use crate::observe::Problem;

pub struct Delivery {
    pub parcel: Parcel,
    /// Closed if the parcel was withdrawn.
    pub done: oneshot::Sender<()>,
}

pub struct Mailbox {
    /// Bounded by the lanes' windows.
    pub deliveries: mpsc::UnboundedReceiver<Delivery>,
    pub condition: Condition,
}

impl Mailbox {
    /// Once nobody can send any more, it waits until the store is stopped.
    pub async fn next(&mut self) -> Delivery {
        match self.deliveries.recv().await {
            Some(delivery) => delivery,
            None => std::future::pending().await,
        }
    }
}

/// Tells the stores above, and the operator, how a store is doing.
pub struct Condition {
    health: watch::Sender<bool>,
    problem: Problem,
}

impl Condition {
    pub fn up(&self) {
        self.problem.clear();
        self.offer();
    }

    /// Asks for parcels again without knowing yet whether they can be stored.
    pub fn offer(&self) {
        self.health.send_if_modified(|up| !std::mem::replace(up, true));
    }

    pub fn down(&self, cause: impl Display) {
        self.problem.raise(cause);
        self.health.send_if_modified(|up| std::mem::replace(up, false));
    }
}

struct Slot {
    deliveries: mpsc::UnboundedSender<Delivery>,
    health: Health,
}

pub fn open(name: &str) -> (Arc<dyn Store>, Mailbox) {
    let (sender, deliveries) = mpsc::unbounded_channel();
    let (report, health) = watch::channel(true);
    let condition = Condition { health: report, problem: Problem::new(format!("store {name}")) };
    (slot(sender, health), Mailbox { deliveries, condition })
}

pub fn slot(deliveries: mpsc::UnboundedSender<Delivery>, health: Health) -> Arc<dyn Store> {
    Arc::new(Slot { deliveries, health })
}

impl Store for Slot {
    fn send(&self, parcel: Parcel) -> Receipt {
        let (done, stored) = oneshot::channel();
        let _ = self.deliveries.send(Delivery { parcel, done });
        crate::delivery::receipt(stored)
    }

    fn health(&self) -> Health {
        self.health.clone()
    }
}
