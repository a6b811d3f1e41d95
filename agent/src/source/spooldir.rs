//! `spooldir`: reads each file that is put into a directory once, oldest first, then marks it.
//!
//! A file is marked only after its last line is synced, and its cursor goes only after the mark
//! is, so a crash at any step repeats nothing.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::{Content, Fingerprint, Inode, Problems, Stamp, WINDOW, Watch, unreadable};
use super::lines::{Charset, Held, Joining, Multiline};
use super::stream::{Framing, Lines};
use super::{Post, Prepared, Site};
use crate::event::{Attribute, Batch, Nanos, SECOND, now};
use crate::settings::List;
use crate::spool::Cursor;
use crate::{disk, wildcard};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The directory. Names that begin with a dot are left alone.
    pub dir: PathBuf,
    /// What becomes of a file that is read.
    #[serde(default)]
    pub when_done: WhenDone,
    /// What `rename` adds, and what marks a file as done; `.COMPLETED` by default.
    pub suffix: Option<String>,
    /// Only files whose names match one of these patterns.
    #[serde(default)]
    pub include: List<String>,
    /// No files whose names match one of these.
    #[serde(default)]
    pub exclude: List<String>,
    /// Reads subdirectories too.
    #[serde(default)]
    pub recursive: bool,
    /// The files' encoding, which is turned into UTF-8. Without it, bytes pass as they are.
    pub encoding: Option<Charset>,
    /// Joins lines, as in `taildir`.
    pub multiline: Option<Multiline>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenDone {
    #[default]
    Rename,
    Delete,
    Keep,
}

/// A file that was written to this recently may not be complete.
const SETTLING: Nanos = SECOND;
/// The same, where the kernel does not say whether the file is still open.
const SETTLING_BLIND: Nanos = 60 * SECOND;
/// So many files share one sync.
const FILES_AT_ONCE: usize = 1000;

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let suffix = self.suffix.clone().unwrap_or(".COMPLETED".into());
        ensure!(!suffix.is_empty() && !suffix.contains('/'), "`suffix` is part of a name, such as \".done\"");
        let lines = Lines::of(site, self.encoding, self.multiline.clone());
        let settings = Settings { dir: site.origin.resolve(&self.dir), ..self.clone() };
        Ok(Prepared::new(move |post| {
            let (crew, prefix) = (post.crew.clone(), format!("spooldir/{}\0", settings.dir.display()));
            let known = post
                .intake
                .spool()
                .cursors::<Progress>(prefix.as_bytes())
                .into_iter()
                .map(|(_, file)| (file.inode, file))
                .collect();
            let problems = Problems::new(format!("source {}", post.intake.name()));
            let reader = Reader {
                subject: format!("source {}", post.intake.name()),
                settings,
                suffix,
                lines,
                post,
                prefix,
                known,
                problems,
            };
            crew.clone().spawn_thread("spooldir", async move { _ = crew.unless_stopping(reader.run()).await });
            Ok(())
        }))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    id: u64,
    path: OsString,
    inode: Inode,
    print: Fingerprint,
    held: Held,
    joining: Joining,
    /// As it was when all of it had been read.
    done: Option<Stamp>,
    modified: Nanos,
}

struct Listed {
    path: PathBuf,
    inode: Inode,
    stamp: Stamp,
}

#[derive(Default)]
struct Listing {
    files: Vec<Listed>,
    dirs: foldhash::HashSet<PathBuf>,
    /// The inode numbers of what the patterns leave out, which may be for another source.
    left_out: foldhash::HashSet<u64>,
    troubles: Vec<(PathBuf, String)>,
}

struct Reader {
    settings: Settings,
    suffix: String,
    lines: Lines,
    post: Post,
    subject: String,
    prefix: String,
    known: HashMap<Inode, Progress>,
    problems: Problems,
}

