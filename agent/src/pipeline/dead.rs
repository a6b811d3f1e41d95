//! What an operator does with dead letters: look, purge, replay.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::dead_letters::{self, Stage};
use crate::event::{Batch, Codec, Frame};
use crate::observe::metrics;
use crate::source::Intake;
use crate::spool::{Cursor, Entry, Hold, Position, Reader, Spool};

/// In the main spool, so that it is committed with what was replayed: how far the dead letters
/// are dealt with.
const SETTLED: &[u8] = b"dead-letters-settled";

#[derive(Clone)]
pub struct DeadLetters {
    spool: Spool,
    dead: Spool,
    hold: Arc<Hold>,
    /// One purge or replay at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// The letters that were waiting when it was made.
pub struct Waiting {
    reader: Reader,
    end: Position,
}

impl Waiting {
    /// The next frame's events, each batch with its stage and its reason.
    pub async fn next(&mut self) -> Option<Vec<(Batch, Stage, String)>> {
        if self.reader.position() >= self.end {
            return None;
        }
        let batches =
            self.reader.next().await.map_or(Vec::new(), |stored| dead_letters::unpack_or_count(&stored.frame));
        Some(batches.into_iter().map(dead_letters::unlabel).collect())
    }
}

#[derive(Default)]
pub struct Replayed {
    pub events: u64,
    /// Of those, how many are dead letters again.
    pub failed: u64,
}

impl DeadLetters {
    pub fn new(spool: &Spool, dead: &Spool) -> DeadLetters {
        let settled: Position = spool.cursor(SETTLED).unwrap_or_default();
        // The dead letters were wiped, and new ones must not count as dealt with.
        if settled > dead.head() {
            spool.append(Entry { cursors: vec![Cursor::set(SETTLED, &dead.head())], ..Entry::default() });
        }
        DeadLetters {
            spool: spool.clone(),
            dead: dead.clone(),
            hold: dead.reader(settled).hold(),
            turn: Arc::default(),
        }
    }

    fn settled(&self) -> Position {
        self.spool.cursor(SETTLED).unwrap_or_default()
    }

    pub fn count(&self) -> u64 {
        self.dead.head().events.saturating_sub(self.settled().events)
    }

    pub fn waiting(&self) -> Waiting {
        Waiting { reader: self.dead.reader(self.settled()), end: self.dead.head() }
    }

    async fn settle(&self, position: Position) -> Result<()> {
        let cursors = vec![Cursor::set(SETTLED, &position)];
        self.spool
            .append(Entry { cursors, urgent: true, ..Entry::default() })
            .await
            .context("the agent is stopping")?;
        self.hold.release(position);
        self.dead.compact().await.context("the agent is stopping")
    }

    /// Returns how many there were.
    pub async fn purge(&self) -> Result<u64> {
        let _turn = self.turn.lock().await;
        let (from, to) = (self.settled(), self.dead.head());
        self.settle(to).await.map(|()| to.events.saturating_sub(from.events))
    }

    /// Puts each letter back at the stage where it failed.
    pub async fn replay(&self, intakes: BTreeMap<String, Intake>, routes: &crate::route::Routes) -> Result<Replayed> {
        let _turn = self.turn.lock().await;
        // A replay that was cut off may have left some of its work in the queue.
        self.spool.flush().await.context("the agent is stopping")?;
        let (mut waiting, mut replayed, intakes) = (self.waiting(), Replayed::default(), Arc::new(intakes));
        while let Some(letters) = waiting.next().await {
            let (events, intakes) = (letters.iter().map(|(batch, ..)| batch.len() as u64).sum(), intakes.clone());
            let frames: Vec<Frame> = crate::task::blocking(move || {
                letters.into_iter().flat_map(|letter| reenter(letter, &intakes)).collect()
            })
            .await;
            let census = frames.iter().flat_map(|frame| {
                frame.census().map(|(category, events)| (frame.is_dead() || !routes.has_route(category), events))
            });
            replayed.failed += census.filter(|(dead, _)| *dead).map(|(_, events)| events).sum::<u64>();
            replayed.events += events;
            let room = tokio::time::timeout(std::time::Duration::from_secs(30), self.spool.room()).await;
            room.context("the spool is full; replay the rest once the running agent has delivered it")?;
            metrics::ADDED.with(&["(replay)"]).add(events);
            self.spool.append(Entry {
                frames,
                cursors: vec![Cursor::set(SETTLED, &waiting.reader.position())],
                urgent: false,
            });
        }
        let end = waiting.end;
        drop(waiting);
        self.settle(end).await.map(|()| replayed)
    }
}

fn reenter((batch, stage, reason): (Batch, Stage, String), intakes: &BTreeMap<String, Intake>) -> Vec<Frame> {
    let Stage::Interceptor { source, index, name, before } = &stage else {
        return Frame::pack(vec![batch], Codec::default());
    };
    match intakes.get(source) {
        Some(intake) => intake.process(vec![batch], 0, |chain| chain.place_of(*index, name, *before)),
        None => {
            tracing::warn!(
                "no source is named {source:?} any more; give that `name` to the one whose interceptors should run"
            );
            Frame::pack_dead(vec![dead_letters::label(batch, &stage, &reason)])
        }
    }
}
