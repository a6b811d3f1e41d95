//! What the updater keeps on a host, all of it root's:
//!
//! - `versions/NAME/`: a binary and its files. `base` links to the binary that was installed by hand.
//! - `current`: the version that the service runs; `good`: the one that the updater runs.
//! - `backup/`, `originals/`: configuration files from before this switch, and before any release.
//! - `state.json`: what was tried, and what is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::archive;
use super::fetch::{Contents, binary_of};
use super::manifest::{Artifact, Release};
use crate::disk;
use crate::wire::native::Rollout;

pub const BASE: &str = "base";
pub const BINARY: &str = "edge-agent";

/// JSON with defaults, so that any release can read any other's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    /// The highest of any manifest.
    pub sequence: u64,
    pub running: Option<Release>,
    /// The directory that was in use before it.
    pub previous: Option<String>,
    pub intent: Option<Intent>,
    /// The releases that failed here, and why.
    pub bad: BTreeMap<u64, String>,
    /// What keeps this host from the newest release, in words.
    pub remark: Option<String>,
    pub failed: bool,
}

/// A switch that has begun. If it is found, the switch is undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub release: u64,
    /// The version to go back to.
    pub from: String,
    /// The configuration files that change.
    pub paths: BTreeSet<PathBuf>,
}

pub struct Installation {
    pub dir: PathBuf,
}

