//! What `status --files` shows, and which files two sources share.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::tailer::Tailer;
use super::trail::{Presence, Trail};
use crate::source::files::Inode;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileState {
    pub source: String,
    pub path: String,
    pub offset: u64,
    /// Bytes that are there and not read.
    pub lag: u64,
    pub state: String,
}

/// `pause` is why the source may not read at the moment, if it may not.
pub fn files(tailer: &Tailer, errors: &HashMap<PathBuf, String>, pause: Option<&str>) -> Vec<FileState> {
    let row = |path: &Path, offset, lag, state: String| FileState {
        source: tailer.owner.clone(),
        path: path.display().to_string(),
        offset,
        lag,
        state,
    };
    let (mut rows, mut errors) = (Vec::new(), errors.clone());
    for stream in tailer.streams.values() {
        let mut behind_older = false;
        for trail in &stream.trails {
            let state = errors.remove(&*trail.location).unwrap_or_else(|| describe(trail, behind_older, pause));
            behind_older |= trail.lag() > 0;
            rows.push(row(&trail.location, trail.progress.print.offset(), lag_now(trail), state));
        }
    }
    rows.extend(
        errors.into_iter().map(|(path, cause)| row(&path, 0, path.metadata().map_or(0, |found| found.len()), cause)),
    );
    rows.sort_by(|a, b| a.path.cmp(&b.path));
    rows
}

/// A paused source has not looked at the file's size lately.
fn lag_now(trail: &Trail) -> u64 {
    let size = trail
        .location
        .metadata()
        .ok()
        .filter(|found| trail.progress.unread && Inode::from(found) == trail.progress.inode);
    trail.lag().max(size.map_or(0, |found| found.len().saturating_sub(trail.progress.print.offset())))
}

fn describe(trail: &Trail, behind_older: bool, pause: Option<&str>) -> String {
    let progress = &trail.progress;
    let state = match (trail.presence, pause) {
        (Presence::Missing | Presence::Overwritten, _) => "being looked for after a rotation".into(),
        (Presence::Dormant(_), _) => "gone; its position is kept for a day".into(),
        (_, Some(pause)) if progress.unread => format!("paused: {pause}"),
        _ if progress.unread && behind_older => "waits for an older rotation to be read".into(),
        _ if progress.unread => "reading".into(),
        _ if progress.skipped => "skipped, as old".into(),
        _ if !progress.held.is_empty() => format!("waits for the end of a line ({} bytes so far)", progress.held.len()),
        _ => "up to date".to_owned(),
    };
    if trail.presence == Presence::Deleted { format!("deleted and held open; {state}") } else { state }
}

/// By source.
static FOLLOWED: Mutex<BTreeMap<String, foldhash::HashMap<Inode, Arc<Path>>>> = Mutex::new(BTreeMap::new());

/// A source's entry in the list of who follows what.
pub struct Claim(pub String);

impl Claim {
    /// Returns a complaint if another source follows one of the same files.
    pub fn renew(&self, tailer: &Tailer) -> Option<String> {
        let own = foldhash::HashMap::from_iter(
            tailer.trails().filter(|trail| trail.is_readable()).map(|trail| (trail.progress.inode, trail.name.clone())),
        );
        let mut followed = FOLLOWED.lock();
        let mut others = followed.iter().filter(|(source, _)| **source != self.0);
        let shared = others.find_map(|(source, files)| {
            Some((
                source.clone(),
                own.iter().filter(|(inode, _)| files.contains_key(inode)).map(|(_, path)| path).min()?.clone(),
            ))
        });
        followed.insert(self.0.clone(), own);
        shared.map(|(source, path)| {
            format!(
                "source {source} reads {} too, so its lines are sent twice; add it to `exclude` in one",
                path.display()
            )
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        FOLLOWED.lock().remove(&self.0);
    }
}
