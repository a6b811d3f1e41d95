//! The second half of a scan: which files continue a trail, which begin one, and which trails end.
//!
//! A stream that something happened to is decided as a whole, and only if a second listing shows
//! that no rotation ran meanwhile. Otherwise it waits for the next scan, which follows at once.

use std::cmp::Reverse;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::listing::{Found, Listing, file_name};
use super::locate::{Successor, Survey};
use super::stream::{self, Stream};
use super::tailer::{Harvest, Rules, Tailer};
use super::trail::{Presence, Progress, Trail};
use super::{StartAt, rotation};
use crate::event::{Nanos, SECOND};
use crate::observe::{metrics, warn_rarely};
use crate::source::files::{Content, Fingerprint, WINDOW, strip_packing};
use crate::source::lines::Held;
use crate::spool::Cursor;

/// How long a file that looks like a copy of the live one is left for the truncation to follow.
const COPY_PATIENCE: Nanos = 10 * SECOND;
const IDLE_BEFORE_CLOSING: Duration = Duration::from_secs(30);
/// How long a trail is remembered that is gone, or is rotated out of the globs and silent.
const REMEMBERED: Duration = Duration::from_secs(86_400);

#[derive(Default)]
struct Verdict {
    successors: Vec<(usize, Successor)>,
    newcomers: Vec<Trail>,
    /// Trails whose files are among the newcomers.
    superseded: Vec<usize>,
    undecided: bool,
    /// Just after the last write to any of the rotated files that are there now.
    horizon: Nanos,
}

/// The clock that stamps files runs a few milliseconds behind the exact one.
fn file_clock() -> Nanos {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    time.tv_sec * SECOND + time.tv_nsec
}

impl Tailer {
    pub fn scan(&mut self, harvest: &mut Harvest, now: Instant) -> Listing {
        let began = file_clock();
        let mut survey = Survey::new(Listing::of(&self.rules.globs), began, now, self.last_scan.is_none());
        self.adopt_formers(&survey, harvest);
        self.streams.values_mut().for_each(|stream| survey.locate(stream));
        let mut arrivals = self.sort_arrivals(&survey);

        // Trails claim their files before any file is taken for new.
        let disturbed = |stream: &&Stream| {
            arrivals.contains_key(&stream.name)
                || stream.trails.iter().any(|trail| trail.presence != Presence::Present)
                || stream.trails.iter().all(|trail| trail.progress.retired)
        };
        let mut names = Vec::from_iter(self.streams.values().filter(disturbed).map(|stream| stream.name.clone()));
        names.sort();
        let rescued = Vec::from_iter(names.iter().map(|name| rescue(&self.streams[name], &mut survey)));
        let verdicts = names.iter().zip(rescued).map(|(name, verdict)| {
            self.admit(&self.streams[name], verdict?, arrivals.remove(name).unwrap_or_default(), &mut survey)
        });
        let verdicts = Vec::from_iter(verdicts);

        let mut recheck = Listing::default();
        self.needs_scan = false;
        for (name, verdict) in names.into_iter().zip(verdicts) {
            let stream = self.streams.get_mut(&name).expect("listed above");
            let has_history = !self.first_start || !stream.trails.is_empty();
            let stayed = |trail: &Trail| {
                trail.presence != Presence::Present
                    || Found::at(&trail.location).is_some_and(|found| found.inode == trail.progress.inode)
            };
            match verdict {
                Ok(verdict)
                    if !has_history
                        || (survey.listing.family(&stream.home) == recheck.family(&stream.home)
                            && stream.trails.iter().all(stayed)) =>
                {
                    survey.listing.worth_retrying |= verdict.undecided;
                    apply(stream, verdict, &self.rules, &self.owner, &survey, harvest);
                }
                Err(error) if error.kind() != ErrorKind::NotFound => survey.listing.fail(&stream.home, &error),
                _ => self.needs_scan = true,
            }
        }
        self.tidy(&mut survey, harvest);
        if !self.needs_scan {
            (self.last_scan, self.past) = (Some(began), Default::default());
        }
        survey.listing
    }

