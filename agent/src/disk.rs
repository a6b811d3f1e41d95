//! Checksummed records, and the ways of putting them on disk that survive a power cut.
//!
//! A record is a magic number, a CRC-32 of the rest, a version and a length (4 bytes each,
//! little-endian), then a postcard value. The checksum covers the version, so a flipped bit
//! counts as damage and only a real newer release counts as a newer format.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const MAGIC: &[u8; 4] = b"\xe5ea\x9d";
const FORMAT_VERSION: u32 = 1;
const HEADER_SIZE: usize = 16;
/// Cached pages are freed in runs of up to this size, and only whole.
const RUN: u64 = 2 << 20;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let header = [*MAGIC, [0; 4], FORMAT_VERSION.to_le_bytes(), [0; 4]].concat();
    let mut record = postcard::to_extend(value, header).expect("plain data serializes");
    let length = (record.len() - HEADER_SIZE) as u32;
    record[12..16].copy_from_slice(&length.to_le_bytes());
    let checksum = crc32fast::hash(&record[8..]);
    record[4..8].copy_from_slice(&checksum.to_le_bytes());
    record
}

/// The record at `offset` and the offset after it; `None` if no whole one lies before `end`.
pub fn read_record<T: DeserializeOwned>(file: &File, offset: u64, end: u64) -> Result<Option<(T, u64)>> {
    let mut header = [[0; 4]; 4];
    let start = offset + HEADER_SIZE as u64;
    if start > end {
        return Ok(None);
    }
    file.read_exact_at(header.as_flattened_mut(), offset)?;
    let [_, checksum, version, length] = header.map(u32::from_le_bytes);
    let next = start + u64::from(length);
    if header[0] != *MAGIC || next > end {
        return Ok(None);
    }
    let mut value = vec![0; length as usize];
    file.read_exact_at(&mut value, start)?;
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header[2..].as_flattened());
    hasher.update(&value);
    if hasher.finalize() != checksum {
        return Ok(None);
    }
    if version != FORMAT_VERSION {
        bail!(
            "it is in format {version} and this release reads format {FORMAT_VERSION}; \
             run the release that wrote it, or a newer one"
        );
    }
    Ok(postcard::from_bytes(&value).ok().map(|value| (value, next)))
}

/// The first place at or after `offset` where a record might begin.
pub fn find_record(file: &File, mut offset: u64, end: u64) -> io::Result<Option<u64>> {
    let mut window = vec![0; 64 << 10];
    while offset + HEADER_SIZE as u64 <= end {
        let size = window.len().min((end - offset) as usize);
        file.read_exact_at(&mut window[..size], offset)?;
        if let Some(at) = memchr::memmem::find(&window[..size], MAGIC) {
            return Ok(Some(offset + at as u64));
        }
        offset += (size + 1 - MAGIC.len()) as u64;
    }
    Ok(None)
}

/// Turns "not found" into `None`.
pub fn existing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The record that a file starts with; `None` if the file is missing or damaged.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || {
        let Some(file) = existing(File::open(path))? else { return Ok(None) };
        let size = file.metadata()?.len();
        let record = read_record(&file, 0, size)?;
        if record.is_none() && size > 0 {
            crate::observe::damage(path, "its checksum is wrong");
        }
        anyhow::Ok(record.map(|(value, _)| value))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Saves a record with a spare copy, so that damage to either file loses nothing.
pub fn save_twice(path: &Path, record: &[u8]) -> io::Result<()> {
    replace(path, record, 0o600)?;
    replace(&path.with_extension("spare"), record, 0o600)
}

pub fn load_either<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let found = load(path)?.map_or_else(|| load(&path.with_extension("spare")), |found| Ok(Some(found)))?;
    // A process may have been killed between its rename and its sync.
    if found.is_some() {
        sync_parent(path).with_context(|| format!("cannot sync {}", path.display()))?;
    }
    Ok(found)
}

/// Gives `path` the new contents or leaves the old, whenever the power fails.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let staged = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&staged)?;
    file.write_all(contents)?;
    file.sync_data()?;
    fs::rename(staged, path)?;
    sync_parent(path)
}

/// Up to `size` bytes from `offset`; fewer only at the file's end.
pub fn read_at(file: &File, offset: u64, size: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size);
    while let at = offset + bytes.len() as u64
        && bytes.len() < size
        && rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), at)? > 0
    {}
    bytes.truncate(size);
    Ok(bytes)
}

