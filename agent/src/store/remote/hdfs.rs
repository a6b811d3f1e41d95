//! `hdfs`: each file grows under a working name as its staged copy does, and is renamed at its end.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::TryFutureExt;
use hdfs_native::file::FileWriter;
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::uploader::{Local, Remote};
use crate::settings::{Period, Size};
use crate::store::{self, Prepared, Site, file};
use crate::task::within;

file::settings! {
    remote,
    /// `hdfs://NAMENODE:PORT/`, `hdfs://NAMESERVICE/` or `hdfs:///` for Hadoop's default, and a template.
    path,
    /// Holds `core-site.xml` and `hdfs-site.xml`; `HADOOP_CONF_DIR` by default.
    pub config_dir: Option<PathBuf>,
    /// Whom to act as, without Kerberos; `HADOOP_USER_NAME`, or this process's user, by default.
    pub user: Option<String>,
    /// With Kerberos: whom to log in as, in place of the ticket cache's principal.
    pub principal: Option<String>,
    /// That principal's keys.
    pub keytab: Option<PathBuf>,
    /// The most files that are open in HDFS; 500 by default. Others appear when they are finished.
    pub max_open_files: Option<usize>,
    /// How long any step may take; 30s by default.
    pub timeout: Option<Period>,
}

impl Settings {
    pub fn prepare(&self, store: &store::Settings, site: &Site) -> Result<Prepared> {
        let example = "hdfs://namenode:8020/logs/{category}/%F_{seq}.log";
        let (authority, path) = super::split_url(&self.path, &["hdfs", "viewfs"], example)?;
        ensure!(self.keytab.is_none() || self.principal.is_some(), "`keytab` needs `principal`");
        let rotate_size = self.rotate_size.or(Some(Size(1 << 30)));
        let files = file::Settings { path: path.parse()?, rotate_size, ..self.files() };
        files.check(site)?;
        let mut settings = self.clone();
        for path in [&mut settings.config_dir, &mut settings.keytab].into_iter().flatten() {
            *path = store.origin.resolve(&path);
            ensure!(path.exists(), "{} does not exist", path.display());
        }
        if settings.in_progress_prefix.is_empty() && settings.in_progress_suffix.is_empty() {
            settings.in_progress_suffix = ".tmp".into();
        }
        let url = (!authority.is_empty()).then(|| self.path.text().strip_suffix(path).unwrap_or_default().into());
        let timeout = self.timeout.map_or(Duration::from_secs(30), |period| period.0);
        let cluster = Cluster { settings, url, timeout, client: Mutex::default(), open: Mutex::default() };
        super::prepare(store, files, cluster, self.max_staged, site)
    }
}

struct Cluster {
    settings: Settings,
    url: Option<String>,
    timeout: Duration,
    client: Mutex<Option<Client>>,
    /// By name, each with its length.
    open: Mutex<HashMap<String, (FileWriter, u64)>>,
}

impl Cluster {
    /// The client's futures are large enough to overflow a stack when nested, so each is boxed.
    fn step<T>(&self, step: impl Future<Output = Result<T, HdfsError>>) -> impl Future<Output = Result<T>> {
        // A Java exception comes with its stack.
        let first_line = |error: HdfsError| anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
        within(self.timeout, Box::pin(step).map_err(first_line))
    }

    async fn client(&self) -> Result<Client> {
        if let Some(client) = self.client.lock().clone() {
            return Ok(client);
        }
        let Settings { config_dir, user, principal, keytab, .. } = &self.settings;
        let text = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        type Setter = fn(ClientBuilder, String) -> ClientBuilder;
        let options: [(_, Setter); 5] = [
            (self.url.clone(), |builder, url| builder.with_url(url)),
            (text(config_dir), |builder, dir| builder.with_config_dir(dir)),
            (user.clone(), |builder, user| builder.with_user(user)),
            (principal.clone(), |builder, principal| builder.with_kerberos_principal(principal)),
            (text(keytab), |builder, keytab| builder.with_kerberos_keytab(keytab)),
        ];
        let given = options.into_iter().filter_map(|(value, set)| Some((value?, set)));
        let builder = given.fold(ClientBuilder::new(), |builder, (value, set)| set(builder, value));
        let client = self.step(builder.build_async()).await?;
        Ok(self.client.lock().insert(client).clone())
    }

    async fn length(&self, client: &Client, path: &str) -> Result<Option<u64>> {
        let status = async {
            match client.get_file_info(path).await {
                Err(HdfsError::FileNotFound(_)) => Ok(None),
                other => other.map(|status| Some(status.length as u64)),
            }
        };
        self.step(status).await
    }

    /// Goes on where an earlier writer stopped: what HDFS kept of it is a start of the staged file.
    async fn resume(&self, client: &Client, path: &str, size: u64) -> Result<(FileWriter, u64)> {
        let began = Instant::now();
        while !self.step(client.recover_lease(path)).await? {
            ensure!(began.elapsed() < self.timeout, "its lease is not recovered");
            // Asking again too soon would begin the recovery anew.
            sleep(Duration::from_secs(4)).await;
        }
        match self.length(client, path).await? {
            Some(length) if length <= size => Ok((self.step(client.append(path)).await?, length)),
            _ => bail!("it is longer than its staged copy"),
        }
    }

    async fn begin(&self, client: &Client, path: &str, size: u64) -> Result<(FileWriter, u64)> {
        if self.length(client, path).await?.is_some()
            && let Ok(resumed) = self.resume(client, path, size).await
        {
            return Ok(resumed);
        }
        // One that cannot be continued is written again, since the name is this store's alone.
        Ok((self.step(client.create(path, WriteOptions::default().overwrite(true))).await?, 0))
    }
}

impl Remote for Cluster {
    fn max_open(&self) -> usize {
        self.settings.max_open_files.unwrap_or(500)
    }

    async fn probe(&self) -> Result<()> {
        let outcome = async { self.length(&self.client().await?, "/").await }.await;
        // A new client reads Hadoop's configuration and the tickets again.
        outcome.map(drop).map_err(|error| (self.client.lock().take(), anyhow!("cannot reach HDFS: {error:#}")).1)
    }

    async fn upload(&self, name: &str, file: &Local) -> Result<()> {
        // HDFS allows no colon in a name.
        let (client, finished) = (self.client().await?, format!("/{}", name.replace(':', "%3A")));
        let (dir, name) = finished.rsplit_once('/').unwrap_or_default();
        let working = format!("{dir}/{}{name}{}", self.settings.in_progress_prefix, self.settings.in_progress_suffix);
        let open = self.open.lock().remove(&finished);
        let (mut writer, length) = match open {
            Some(open) => open,
            None if self.length(&client, &finished).await?.is_some() => return Ok(()),
            None => self.begin(&client, &working, file.size).await?,
        };
        for offset in file.chunks(length) {
            self.step(writer.write_bytes(file.read(offset).await?)).await?;
        }
        // Closing alone does not have the DataNodes sync.
        match self.step(writer.hsync()).await {
            Err(error) if !error.to_string().starts_with("operation not supported") => return Err(error),
            _ if !file.finished => {
                self.open.lock().insert(finished, (writer, file.size));
                return Ok(());
            }
            _ => self.step(writer.close()).await?,
        }
        self.step(client.rename(&working, &finished, false)).await
    }
}