    /// The matches that have no trail, by the stream that each belongs to.
    fn sort_arrivals(&mut self, survey: &Survey) -> HashMap<Arc<Path>, Vec<Found>> {
        let mut arrivals = HashMap::<_, Vec<_>>::default();
        for found in survey.listing.matched.iter().filter(|found| !survey.claimed.contains(&found.inode)) {
            let bases =
                rotation::bases(file_name(&found.name)).into_iter().filter(|base| base.convincing || found.is_packed());
            let mut lives = bases.map(|base| found.name.with_file_name(std::ffi::OsStr::from_bytes(&base.name)));
            let live = lives.find(|live| self.streams.contains_key(live.as_path()) || survey.named(live).is_some());
            let name = live.map_or(found.name.clone(), Arc::from);
            let home = survey.named(&name).map_or(name.clone(), |live| live.location.clone());
            self.streams.entry(name.clone()).or_insert_with(|| Stream::new(name.clone()).at(home));
            arrivals.entry(name).or_default().push(found.clone());
        }
        arrivals
    }

    /// Adds the files that begin trails: the matches, and generations that came and went unseen.
    fn admit(
        &self,
        stream: &Stream,
        mut verdict: Verdict,
        mut files: Vec<Found>,
        survey: &mut Survey,
    ) -> io::Result<Verdict> {
        let placed = |index: usize| {
            verdict.successors.iter().find(|(at, _)| *at == index).map(|(_, successor)| &successor.found.location)
        };
        let known = Vec::from_iter(
            stream
                .trails
                .iter()
                .enumerate()
                .filter_map(|(index, trail)| {
                    placed(index).or((trail.presence == Presence::Present).then_some(&trail.location))
                })
                .cloned(),
        );
        let matched = Vec::from_iter(files.iter().map(|found| found.inode));
        let rotated = survey.listing.rotated_from(&stream.home);
        verdict.horizon = rotated.iter().map(|(found, _)| found.stamp.modified + 1).max().unwrap_or(0);
        let known_until = stream.trails.iter().map(|trail| trail.progress.live_until).max().or(self.last_scan);
        if !rotated.is_empty()
            && let Some(since) = known_until.or_else(|| self.past.watched_until(&stream.name))
        {
            let wanted = |found: &Found| found.is_packed() || !self.rules.globs.excludes(&found.location);
            let in_use = rotated.iter().any(|(found, convincing)| !convincing && known.contains(&found.location));
            let is_unbegun = |found: &Found| {
                stream
                    .trails
                    .iter()
                    .any(|trail| trail.progress.inode == found.inode && trail.progress.print.known() == 0)
            };
            let unseen = rotated.into_iter().filter(|(found, convincing)| {
                (*convincing || in_use)
                    && wanted(found)
                    && (found.stamp.modified >= since || is_unbegun(found))
                    && !matched.contains(&found.inode)
            });
            files.extend(unseen.map(|(found, _)| Found { name: stream.name.clone(), ..found }));
        }
        files.retain(|found| !survey.claimed.contains(&found.inode));
        let live = survey.named(&stream.name).map(|live| live.inode);
        // Names order generations better than times, once a known one shows which way they count.
        let newest = known
            .last()
            .filter(|location| **location != stream.home)
            .map(|location| rotation::rank(file_name(location)));
        files.sort_by_cached_key(|found| {
            let rank = rotation::rank(found.file_name());
            (Some(found.inode) == live, newest.map(|newest| rank.abs_diff(newest)), found.stamp.modified, Reverse(rank))
        });
        for found in files {
            let mut content = match found.open() {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    survey.listing.fail(&found.name, &error);
                    continue;
                }
                opened => opened?,
            };
            let young = survey.began - found.stamp.modified < COPY_PATIENCE;
            if (young || found.is_packed()) && is_being_copied(&found, &mut content, stream, survey)? {
                verdict.undecided |= young;
            } else if survey.claimed.insert(found.inode) {
                verdict.newcomers.push(self.begin(Some(found.inode) != live, found, content, survey)?);
            }
        }
        Ok(verdict)
    }

    fn begin(&self, retired: bool, found: Found, mut content: Content, survey: &Survey) -> io::Result<Trail> {
        let age = survey.began.saturating_sub(found.stamp.modified);
        let skip = (self.first_start && self.rules.start_at == StartAt::End)
            || self.rules.ignore_older.is_some_and(|limit| age > limit.nanos());
        let (mut offset, mut held) = (0, Held::default());
        if skip && !content.is_packed() && found.stamp.size > 0 {
            // A line that is half written counts as new.
            held = Held::resuming(&content.read(0, WINDOW)?);
            let from = found.stamp.size.saturating_sub(64 << 10) & !1;
            let closed =
                self.rules.splitter.after_last_newline(&held, &content.read(from, (found.stamp.size - from) as usize)?);
            offset =
                if age > 120 * SECOND || (closed == 0 && from > 0) { found.stamp.size } else { from + closed as u64 };
            held = if offset == 0 { Held::default() } else { held };
        }
        let (print, skipped) = (Fingerprint::at(&mut content, offset)?, skip && content.is_packed());
        let unread = !skipped && (offset < found.stamp.size || print.known() > offset);
        let progress = Progress {
            inode: found.inode,
            print,
            held,
            stamp: found.stamp,
            unread,
            retired,
            skipped,
            ..Progress::default()
        };
        // Silence counts from the last write, so an old file's last line does not wait.
        let silent = Duration::from_nanos(age.clamp(0, 600 * SECOND) as u64);
        let mut trail = Trail::new(
            fastrand::u64(..),
            found.name,
            found.location,
            progress,
            survey.now.checked_sub(silent).unwrap_or(survey.now),
        );
        trail.presence = Presence::Present;
        trail.hold(content);
        trail.close_if_over_budget();
        Ok(trail)
    }

    fn tidy(&mut self, survey: &mut Survey, harvest: &mut Harvest) {
        self.limit_pinned();
        self.by_location.clear();
        let mut waiting = Vec::new();
        self.streams.retain(|name, stream| {
            // A write sets the time before the size, so an empty file's time may be that of lines to come.
            let stamps = stream.trails.iter().map(|trail| trail.progress.stamp).filter(|stamp| stamp.size > 0);
            let written = stamps.map(|stamp| stamp.modified + 1).max().unwrap_or(0);
            stream.trails.retain_mut(|trail| {
                let progress = &mut trail.progress;
                if trail.presence == Presence::Present && !progress.retired {
                    progress.live_until = progress.live_until.max(written).min(survey.began);
                }
                let silent = survey.now.saturating_duration_since(trail.active);
                let at_rest = trail.presence == Presence::Present && !progress.unread && progress.held.is_empty();
                let over = at_rest
                    && progress.retired
                    && silent > REMEMBERED
                    && survey.began - progress.stamp.modified > REMEMBERED.as_nanos() as Nanos
                    && survey.matched(progress.inode).is_none();
                if trail.presence == Presence::Present && !progress.unread && silent > IDLE_BEFORE_CLOSING {
                    trail.close();
                }
                harvest.cursors.extend(over.then(|| Cursor::forget(stream::key(trail.id))));
                !over
            });
            for trail in stream.trails.iter().filter(|trail| trail.presence == Presence::Present) {
                self.by_location.insert(trail.location.clone(), name.clone());
                survey
                    .listing
                    .watched
                    .extend(trail.location.parent().filter(|_| trail.progress.retired).map(Path::to_owned));
            }
            if stream.trails.is_empty() {
                stream.release_records(true, harvest);
            }
            stream.save(&self.owner, harvest);
            let busy = |trail: &Trail| {
                trail.is_readable()
                    && (trail.progress.unread || trail.progress.retired && !trail.progress.held.is_empty())
            };
            if stream.trails.iter().any(busy)
                || (stream.deadline(survey.now).is_some() && (harvest.to_the_end || stream.alarm.is_none()))
                || stream.trails.iter().any(|trail| trail.presence == Presence::Deleted)
            {
                waiting.push((stream.trails.iter().map(|trail| trail.progress.stamp.modified).max(), name.clone()));
            }
            !stream.trails.is_empty()
        });
        waiting.sort();
        waiting.into_iter().for_each(|(_, name)| self.enqueue(name));
    }

    /// Lets go of the oldest deleted files while they take too much of the disk.
    fn limit_pinned(&mut self) {
        let trails = self.streams.values_mut().flat_map(|stream| &mut stream.trails);
        let mut deleted = Vec::from_iter(trails.filter(|trail| trail.presence == Presence::Deleted));
        deleted.sort_by_key(|trail| Reverse(trail.progress.stamp.modified));
        let mut pinned = 0;
        for trail in deleted {
            if pinned + trail.progress.stamp.size <= self.rules.max_pinned {
                pinned += trail.progress.stamp.size;
            } else {
                warn_rarely(
                    "pinned",
                    format_args!(
                        "letting go of the deleted {}: deleted files exceed `max_pinned`",
                        trail.name.display()
                    ),
                );
                trail.close();
                (trail.presence, self.needs_scan) = (Presence::Missing, true);
            }
        }
        metrics::PINNED.with(&[&self.owner]).set(pinned);
    }
}

