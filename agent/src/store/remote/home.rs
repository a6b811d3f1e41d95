//! Each store's directory of staged files, which outlives the store's configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::observe::Problem;
use crate::process::sha256_hex;
use crate::store::{Kind, Settings};
use crate::succession;

pub const HOME: &str = "uploads";

/// The name of a store's directory: its type, then hashes of what it takes and where that goes.
pub fn dir_name(store: &Settings, top_categories: &[String]) -> Option<String> {
    let (kind, files, service) = match &store.kind {
        Kind::Hdfs(hdfs) => ("hdfs", hdfs.files(), hdfs.config_dir.as_ref().map(|dir| dir.display().to_string())),
        Kind::S3(s3) => ("s3", s3.files(), s3.endpoint.clone()),
        _ => return None,
    };
    let place = format!("{:?}", (files.path.text(), files.format, files.compression, service));
    let categories = format!("{:?}", (top_categories, &store.categories[..]));
    let [categories, place] = [categories, place].map(|text| sha256_hex(text.as_bytes()));
    Some(format!("{kind}-{}-{}", &categories[..8], &place[..16]))
}

/// Before a configuration's stores start: passes the files of each store that is gone to its
/// successor, and reports those that nobody takes.
pub fn inherit(data_dir: &Path, stores: &[Settings]) -> Result<Vec<Problem>> {
    crate::observe::metrics::STAGED.replace([]);
    let (home, mut problems) = (data_dir.join(HOME), Vec::new());
    let below = |top: &Settings| Vec::from_iter(top.family().iter().filter_map(|it| dir_name(it, &top.categories)));
    let wanted = Vec::from_iter(stores.iter().flat_map(below));
    // A store that ran beside the old one has had the same events, or was not meant to.
    let new = Vec::from_iter(BTreeSet::from_iter(wanted.iter().filter(|name| !home.join(name).exists())));
    let names = children(&home)?.into_iter().filter_map(|dir| dir.file_name()?.to_str().map(String::from));
    let gone = Vec::from_iter(names.filter(|name| !wanted.contains(name)));
    // By the place, or else by the categories.
    let alike = |part| {
        move |a: &&String, b: &&String| [0, part].iter().all(|at| a.split('-').nth(*at) == b.split('-').nth(*at))
    };
    let heirs = BTreeMap::from_iter(succession::pairs(gone.iter().collect(), new, &[&alike(2), &alike(1)]));
    for name in &gone {
        let (dir, heir) = (home.join(name), heirs.get(name).map(|heir| home.join(heir)));
        let roots = Vec::from_iter(children(&dir)?.into_iter().filter(|root| !files_under(root).is_empty()));
        if heir.is_none() && !roots.is_empty() {
            let problem = Problem::new("uploads");
            problem.raise(format_args!(
                "the files under {} were not uploaded before their store was removed; put it back, or copy and delete them",
                dir.display()
            ));
            problems.push(problem);
            continue;
        }
        for (root, heir) in roots.iter().zip(heir.iter().cycle()) {
            let place = heir.join(format!("{:016x}", crate::process::random()));
            crate::disk::make_private_dir(heir)?;
            std::fs::rename(root, &place).and_then(|()| crate::disk::sync_parent(&place))?;
        }
        std::fs::remove_dir_all(&dir).with_context(|| format!("cannot delete {}", dir.display()))?;
    }
    Ok(problems)
}

pub fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = crate::disk::existing(dir.read_dir()).with_context(|| format!("cannot read {}", dir.display()))?;
    Ok(entries.into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).collect())
}

/// On its way it removes the directories that have long been empty.
pub fn files_under(dir: &Path) -> Vec<(PathBuf, u64)> {
    let mut files = Vec::new();
    for entry in dir.read_dir().into_iter().flatten().flatten() {
        let Ok(found) = entry.metadata() else { continue };
        if !found.is_dir() {
            files.push((entry.path(), found.len()));
            continue;
        }
        files.extend(files_under(&entry.path()));
        if found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() > 3600)) {
            let _ = std::fs::remove_dir(entry.path());
        }
    }
    files
}
