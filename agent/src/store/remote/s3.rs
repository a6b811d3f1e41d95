//! `s3`: each finished file becomes an object.
//!
//! The client finds the credentials and signs. The body streams from the disk in one request, which
//! the client's own uploads cannot do: they hold whole parts in memory, and a crash leaves them behind.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Frame;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::signer::{SignedUrlOptions, Signer};
use object_store::{ClientOptions, RetryConfig};
use reqwest::header::{CONTENT_LENGTH, HeaderMap};
use reqwest::{Body, Method};
use tokio::time::{sleep, timeout};

use super::uploader::{Local, Remote};
use crate::settings::{Period, Secret, Size};
use crate::store::{self, Prepared, Site, file};
use crate::task::within;
use crate::wire::outside::{Trust, cause, header_map, start_of};

file::settings! {
    remote,
    /// `s3://BUCKET/` and a template for the objects' names.
    path,
    /// The address of a service other than Amazon's, such as `"http://127.0.0.1:9000"`.
    pub endpoint: Option<String>,
    /// `AWS_REGION`, or else `us-east-1`, by default.
    pub region: Option<String>,
    /// Without these two, credentials come from the `AWS_` variables, or from the machine's role.
    pub access_key_id: Option<String>,
    /// Best given as `"${NAME}"`.
    pub secret_access_key: Option<Secret>,
    /// HTTP headers for each upload, such as `x-amz-server-side-encryption` or `x-amz-storage-class`.
    #[serde(default)]
    pub headers: std::collections::BTreeMap<String, Secret>,
    /// A table with any of `ca`, `cert` and `key`. Without `ca`, the system's CAs are trusted.
    #[serde(default)]
    pub tls: Trust,
}

/// How long an upload may show no progress. What lies in buffers by then still passes a link of 0.5 Mbit/s.
const PATIENCE: Duration = Duration::from_secs(600);

impl Settings {
    pub fn prepare(&self, store: &store::Settings, site: &Site) -> Result<Prepared> {
        let (bucket, path) = super::split_url(&self.path, &["s3"], "s3://logs/{category}/%F_{seq}.log")?;
        let files = file::Settings {
            path: path.parse()?,
            rotate_size: self.rotate_size.or(Some(Size(128 << 20))),
            rotate_every: self.rotate_every.or(Some(Period(Duration::from_secs(300)))),
            ..self.files()
        };
        ensure!(files.rotate_size.is_some_and(|size| size.0 <= 4 << 30), "`rotate_size` is 4 GiB at most");
        ensure!(
            self.in_progress_prefix.is_empty() && self.in_progress_suffix.is_empty(),
            "an object appears whole, so it has no working name; remove `in_progress_prefix` and `in_progress_suffix`"
        );
        // An upload takes as long as it does; each step has a deadline of its own.
        let http = self.tls.http_client(&store.origin, Duration::MAX)?;
        let (client, prefix) = (self.client(bucket, Connector(http.clone()))?, files.path.fixed_dir().to_owned());
        super::prepare(
            store,
            files,
            Bucket { client, http, prefix, headers: header_map(&self.headers)? },
            self.max_staged,
            site,
        )
    }

