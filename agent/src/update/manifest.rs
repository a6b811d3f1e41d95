//! The one signed file of a release directory, and which of its releases a host should run.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::process::sha256_hex;

pub const FILE_NAME: &str = "manifest.json";
const FORMAT: u32 = 1;
/// Signed with the manifest, so that a signature is good for nothing else.
const PURPOSE: &str = "edge-agent release manifest\n";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// Rises with each signing, so that an older manifest cannot be played again.
    pub sequence: u64,
    /// Seconds since 1970, so that a server cannot hold a fleet back for ever unnoticed.
    pub expires: i64,
    /// Oldest first. The last is the one being rolled out.
    pub releases: Vec<Release>,
    /// What the hosts outside the rollout run: the last release that reached all of them.
    pub stable: Option<u64>,
    /// The last release that was sent to all hosts, which may be the newest.
    pub complete: Option<u64>,
    pub percent: u8,
    pub paused: bool,
}

/// With no binary and no files, it stands for what a host had before its first release.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    /// The sequence number at which it was published.
    pub id: u64,
    pub version: Option<String>,
    /// By target.
    pub binaries: BTreeMap<String, Artifact>,
    pub files: Option<Artifact>,
}

impl Release {
    pub fn artifacts(&self) -> impl Iterator<Item = &Artifact> {
        self.binaries.values().chain(&self.files)
    }
}

/// It lies beside the manifest, under its hash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub sha256: String,
    pub length: u64,
}

impl Artifact {
    pub fn of(bytes: &[u8]) -> Artifact {
        Artifact { sha256: sha256_hex(bytes), length: bytes.len() as u64 }
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "release {}", self.id)?;
        self.version.iter().try_for_each(|version| write!(f, " ({version})"))
    }
}

impl Manifest {
    pub fn sign(&self, key: &Ed25519KeyPair) -> String {
        let manifest = json!(Manifest { format: FORMAT, ..self.clone() });
        let signature = BASE64_STANDARD.encode(key.sign(format!("{PURPOSE}{manifest}").as_bytes()));
        format!("{:#}\n", json!({ "signature": signature, "manifest": manifest }))
    }

    pub fn verify(bytes: &[u8], keys: &[Vec<u8>]) -> Result<Manifest> {
        let (signed, signature) = split(bytes)?;
        let message = format!("{PURPOSE}{signed}");
        let trusted =
            keys.iter().any(|key| UnparsedPublicKey::new(&ED25519, key).verify(message.as_bytes(), &signature).is_ok());
        ensure!(trusted, "the manifest was altered, or is not signed by a trusted key");
        read(signed)
    }

    pub fn release(&self, id: Option<u64>) -> Option<&Release> {
        self.releases.iter().find(|release| Some(release.id) == id)
    }

    /// The release that a host should change to or stay on; `None` to leave it as it is.
    pub fn choose(&self, host: &str, running: Option<u64>, pin: Option<&str>) -> Option<&Release> {
        let newest = self.releases.last().filter(|_| !self.paused)?;
        // Only a revert takes a release back, not a lower percentage.
        let included = percentile(host) < self.percent || running == Some(newest.id);
        let staged = included
            .then_some(newest)
            .or(self.release(self.stable).filter(|stable| running.is_none_or(|id| id <= stable.id)));
        match pin {
            None => staged,
            Some(pin) => {
                let pinned = |release: &&Release| release.version.as_deref() == Some(pin);
                let on_pin = self.release(running).filter(pinned);
                staged.filter(pinned).or(on_pin).or_else(|| self.releases.iter().find(pinned))
            }
        }
    }
}

/// From 0 to 99, and the same for every release: the same hosts always go first.
fn percentile(host: &str) -> u8 {
    (xxhash_rust::xxh3::xxh3_64(host.as_bytes()) % 100) as u8
}

