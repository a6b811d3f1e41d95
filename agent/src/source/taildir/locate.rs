//! The first half of a scan: where is each trail's file now?

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::listing::{Found, Listing, file_name};
use super::rotation;
use super::stream::Stream;
use super::trail::{Presence, Progress, Trail};
use crate::event::{Nanos, SECOND};
use crate::source::files::{Content, Fingerprint, Inode, WINDOW};

/// Content shorter than this is too common to tell that a file of another name is the same one.
const TELLING: u64 = 256;

/// The files of one scan, and which of them have a trail.
pub struct Survey {
    pub listing: Listing,
    pub claimed: HashSet<Inode>,
    /// When the scan began, by the clock that stamps files.
    pub began: Nanos,
    pub now: Instant,
    /// The first scan of this process: anything may have happened since the last.
    pub first: bool,
    /// The matches, then the other files of each directory in `searched`.
    files: HashMap<Inode, Found>,
    searched: HashSet<PathBuf>,
    by_name: HashMap<std::sync::Arc<Path>, Inode>,
    /// Unclaimed files by the hashes of their heads, filled on demand.
    by_head: HashMap<(usize, u32), Vec<Found>>,
    indexed: HashSet<PathBuf>,
}

/// A lost trail's new file.
pub struct Successor {
    pub found: Found,
    pub print: Fingerprint,
    pub unread: bool,
    /// The application's last lines are gone, and the held one with them.
    pub rolled_back: bool,
}

impl Survey {
    pub fn new(listing: Listing, began: Nanos, now: Instant, first: bool) -> Survey {
        // Of several paths to one file, the first counts.
        let files = listing.matched.iter().rev().map(|found| (found.inode, found.clone())).collect();
        let by_name = listing.matched.iter().map(|found| (found.name.clone(), found.inode)).collect();
        let (claimed, searched, by_head, indexed) = Default::default();
        Survey { listing, claimed, began, now, first, files, searched, by_name, by_head, indexed }
    }

    pub fn named(&self, name: &Path) -> Option<&Found> {
        self.files.get(self.by_name.get(name)?)
    }

    pub fn matched(&self, inode: Inode) -> Option<&Found> {
        self.files.get(&inode).filter(|found| self.by_name.contains_key(&found.name))
    }

    /// Follows each trail's inode, and checks the content of those that changed.
    pub fn locate(&mut self, stream: &mut Stream) {
        let live = self.named(&stream.name).map(|found| (found.inode, found.location.clone()));
        for trail in &mut stream.trails {
            let Some(found) = self.find_inode(trail).filter(|found| !self.claimed.contains(&found.inode)) else {
                continue;
            };
            let retired = live.as_ref().is_none_or(|(inode, _)| *inode != found.inode);
            let progress = &mut trail.progress;
            let unchanged = found.stamp == progress.stamp && trail.presence != Presence::Overwritten;
            trail.changed |= found.location != trail.location || retired != progress.retired;
            let from_home = |base: &rotation::Base| base.convincing && base.name == file_name(&stream.home);
            let anew = progress.print.known() == 0
                && !progress.retired
                && (!retired || rotation::bases(found.file_name()).iter().any(from_home));
            if retired && !progress.retired {
                (trail.active, trail.rotated) = (self.now, self.now);
            }
            (trail.location, progress.retired, trail.presence) = (found.location, retired, Presence::Present);
            if !unchanged && anew {
                // It is taken for a new file, so that copies made of it meanwhile are looked for.
                trail.presence = Presence::Missing;
            } else if !unchanged && let Err(error) = trail.verify() {
                self.listing.fail(&trail.location, &error);
            }
            if trail.presence == Presence::Present
                && !unchanged
                && self.first
                && !retired
                && self.was_copied_away(trail)
            {
                trail.presence = Presence::Overwritten;
                trail.close();
            }
            if trail.presence == Presence::Present {
                self.claimed.insert(found.inode);
                let progress = &mut trail.progress;
                (progress.stamp, progress.unread) = (found.stamp, !progress.skipped && (progress.unread || !unchanged));
                trail.close_if_over_budget();
            }
        }
        stream.home = live.map_or(stream.home.clone(), |(_, location)| location);
    }

