//! Whose a saved position is, now that sources may have been renamed, split or removed.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use bytes::Bytes;
use foldhash::HashMap;

use super::glob::Globs;
use super::stream::{Part, Saved};
use crate::event::Nanos;
use crate::source::Roster;

/// What a starting source does with a cursor that it finds.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Take,
    /// Another heir takes the cursor itself.
    Copy,
    Leave,
    Forget,
}

/// The sources that have a position in one file, and when each last read it.
type Holders<'a> = BTreeMap<&'a str, Nanos>;

/// One for each cursor. Sources that start together see the same cursors, and so agree.
pub fn claims(source: &str, globs: &Globs, cursors: &[(Bytes, Saved)], roster: &Roster) -> Vec<Claim> {
    let holders = LazyCell::new(|| {
        let mut holders = HashMap::<&OsStr, Holders>::default();
        for (_, Saved { owner, stream, part }) in cursors {
            let read_at = holders.entry(stream).or_default().entry(owner).or_default();
            if let Part::Trail(trail) = part {
                *read_at = trail.progress.print.read_at().max(*read_at);
            }
        }
        holders
    });
    let claim = |Saved { owner, stream, .. }: &Saved| {
        let path = Path::new(stream);
        match globs.covers(path) {
            true if owner == source => Claim::Take,
            true => inherit(source, owner, &holders[stream.as_os_str()], &roster.followers(path)),
            // A position is kept while its file is, in case the path is configured again.
            false if roster.has_gaps || !roster.followers(path).is_empty() || path.exists() => Claim::Leave,
            false => Claim::Forget,
        }
    };
    cursors.iter().map(|(_, saved)| claim(saved)).collect()
}

/// Pairs the followers that have no position with the holders that follow no longer, the latest of those.
fn inherit(source: &str, owner: &str, holders: &Holders, followers: &[&str]) -> Claim {
    let heirs = Vec::from_iter(followers.iter().copied().filter(|name| !holders.contains_key(name)));
    let mut donors = Vec::from_iter(holders.keys().copied().filter(|name| !followers.contains(name)));
    donors.sort_by_key(|name| Reverse(holders[name]));
    donors.truncate(heirs.len());
    donors.sort();
    match heirs.iter().position(|heir| *heir == source).map(|rank| donors.get(rank)) {
        Some(Some(donor)) if *donor == owner => Claim::Take,
        Some(None) if donors.last() == Some(&owner) => Claim::Copy,
        _ => Claim::Leave,
    }
}
