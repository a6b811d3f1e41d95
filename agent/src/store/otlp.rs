//! `otlp`: posts OpenTelemetry logs over HTTP.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Client, Url};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::courier::{self, Courier, Failure, Portion};
use super::{Prepared, Site};
use crate::event::Event;
use crate::observe::{self, metrics, quote};
use crate::settings::{Origin, Period, Secret, Size};
use crate::wire::otlp;
use crate::wire::outside::{Trust, header_map, start_of};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Where to post. One with no path gets `/v1/logs`.
    pub url: String,
    /// HTTP headers, such as `Authorization`.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
    /// Of each request.
    #[serde(default)]
    pub compression: Compression,
    /// Roughly the most that a request holds, before compression; 1 MiB by default.
    pub max_request_size: Option<Size>,
    /// A table with any of `ca`, `cert` and `key`. Without `ca`, the system's CAs are trusted.
    #[serde(default)]
    pub tls: Trust,
    /// How long a request may take; 30s by default.
    pub timeout: Option<Period>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    #[default]
    None,
    Gzip,
}

impl Settings {
    pub fn prepare(&self, name: String, origin: &Origin, site: &Site) -> Result<Prepared> {
        let url = Url::parse(&self.url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url =
            url.context("`url` is an address such as \"http://127.0.0.1:4318/v1/logs\"; gRPC is not spoken")?;
        if url.path() == "/" {
            url.set_path(otlp::PATH);
        }
        let mut headers = header_map(&self.headers)?;
        headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static(otlp::PROTOBUF));
        let gzip = self.compression == Compression::Gzip;
        headers.extend(gzip.then(|| (header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
        let client = self.tls.http_client(origin, self.timeout.map_or(Duration::from_secs(30), |period| period.0))?;
        let bytes = self.max_request_size.map_or(1 << 20, |size| size.0 as usize);
        ensure!(bytes <= 64 << 20, "`max_request_size` is 64 MiB at most");
        let secrets = self.headers.values().filter_map(|value| value.0.split_whitespace().last()).map(Into::into);
        let secrets = secrets.chain(url.password().into_iter().chain(url.query()).map(Into::into)).collect();
        let exporter = Exporter { client, url, headers, gzip, secrets };
        Ok(courier::prepare(name, exporter, Portion { events: usize::MAX, bytes }, site))
    }
}

struct Exporter {
    client: Client,
    url: Url,
    headers: HeaderMap,
    gzip: bool,
    /// A server may repeat them in its complaint.
    secrets: Vec<String>,
}

impl Courier for Exporter {
    /// The protocol has no request without events.
    async fn check(&mut self) -> Result<()> {
        Ok(())
    }

    async fn send(&mut self, events: &mut Vec<Event<'_>>) -> Result<u64, Failure> {
        let mut body = Vec::with_capacity(events.iter().map(|it| it.size() + it.shared.headers.len() + 48).sum());
        otlp::put_request(events, &mut body);
        if self.gzip {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            let compress = move || encoder.write_all(&body).and_then(|()| encoder.finish());
            body = crate::task::blocking(compress).await.expect("compressing into memory does not fail");
        }
        let sent = self.client.post(self.url.clone()).headers(self.headers.clone()).body(body).send().await;
        let response = sent.map_err(|error| {
            metrics::MAYBE_REPEATED.with(&[]).add(if error.is_connect() { 0 } else { events.len() as u64 });
            anyhow!("cannot send: {}", crate::wire::outside::cause(error.without_url()))
        })?;
        let (status, wait) = (response.status(), retry_after(response.headers()));
        let is_page =
            response.headers().get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
        let body = start_of(response).await;
        if status.is_success() && is_page && !body.is_empty() {
            return Err(anyhow!("it answers with a web page, such as a login; check `url` and `headers`").into());
        }
        if status.is_success() {
            let (count, why) = otlp::rejected(&body).unwrap_or_default();
            let count = count.min(events.len() as u64);
            if count > 0 {
                observe::lose(
                    count,
                    "otlp_rejected",
                    format_args!("the receiver rejects them {}", self.tell(why.as_bytes())),
                );
            }
            return Ok(count);
        }
        let cause = format!("it answers {status} {}", self.tell(otlp::status_message(&body).unwrap_or(&body)));
        Err(match status.as_u16() {
            429 | 502..=504 => Failure::Busy(cause, wait),
            // Go's and nginx's answer to `http://` on a TLS port is not about the events.
            400 if self.url.scheme() == "http" && memchr::memmem::find(&body, b"HTTPS").is_some() => {
                Failure::Down(anyhow!("{cause}; should `url` begin with https://?"))
            }
            400 | 413 | 422 => Failure::Suspect(cause),
            // The specification would give these up, but a login or an address can be put right.
            _ => Failure::Down(anyhow!(cause)),
        })
    }
}

impl Exporter {
    fn tell(&self, words: &[u8]) -> String {
        let words = String::from_utf8_lossy(words).into_owned();
        let long = self.secrets.iter().filter(|secret| secret.len() >= 4);
        quote(long.fold(words, |words, secret| words.replace(secret, "[secret]")).as_bytes())
    }
}

/// Seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    const LONGEST: Duration = Duration::from_secs(300);
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until =
        || jiff::fmt::rfc2822::parse(text).ok()?.timestamp().duration_since(jiff::Timestamp::now()).try_into().ok();
    text.parse().ok().map(Duration::from_secs).or_else(until).map(|wait: Duration| wait.min(LONGEST))
}