impl Installation {
    pub fn state(&self) -> State {
        fs::read(self.dir.join("state.json"))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    pub fn rollout(&self) -> Rollout {
        let State { running, intent, remark, failed, .. } = self.state();
        let trial = intent.map(|intent| format!("release {} is on trial", intent.release));
        Rollout {
            release: running.map(|release| release.id),
            update_failed: failed && trial.is_none(),
            update: trial.or(remark).map(|text| crate::observe::clip(&text, 600).to_owned()),
        }
    }

    pub fn save(&self, state: &State) -> Result<()> {
        if *state == self.state() {
            return Ok(());
        }
        disk::replace(&self.dir.join("state.json"), &serde_json::to_vec_pretty(state)?, 0o644)
            .with_context(|| format!("cannot write in {}", self.dir.display()))
    }

    pub fn version(&self, name: &str) -> PathBuf {
        self.dir.join("versions").join(name)
    }

    /// The version that `current` or `good` points at.
    pub fn linked(&self, link: &str) -> Result<String> {
        let target = self
            .dir
            .join(link)
            .read_link()
            .context("this host is not set up for updates; run `edge-agent service install`")?;
        Ok(target.file_name().unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn link(&self, link: &str, name: &str) -> Result<()> {
        let staged = self.dir.join("link.new");
        disk::existing(fs::remove_file(&staged))?;
        symlink(Path::new("versions").join(name), &staged)?;
        fs::rename(staged, self.dir.join(link))?;
        Ok(disk::sync_parent(&self.dir.join(link))?)
    }

    /// Whether a version holds the release, judged by hashes and not by its being there.
    pub fn holds(&self, name: &str, release: &Release) -> Result<bool> {
        let dir = self.version(name);
        let matches = |file: &str, wanted: Option<&Artifact>| match wanted {
            Some(artifact) => fs::read(dir.join(file)).is_ok_and(|bytes| Artifact::of(&bytes) == *artifact),
            None => !dir.join(file).symlink_metadata().is_ok_and(|found| found.is_file()),
        };
        Ok(matches(BINARY, binary_of(release)?) && matches("files.tar.gz", release.files.as_ref()))
    }

    pub fn has(&self, release: &Release) -> bool {
        let mut versions = self.dir.join("versions").read_dir().into_iter().flatten().flatten();
        versions.any(|entry| self.holds(&entry.file_name().to_string_lossy(), release).unwrap_or(false))
    }

    /// Writes a version that nothing uses yet, and returns its name.
    pub fn stage(&self, release: &Release, contents: &Contents) -> Result<String> {
        let name = format!("{}-{:08x}", release.id, crate::process::random() as u32);
        let dir = self.version(&name);
        fs::create_dir(&dir)?;
        match &contents.binary {
            Some(binary) => disk::replace(&dir.join(BINARY), binary, 0o755)?,
            None => symlink(self.version(BASE).join(BINARY).read_link()?, dir.join(BINARY))?,
        }
        if let Some(files) = &contents.files {
            disk::replace(&dir.join("files.tar.gz"), files, 0o644)?;
            archive::unpack(&dir.join("files.tar.gz"), &dir.join("files"))?;
        }
        rustix::fs::syncfs(fs::File::open(&dir)?)?;
        Ok(name)
    }

    /// The configuration files that a switch touches, each with where its new contents are, if anywhere.
    pub fn changes(&self, from: &str, to: &str) -> io::Result<BTreeMap<PathBuf, Option<PathBuf>>> {
        let (files, originals) = (self.version(to).join("files"), self.dir.join("originals"));
        let restored = archive::list(&self.version(from).join("files"))?
            .into_iter()
            .map(|path| (path.clone(), Some(originals.join(path)).filter(|original| original.exists())));
        Ok(restored
            .chain(archive::list(&files)?.into_iter().map(|path| (path.clone(), Some(files.join(path)))))
            .collect())
    }

    /// Saves the files that are about to change.
    pub fn back_up(&self, from: &str, paths: &BTreeSet<PathBuf>, config_dir: &Path) -> Result<()> {
        disk::existing(fs::remove_dir_all(self.dir.join("backup")))?;
        // A file of the host's own may be for root's eyes only, and keeps its rights.
        for path in paths {
            let live = Some(config_dir.join(path)).filter(|live| live.exists());
            place(&self.dir.join("backup").join(path), live.as_deref())?;
            if !self.version(from).join("files").join(path).exists() {
                place(&self.dir.join("originals").join(path), live.as_deref())?;
            }
        }
        Ok(())
    }

    /// Deletes all versions but those in use, the one before, and the base.
    pub fn prune(&self, state: &State) -> Result<()> {
        let kept =
            [Some(self.linked("current")?), Some(self.linked("good")?), state.previous.clone(), Some(BASE.into())];
        for entry in self
            .dir
            .join("versions")
            .read_dir()?
            .flatten()
            .filter(|entry| !kept.contains(&entry.file_name().into_string().ok()))
        {
            fs::remove_dir_all(entry.path())?;
        }
        Ok(())
    }
}

/// Durably makes `path` a copy of `source`, with its owner and rights, or removes it.
pub fn place(path: &Path, source: Option<&Path>) -> Result<()> {
    let contents = |path: &Path| fs::read(path).ok().zip(path.metadata().ok().map(|found| (found.mode(), found.gid())));
    let write = || match source {
        None if path.symlink_metadata().is_err() => Ok(()),
        Some(source) if contents(path).is_some_and(|there| Some(there) == contents(source)) => Ok(()),
        Some(source) => {
            let found = source.metadata()?;
            fs::create_dir_all(path.with_file_name(""))?;
            disk::replace(path, &fs::read(source)?, found.mode() & 0o755)?;
            std::os::unix::fs::chown(path, Some(found.uid()), Some(found.gid()))
        }
        None => fs::remove_file(path).and_then(|()| disk::sync_parent(path)),
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes `view` look like `dir` after the changes, out of links, and touches nothing in `dir`.
pub fn preview(view: &Path, dir: &Path, changes: &BTreeMap<PathBuf, Option<PathBuf>>) -> io::Result<()> {
    fs::create_dir(view)?;
    let present = disk::existing(dir.read_dir())?.into_iter().flatten().flatten().map(|entry| entry.file_name());
    for name in
        BTreeSet::from_iter(present.chain(changes.keys().filter_map(|path| Some(path.iter().next()?.to_owned()))))
    {
        let below = BTreeMap::from_iter(
            changes
                .iter()
                .filter_map(|(path, source)| Some((path.strip_prefix(&name).ok()?.to_owned(), source.clone()))),
        );
        match below.get(Path::new("")) {
            Some(source) => source.iter().try_for_each(|source| symlink(source, view.join(&name)))?,
            None if below.is_empty() => symlink(dir.join(&name), view.join(&name))?,
            None => preview(&view.join(&name), &dir.join(&name), &below)?,
        }
    }
    Ok(())
}

/// Root acts on what is there, so nobody else may be able to change it, or any directory above it.
pub fn check_only_root_writes(path: &Path) -> Result<()> {
    let existing = path.ancestors().find(|part| part.exists()).unwrap_or(path);
    for part in existing.ancestors().chain(existing.canonicalize()?.ancestors()) {
        let found = part.metadata()?;
        let shared = found.mode() & 0o022 != 0 && !(found.is_dir() && found.mode() & 0o1000 != 0 && part != existing);
        ensure!(
            found.uid() == 0 && !shared,
            "{} can be changed by others than root, who could then choose what the updater runs; chown it to root, and chmod go-w",
            part.display()
        );
    }
    Ok(())
}
