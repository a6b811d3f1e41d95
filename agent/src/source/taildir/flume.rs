//! Takes over from Flume's TAILDIR source, at the positions that it last saved.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::listing::Listing;
use super::stream::Stream;
use super::tailer::Tailer;
use super::trail::{Progress, Trail};
use crate::source::files::{Fingerprint, Stamp, WINDOW};
use crate::source::lines::Held;

#[derive(Deserialize)]
struct Position {
    inode: u64,
    pos: u64,
    file: PathBuf,
}

pub fn import(tailer: &mut Tailer, path: &Path, now: Instant) -> Result<()> {
    let text = std::fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{feff}').trim();
    // Flume leaves the file empty until it has read something.
    let positions: Vec<Position> =
        serde_json::from_str(if text.is_empty() { "[]" } else { text }).context("it is not Flume's position file")?;
    let mut listing = Listing::of(&tailer.rules.globs);
    let mut files = foldhash::HashMap::from_iter(
        listing.matched.iter().map(|found| ((found.inode.number, found.location.with_file_name("")), found.clone())),
    );
    let names =
        foldhash::HashMap::from_iter(listing.matched.iter().map(|found| (found.location.clone(), found.name.clone())));
    for Position { inode, pos, file } in positions {
        let dir = file.parent().and_then(|dir| dir.canonicalize().ok());
        let home = file.canonicalize().ok().or_else(|| Some(dir?.join(file.file_name()?))).unwrap_or(file.clone());
        let name = names.get(home.as_path()).cloned().unwrap_or(file.into());
        if !tailer.rules.globs.covers(&name) {
            continue;
        }
        // It may have been rotated since Flume stopped.
        let found = files
            .remove(&(inode, home.with_file_name("")))
            .or_else(|| listing.siblings(&home).into_iter().find(|found| found.inode.number == inode));
        let Some(found) = found.filter(|found| found.stamp.size >= pos) else {
            tracing::warn!("{} is no longer the file that Flume read, so it is read as a new one", name.display());
            continue;
        };
        let mut content = found.open()?;
        let held = if pos > 0 { Held::resuming(&content.read(0, WINDOW)?) } else { Held::default() };
        let (print, live_until) = (Fingerprint::at(&mut content, pos)?, found.stamp.modified + 1);
        let progress = Progress {
            inode: found.inode,
            print,
            held,
            stamp: Stamp::default(),
            unread: true,
            live_until,
            ..Progress::default()
        };
        let mut trail = Trail::new(fastrand::u64(..), name.clone(), found.location, progress, now);
        trail.changed = true;
        tailer.streams.entry(name.clone()).or_insert_with(|| Stream::new(name).at(home.into())).trails.push(trail);
    }
    Ok(())
}
