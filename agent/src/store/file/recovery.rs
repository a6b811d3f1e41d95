//! Finds out how far the round that a crash interrupted had come.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::ledger::Step;
use super::naming::Names;
use super::output::Output;
use crate::disk;

/// The inode of the file that has all of a step's bytes, if one does. While the agent was down,
/// logrotate may have renamed or copied it, so its relatives are looked at too.
pub fn find_written(step: &Step, names: &Names, output: &mut Output) -> io::Result<Option<u64>> {
    let working = names.working(&step.key, step.file.seq);
    if step.size == 0 {
        return Ok(Some(step.file.inode));
    }
    for path in [working.clone(), names.finished(&step.key, step.file.seq)] {
        if let Some(inode) = check(step, &path, output)? {
            return Ok(Some(inode));
        }
    }
    let in_place = disk::existing(working.metadata())?
        .is_some_and(|found| found.ino() == step.file.inode && found.len() >= step.file.size.max(1));
    // Listing a directory for each of thousands of new files would take minutes.
    if in_place || (step.file.inode == 0 && output.is_many()) {
        return Ok(None);
    }
    for path in relatives(&working, step.file.inode)? {
        if let Some(inode) = check(step, &path, output)? {
            return Ok(Some(inode));
        }
    }
    Ok(None)
}

fn relatives(path: &Path, inode: u64) -> io::Result<Vec<PathBuf>> {
    let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else { return Ok(Vec::new()) };
    let entries = disk::existing(dir.read_dir())?.into_iter().flatten().flatten();
    let related =
        entries.filter(|entry| entry.ino() == inode || entry.file_name().as_bytes().starts_with(name.as_bytes()));
    Ok(related.map(|entry| entry.path()).collect())
}

fn check(step: &Step, path: &Path, output: &mut Output) -> io::Result<Option<u64>> {
    let found =
        disk::existing(path.metadata())?.filter(|found| found.is_file() && found.len() >= step.file.size + step.size);
    let Some(found) = found else { return Ok(None) };
    let (file, mut bytes) = (File::open(path)?, vec![0; step.size as usize]);
    disk::distrust_cache(&file, step.file.size);
    file.read_exact_at(&mut bytes, step.file.size)?;
    if crc32fast::hash(&bytes) != step.checksum {
        return Ok(None);
    }
    let file = output.track(file, found.dev())?;
    // Pages whose sync failed may have stayed in the cache, looking written. A copy may be closed to us.
    if let Ok(writable) = File::options().write(true).open(path) {
        writable.write_all_at(&bytes, step.file.size)?;
    }
    output.adopt(path, file);
    Ok(Some(found.ino()))
}

/// How many of a step's bytes are in the file that someone else has since moved or added to.
pub fn written_prefix(step: &Step, expected: &[u8], names: &Names) -> io::Result<usize> {
    let mut longest = 0;
    for path in relatives(&names.working(&step.key, step.file.seq), step.file.inode)? {
        let found = path.metadata().ok().filter(|found| found.is_file() && found.ino() == step.file.inode);
        let mut present =
            vec![0; found.map_or(0, |found| found.len().saturating_sub(step.file.size).min(step.size)) as usize];
        if !present.is_empty() {
            File::open(path)?.read_exact_at(&mut present, step.file.size)?;
        }
        longest = longest.max(present.iter().zip(expected).take_while(|(a, b)| a == b).count());
    }
    Ok(longest)
}

/// Makes a file that will not be completed readable. Lines keep the torn one, closed; other
/// formats lose the torn write, which only this store can have made and no reader can get past.
pub fn mend(step: &Step, names: &Names, plain: bool) -> io::Result<()> {
    let path = names.working(&step.key, step.file.seq);
    let Some(file) = disk::existing(File::options().read(true).write(true).open(path))? else { return Ok(()) };
    let (found, mut last) = (file.metadata()?, [0]);
    let torn = (step.file.size + 1..step.file.size + step.size).contains(&found.len());
    if !torn || ![0, found.ino()].contains(&step.file.inode) {
        return Ok(());
    }
    file.read_exact_at(&mut last, found.len() - 1)?;
    match plain {
        true if last != *b"\n" => file.write_all_at(b"\n", found.len()),
        true => Ok(()),
        false => file.set_len(step.file.size),
    }
}
