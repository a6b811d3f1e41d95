//! The memory that the clients of all request-and-reply sources share.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, SemaphorePermit};

pub const REQUESTS_SIZE: usize = 128 << 20;
pub static REQUESTS: Semaphore = Semaphore::const_new(REQUESTS_SIZE);
/// What clients have yet to read.
pub static REPLIES: Semaphore = Semaphore::const_new(256 << 20);

/// Each connection has this much outside the budgets, so small requests never wait for large ones.
const FREE: usize = 16 << 10;
/// Two requests that both have to grow could otherwise wait for each other.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a request that holds some of the budget may take to arrive.
pub const ARRIVAL: Duration = Duration::from_secs(60);

pub struct Charge {
    budget: &'static Semaphore,
    held: SemaphorePermit<'static>,
}

impl Charge {
    pub fn on(budget: &'static Semaphore) -> Charge {
        Charge { budget, held: budget.try_acquire_many(0).expect("never closed") }
    }

    pub fn is_held(&self) -> bool {
        self.held.num_permits() > 0
    }

    /// Gives back what `size` does not need, and returns what it needs more.
    fn fit(&mut self, size: usize) -> u32 {
        let (wanted, held) = (size.saturating_sub(FREE), self.held.num_permits());
        drop(self.held.split(held.saturating_sub(wanted)));
        wanted.saturating_sub(held) as u32
    }

    pub async fn set(&mut self, size: usize) -> Result<()> {
        if let more @ 1.. = self.fit(size.min(REQUESTS_SIZE)) {
            let permit = tokio::time::timeout(PATIENCE, self.budget.acquire_many(more)).await;
            self.held.merge(permit.context("too many large requests are under way")??);
        }
        Ok(())
    }

    pub fn set_now(&mut self, size: usize) -> Result<()> {
        if let more @ 1.. = self.fit(size) {
            self.held.merge(self.budget.try_acquire_many(more).ok().context("too many clients are not reading")?);
        }
        Ok(())
    }
}