pub fn write_all(mut file: &File, mut parts: &mut [IoSlice]) -> io::Result<()> {
    IoSlice::advance_slices(&mut parts, 0);
    while !parts.is_empty() {
        match file.write_vectored(parts)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut parts, written),
        }
    }
    Ok(())
}

/// Renames, unless the new name is taken.
pub fn rename_exclusively(from: &Path, to: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS has no such flag.
        Err(rustix::io::Errno::INVAL) if to.symlink_metadata().is_err() => fs::rename(from, to),
        result => Ok(result?),
    }
}

/// Lets the kernel reuse the pages of a synced range at once. A flood would otherwise push the
/// applications' data out of the cache, and fresh pages cost more than ones that were just freed.
pub fn uncache(file: &File, range: std::ops::Range<u64>) {
    /// Less is left for whoever follows the file.
    const WORTH_IT: u64 = 256 << 10;
    if range.end.saturating_sub(range.start) >= WORTH_IT {
        let start = range.start - range.start % RUN;
        let _ = rustix::fs::fadvise(file, start, (range.end - start).try_into().ok(), rustix::fs::Advice::DontNeed);
    }
}

pub fn sync_file_system(file: &File) -> io::Result<()> {
    // SAFETY: it takes one descriptor, which is open. Through the C library, the simulation sees it.
    match unsafe { libc::syncfs(std::os::fd::AsRawFd::as_raw_fd(file)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes the next reads come from the disk. Pages whose sync failed would look written otherwise.
pub fn distrust_cache(file: &File, from: u64) {
    let _ = rustix::fs::fadvise(file, from - from % RUN, None, rustix::fs::Advice::DontNeed);
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

/// Makes a directory that only this user can enter, and any missing parents, durably.
pub fn make_private_dir(path: &Path) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.as_os_str().is_empty() && !dir.is_dir()).collect();
    // The last one that exists may be the work of a process that was killed before its sync.
    let made = path.ancestors().nth(missing.len()).and_then(|dir| File::open(dir.parent()?).ok());
    let synced = made.map_or(Ok(()), |parent| parent.sync_all());
    let make = |dir: &Path| {
        let mode = if dir == path { 0o700 } else { 0o777 };
        fs::DirBuilder::new().recursive(true).mode(mode).create(dir)?;
        sync_parent(dir)
    };
    // Not every file system syncs directories, and one high up may be read-only.
    synced
        .or_else(|error| if error.raw_os_error() == Some(libc::EIO) { Err(error) } else { Ok(()) })
        .and_then(|()| missing.into_iter().rev().try_for_each(make))
        .with_context(|| format!("cannot create {}; choose a place where this user can write", path.display()))
}

/// Locks the directory itself, so that there is no lock file to lose.
pub fn lock_dir(path: &Path) -> Result<File> {
    /// A process that was just killed lets go a moment later.
    const PATIENCE: Duration = Duration::from_secs(1);
    let (dir, began) = (File::open(path).with_context(|| format!("cannot open {}", path.display()))?, Instant::now());
    loop {
        match dir.try_lock() {
            Ok(()) => return Ok(dir),
            Err(TryLockError::WouldBlock) if began.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(10))
            }
            Err(TryLockError::WouldBlock) => {
                bail!("another edge-agent is using {}; stop it, or give this one its own directory", path.display())
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
    }
}

pub struct Space {
    pub free: u64,
    pub total: u64,
}

/// The space on the file system that holds `path`, or will once it exists.
pub fn space(path: &Path) -> Option<Space> {
    let stats = path.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
    let space = Space { free: stats.f_bavail * stats.f_frsize, total: stats.f_blocks * stats.f_frsize };
    (space.total > 0).then_some(space)
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.unwrap_or(u64::MAX).min(1 << 20) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spare_stands_in_for_a_damaged_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state");
        save_twice(&path, &encode(&7u32)).unwrap();
        fs::write(&path, [0; 17]).unwrap();
        assert_eq!(load_either::<u32>(&path).unwrap(), Some(7));
    }

    #[test]
    fn a_newer_format_is_refused_but_a_flipped_version_is_damage() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state");
        let mut record = encode(&7u32);
        record[8] = 2;
        fs::write(&path, &record).unwrap();
        assert_eq!(load::<u32>(&path).unwrap(), None);
        let checksum = crc32fast::hash(&record[8..]);
        record[4..8].copy_from_slice(&checksum.to_le_bytes());
        fs::write(&path, &record).unwrap();
        assert!(format!("{:#}", load::<u32>(&path).unwrap_err()).contains("format 2"));
    }
}
