//! Gets a manifest and its files, under a size cap and a deadline, and believes nothing unchecked.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use self_update::{Certificate, Download};

use super::manifest::{self, Artifact, Manifest, Release};
use super::{Settings, archive, own_target, target_of};
use crate::event::{SECOND, now, to_timestamp};
use crate::settings::Origin;

const MAX_MANIFEST: u64 = 1 << 20;
const MAX_ARTIFACT: u64 = 512 << 20;

pub struct Server {
    url: String,
    keys: Vec<Vec<u8>>,
    ca: Option<Vec<u8>>,
}

/// A release's contents for this machine, verified.
pub struct Contents {
    pub binary: Option<Vec<u8>>,
    pub files: Option<Vec<u8>>,
    /// What they take on disk, with a copy of the files in the configuration's directory.
    pub size: u64,
}

impl Server {
    pub fn new(settings: &Settings, origin: &Origin) -> Result<Server> {
        ensure!(
            !settings.public_keys.is_empty(),
            "[update] has no `public_keys`, and nothing unsigned is installed; list a release.pub"
        );
        ensure!(
            ["http://", "https://"].iter().any(|scheme| settings.url.starts_with(scheme)),
            "`url` begins with https:// or http://"
        );
        let read = |path| {
            std::fs::read(origin.resolve(path))
                .with_context(|| format!("cannot read {}", origin.resolve(path).display()))
        };
        Ok(Server {
            url: settings.url.trim_end_matches('/').to_owned(),
            keys: settings
                .public_keys
                .iter()
                .map(|path| manifest::public_key(&origin.resolve(path)))
                .collect::<Result<_>>()?,
            ca: settings.ca.as_ref().map(read).transpose()?,
        })
    }

    fn get(&self, name: &str, most: u64, deadline: Duration) -> Result<Vec<u8>> {
        let (mut download, mut bytes) = (Download::from_url(format!("{}/{name}", self.url)), Vec::new());
        download.timeout(deadline).max_download_size(most);
        self.ca.iter().for_each(|pem| _ = download.add_root_certificate(Certificate::from_pem(pem.clone())));
        // The address may begin with a password.
        let server = self.url.rsplit('@').next().unwrap_or_default();
        download
            .download_to(&mut bytes)
            .map_err(|error| anyhow::anyhow!("cannot download {server}/{name}, of at most {most} bytes: {error}"))?;
        Ok(bytes)
    }

    /// `newest_seen` is the highest sequence number that this host has had.
    pub fn manifest(&self, newest_seen: u64) -> Result<Manifest> {
        let manifest =
            Manifest::verify(&self.get(manifest::FILE_NAME, MAX_MANIFEST, Duration::from_secs(30))?, &self.keys)?;
        let Manifest { sequence, expires, .. } = manifest;
        ensure!(
            sequence >= newest_seen,
            "the manifest is number {sequence}, and this host has seen {newest_seen}; an old one is being served"
        );
        let day = to_timestamp(expires.saturating_mul(SECOND)).strftime("%F");
        ensure!(
            expires > now() / SECOND,
            "the manifest expired on {day}; sign it again with `edge-agent release rollout`, or check this host's clock"
        );
        Ok(manifest)
    }

    fn artifact(&self, artifact: &Artifact, what: &str) -> Result<Vec<u8>> {
        ensure!(artifact.length <= MAX_ARTIFACT, "{what} is larger than 512 MiB");
        let bytes = self
            .get(&artifact.sha256, artifact.length, Duration::from_secs(600))
            .with_context(|| format!("cannot get {what}"))?;
        ensure!(
            bytes.len() as u64 == artifact.length,
            "the download of {what} was cut off after {} of {} bytes",
            bytes.len(),
            artifact.length
        );
        ensure!(Artifact::of(&bytes) == *artifact, "{what} was altered: its hash is not the manifest's");
        Ok(bytes)
    }

    pub fn contents(&self, release: &Release) -> Result<Contents> {
        let binary = binary_of(release)?.map(|artifact| self.artifact(artifact, "the binary")).transpose()?;
        if let Some(other) = binary.as_deref().and_then(target_of).filter(|target| *target != own_target()) {
            anyhow::bail!("the binary is for {other}, and this host is {}", own_target());
        }
        let files =
            release.files.as_ref().map(|artifact| self.artifact(artifact, "the archive of files")).transpose()?;
        let unpacked = files.as_deref().map(archive::check).transpose()?.unwrap_or(0);
        let size = binary.iter().chain(&files).map(|bytes| bytes.len() as u64).sum::<u64>() + 3 * unpacked;
        Ok(Contents { binary, files, size })
    }
}

/// This machine's binary; `None` if the release has none for anyone.
pub fn binary_of(release: &Release) -> Result<Option<&Artifact>> {
    let (own, targets) = (release.binaries.get(&own_target()), Vec::from_iter(release.binaries.keys().cloned()));
    ensure!(
        own.is_some() || targets.is_empty(),
        "{release} has binaries for {}, and this host is {}",
        targets.join(", "),
        own_target()
    );
    Ok(own)
}