fn split(bytes: &[u8]) -> Result<(Value, Vec<u8>)> {
    let mut file: Value = serde_json::from_slice(bytes).context("the manifest is cut off, or is not one")?;
    let signature = file["signature"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
    file.get_mut("manifest").map(Value::take).zip(signature).context("the manifest has no signature")
}

fn read(signed: Value) -> Result<Manifest> {
    ensure!(
        signed["format"] == FORMAT,
        "the manifest is in format {}, and this release reads format {FORMAT}",
        signed["format"]
    );
    let manifest: Manifest = serde_json::from_value(signed).context("the manifest is malformed")?;
    ensure!(
        manifest.releases.iter().flat_map(Release::artifacts).all(|artifact| is_hash(&artifact.sha256)),
        "the manifest is malformed"
    );
    Ok(manifest)
}

pub fn is_hash(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

const PUBLIC: &str = "edge-agent-public-key";
const PRIVATE: &str = "edge-agent-private-key";

/// The texts of a private key's file, and its public key's.
pub fn generate_key() -> Result<(String, String)> {
    let seed: [u8; 32] = aws_lc_rs::rand::generate(&aws_lc_rs::rand::SystemRandom::new())?.expose();
    let public = BASE64_STANDARD.encode(Ed25519KeyPair::from_seed_unchecked(&seed)?.public_key());
    Ok((format!("{PRIVATE} {}\n", BASE64_STANDARD.encode(seed)), format!("{PUBLIC} {public}\n")))
}

fn read_key(path: &Path, kind: &str, usual_name: &str) -> Result<Vec<u8>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let key = text
        .trim_start_matches('\u{feff}')
        .strip_prefix(kind)
        .and_then(|rest| BASE64_STANDARD.decode(rest.trim()).ok());
    key.filter(|key| key.len() == 32)
        .with_context(|| format!("{} is not a {usual_name} from `edge-agent release keygen`", path.display()))
}

pub fn public_key(path: &Path) -> Result<Vec<u8>> {
    read_key(path, PUBLIC, "release.pub")
}

pub fn private_key(path: &Path) -> Result<Ed25519KeyPair> {
    Ok(Ed25519KeyPair::from_seed_unchecked(&read_key(path, PRIVATE, "release.key")?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rollout(percent: u8) -> Manifest {
        let releases = [1, 2].map(|id| Release { id, version: Some(format!("{id}.0")), ..Release::default() });
        Manifest { format: FORMAT, releases: releases.into(), stable: Some(1), percent, ..Manifest::default() }
    }

    fn chosen(manifest: &Manifest, running: Option<u64>, pin: Option<&str>) -> Option<u64> {
        manifest.choose("host", running, pin).map(|release| release.id)
    }

    #[test]
    fn a_tenth_of_a_thousand_hosts_goes_first_and_stays_in_a_wider_rollout() {
        let picked = |percent| {
            Vec::from_iter(
                (0..1000).filter(|n| rollout(percent).choose(&format!("web-{n}"), None, None).unwrap().id == 2),
            )
        };
        let (tenth, half) = (picked(10), picked(50));
        assert!((75..125).contains(&tenth.len()) && (450..550).contains(&half.len()), "{} {}", tenth.len(), half.len());
        assert!(tenth.iter().all(|host| half.contains(host)) && picked(0).is_empty() && picked(100).len() == 1000);
    }

    #[test]
    fn pauses_pins_and_lower_percentages_move_nobody() {
        assert_eq!(chosen(&Manifest { paused: true, ..rollout(100) }, Some(1), None), None);
        assert_eq!(chosen(&rollout(0), Some(2), None), Some(2));
        assert_eq!(chosen(&rollout(100), Some(1), Some("1.0")), Some(1));
        assert_eq!(chosen(&rollout(100), Some(2), Some("1.0")), Some(1));
        assert_eq!(chosen(&rollout(100), None, Some("0.9")), None);
    }

    #[test]
    fn no_change_to_a_manifest_passes() {
        let key = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
        let (signed, keys) = (rollout(10).sign(&key).into_bytes(), [vec![0; 32], key.public_key().as_ref().to_vec()]);
        assert!(
            Manifest::verify(&signed, &keys).is_ok()
                && Manifest::verify(&signed, &keys[..1]).is_err()
                && Manifest::verify(&signed, &[]).is_err()
        );
        for at in 0..signed.len() {
            let mut altered = signed.clone();
            altered[at] ^= 1;
            assert!(Manifest::verify(&altered, &keys).is_err(), "byte {at}");
        }
        // Only white space and the like can change.
        crate::fuzz::mutations(&signed, |bytes| {
            assert!(Manifest::verify(bytes, &keys).map_or(true, |manifest| manifest.sign(&key).as_bytes() == signed));
        });
    }
}
