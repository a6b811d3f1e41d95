//! Passes on the backlog in a directory that no buffer has any more.

use crate::dead_letters::{self, Stage};
use crate::delivery::receipt;
use crate::event::Frame;
use crate::observe::metrics;
use crate::spool::{Cursor, Entry, Spool};
use crate::store::mailbox::{Delivery, Mailbox};

pub enum Heir {
    /// The same buffer, in its new `dir`.
    Itself(Spool),
    Routes(Spool),
    /// Where the routes would repeat the events into another store.
    DeadLetters(Spool),
}

/// Frames come in order here, so one number in the heir's commit says how far they have come.
pub async fn bequeath(mut mailbox: Mailbox, heir: Heir, name: String) {
    let (Heir::Itself(spool) | Heir::Routes(spool) | Heir::DeadLetters(spool)) = &heir;
    let _ = spool.flush().await;
    while let Some(Delivery { parcel, done }) = mailbox.deliveries.recv().await {
        let (key, mut entry) = (format!("buffer/{:x}", parcel.id.epoch), Entry::default());
        spool.room().await;
        if spool.cursor::<u64>(key.as_bytes()).is_none_or(|passed| passed < parcel.id.seq) {
            (entry.frames, entry.cursors) = (vec![parcel.frame.clone()], vec![Cursor::set(key, &parcel.id.seq)]);
            if !matches!(heir, Heir::Itself(_)) {
                parcel.diverted.add(parcel.frame.events());
            }
            if matches!(heir, Heir::DeadLetters(_)) {
                let reason = format!("the store {name} was removed before it had delivered its copy");
                let batches = dead_letters::unpack_or_count(&parcel.frame).into_iter();
                entry.frames = Frame::pack_dead(
                    batches.map(|batch| dead_letters::label(batch, &Stage::Routing, &reason)).collect(),
                );
                metrics::DEAD.with(&[]).add(parcel.frame.events());
            }
        }
        let synced = spool.append(entry);
        tokio::spawn(async move { _ = (receipt(synced).await, done.send(())) });
    }
}