    /// A file of which only a banner was read begins the same after a truncation. Then only a newer
    /// copy that goes on differently shows what happened.
    fn was_copied_away(&mut self, trail: &Trail) -> bool {
        const BANNER: usize = 4 * WINDOW;
        let Progress { print, live_until, .. } = &trail.progress;
        let start = |found: &Found| found.open().and_then(|mut content| content.read(0, 2 * BANNER));
        let diverges = |copy: &Found| {
            start(copy).is_ok_and(|copy| {
                print.begins(&copy) && start(&trail.found()).is_ok_and(|live| !live.starts_with(&copy))
            })
        };
        (1..=BANNER as u64).contains(&print.known())
            && self.listing.rotated_from(&trail.location).iter().any(|(copy, convincing)| {
                *convincing
                    && copy.stamp.modified >= *live_until
                    && copy.inode.born > trail.progress.inode.born
                    && !self.claimed.contains(&copy.inode)
                    && diverges(copy)
            })
    }

    /// Where the trail's inode is. If that is nowhere, the trail's presence says so.
    fn find_inode(&mut self, trail: &mut Trail) -> Option<Found> {
        let (inode, was) = (trail.progress.inode, std::mem::take(&mut trail.presence));
        let held = trail.descriptor().and_then(|open| Some((open.file.metadata().ok()?, open.file.as_raw_fd())));
        let at = |path: &Path| Found::at(path).filter(|found| found.inode == inode);
        let moved = || at(&std::fs::read_link(format!("/proc/self/fd/{}", held.as_ref()?.1)).ok()?);
        let mut found = self.files.get(&inode).cloned().or_else(|| at(&trail.location)).or_else(moved);
        if found.is_none()
            && !matches!(was, Presence::Dormant(_))
            && held.as_ref().is_none_or(|(held, _)| held.nlink() > 0)
        {
            self.search_beside(&trail.location);
            let rotated = || {
                self.listing
                    .rotated_from(&trail.location)
                    .into_iter()
                    .map(|(found, _)| found)
                    .find(|found| found.inode == inode)
            };
            found = self.files.get(&inode).cloned().or_else(rotated);
        }
        match (&found, held) {
            (None, Some((held, _))) => {
                let (progress, stamp) = (&mut trail.progress, (&held).into());
                if was != Presence::Deleted {
                    (trail.active, trail.rotated) = (self.now, self.now);
                }
                (progress.unread, progress.stamp, progress.retired) =
                    (progress.unread || stamp != progress.stamp, stamp, true);
                trail.presence = Presence::Deleted;
                // Its head must be known, or an archive made of it would pass for news.
                if trail.progress.unread
                    && let Err(error) = trail.verify()
                {
                    self.listing.fail(&trail.location, &error);
                }
            }
            _ if matches!(was, Presence::Dormant(_) | Presence::Overwritten) => trail.presence = was,
            _ => {}
        }
        found
    }

    fn search_beside(&mut self, location: &Path) {
        if self.searched.insert(location.with_file_name("")) {
            self.listing
                .siblings(location)
                .into_iter()
                .for_each(|found| _ = self.files.entry(found.inode).or_insert(found));
        }
    }

