//! A disk that knows what was synced. The files are real, and stand for the page cache. After a
//! power cut they are rewritten to any mixture of that and what was synced.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::ops::Range;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use super::one_in;

/// An inode and its bytes.
type Remains = (u64, Vec<u8>);

/// Far smaller than a real one, so that short writes tear too.
const SECTOR: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Kill,
    PowerCut,
}

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Write { size: usize, at: Option<usize> },
    Sync,
    SyncAll,
}

pub enum Verdict {
    Do(usize),
    Fail,
    Crash(Fate),
}

/// A fault of the program, played by the disk, which the simulation has to notice.
#[derive(Clone, Copy, Debug)]
pub enum Sabotage {
    /// Syncs of the paths that match do nothing.
    Skip(&'static str),
    /// Each only covers what the one before it should have, as if it were acknowledged first.
    Delay(&'static str),
}

/// A file's inode, or `None` for a directory.
type Listing = BTreeMap<PathBuf, Option<u64>>;

#[derive(Default)]
pub struct Disk {
    root: PathBuf,
    /// A link to every file that was seen, so that a deleted one can come back with its inode.
    vault: PathBuf,
    kept: BTreeSet<u64>,
    data: HashMap<u64, Vec<u8>>,
    names: HashMap<PathBuf, Listing>,
    /// What a failed sync dropped. It still reads as written, and no later sync saves it.
    dropped: HashMap<u64, Range<usize>>,
    delayed: HashMap<u64, Vec<u8>>,
    /// What the next start finds: directories, and files with their inodes.
    frozen: Vec<(PathBuf, Option<Remains>)>,
    pub sabotage: Option<Sabotage>,
    /// So many calls succeed before a crash.
    pub fuse: Option<(u32, Fate)>,
    /// Of the next so many calls, most fail.
    pub failing: u32,
}

impl Disk {
    pub fn new(root: &Path) -> Disk {
        let vault = root.with_extension("vault");
        [root, &vault].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        Disk { root: root.into(), vault, ..Disk::default() }
    }

    pub fn judge(&mut self, fd: i32, call: Call) -> Verdict {
        // SAFETY: the caller is about to use the descriptor itself.
        let stat = rustix::fs::fstat(unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) }).unwrap();
        let kind = rustix::fs::FileType::from_raw_mode(stat.st_mode);
        if fd <= 2 || !(kind.is_file() || kind.is_dir()) {
            return Verdict::Do(usize::MAX);
        }
        match &mut self.fuse {
            Some((0, fate)) => return Verdict::Crash(*fate),
            Some((left, _)) => *left -= 1,
            None => {}
        }
        let fails = self.failing > 0 && !one_in(3);
        self.failing = self.failing.saturating_sub(1);
        let (inode, opened) = (stat.st_ino, PathBuf::from(format!("/proc/self/fd/{fd}")));
        tracing::info!("{call:?} {} {}", opened.read_link().unwrap().display(), if fails { "fails" } else { "" });
        match call {
            Call::Write { size, at } if fails && size > SECTOR && fastrand::bool() => {
                let size = fastrand::usize(1..size);
                self.rewrite(inode, at.unwrap_or(stat.st_size as usize), size);
                return Verdict::Do(size);
            }
            Call::Sync if fails && kind.is_file() => {
                let range = self.data.get(&inode).map_or(0, Vec::len)..stat.st_size as usize;
                self.dropped.entry(inode).or_insert(range.clone()).end = range.end;
            }
            _ if fails => {}
            Call::Write { size, at } => self.rewrite(inode, at.unwrap_or(stat.st_size as usize), size),
            Call::Sync => self.sync(&opened.read_link().unwrap(), kind.is_file().then_some((inode, &opened))),
            Call::SyncAll => self.sync_tree(&self.root.clone()),
        }
        if fails { Verdict::Fail } else { Verdict::Do(usize::MAX) }
    }

    fn rewrite(&mut self, inode: u64, at: usize, size: usize) {
        if let Some(range) = self.dropped.get_mut(&inode).filter(|range| at <= range.start) {
            range.start = range.start.max(at + size);
        }
    }

    fn sync(&mut self, path: &Path, file: Option<(u64, &Path)>) {
        let name = path.strip_prefix(self.root.parent().unwrap()).unwrap_or(path).as_os_str().as_encoded_bytes();
        let hits = |pattern: &str| crate::wildcard::matches(pattern.as_bytes(), name);
        match (self.sabotage, file) {
            (Some(Sabotage::Skip(pattern)), _) if hits(pattern) => {}
            (Some(Sabotage::Delay(pattern)), Some((inode, opened))) if hits(pattern) => {
                self.data.extend(self.delayed.insert(inode, fs::read(opened).unwrap()).map(|earlier| (inode, earlier)));
            }
            (_, Some((inode, opened))) => drop(self.data.insert(inode, self.read(inode, opened))),
            (_, None) if path.starts_with(&self.root) => {
                let listing = self.list(path);
                self.names.insert(path.into(), listing);
            }
            (_, None) => {}
        }
    }

