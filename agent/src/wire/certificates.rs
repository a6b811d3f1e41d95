//! A small certificate authority: enough for a fleet that has none.

use std::fs;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use super::tls::Files;
use crate::disk;

pub const DEFAULT_DAYS: u32 = 5 * 365;
const CA_DAYS: u32 = 25 * 365;
const CA_KEY: &str = "ca.key";
const DAY: Duration = Duration::from_secs(86_400);

pub fn exists(ca_dir: &Path) -> bool {
    ca_dir.join(CA_KEY).exists()
}

pub fn init(dir: &Path) -> Result<()> {
    ensure!(
        !exists(dir),
        "{} holds a CA already, and replacing it would cut off its fleet; name another directory",
        dir.display()
    );
    let key = KeyPair::generate()?;
    // Distinct names let one ca.pem hold an old CA and a new one.
    let mut params = params(&format!("edge-agent CA {:08x}", crate::process::random() as u32), Vec::new(), CA_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    disk::make_private_dir(dir)?;
    write(&Files::in_dir(dir).ca, &params.self_signed(&key)?.pem(), 0o644)?;
    write(&dir.join(CA_KEY), &key.serialize_pem(), 0o600)
}

pub struct Request {
    pub name: String,
    /// A collector's certificate also serves, under its name and these.
    pub collector: bool,
    pub other_names: Vec<String>,
    pub days: u32,
}

pub fn issue(request: &Request, ca_dir: &Path, out: &Path) -> Result<()> {
    let name = &request.name;
    ensure!(
        (1..=64).contains(&name.len()) && !name.contains(char::is_control),
        "a name is 1 to 64 bytes of plain text"
    );
    let read = |path: &Path| {
        fs::read_to_string(path).with_context(|| {
            format!("no CA can be read at {}; make one with `edge-agent cert init DIR`", path.display())
        })
    };
    let ca = read(&Files::in_dir(ca_dir).ca)?;
    let issuer = Issuer::from_ca_cert_pem(&ca, KeyPair::from_pem(&read(&ca_dir.join(CA_KEY))?)?)?;
    let mut names = request.other_names.clone();
    for other in &names {
        ensure!(
            is_host(other.trim_start_matches("*.")),
            "--san {other:?} is not a host name or an IP address; leave out any port"
        );
    }
    if request.collector && is_host(name) && !names.contains(name) {
        names.push(name.clone());
    }
    let mut params = params(name, names, request.days)?;
    params.use_authority_key_identifier_extension = true;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    params.extended_key_usages.extend(request.collector.then_some(ExtendedKeyUsagePurpose::ServerAuth));
    let (key, files) = (KeyPair::generate()?, Files::in_dir(out));
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    write(&files.ca, &ca, 0o644)?;
    write(&files.key, &key.serialize_pem(), 0o600)?;
    write(&files.cert, &params.signed_by(&key, &issuer)?.pem(), 0o644)
}

pub fn is_host(name: &str) -> bool {
    rustls::pki_types::ServerName::try_from(name).is_ok()
}

fn params(name: &str, other_names: Vec<String>, days: u32) -> Result<CertificateParams> {
    ensure!(days <= 100 * 365, "a certificate lasts 100 years at most");
    let mut params = CertificateParams::new(other_names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed()?;
    // A day early, for hosts whose clocks are behind.
    (params.not_before, params.not_after) = (now - DAY, now + DAY * days);
    Ok(params)
}

fn write(path: &Path, pem: &str, mode: u32) -> Result<()> {
    disk::replace(path, pem.as_bytes(), mode).with_context(|| format!("cannot write {}", path.display()))
}
