//! `s3`: each finished file becomes an object.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig};

use super::uploader::{Local, Remote};
use crate::settings::{Origin, Period, Secret, Size};
use crate::store::{self, Prepared, Site, file};
use crate::wire::outside::Trust;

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
    /// A table with any of `ca`, `cert` and `key`. Without `ca`, the system's CAs are trusted.
    #[serde(default)]
    pub tls: Trust,
}

/// Larger objects go in parts of this size, of which there can be 10,000.
const PART: u64 = 8 << 20;
/// Four parts at once still pass a link of 0.5 Mbit/s.
const SLOWEST_PART: Duration = Duration::from_secs(600);

impl Settings {
    pub fn prepare(&self, store: &store::Settings, site: &Site) -> Result<Prepared> {
        let (bucket, path) = super::split_url(&self.path, &["s3"], "s3://logs/{category}/%F_{seq}.log")?;
        let files = file::Settings {
            path: path.parse()?,
            rotate_size: self.rotate_size.or(Some(Size(128 << 20))),
            rotate_every: self.rotate_every.or(Some(Period(Duration::from_secs(300)))),
            ..self.files()
        };
        ensure!(files.rotate_size.is_some_and(|size| size.0 <= 64 << 30), "`rotate_size` is 64 GiB at most");
        let prefix = files.path.fixed_dir().to_owned();
        super::prepare(
            store,
            files,
            Bucket { client: self.client(bucket, &store.origin)?, prefix },
            self.max_staged,
            site,
        )
    }

    fn client(&self, bucket: &str, origin: &Origin) -> Result<AmazonS3> {
        ensure!(!bucket.is_empty(), "`path` names no bucket");
        // The uploader tries again itself, and says why.
        let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
        let http = Connector(self.tls.http_client(origin, SLOWEST_PART)?);
        let mut builder =
            AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).with_http_connector(http);
        if let Some(endpoint) = &self.endpoint {
            let url = reqwest::Url::parse(endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            ensure!(
                url.is_some_and(|url| url.password().is_none()),
                "`endpoint` needs a scheme and no password, as in \"https://s3.example:9000\""
            );
            builder = builder.with_endpoint(endpoint);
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
    prefix: String,
}

/// The service's own words. The rest of its answer changes with each attempt, and may hold a token.
fn explain(error: object_store::Error) -> anyhow::Error {
    let text = error.to_string();
    let tag = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    match tag("Code") {
        Some(code) => anyhow!("S3 answers {code}: {}", tag("Message").unwrap_or_default()),
        None => anyhow!("cannot reach S3: {}", crate::wire::outside::cause(error)),
    }
}

impl Remote for Bucket {
    fn max_open(&self) -> usize {
        0
    }

    async fn probe(&self) -> Result<()> {
        let options = PaginatedListOptions { max_keys: Some(1), ..PaginatedListOptions::default() };
        let listing = async { self.client.list_paginated(Some(&self.prefix), options).await.map_err(explain) };
        match crate::process::within(Duration::from_secs(15), listing).await {
            // Keys that may only write are common.
            Err(error) if !error.to_string().contains("AccessDenied") => Err(error),
            _ => Ok(()),
        }
    }

    async fn upload(&self, name: &str, file: &Local) -> Result<()> {
        let path = Path::parse(name)?;
        if file.size <= PART {
            return self.client.put(&path, file.read(0, PART).await?.into()).await.map(drop).map_err(explain);
        }
        let mut upload = self.client.put_multipart(&path).await.map_err(explain)?;
        let outcome = async {
            for offset in (0..file.size).step_by(PART as usize) {
                upload.put_part(file.read(offset, PART).await?.into()).await.map_err(explain)?;
            }
            upload.complete().await.map(drop).map_err(explain)
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            let _ = upload.abort().await;
        }
        outcome
    }
}