    fn sync_tree(&mut self, dir: &Path) {
        self.sync(dir, None);
        for (path, inode) in self.list(dir) {
            match inode {
                Some(inode) => self.sync(&path, Some((inode, &path))),
                None => self.sync_tree(&path),
            }
        }
    }

    fn read(&self, inode: u64, path: &Path) -> Vec<u8> {
        let (mut bytes, dropped) = (fs::read(path).unwrap(), self.dropped.get(&inode).cloned().unwrap_or_default());
        bytes.iter_mut().take(dropped.end).skip(dropped.start).for_each(|byte| *byte = 0);
        bytes
    }

    fn list(&mut self, dir: &Path) -> Listing {
        let entries = dir.read_dir().into_iter().flatten().map(Result::unwrap).map(|entry| {
            let inode = entry.file_type().unwrap().is_file().then(|| entry.ino());
            if let Some(inode) = inode.filter(|inode| self.kept.insert(*inode)) {
                fs::hard_link(entry.path(), self.vault.join(inode.to_string())).unwrap();
            }
            (entry.path(), inode)
        });
        entries.collect()
    }

    pub fn freeze(&mut self, fate: Fate) {
        tracing::info!("{}: {fate:?}", self.root.display());
        (self.fuse, self.failing) = (None, 0);
        self.freeze_dir(&self.root.clone(), fate, &mut HashMap::new());
        self.dropped.clear();
        if fate == Fate::PowerCut {
            (self.data, self.names, self.delayed) = Default::default();
            for (path, file) in &self.frozen {
                let inode = file.as_ref().map(|(inode, _)| *inode);
                self.names.entry(path.parent().unwrap().into()).or_default().insert(path.clone(), inode);
                self.data.extend(file.clone());
            }
        }
    }

    /// A file's changes of name all last or all go, since a rename is atomic.
    fn freeze_dir(&mut self, dir: &Path, fate: Fate, lasts: &mut HashMap<u64, bool>) {
        let (now, synced) = (self.list(dir), self.names.get(dir).cloned().unwrap_or_default());
        for path in BTreeSet::from_iter(now.keys().chain(synced.keys())) {
            let (new, old) = (now.get(path), synced.get(path));
            let inode = new.or(old).copied().flatten();
            let is_new = inode.map_or_else(fastrand::bool, |inode| *lasts.entry(inode).or_insert_with(fastrand::bool));
            match if is_new || fate == Fate::Kill { new } else { old } {
                Some(Some(inode)) => {
                    let (now, synced) = (self.read(*inode, &self.vault.join(inode.to_string())), self.data.get(inode));
                    let bytes = if fate == Fate::Kill { now } else { tear(synced.map_or(&[], Vec::as_slice), now) };
                    self.frozen.push((path.clone(), Some((*inode, bytes))));
                }
                Some(None) => {
                    self.frozen.push((path.clone(), None));
                    self.freeze_dir(path, fate, lasts);
                }
                None => {}
            }
        }
    }

    /// Undoes what the dead process went on to do.
    pub fn thaw(&mut self) {
        fs::remove_dir_all(&self.root).and_then(|()| fs::create_dir(&self.root)).unwrap();
        for (path, file) in std::mem::take(&mut self.frozen) {
            let Some((inode, bytes)) = file else {
                fs::create_dir(path).unwrap();
                continue;
            };
            fs::hard_link(self.vault.join(inode.to_string()), &path).and_then(|()| fs::write(&path, bytes)).unwrap();
        }
    }
}

/// Each sector that was not synced is as it was written, or as it was before.
fn tear(synced: &[u8], mut now: Vec<u8>) -> Vec<u8> {
    match fastrand::u8(..4) {
        0 => return synced.to_vec(),
        1 => return now,
        2 if now.len() > synced.len() => now.truncate(fastrand::usize(synced.len()..now.len())),
        _ => {}
    }
    for (sector, start) in now.chunks_mut(SECTOR).zip((0..).step_by(SECTOR)).filter(|_| one_in(3)) {
        sector.iter_mut().zip(start..).for_each(|(byte, at)| *byte = synced.get(at).copied().unwrap_or(0));
    }
    now
}
