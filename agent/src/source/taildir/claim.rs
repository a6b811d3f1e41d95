//! Whose a saved position is, now that sources may have been renamed, split or removed.

use std::cell::LazyCell;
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
    /// Its owner follows it no longer, so it serves if its file turns up here under another name.
    Recall,
    /// The same, and then it can go, since no source follows the old name.
    Spare,
    /// The same, but its file is gone, so it goes once no source is new.
    Forget,
}

/// A source that has a position in some file.
#[derive(Default)]
struct Holder<'a> {
    category: &'a [u8],
    read_at: Nanos,
}

type Holders<'a> = BTreeMap<&'a str, Holder<'a>>;

/// One for each cursor. Sources that start together see the same cursors, and so agree.
pub fn claims(source: &str, globs: &Globs, cursors: &[(Bytes, Saved)], roster: &Roster) -> Vec<Claim> {
    let holders = LazyCell::new(|| {
        let mut holders = HashMap::<&OsStr, Holders>::default();
        for (_, Saved { owner, category, stream, part }) in cursors {
            let holder = holders.entry(stream).or_default().entry(owner).or_default();
            if let Part::Trail(trail) = part
                && trail.progress.print.read_at() >= holder.read_at
            {
                *holder = Holder { category, read_at: trail.progress.print.read_at() };
            }
        }
        holders
    });
    let claim = |Saved { owner, stream, .. }: &Saved| {
        let path = Path::new(stream);
        match globs.covers(path) {
            true if owner == source => Claim::Take,
            true => {
                let heirs = heirs_of(owner, &holders[stream.as_os_str()], &roster.followers(path), roster);
                // They start in this order, so the others have made their copies by then.
                match heirs.split_last() {
                    Some((last, _)) if *last == source => Claim::Take,
                    Some((_, others)) if others.contains(&source) => Claim::Copy,
                    _ => Claim::Leave,
                }
            }
            false => match roster.followers(path) {
                followers if followers.contains(&owner.as_str()) => Claim::Leave,
                followers if roster.has_gaps || !followers.is_empty() => Claim::Recall,
                // A position is kept while its file is, in case the path is configured again.
                _ if path.exists() => Claim::Spare,
                _ => Claim::Forget,
            },
        }
    };
    cursors.iter().map(|(_, saved)| claim(saved)).collect()
}

/// A follower with no position goes on from a holder that follows no longer: one with its category, or else the latest.
fn heirs_of<'a>(owner: &str, holders: &Holders, followers: &[&'a str], roster: &Roster) -> Vec<&'a str> {
    let donor_of = |heir: &str| {
        let category = roster.categories.get(heir).map(|category| &category[..]);
        let donors = holders.iter().filter(|(name, _)| !followers.contains(name));
        donors.max_by_key(|(_, holder)| (Some(holder.category) == category, holder.read_at)).map(|(name, _)| *name)
    };
    followers.iter().copied().filter(|name| !holders.contains_key(name) && donor_of(name) == Some(owner)).collect()
}
