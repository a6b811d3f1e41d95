//! `hdfs` and `s3`: a `file` store that writes into the data directory, and an uploader that
//! copies its files out.
//!
//! The staged file is the truth, and its name is fixed before its first byte and unlike any other
//! collector's. So an upload can be repeated or continued at any point, and adds nothing twice.

pub mod hdfs;
mod home;
pub mod s3;
mod uploader;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::file::{self, Staging, WORKING_SUFFIX};
use super::{Prepared, Settings, Site};
use crate::settings::Size;
use home::HOME;
pub use home::{dir_name, inherit};
use uploader::{Remote, Uploader};

/// In a store's directory, beside what it has inherited.
const OWN: &str = "own";

/// Splits `scheme://authority/path`.
fn split_url<'a>(path: &'a crate::template::Template, schemes: &[&str], example: &str) -> Result<(&'a str, &'a str)> {
    let (scheme, rest) = path.text().split_once("://").unwrap_or_default();
    let parts = rest.split_once('/').filter(|_| schemes.contains(&scheme));
    let (authority, path) = parts.with_context(|| format!("`path` is an address such as {example:?}"))?;
    ensure!(!authority.contains('@'), "`path` cannot hold a user or a key; those have keys of their own");
    ensure!(!authority.contains(['{', '%']), "fields can stand only after {scheme}://{authority}/");
    ensure!(
        path.split('/').all(|name| !["", ".", ".."].contains(&name)),
        "`path` has an empty name, a . or a ..; end it with a file's name, as in {example:?}"
    );
    Ok((authority, path))
}

fn prepare(
    store: &Settings,
    files: file::Settings,
    remote: impl Remote,
    max_staged: Option<Size>,
    site: &Site,
) -> Result<Prepared> {
    let files =
        file::Settings { in_progress_prefix: String::new(), in_progress_suffix: WORKING_SUFFIX.into(), ..files };
    files.check(site)?;
    let (name, dir, max_backoff) =
        (store.name(), dir_name(store, &site.categories).expect("a remote store"), site.max_backoff);
    Ok(Box::new(move |yard| {
        if let Some(store) = yard.shared.get(&dir) {
            return Ok(store.clone());
        }
        let home = yard.data_dir.join(HOME).join(&dir);
        crate::disk::make_private_dir(&home.join(OWN))?;
        let staging = Arc::new(Staging::new(&name, max_staged.map_or(4 << 30, |size| size.0)));
        let store =
            files.start(&name, &home.join(OWN), home.join("ledger"), Some(staging.clone()), max_backoff, yard)?;
        let uploader = Uploader::new(&name, remote, home, staging, max_backoff);
        yard.crew.spawn(uploader.run(yard.crew.clone(), yard.once));
        yard.shared.insert(dir, store.clone());
        Ok(store)
    }))
}
