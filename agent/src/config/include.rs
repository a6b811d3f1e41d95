//! Fragments: files that add sources, so that each application can bring its own.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Config, deserialize, read};
use crate::{disk, source, wildcard};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fragment {
    #[serde(default)]
    source: Vec<source::Settings>,
}

/// Adds the sources of every fragment that can be read, and returns their text.
pub fn gather(config: &mut Config) -> Result<String> {
    let (mut paths, mut texts) = (Vec::new(), String::new());
    for pattern in config.include.iter() {
        paths.extend(
            expand(&config.origin.resolve(pattern), pattern).with_context(|| format!("cannot include {pattern}"))?,
        );
    }
    paths.sort();
    paths.dedup();
    paths.retain(|path| Some(path) != std::path::absolute(&config.origin.file).as_ref().ok());
    for path in paths {
        let add = read(&path).and_then(|text| {
            let Fragment { source: sources } = deserialize(&text, &path)?;
            config.check_source_names(&sources)?;
            config.sources.extend(sources);
            Ok(text)
        });
        match add {
            Ok(text) => texts += &text,
            Err(error) => drop(config.skipped.insert(path, format!("{error:#}"))),
        }
    }
    Ok(texts)
}

fn expand(path: &Path, written: &str) -> Result<Vec<PathBuf>> {
    let (dirs, name) = written.rsplit_once('/').unwrap_or(("", written));
    ensure!(!dirs.contains(['*', '?']), "only the file's name may be a pattern");
    if !name.contains(['*', '?']) {
        return Ok(vec![path.to_owned()]);
    }
    let entries = disk::existing(path.with_file_name(".").read_dir())?.into_iter().flatten().flatten();
    let matches = |own: &[u8]| !own.starts_with(b".") && wildcard::matches(name.as_bytes(), own);
    Ok(entries
        .filter(|entry| matches(entry.file_name().as_encoded_bytes()))
        .map(|entry| path.with_file_name(entry.file_name()))
        .collect())
}