    /// Looks for a lost trail's content under another inode: a copy, an archive, a replacement,
    /// or the same file after a remount. `rotated` are the stream's, oldest first.
    pub fn find_content(
        &mut self,
        trail: &Trail,
        live: Option<&Found>,
        rotated: &[Found],
    ) -> io::Result<Option<Successor>> {
        let progress = &trail.progress;
        if progress.print.known() == 0 {
            return Ok(None);
        }
        // A copy is as new as its original, in whole seconds on some file systems.
        let may_follow = |found: &Found| found.stamp.modified >= progress.stamp.modified - 2 * SECOND;
        let in_place = Found::at(&trail.location).or(live.cloned());
        let remounted = |found: &Found| {
            found.stamp == progress.stamp
                || (found.inode.number, found.inode.born) == (progress.inode.number, progress.inode.born)
        };
        // A short file that is written anew with the same words is news.
        let replaced = |found: &Found| progress.print.known() >= TELLING || found.stamp.size > progress.stamp.size;
        let copies = Vec::from_iter(rotated.iter().filter(|found| may_follow(found)).cloned());
        let nearby = in_place
            .iter()
            .filter(|found| remounted(found) && trail.presence != Presence::Overwritten)
            .chain(&copies)
            .chain(in_place.iter().chain(live).filter(|found| replaced(found)));
        for found in nearby {
            if let Some(successor) = self.whole(trail, found)? {
                return Ok(Some(successor));
            }
        }
        if !matches!(trail.presence, Presence::Dormant(_) | Presence::Deleted) {
            let overwritten = trail.presence == Presence::Overwritten;
            let telling = |found: &Found| {
                may_follow(found)
                    && (overwritten
                        || progress.print.known() >= TELLING
                        || found.stamp.modified == progress.stamp.modified
                        || found.is_packed())
            };
            for found in self.with_same_head(trail).iter().filter(|found| telling(found)) {
                if let Some(successor) = self.whole(trail, found)? {
                    return Ok(Some(successor));
                }
            }
        }
        // What was written between a copy and the truncation may have been read from the original.
        for found in copies.iter().filter(|found| found.stamp.modified <= progress.print.read_at() + SECOND) {
            let Some(mut content) = self.open(found)? else { continue };
            let size = content.size()?;
            if progress.print.contains(&mut content, size)? {
                return Ok(Some(Successor {
                    found: found.clone(),
                    print: Fingerprint::at(&mut content, size)?,
                    unread: false,
                    rolled_back: false,
                }));
            }
        }
        let Some(found) = in_place.filter(|found| self.first && remounted(found)) else { return Ok(None) };
        let Some(mut content) = self.open(&found)? else { return Ok(None) };
        let Some(offset) = progress.print.surviving_offset(&mut content)? else { return Ok(None) };
        Ok(Some(Successor { print: Fingerprint::at(&mut content, offset)?, found, unread: true, rolled_back: true }))
    }

    /// `None` if another trail has the file. It fails if the file has moved since the listing.
    fn open(&self, found: &Found) -> io::Result<Option<Content>> {
        if self.claimed.contains(&found.inode) { Ok(None) } else { found.open().map(Some) }
    }

    fn whole(&self, trail: &Trail, found: &Found) -> io::Result<Option<Successor>> {
        let Some(mut content) = self.open(found)? else { return Ok(None) };
        let (print, head) = (trail.progress.print.clone(), content.read(0, WINDOW)?);
        // Most archives are of files that were read to the end, and need not be unpacked.
        let finished = trail.progress.skipped
            || (content.is_packed() && content.size_hint()? == Some(print.offset() % (1 << 32)) && print.offset() > 0);
        let same = print.begins(&head) && (finished || print.matches(&mut content)?);
        Ok(same.then(|| Successor { found: found.clone(), print, unread: !finished, rolled_back: false }))
    }

    fn with_same_head(&mut self, trail: &Trail) -> Vec<Found> {
        let Some(key) = trail.progress.print.head_key() else { return Vec::new() };
        let mut unindexed = Vec::new();
        if self.indexed.is_empty() {
            unindexed.extend(self.listing.matched.iter().cloned());
        }
        if self.indexed.insert(trail.location.with_file_name("")) {
            unindexed.extend(
                self.listing
                    .siblings(&trail.location)
                    .into_iter()
                    .filter(|found| !self.by_name.contains_key(&found.name)),
            );
        }
        for found in unindexed {
            if let Ok(Some(head)) =
                self.open(&found).and_then(|content| content.map(|mut content| content.read(0, WINDOW)).transpose())
            {
                Fingerprint::head_keys(&head).for_each(|key| self.by_head.entry(key).or_default().push(found.clone()));
            }
        }
        self.by_head.get(&key).cloned().unwrap_or_default()
    }
}
