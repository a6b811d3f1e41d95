//! Puts planned bytes into files, and makes them durable.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::ledger::Current;
use crate::disk;

/// Up to this many files are synced one by one; more, by syncing their file system once.
const FEW_FILES: usize = 8;

/// The writes of one round.
#[derive(Default)]
pub struct Output {
    /// Each with what was appended to it.
    files: Vec<(File, Range<u64>)>,
    /// Directories that gained an entry.
    dirs: BTreeSet<PathBuf>,
    /// One file on each file system, open since before the writes so that it learns of failures.
    systems: HashMap<u64, File>,
    many: bool,
    pub wrote: bool,
}

impl Output {
    /// Adds bytes to the file as planned, and returns its inode. `None` means that someone else
    /// has changed or taken the file, which is then left alone.
    pub fn append(&mut self, path: &Path, planned: &Current, chunks: &[Bytes]) -> io::Result<Option<u64>> {
        let opened = match planned.inode {
            0 => self.create(path)?,
            _ => disk::existing(File::options().append(true).open(path))?,
        };
        let Some(file) = opened else { return Ok(None) };
        let found = file.metadata()?;
        if found.len() != planned.size || ![0, found.ino()].contains(&planned.inode) {
            return Ok(None);
        }
        self.wrote = true;
        let file = self.track(file, found.dev())?;
        disk::write_all(&file, &mut Vec::from_iter(chunks.iter().map(|chunk| IoSlice::new(chunk))))?;
        self.keep(file, planned.size..planned.size + chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>());
        Ok(Some(found.ino()))
    }

    /// Like [`Output::append`] for a file that may have some of the bytes already. It writes all
    /// of them again, because pages whose sync failed look written and are not.
    pub fn complete(&mut self, path: &Path, planned: &Current, chunks: &[Bytes]) -> io::Result<Option<u64>> {
        let Some(file) = disk::existing(File::options().read(true).write(true).open(path))? else {
            // Its directories may have been made, and not synced.
            self.dirs.extend(path.ancestors().skip(1).map(Path::to_owned));
            return self.append(path, planned, chunks);
        };
        let (found, expected) = (file.metadata()?, chunks.concat());
        let Some(extra) = found.len().checked_sub(planned.size).filter(|_| [0, found.ino()].contains(&planned.inode))
        else {
            return Ok(None);
        };
        let mut present = vec![0; expected.len().min(extra as usize)];
        file.read_exact_at(&mut present, planned.size)?;
        // After a power cut, a file can be longer than what reached it, with zeros between.
        if present.iter().zip(&expected).any(|(present, expected)| present != expected && *present != 0) {
            return Ok(None);
        }
        self.wrote = true;
        let file = self.track(file, found.dev())?;
        file.write_all_at(&expected, planned.size)?;
        self.adopt(path, file);
        Ok(Some(found.ino()))
    }

    /// Syncs a file that an earlier process wrote, along with this round's.
    pub fn adopt(&mut self, path: &Path, file: File) {
        self.dirs.extend(path.ancestors().skip(1).map(Path::to_owned));
        self.keep(file, 0..0);
    }

    fn create(&mut self, path: &Path) -> io::Result<Option<File>> {
        let create = || File::options().append(true).create_new(true).open(path);
        let dir = path.parent().unwrap_or(Path::new("/"));
        let created = disk::existing(create()).transpose().unwrap_or_else(|| {
            let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
            self.dirs.extend(dir.ancestors().skip(1).take(missing).map(Path::to_owned));
            fs::create_dir_all(dir).and_then(|()| create())
        });
        if !self.many {
            self.dirs.insert(dir.to_owned());
        }
        match created {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && dir.is_dir() => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn track(&mut self, file: File, device: u64) -> io::Result<File> {
        if let std::collections::hash_map::Entry::Vacant(entry) = self.systems.entry(device) {
            entry.insert(file.try_clone()?);
        }
        Ok(file)
    }

    fn keep(&mut self, file: File, appended: Range<u64>) {
        self.files.push((file, appended));
        self.many |= self.files.len() > FEW_FILES;
        if self.many {
            self.files.clear();
            self.dirs.clear();
        }
    }

    pub fn is_many(&self) -> bool {
        self.many
    }

    pub fn sync(self) -> io::Result<()> {
        if self.many {
            return self.systems.values().try_for_each(disk::sync_file_system);
        }
        for (file, appended) in self.files {
            file.sync_data()?;
            disk::uncache(&file, appended);
        }
        // A directory high up may be closed to us, and then holds nothing new of ours.
        self.dirs.iter().filter_map(|dir| File::open(dir).ok()).try_for_each(|dir| dir.sync_all())
    }
}

/// Points a link at a file, replacing an older link but nothing else.
pub fn point(link: &Path, target: &Path) -> io::Result<()> {
    if disk::existing(link.symlink_metadata())?.is_some_and(|found| !found.is_symlink()) {
        return Err(io::Error::other("something other than a link has that name"));
    }
    let dir = link.parent().unwrap_or(Path::new("/"));
    let staged = dir.join(format!(".{:x}.link", fastrand::u64(..)));
    fs::create_dir_all(dir)?;
    std::os::unix::fs::symlink(target.strip_prefix(dir).unwrap_or(target), &staged)?;
    fs::rename(staged, link)
}
