//! The contract between the spool's readers and the stores.
//!
//! A store never gives a parcel up. It keeps trying, in order, and says through its health when
//! it cannot work. Whoever wants the parcel back, as `failover` does, drops the receipt. So only
//! leaves retry, and a retry never repeats into a sibling that succeeded.

mod inlet;
mod parcel;
mod seen;

use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};

pub use inlet::Inlet;
pub use parcel::{Children, Lease, Parcel};
pub use seen::{Mark, Seen, WINDOW_FRAMES};

pub trait Store: Send + Sync {
    /// Queues a parcel behind those sent before it. The sender bounds how many are under way.
    fn send(&self, parcel: Parcel) -> Receipt;

    fn health(&self) -> Health {
        static UP: std::sync::LazyLock<watch::Sender<bool>> = std::sync::LazyLock::new(|| watch::Sender::new(true));
        UP.subscribe()
    }
}

/// Resolves once the parcel is durably stored. Dropping it withdraws the parcel.
pub type Receipt = BoxFuture<'static, ()>;

/// Whether a store is worth sending to. It is `true` until the store finds otherwise.
pub type Health = watch::Receiver<bool>;

/// A receipt that waits for ever if the other side stops, since nothing was stored then.
pub fn receipt(stored: oneshot::Receiver<()>) -> Receipt {
    Box::pin(async move {
        if stored.await.is_err() {
            std::future::pending().await
        }
    })
}