impl Reader {
    async fn run(mut self) {
        let mut watch = Watch::new(&self.subject);
        loop {
            let mut listing = Listing::default();
            self.list(&self.settings.dir, &mut listing);
            let Listing { mut files, dirs, left_out, mut troubles } = listing;
            files.sort_by(|a, b| (a.stamp.modified, &a.path).cmp(&(b.stamp.modified, &b.path)));
            if troubles.is_empty() {
                self.forget_absent(&files, &left_out);
            }
            let mut unsettled = false;
            for group in files.chunks(FILES_AT_ONCE) {
                unsettled |= self.take(group, &mut troubles).await;
            }
            self.problems.replace(troubles.iter().cloned().collect());
            if let Some(progress) = &self.post.once {
                if !unsettled {
                    return troubles.iter().for_each(|_| progress.fail());
                }
            } else if watch.follow(dirs) {
                continue;
            }
            let patience = if unsettled {
                250
            } else if watch.is_deaf() || !troubles.is_empty() {
                2_000
            } else {
                30_000
            };
            let _ = tokio::time::timeout(Duration::from_millis(patience), watch.arrival()).await;
            tokio::time::sleep(Duration::from_millis(20) + Duration::from_micros(20) * files.len() as u32).await;
            watch.take();
        }
    }

