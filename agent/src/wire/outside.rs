//! Clients of outside services, whose certificates come from public CAs or the user's own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use rustls::RootCertStore;
use schemars::JsonSchema;
use serde::Deserialize;

use super::tls;
use crate::settings::{Origin, Secret};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    /// The service's CA, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A client certificate, if the service wants one.
    pub cert: Option<PathBuf>,
    /// Its private key.
    pub key: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false, or a table with any of `ca`, `cert` and `key`")]
#[schemars(inline, title = "boolean or table")]
pub enum Choice {
    Switch(bool),
    Own(Trust),
}

impl Choice {
    pub fn trust(&self) -> Option<Trust> {
        match self {
            Choice::Switch(on) => on.then(Trust::default),
            Choice::Own(trust) => Some(trust.clone()),
        }
    }
}

impl Trust {
    pub fn config(&self, origin: &Origin) -> Result<rustls::ClientConfig> {
        ensure!(self.cert.is_some() == self.key.is_some(), "`cert` and `key` go together");
        let [ca, cert, key] =
            [&self.ca, &self.cert, &self.key].map(|path| path.as_ref().map(|path| origin.resolve(path)));
        let system = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Ok(roots.into())
        };
        tls::client(ca.as_deref().map_or_else(system, tls::roots)?, cert.as_deref().zip(key.as_deref()))
    }

    pub fn http_client(&self, origin: &Origin, timeout: Duration) -> Result<reqwest::Client> {
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(self.config(origin)?)
            .user_agent(format!("edge-agent/{}", crate::process::version()))
            // A redirect to a login page would look like a success.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(timeout.min(Duration::from_secs(10)))
            .timeout(timeout);
        Ok(builder.build()?)
    }
}

pub fn header_map(headers: &BTreeMap<String, Secret>) -> Result<HeaderMap> {
    let pairs = headers.iter().map(|(name, value)| {
        let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.0.trim()).ok());
        pair.with_context(|| format!("the header {name:?} has a character that HTTP forbids"))
    });
    pairs.collect()
}

/// Without a name or password, or a query, which may hold a token.
pub fn shown_url(url: &str) -> String {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    format!("{scheme}://{}", rest.rsplit('@').next().unwrap_or_default())
}

/// Why an HTTP request failed, without its address.
pub fn cause(error: impl Into<anyhow::Error>) -> String {
    let cause = error.into().root_cause().to_string();
    if cause.contains("InvalidContentType") { "it does not speak TLS; use http://".into() } else { cause }
}

/// Enough of an answer's body to tell what it says.
pub async fn start_of(mut response: reqwest::Response) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() < 64 << 10
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend(chunk);
    }
    body
}
