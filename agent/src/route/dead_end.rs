//! The store at the end of no route: it moves events to the dead letters, exactly once.

use parking_lot::Mutex;

use crate::dead_letters::{self, Stage};
use crate::delivery::{Inlet, Parcel, Receipt, Store, receipt};
use crate::event::Frame;
use crate::observe::metrics;

pub const NAME: &str = "dead letters";

pub struct DeadEnd(pub Mutex<Inlet>);

impl Store for DeadEnd {
    /// It does not wait for room, which would stall every source: the one at fault waits instead.
    fn send(&self, parcel: Parcel) -> Receipt {
        let (mut inlet, mark) = (self.0.lock(), parcel.mark());
        if inlet.is_repeat("", &mark) {
            return receipt(inlet.skip(parcel.frame.events()));
        }
        parcel.diverted.add(parcel.frame.events());
        metrics::DEAD.with(&[]).add(parcel.frame.events());
        receipt(inlet.append("", &mark, parcel.floor, labelled(&parcel.frame)))
    }
}

fn labelled(frame: &Frame) -> Vec<Frame> {
    if frame.is_dead() {
        return vec![frame.clone()];
    }
    let reason = "no store takes this category; add one, then run `edge-agent spool replay`";
    let batches = dead_letters::unpack_or_count(frame).into_iter();
    Frame::pack_dead(batches.map(|batch| dead_letters::label(batch, &Stage::Routing, reason)).collect())
}
