//! A release's files, as a gzipped tar of plain files and nothing else.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use self_update::{ArchiveKind, Compression, Extract};

const MAX_FILES: usize = 10_000;
const MAX_SIZE: u64 = 1 << 30;

/// The files under a directory, by their paths from it, in order.
pub fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in crate::disk::existing(dir.read_dir())?.into_iter().flatten() {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => files.extend(list(&entry.path())?.into_iter().map(|path| Path::new(&entry.file_name()).join(path))),
            false => files.push(entry.file_name().into()),
        }
    }
    files.sort();
    Ok(files)
}

/// The same files give the same bytes. Hidden ones, such as `.git`, are left out.
pub fn pack(dir: &Path) -> Result<Vec<u8>> {
    ensure!(dir.is_dir(), "{} is not a directory", dir.display());
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), flate2::Compression::default()));
    for path in list(dir)?.into_iter().filter(|path| path.iter().all(|name| !name.as_encoded_bytes().starts_with(b".")))
    {
        let source = dir.join(&path);
        let contents = std::fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        let is_secret = [&b"PRIVATE KEY-----"[..], b"edge-agent-private-key "]
            .iter()
            .any(|sign| memchr::memmem::find(&contents[..contents.len().min(100)], sign).is_some());
        ensure!(!is_secret, "{} is a private key, and anyone can fetch a release; move it out", source.display());
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(if source.metadata()?.permissions().mode() & 0o100 != 0 { 0o755 } else { 0o644 });
        archive.append_data(&mut header, path, &contents[..])?;
    }
    let packed = archive.into_inner()?.finish()?;
    check(&packed[..])?;
    Ok(packed)
}

/// Returns the size of the files together.
pub fn check(packed: impl Read) -> Result<u64> {
    let (mut archive, mut size) = (tar::Archive::new(GzDecoder::new(packed)), 0u64);
    for (index, entry) in archive.entries()?.enumerate() {
        let entry = entry.context("the archive of files is damaged")?;
        let (path, kind) = (entry.path()?, entry.header().entry_type());
        let stays_inside = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(
            stays_inside && (kind.is_file() || kind.is_dir()),
            "the archive's {path:?} is not a plain file inside the configuration's directory"
        );
        size = size.saturating_add(entry.size());
        ensure!(index < MAX_FILES && size <= MAX_SIZE, "a release holds at most {MAX_FILES} files, of 1 GiB together");
    }
    Ok(size)
}

pub fn unpack(archive: &Path, into: &Path) -> Result<()> {
    check(File::open(archive)?)?;
    std::fs::create_dir(into)?;
    Ok(Extract::from_source(archive).archive(ArchiveKind::Tar(Some(Compression::Gz))).extract_into(into)?)
}

#[test]
fn paths_that_escape_and_links_are_refused() {
    for (name, kind) in [
        ("../x", tar::EntryType::Regular),
        ("/etc/x", tar::EntryType::Regular),
        ("x", tar::EntryType::Symlink),
        ("x", tar::EntryType::Link),
    ] {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_cksum();
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        archive.append(&header, io::empty()).unwrap();
        let packed = archive.into_inner().unwrap().finish().unwrap();
        assert!(check(&packed[..]).unwrap_err().to_string().contains("not a plain file"), "{name}");
    }
}