/// Finds the files in which the stream's lost trails go on.
fn rescue(stream: &Stream, survey: &mut Survey) -> io::Result<Verdict> {
    let mut verdict = Verdict::default();
    if stream.trails.iter().all(|trail| trail.presence == Presence::Present) {
        return Ok(verdict);
    }
    let mut rotated = Vec::from_iter(survey.listing.rotated_from(&stream.home).into_iter().map(|(found, _)| found));
    rotated.sort_by_cached_key(|found| (found.stamp.modified, Reverse(rotation::rank(found.file_name()))));
    let live = survey.named(&stream.name).cloned();
    for (index, trail) in stream.trails.iter().enumerate().filter(|(_, trail)| trail.presence != Presence::Present) {
        if let Some(successor) = survey.find_content(trail, live.as_ref(), &rotated)? {
            // Of the newest file, if it is not begun, the archive's name tells better where it belongs.
            let is_news = stream.trails.iter().all(|other| successor.found.stamp.modified >= other.progress.live_until);
            if trail.presence == Presence::Deleted
                && index + 1 == stream.trails.len()
                && trail.progress.print.offset() == 0
                && successor.found.is_packed()
                && is_news
            {
                verdict.superseded.push(index);
                continue;
            }
            survey.claimed.insert(successor.found.inode);
            // While a compressed file's original is still open, it may yet get late lines.
            if trail.presence != Presence::Deleted
                || (!successor.found.is_packed() && successor.found.stamp.size >= trail.progress.stamp.size)
            {
                verdict.successors.push((index, successor));
            }
        }
    }
    Ok(verdict)
}

