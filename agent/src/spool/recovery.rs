//! Rebuilds the spool's state from its snapshot and the commits after it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::segment::{self, Found, Scanner};
use super::{Position, Segment, State};
use crate::{disk, observe};

/// A checkpoint of the cursors, which lets the commits before it go.
#[derive(Default, Serialize, Deserialize)]
pub struct Snapshot<'a> {
    /// The segment and offset at which commits are newer than this snapshot.
    pub covers: (u64, u64),
    pub head: Position,
    pub floor_seq: u64,
    pub dropped_from: Option<Position>,
    pub cursors: Cow<'a, BTreeMap<Bytes, Bytes>>,
}

pub fn snapshot_path(dir: &Path) -> PathBuf {
    dir.join("cursors")
}

pub fn recover(dir: &Path) -> Result<State> {
    let snapshot: Snapshot = disk::load_either(&snapshot_path(dir))?.unwrap_or_default();
    let mut segments = Vec::new();
    for entry in dir.read_dir()? {
        let entry = entry?;
        match segment::first_seq(&entry.path()) {
            // A power cut has undone its deletion. Without its successor, a torn end would pass for frames.
            Some(first_seq) if first_seq < snapshot.floor_seq => std::fs::remove_file(entry.path())?,
            Some(first_seq) => segments.push(Segment { first_seq, size: entry.metadata()?.len() }),
            None => {}
        }
    }
    segments.sort_by_key(|segment| segment.first_seq);
    let mut state = State {
        head: snapshot.head,
        floor_seq: snapshot.floor_seq,
        dropped_from: snapshot.dropped_from,
        covered_seq: snapshot.covers.0,
        cursors: snapshot.cursors.into_owned(),
        ..State::default()
    };
    for (index, segment) in segments.iter().enumerate() {
        if segment.first_seq >= snapshot.covers.0 {
            let mut scanner = Scanner::open(dir, segment.first_seq)?;
            if segment.first_seq == snapshot.covers.0 {
                scanner.offset = snapshot.covers.1.min(segment.size);
            }
            disk::distrust_cache(&scanner.file, scanner.offset);
            let next_seq = segments.get(index + 1).map(|next| next.first_seq);
            replay(dir, &mut scanner, segment.size, next_seq, &mut state)?;
            // After a kill the last commit may be whole but only in the page cache.
            scanner.file.sync_data()?;
        }
    }
    disk::sync_parent(&snapshot_path(dir))?;
    if let Some(last) = segments.last() {
        state.head.seq = state.head.seq.max(last.first_seq);
    }
    state.segments = segments.into();
    Ok(state)
}

fn replay(dir: &Path, scanner: &mut Scanner, size: u64, next_seq: Option<u64>, state: &mut State) -> Result<()> {
    let mut expected = scanner.offset;
    let mut current = scanner.next(size)?;
    while let Some(found) = current {
        let Found(commit, ..) = &found;
        if commit.place.1 != expected {
            observe::damage(&segment::path(dir, scanner.first_seq), format_args!("no commit at byte {expected}"));
            segment::set_aside(dir, scanner.first_seq);
        }
        expected = scanner.offset;
        current = scanner.next(size)?;
        // A segment's last commit may be torn, or one that an earlier recovery dropped.
        let dropped = match next_seq {
            Some(next_seq) => commit.end().seq > next_seq,
            None => current.is_none() && scanner.frames(&found, 0, size)?.len() < commit.frames.len(),
        };
        if dropped {
            tracing::info!("{}: dropped a commit that was cut off; its sources repeat it", dir.display());
            break;
        }
        state.head = state.head.max(commit.end());
        found.0.cursors.into_iter().for_each(|cursor| cursor.apply(&mut state.cursors));
    }
    Ok(())
}