    fn client(&self, bucket: &str, http: Connector) -> Result<AmazonS3> {
        ensure!(!bucket.is_empty(), "`path` names no bucket");
        // The uploader tries again itself, and says why.
        let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
        let mut builder =
            AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).with_http_connector(http);
        if let Some(endpoint) = &self.endpoint {
            let url = reqwest::Url::parse(endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            ensure!(
                url.is_some_and(|url| url.password().is_none()),
                "`endpoint` needs a scheme and no password, as in \"https://s3.example:9000\""
            );
            // Of the client's two keys, this one also wins over the environment.
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
        }
        if let Some(region) = &self.region {
            builder = builder.with_region(region);
        }
        match (&self.access_key_id, &self.secret_access_key) {
            (Some(id), Some(secret)) => {
                let key =
                    object_store::aws::AwsCredential { key_id: id.clone(), secret_key: secret.0.clone(), token: None };
                builder =
                    builder.with_credentials(std::sync::Arc::new(object_store::StaticCredentialProvider::new(key)));
            }
            (None, None) => {}
            _ => anyhow::bail!("`access_key_id` and `secret_access_key` go together"),
        }
        Ok(builder.build()?)
    }
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

struct Bucket {
    client: AmazonS3,
    http: reqwest::Client,
    prefix: String,
    headers: HeaderMap,
}

/// The service's own words. The rest of its answer changes with each attempt, and may hold a token.
fn complaint(answer: &str) -> Option<anyhow::Error> {
    let tag = |name: &str| Some(answer.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    Some(anyhow!("S3 answers {}: {}", tag("Code")?, tag("Message").unwrap_or_default()))
}

fn explain(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    complaint(&error.to_string()).unwrap_or_else(|| anyhow!("cannot reach S3: {}", cause(error)))
}

impl Bucket {
    async fn request(&self, name: &str, file: &Local) -> Result<reqwest::RequestBuilder> {
        let (path, mut options) = (Path::parse(name)?, SignedUrlOptions::new());
        options.signed_headers = self.headers.clone();
        let sign = async |options: &SignedUrlOptions| {
            let signing = self.client.signed_url_opts(Method::PUT, &path, Duration::from_secs(900), options);
            within(Duration::from_secs(30), async { signing.await.map_err(explain) }).await
        };
        let mut url = sign(&options).await?;
        // Without TLS, nothing else would notice damage on the way.
        if url.scheme() == "http" {
            let mut checksum = crc32fast::Hasher::new();
            for offset in file.chunks(0) {
                checksum.update(&file.read(offset).await?);
            }
            let checksum = BASE64_STANDARD.encode(checksum.finalize().to_be_bytes());
            options.signed_headers.insert("x-amz-checksum-crc32", checksum.try_into()?);
            url = sign(&options).await?;
        }
        Ok(self.http.put(url).headers(options.signed_headers).header(CONTENT_LENGTH, file.size))
    }
}

impl Remote for Bucket {
    fn max_open(&self) -> usize {
        0
    }

    async fn probe(&self) -> Result<()> {
        let options = PaginatedListOptions { max_keys: Some(1), ..PaginatedListOptions::default() };
        let listing = async { self.client.list_paginated(Some(&self.prefix), options).await.map_err(explain) };
        match within(Duration::from_secs(15), listing).await {
            // Keys that may only write are common.
            Err(error) if !error.to_string().contains("AccessDenied") => Err(error),
            _ => Ok(()),
        }
    }

    async fn upload(&self, name: &str, file: &Local) -> Result<()> {
        let (chunks, mut taken) = tokio::sync::mpsc::channel::<Result<_, Infallible>>(1);
        let body = http_body_util::StreamBody::new(futures_util::stream::poll_fn(move |task| taken.poll_recv(task)));
        let request = self.request(name, file).await?.body(Body::wrap(body));
        let exchange = async {
            let response = request.send().await.map_err(|error| explain(error.without_url()))?;
            let (status, answer) = (response.status(), start_of(response).await);
            if status.is_success() {
                return Ok(());
            }
            Err(complaint(&String::from_utf8_lossy(&answer)).unwrap_or_else(|| anyhow!("S3 answers {status}")))
        };
        let feed = async {
            for offset in file.chunks(0) {
                let sent = timeout(PATIENCE, chunks.send(Ok(Frame::data(file.read(offset).await?)))).await;
                // If the request has ended, its answer says why.
                if sent.context("S3 has stopped reading")?.is_err() {
                    break;
                }
            }
            drop(chunks);
            sleep(PATIENCE).await;
            bail!("S3 does not answer")
        };
        tokio::select! { outcome = exchange => outcome, failure = feed => failure }
    }
}