/// Whether logrotate is still making this file from another: an archive from the file of that
/// name, or a copy from the live file, which it will then truncate.
fn is_being_copied(found: &Found, content: &mut Content, stream: &Stream, survey: &Survey) -> io::Result<bool> {
    let source = match strip_packing(found.file_name()) {
        Some(bare) => Found::at(&found.location.with_file_name(std::ffi::OsStr::from_bytes(bare))),
        None => {
            let home = found.location.parent();
            let lives = rotation::bases(found.file_name())
                .into_iter()
                .filter_map(|base| Found::at(&home?.join(std::ffi::OsStr::from_bytes(&base.name))));
            let followed = |live: &Found| live.location == stream.home || survey.claimed.contains(&live.inode);
            lives.filter(followed).find(|live| live.inode != found.inode && live.inode.born <= found.inode.born)
        }
    };
    let Some(source) = source else { return Ok(false) };
    let (mut original, size) = (source.open()?, if found.is_packed() { 0 } else { content.size()? });
    for from in [0, size.saturating_sub(WINDOW as u64)] {
        let part = content.read(from, WINDOW)?;
        if !original.read(from, WINDOW)?.starts_with(&part) {
            // It may have been truncated since its trail was checked.
            let trail = stream
                .trails
                .iter()
                .find(|trail| trail.presence == Presence::Present && trail.progress.inode == source.inode);
            let intact = trail.map_or(Ok(true), |trail| trail.progress.print.matches(&mut original))?;
            return if intact { Ok(false) } else { Err(ErrorKind::NotFound.into()) };
        }
    }
    Ok(true)
}

