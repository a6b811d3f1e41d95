//! Mutual TLS from three PEM files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{AlertDescription as Alert, CertificateError as Fault, ClientConfig, RootCertStore, ServerConfig};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::settings::Origin;

/// This machine's identity, and whom it trusts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "tls")]
pub struct Files {
    /// The certificates of one or more CAs; `tls/ca.pem` by default.
    pub ca: PathBuf,
    /// This machine's certificate; `tls/cert.pem` by default.
    pub cert: PathBuf,
    /// Its private key; `tls/key.pem` by default.
    pub key: PathBuf,
}

impl Default for Files {
    fn default() -> Files {
        Files::in_dir(Path::new("tls"))
    }
}

/// `true` for the files under `[tls]`, `false` for none, or a table with other files.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false, or a table with `ca`, `cert` and `key`")]
#[schemars(inline, title = "boolean or table")]
pub enum Choice {
    Switch(bool),
    Own(Files),
}

impl Choice {
    pub fn files(&self, origin: &Origin, common: &Files) -> Option<Files> {
        match self {
            Choice::Switch(on) => on.then(|| common.clone()),
            Choice::Own(files) => Some(files.resolved(origin)),
        }
    }
}

impl Files {
    pub fn in_dir(dir: &Path) -> Files {
        Files { ca: dir.join("ca.pem"), cert: dir.join("cert.pem"), key: dir.join("key.pem") }
    }

    pub fn resolved(&self, origin: &Origin) -> Files {
        Files { ca: origin.resolve(&self.ca), cert: origin.resolve(&self.cert), key: origin.resolve(&self.key) }
    }

    /// Changes when any of the files does.
    pub fn digest(&self) -> String {
        crate::process::sha256_hex(
            &[&self.ca, &self.cert, &self.key].map(|path| std::fs::read(path).unwrap_or_default()).concat(),
        )
    }

    pub fn identity(&self) -> Result<Identity> {
        Identity::of(&read_certificates(&self.cert)?[0]).with_context(|| format!("cannot read {}", self.cert.display()))
    }

    pub fn connector(&self) -> Result<TlsConnector> {
        Ok(Arc::new(client(roots(&self.ca)?, Some((&self.cert, &self.key)))?).into())
    }

    /// For servers that may not ask who the client is: `cert` need not exist unless it was named.
    pub fn modest_connector(&self) -> Result<TlsConnector> {
        match self.cert.ends_with(Files::default().cert) && !self.cert.exists() {
            true => Ok(Arc::new(client(roots(&self.ca)?, None)?).into()),
            false => self.connector(),
        }
    }

    pub fn acceptor(&self, verify_clients: bool) -> Result<TlsAcceptor> {
        ensure!(
            self.identity()?.is_collector,
            "{} is an agent's certificate and cannot serve; issue one with `edge-agent cert issue NAME --collector`",
            self.cert.display()
        );
        let verifier = match verify_clients {
            true => WebPkiClientVerifier::builder_with_provider(roots(&self.ca)?, provider()).build()?,
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        let mut config = builder
            .with_single_cert(read_certificates(&self.cert)?, read_key(&self.key)?)
            .with_context(|| mismatch(&self.cert, &self.key))?;
        // A resumed session would skip the check against today's CAs and clock.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Arc::new(config).into())
    }
}

pub fn roots(ca: &Path) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(ca)? {
        roots.add(certificate).with_context(|| format!("{} is not a CA's certificate", ca.display()))?;
    }
    Ok(roots.into())
}

/// `identity` is a certificate and its key.
pub fn client(roots: Arc<RootCertStore>, identity: Option<(&Path, &Path)>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    let Some((cert, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    builder.with_client_auth_cert(read_certificates(cert)?, read_key(key)?).with_context(|| mismatch(cert, key))
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read(path)?.as_bytes())
        .with_context(|| format!("{} holds no private key in PEM form", path.display()))
}

fn mismatch(cert: &Path, key: &Path) -> String {
    format!("{} is not the key of {}; copy both from the same `cert issue`", key.display(), cert.display())
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

fn read(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        anyhow!(
            "cannot read {}: {error}; `edge-agent cert issue` makes the three files that [tls] names",
            path.display()
        )
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(read(path)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    let found = certificates.ok().filter(|certificates| !certificates.is_empty());
    found.with_context(|| format!("{} holds no certificate in PEM form", path.display()))
}

/// What a certificate says of its holder.
#[derive(Clone, Debug)]
pub struct Identity {
    pub name: Arc<str>,
    /// Lower-case hexadecimal, with no leading zeros.
    pub serial: String,
    /// Seconds since 1970.
    pub expires: i64,
    pub is_collector: bool,
}

impl Identity {
    pub fn of(der: &[u8]) -> Result<Identity> {
        use x509_parser::extensions::GeneralName;
        let (_, certificate) = x509_parser::parse_x509_certificate(der)?;
        let common_name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let alternatives =
            certificate.subject_alternative_name()?.into_iter().flat_map(|names| &names.value.general_names);
        let mut dns_names =
            alternatives.filter_map(|name| if let GeneralName::DNSName(name) = name { Some(*name) } else { None });
        let serial = certificate.serial.to_str_radix(16);
        Ok(Identity {
            name: common_name.or_else(|| dns_names.next()).unwrap_or(&serial).into(),
            serial,
            expires: certificate.validity().not_after.timestamp(),
            is_collector: certificate.extended_key_usage()?.is_none_or(|usage| usage.value.server_auth),
        })
    }
}

/// Adds the likely cause, and the next step, to a TLS error.
pub fn explain(error: io::Error) -> anyhow::Error {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented};
    let advice = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidCertificate(Fault::UnknownIssuer | Fault::BadSignature)) => {
            "its certificate is not from a CA in this machine's ca.pem; issue both from one CA"
        }
        Some(InvalidCertificate(Fault::NotValidForName | Fault::NotValidForNameContext { .. })) => {
            "connect by a name that its certificate has, or issue it again with --collector --san and this one"
        }
        Some(InvalidCertificate(Fault::InvalidPurpose | Fault::InvalidPurposeContext { .. })) => {
            "its certificate is for the other tier; a collector's is issued with --collector"
        }
        Some(InvalidCertificate(_)) => "check both clocks, or issue it a new certificate",
        Some(AlertReceived(Alert::CertificateExpired)) => "this machine's certificate has expired; issue a new one",
        Some(AlertReceived(
            Alert::UnknownCA | Alert::BadCertificate | Alert::DecryptError | Alert::CertificateUnknown,
        )) => "it does not trust this machine's certificate; issue both from one CA",
        Some(NoCertificatesPresented) => "a client certificate is required",
        Some(InvalidMessage(_)) => "it does not speak TLS; set `tls` alike on both sides",
        _ => return error.into(),
    };
    anyhow!("{error}; {advice}")
}
