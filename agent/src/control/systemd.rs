//! Tells systemd how the agent is doing. With no systemd, all of this does nothing.

use std::sync::Arc;

use sd_notify::{NotifyState, notify};

use super::Agent;

pub fn ready() {
    let _ = notify(&[NotifyState::Ready]);
}

pub fn reloading() {
    let _ = NotifyState::monotonic_usec_now().and_then(|now| notify(&[NotifyState::Reloading, now]));
}

pub fn stopping() {
    let _ = notify(&[NotifyState::Stopping]);
}

/// Feeds the watchdog only while the runtime turns, the pipeline answers, and no thread is stuck
/// in a step. An outage or a full disk is no reason for a restart, so those count as alive.
pub async fn keep_watch(agent: Arc<Agent>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        let status = agent.pipeline.read().await.status();
        let summary = status
            .problems
            .first()
            .map_or("All is well".into(), |problem| format!("{}: {}", problem.subject, problem.cause));
        let _ = notify(&[NotifyState::Status(&summary)]);
        if crate::observe::longest_busy().is_none_or(|(_, taken)| taken < limit) {
            let _ = notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(limit / 4).await;
    }
}