fn apply(stream: &mut Stream, verdict: Verdict, rules: &Rules, owner: &str, survey: &Survey, harvest: &mut Harvest) {
    let live = survey.named(&stream.name).map(|live| live.inode);
    for (index, Successor { found, print, unread, rolled_back }) in verdict.successors {
        let trail = &mut stream.trails[index];
        let held = std::mem::take(&mut trail.progress.held);
        let held = if rolled_back { held.without_fragment() } else { held };
        let retired = Some(found.inode) != live;
        let cut_off = trail.presence == Presence::Overwritten && retired && trail.has_writer() == Some(true);
        trail.rotated = if trail.progress.retired { trail.rotated } else { survey.now };
        trail.progress = Progress {
            inode: found.inode,
            stamp: found.stamp,
            print,
            held,
            unread,
            retired,
            cut_off,
            ..trail.progress
        };
        (trail.location, trail.presence, trail.changed) = (found.location, Presence::Present, true);
        trail.close();
    }
    for index in verdict.superseded {
        let trail = &mut stream.trails[index];
        (trail.presence, trail.progress.print) = Default::default();
    }
    let mut index = 0;
    while let Some(trail) = stream.trails.get_mut(index) {
        let may_return = verdict.newcomers.is_empty() && (survey.first || survey.listing.hides(&trail.location));
        if trail.presence == Presence::Missing && may_return && trail.progress.print.known() > 0 {
            report_gap(trail, owner, false);
            (trail.presence, trail.progress.stamp.size) =
                (Presence::Dormant(survey.now), trail.progress.stamp.size.min(trail.progress.print.offset()));
        }
        let ended = match trail.presence {
            Presence::Dormant(since) => survey.now - since > REMEMBERED || !verdict.newcomers.is_empty(),
            _ => trail.is_lost(),
        };
        if !ended {
            index += 1;
            continue;
        }
        report_gap(trail, owner, survey.first);
        stream.release_line(index, rules, harvest);
        harvest.cursors.push(Cursor::forget(stream::key(stream.trails.remove(index).id)));
    }
    for mut trail in verdict.newcomers {
        // The live file stays last, even when an older generation turns up late.
        let is_live = |other: &Trail| !other.progress.retired && other.is_readable();
        let at = stream.trails.iter().position(is_live).unwrap_or(stream.trails.len());
        trail.changed = true;
        stream.trails.insert(at, trail);
    }
    let mut order = 0;
    for trail in &mut stream.trails {
        if !trail.progress.retired && !verdict.undecided {
            trail.progress.live_until = trail.progress.live_until.max(verdict.horizon).min(survey.began);
        }
        trail.changed |= trail.progress.order < order;
        trail.progress.order = trail.progress.order.max(order);
        order = trail.progress.order + 1;
    }
}

fn report_gap(trail: &Trail, owner: &str, while_stopped: bool) {
    let (name, fate) =
        (trail.name.display(), if trail.presence == Presence::Overwritten { "truncated" } else { "removed" });
    let message = match trail.lag() {
        _ if trail.progress.print.known() == 0 => return,
        0 if while_stopped && !trail.progress.retired => format!(
            "{name} was {fate} while the agent was stopped, and no copy is left; any lines added before that are lost"
        ),
        0 => return,
        lag => format!("{name} was {fate} with {lag} bytes unread, and no copy is left"),
    };
    metrics::GAPS.with(&[owner]).add(1);
    warn_rarely("gaps", message);
}