    fn list(&self, dir: &Path, listing: &mut Listing) {
        let entries = match dir.read_dir() {
            Ok(entries) => entries.flatten(),
            Err(error) => return listing.troubles.push((dir.to_owned(), unreadable(dir, &error))),
        };
        listing.dirs.insert(dir.to_owned());
        for entry in entries {
            let (name, path) = (entry.file_name().into_encoded_bytes(), entry.path());
            if name.starts_with(b".") || name.ends_with(self.suffix.as_bytes()) {
                continue;
            }
            let excluded = self.settings.exclude.iter().any(|pattern| wildcard::matches(pattern.as_bytes(), &name));
            if !excluded && self.settings.recursive && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.list(&path, listing);
            } else if excluded || !wildcard::admits(&self.settings.include, &name) {
                listing.left_out.insert(entry.ino());
            } else if let Some(found) = path.metadata().ok().filter(|found| found.is_file()) {
                listing.files.push(Listed { path, inode: (&found).into(), stamp: (&found).into() });
            }
        }
    }

    fn key(&self, file: &Progress) -> String {
        format!("{}{:x}", self.prefix, file.id)
    }

    fn forget_absent(&mut self, files: &[Listed], left_out: &foldhash::HashSet<u64>) {
        let present = HashMap::<_, _>::from_iter(files.iter().map(|file| (file.path.as_os_str(), file)));
        let inodes = foldhash::HashSet::from_iter(files.iter().map(|file| file.inode));
        let is_in_place = |file: &Progress| {
            let found = Path::new(&file.path).metadata();
            found.is_ok_and(|found| Inode::from(&found) == file.inode || Stamp::from(&found).modified == file.modified)
        };
        let mut cursors = Vec::new();
        for (_, file) in Vec::from_iter(self.known.extract_if(|inode, _| !inodes.contains(inode))) {
            // A remount changes inodes, and keeps names and times.
            match present.get(file.path.as_os_str()).filter(|listed| listed.stamp.modified == file.modified) {
                Some(listed) => drop(self.known.insert(listed.inode, Progress { inode: listed.inode, ..file })),
                None if left_out.contains(&file.inode.number) || is_in_place(&file) => {}
                None => cursors.push(Cursor::forget(self.key(&file))),
            }
        }
        self.post.intake.submit(Vec::new(), cursors, false);
    }

    /// Reads files, and marks those that are complete. Returns whether any may still grow.
    async fn take(&mut self, files: &[Listed], troubles: &mut Vec<(PathBuf, String)>) -> bool {
        let (mut complete, mut unsettled) = (Vec::new(), false);
        for file in files {
            match disk::existing(self.read(file).await) {
                Ok(Some(true)) => complete.push(file),
                Ok(_) => unsettled = true,
                Err(error) => troubles.push((file.path.clone(), unreadable(&file.path, &error))),
            }
        }
        if self.settings.when_done == WhenDone::Keep
            || complete.is_empty()
            || self.post.intake.spool().flush().await.is_err()
        {
            return unsettled;
        }
        let mut marked = HashMap::<_, Vec<_>>::new();
        for file in complete {
            match self.mark(file) {
                Ok(true) => marked.entry(file.path.with_file_name(".")).or_default().push(file.inode),
                Ok(false) => unsettled = true,
                Err(error) => troubles.push((
                    file.path.clone(),
                    format!("cannot mark {} as done: {error}; let the agent's user write there", file.path.display()),
                )),
            }
        }
        let durable =
            marked.into_iter().filter(|(dir, _)| std::fs::File::open(dir).and_then(|dir| dir.sync_all()).is_ok());
        let gone = Vec::from_iter(durable.flat_map(|(_, inodes)| inodes).filter_map(|inode| self.known.remove(&inode)));
        self.post.intake.submit(Vec::new(), gone.iter().map(|file| Cursor::forget(self.key(file))).collect(), false);
        unsettled
    }

    /// Reads what is new in a file. Returns whether it is complete.
    async fn read(&mut self, listed: &Listed) -> io::Result<bool> {
        if self.known.get(&listed.inode).is_some_and(|file| file.done == Some(listed.stamp)) {
            return Ok(true);
        }
        let mut content = Content::open(&listed.path)?;
        let found = content.file.metadata()?;
        let (inode, stamp) = (Inode::from(&found), Stamp::from(&found));
        if inode != listed.inode {
            return Ok(false);
        }
        let file =
            self.known.entry(inode).or_insert_with(|| Progress { id: fastrand::u64(..), inode, ..Progress::default() });
        if !file.print.matches(&mut content)? {
            *file = Progress { id: file.id, inode, ..Progress::default() };
        }
        (file.path, file.modified, file.done) = (listed.path.clone().into(), stamp.modified, None);
        self.post.once.iter().for_each(|progress| {
            _ = progress.total_bytes.fetch_add(stamp.size.saturating_sub(file.print.offset()), Relaxed)
        });
        let (intake, key) = (&self.post.intake, format!("{}{:x}", self.prefix, file.id));
        let header = [Attribute::Header(b"file", listed.path.as_os_str().as_encoded_bytes())];
        loop {
            intake.ready().await;
            let (offset, size, shared) = (file.print.offset(), intake.read_size(), intake.shared().with(header));
            let back = offset.min(WINDOW as u64) as usize;
            let buffer = content.read(offset - back as u64, back + size)?;
            if self.post.crew.is_stopping() || !buffer.get(..back).is_some_and(|window| file.print.ends_with(window)) {
                return Ok(false);
            }
            let (fresh, mut batches) = (buffer.len() - back, Vec::<Batch>::new());
            (self.lines.held, self.lines.joining) = (std::mem::take(&mut file.held), std::mem::take(&mut file.joining));
            if fresh > 0 {
                file.print.extend_head(if offset == back as u64 { &buffer } else { &[] });
                file.print.advance(offset + fresh as u64, &buffer, now());
                batches.push(self.lines.feed(buffer, back, shared.clone()));
                self.post.once.iter().for_each(|progress| _ = progress.read_bytes.fetch_add(fresh as u64, Relaxed));
            }
            let settled = || match (now() - stamp.modified).abs() {
                ..SETTLING => false,
                _ if self.post.once.is_some() => true,
                silence => content.has_writer().map_or(silence >= SETTLING_BLIND, |writer| !writer),
            };
            let ended = fresh < size && settled();
            if ended && content.fault().is_none() {
                batches.extend(self.lines.finish(shared));
                file.done = Some(stamp);
            }
            (file.held, file.joining) = (std::mem::take(&mut self.lines.held), std::mem::take(&mut self.lines.joining));
            if fresh > 0 || file.done.is_some() {
                intake.submit(batches, vec![Cursor::set(key.clone(), &*file)], false);
            }
            match content.fault() {
                Some(fault) if ended => {
                    return Err(io::Error::other(format!(
                        "the archive is damaged ({fault}); what came before the damage is read"
                    )));
                }
                _ if fresh < size => return Ok(ended),
                _ => {}
            }
        }
    }

    /// Returns false if the file has changed since it was read.
    fn mark(&self, file: &Listed) -> io::Result<bool> {
        let found = disk::existing(file.path.metadata())?.map(|found| (Inode::from(&found), Some(Stamp::from(&found))));
        if found != self.known.get(&file.inode).map(|known| (known.inode, known.done)) {
            return Ok(false);
        }
        if self.settings.when_done == WhenDone::Delete {
            return std::fs::remove_file(&file.path).map(|()| true);
        }
        // The name may have been used before.
        let numbers = std::iter::once(String::new()).chain((1..).map(|number| format!(".{number}")));
        let mut renames = numbers.map(|number| {
            let mut name = file.path.clone().into_os_string();
            name.push(number + &self.suffix);
            disk::rename_exclusively(&file.path, Path::new(&name))
        });
        renames
            .find(|result| !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists))
            .expect("endless")
            .map(|()| true)
    }
}
