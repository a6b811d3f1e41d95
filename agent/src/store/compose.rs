//! What the stores that hold other stores have in common.

use tokio::sync::watch;

use crate::delivery::{Health, Receipt};

/// A health that follows the children's: up when `enough` says so of how many are up.
pub fn combined_health(
    mut children: Vec<Health>,
    crew: &crate::task::Crew,
    enough: impl Fn(usize) -> bool + Send + 'static,
) -> Health {
    let (report, health) = watch::channel(true);
    crew.spawn_until_stop(async move {
        loop {
            let up = enough(children.iter_mut().filter_map(|child| child.borrow_and_update().then_some(())).count());
            report.send_if_modified(|old| std::mem::replace(old, up) != up);
            any_change(&mut children).await;
        }
    });
    health
}

pub async fn any_change(healths: &mut [Health]) {
    let changes = healths.iter_mut().map(|health| Box::pin(health.changed()));
    if futures_util::future::select_all(changes).await.0.is_err() {
        // The stores are stopping.
        std::future::pending().await
    }
}

pub fn all(receipts: Vec<Receipt>) -> Receipt {
    Box::pin(async move {
        for receipt in receipts {
            receipt.await;
        }
    })
}
