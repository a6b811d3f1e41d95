//! What follows a file's last byte: its final name, its link, its statistics, its retention.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::ledger::{Change, Current, Kept, Ledger};
use super::naming::{Names, to_path};
use super::output::{self, Output};
use super::settings::Settings;
use crate::event::{now, to_timestamp};
use crate::{disk, observe};

/// Publishes every file that the ledger lists as finishing. It can be run again after a crash.
pub fn publish(settings: &Settings, names: &mut Names, ledger: &mut Ledger) -> Result<()> {
    if ledger.finishing.is_empty() {
        return Ok(());
    }
    let (mut output, mut changes) = (Output::default(), vec![Change::Published]);
    for (key, file) in &ledger.finishing {
        let mut path = names.finished(key, file.seq);
        if settings.has_working_name() {
            let working = names.working(key, file.seq);
            let renamed = rename(key, file, names, &mut output)
                .with_context(|| format!("cannot rename {}", working.display()))?;
            path = renamed.unwrap_or(path);
            let links_here = |link: &&_| to_path(*link).read_link().is_ok_and(|target| working.ends_with(target));
            file.link.as_deref().filter(links_here).inspect(|link| link_to(link, &path));
        }
        if settings.write_stats
            && let Err(error) = write_stats(settings, &path, file)
        {
            observe::warn_rarely("stats", format_args!("cannot write scribe_stats beside {}: {error}", path.display()));
        }
        if settings.has_retention() {
            let path = path.as_os_str().as_bytes().into();
            changes.push(Change::Kept(Kept { path, inode: file.inode, size: file.size, finished: now() }));
        }
    }
    output.sync().context("cannot sync the names of finished files")?;
    ledger.note(changes);
    Ok(())
}

/// The file's final path; `None` if it is no longer under its working name.
fn rename(key: &[u8], file: &Current, names: &mut Names, output: &mut Output) -> io::Result<Option<PathBuf>> {
    let (working, mut finished) = (names.working(key, file.seq), names.finished(key, file.seq));
    let Some(found) = disk::existing(working.metadata())?.filter(|found| found.ino() == file.inode) else {
        return Ok(None);
    };
    let opened = output.track(File::open(&working)?, found.dev())?;
    while let Err(error) = disk::rename_exclusively(&working, &finished) {
        if error.kind() != ErrorKind::AlreadyExists {
            return Err(error);
        }
        let seq = names.claim(key, file.seq + 1)?;
        finished = names.finished(key, seq);
    }
    output.adopt(&finished, opened);
    Ok(Some(finished))
}

/// A link is a convenience, so its failure stops nothing.
pub fn link_to(link: &[u8], target: &Path) {
    let link = to_path(link);
    if let Err(error) = output::point(&link, target) {
        observe::warn_rarely("symlink", format_args!("cannot point {} at the current file: {error}", link.display()));
    }
}

fn write_stats(settings: &Settings, path: &Path, file: &Current) -> io::Result<()> {
    let time = to_timestamp(now()).to_zoned_datetime(settings.timezone.0.clone()).strftime("%F-%H:%M");
    let line = format!("{time} wrote <{}> bytes in <{}> events to file <{}>\n", file.size, file.events, path.display());
    File::options().append(true).create(true).open(path.with_file_name("scribe_stats"))?.write_all(line.as_bytes())
}
