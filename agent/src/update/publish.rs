//! Maintains a release directory. The manifest is replaced last, so a reader never sees half a release.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};

use super::manifest::{self, Artifact, Manifest, Release};
use super::{archive, command, own_target, target_of};
use crate::disk;
use crate::event::{SECOND, now};

/// Older ones can no longer be pinned, and their files are deleted.
const RELEASES_KEPT: usize = 20;

pub struct Directory {
    path: PathBuf,
    key: Ed25519KeyPair,
    pub manifest: Manifest,
    _lock: std::fs::File,
}

impl Directory {
    /// `trusted` are the public keys of others who may have signed it last.
    pub fn open(path: &Path, key: &Path, trusted: &[PathBuf]) -> Result<Directory> {
        let key = (key, manifest::private_key(key)?);
        std::fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        ensure!(
            !key.0.canonicalize()?.starts_with(path.canonicalize()?),
            "the private key is in the directory that is served; move it out"
        );
        let (lock, file) = (disk::lock_dir(path)?, path.join(manifest::FILE_NAME));
        // Whoever can write in the directory must not get their changes signed.
        let mut keys = trusted.iter().map(|path| manifest::public_key(path)).collect::<Result<Vec<_>>>()?;
        keys.push(key.1.public_key().as_ref().to_vec());
        let manifest = disk::existing(std::fs::read(&file))?.map(|bytes| Manifest::verify(&bytes, &keys)).transpose();
        let manifest = manifest
            .with_context(|| {
                format!(
                    "cannot sign {} again (if another key signed it, give its release.pub with --trust)",
                    file.display()
                )
            })?
            .unwrap_or_default();
        Ok(Directory { path: path.to_owned(), key: key.1, manifest, _lock: lock })
    }

    fn store(&self, bytes: &[u8]) -> Result<Artifact> {
        let artifact = Artifact::of(bytes);
        disk::replace(&self.path.join(&artifact.sha256), bytes, 0o644)
            .with_context(|| format!("cannot write in {}", self.path.display()))?;
        Ok(artifact)
    }

    /// What is not given is carried over from the last release, so that each one is whole and
    /// hosts may skip some.
    pub fn publish(
        &mut self,
        binaries: &[PathBuf],
        version: Option<String>,
        files: Option<&Path>,
        percent: u8,
    ) -> Result<()> {
        ensure!(!binaries.is_empty() || files.is_some(), "there is nothing to publish; give --binary, --files or both");
        let mut release = self.manifest.releases.last().cloned().unwrap_or_default();
        if !binaries.is_empty() {
            (release.binaries, release.version) = (Default::default(), version);
        }
        for path in binaries {
            let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            let target = target_of(&bytes).unwrap_or_else(own_target);
            if target == own_target() && release.version.is_none() {
                let said = command::version_of(&std::path::absolute(path)?, None);
                release.version = Some(said.with_context(|| {
                    format!("{} does not say its version; is it edge-agent, and executable?", path.display())
                })?);
            }
            ensure!(
                release.binaries.insert(target.clone(), self.store(&bytes)?).is_none(),
                "two binaries are for {target}"
            );
        }
        if let Some(dir) = files {
            release.files = Some(self.store(&archive::pack(dir)?)?);
        }
        self.manifest.stable = self.manifest.complete;
        self.push(release, percent);
        Ok(())
    }

    /// Publishes an earlier release again, to every host; by default the stable one.
    pub fn revert(&mut self, to: Option<u64>) -> Result<Option<Release>> {
        let earlier = self.manifest.release(to.or(self.manifest.stable)).cloned();
        let known = Vec::from_iter(self.manifest.releases.iter().map(Release::to_string)).join(", ");
        ensure!(earlier.is_some() || to.is_none(), "there is no such release, only {known}");
        self.push(earlier.clone().unwrap_or_default(), 100);
        Ok(earlier)
    }

    fn push(&mut self, release: Release, percent: u8) {
        let manifest = &mut self.manifest;
        manifest.releases.push(Release { id: manifest.sequence + 1, ..release });
        (manifest.percent, manifest.paused) = (percent, false);
    }

    pub fn save(&mut self, days: u32) -> Result<()> {
        let manifest = &mut self.manifest;
        if manifest.percent == 100 && !manifest.paused {
            manifest.complete = manifest.releases.last().map(|release| release.id);
        }
        let oldest = manifest.releases.iter().rev().take(RELEASES_KEPT).map(|release| release.id).min();
        let oldest =
            oldest.with_context(|| format!("{} has no release yet; publish one first", self.path.display()))?;
        let dropped = Vec::from_iter(
            manifest.releases.extract_if(.., |release| release.id < oldest && Some(release.id) != manifest.stable),
        );
        (manifest.sequence, manifest.expires) = (manifest.sequence + 1, now() / SECOND + i64::from(days) * 86_400);
        disk::replace(&self.path.join(manifest::FILE_NAME), manifest.sign(&self.key).as_bytes(), 0o644)
            .with_context(|| format!("cannot write in {}", self.path.display()))?;

        let artifacts = |releases: &[Release]| Vec::from_iter(releases.iter().flat_map(Release::artifacts).cloned());
        let used = artifacts(&manifest.releases);
        artifacts(&dropped)
            .iter()
            .filter(|old| !used.contains(old))
            .for_each(|old| _ = std::fs::remove_file(self.path.join(&old.sha256)));
        Ok(())
    }
}
