//! The configuration file: reading it, and saying exactly what is wrong with it.

mod explain;
mod include;
mod outline;
pub mod places;
pub mod reference;
mod reshape;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

use crate::settings::{List, Origin};
use crate::source::central;
use crate::source::listener::Listen;
use crate::update::installation::Installation;
use crate::wire::tls;
use crate::{source, spool, store, update};
pub use outline::Outline;

const MAX_FILE_SIZE: u64 = 16 << 20;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "edge-agent")]
pub struct Config {
    /// Holds the spool and all other state. The default is under `/var/lib/edge-agent` for a file in
    /// `/etc/edge-agent`, else under `~/.local/share/edge-agent`.
    data_dir: Option<PathBuf>,
    /// The `host` header of this machine's events; its host name by default.
    host: Option<String>,
    /// Files with more sources; only the last part of a path may be a pattern. A bad one is skipped and reported.
    include: List<String>,
    pub tls: tls::Files,
    pub spool: spool::Settings,
    pub central: Option<central::Settings>,
    pub http: Option<Http>,
    pub update: Option<update::Settings>,
    #[serde(rename = "source")]
    pub sources: Vec<source::Settings>,
    #[serde(rename = "store")]
    pub stores: Vec<store::Settings>,
    #[serde(skip)]
    pub origin: Origin,
    /// Of the files' text, to tell at a glance which hosts run the same one.
    #[serde(skip)]
    pub hash: String,
    /// The included files that are left out, and why.
    #[serde(skip)]
    pub skipped: BTreeMap<PathBuf, String>,
}

/// Serves `/metrics`, `/healthz` and the dashboard. Without this table, no port is opened.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "http")]
pub struct Http {
    /// `127.0.0.1:4546` by default.
    pub listen: Option<Listen>,
    /// A directory from `release publish`, to serve under `/releases/`.
    pub releases: Option<PathBuf>,
}

impl Config {
    pub fn load(path: &Path, central: bool) -> Result<Config> {
        Config::parse(&read(path)?, path, central)
    }

    /// `path` is where the text counts as being, for messages and relative paths.
    pub fn parse(text: &str, path: &Path, central: bool) -> Result<Config> {
        let mut config: Config = deserialize(text, path)?;
        config.origin = Origin { file: path.to_owned(), line: 0 };
        if central {
            config
                .central
                .get_or_insert_with(|| central::Settings { origin: config.origin.clone(), ..Default::default() });
        }
        let texts = include::gather(&mut config)?;
        config.hash = crate::process::sha256_hex((text.to_owned() + &texts).as_bytes())[..12].to_owned();
        config.tls = config.tls.resolved(&config.origin);
        config.check()?;
        Ok(config)
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        places::data_dir(self.data_dir.as_deref(), &self.origin, self.central.is_some())
    }

    pub fn installation(&self) -> Option<Installation> {
        self.update.as_ref().map(|_| places::installation(self.central.is_some()))
    }

    pub fn names_data_dir(&self) -> bool {
        self.data_dir.is_some()
    }

    pub fn host(&self) -> &str {
        self.host.as_deref().unwrap_or(&crate::process::HOST_NAME)
    }

    fn check(&self) -> Result<()> {
        let file = self.origin.file.display();
        ensure!(!self.stores.is_empty(), "{file} has no [[store]]; add one, such as type = \"stdout\"");
        ensure!(
            !self.sources.is_empty() || self.central.is_some() || !self.include.is_empty(),
            "{file} has no [[source]]; add one, or run with --central"
        );
        self.check_source_names(&[])?;
        check_names(self.stores.iter().map(|store| (store.name.as_deref(), &store.origin)))?;
        store::check_overlaps(&self.stores)?;
        store::check_distinct(&self.stores)
    }

    /// Names that tell the sources apart. Positions belong to them, so none depends on its neighbours.
    pub fn source_names(&self) -> Vec<String> {
        let names = self.sources.iter().map(|source| (source.name(source.origin.file != self.origin.file), None));
        crate::settings::distinct_names(names.collect())
    }

    fn check_source_names(&self, more: &[source::Settings]) -> Result<()> {
        let reserved = self.central.iter().map(|central| (Some(central::NAME), &central.origin));
        check_names(
            reserved.chain(self.sources.iter().chain(more).map(|source| (source.name.as_deref(), &source.origin))),
        )
    }
}

fn check_names<'a>(names: impl Iterator<Item = (Option<&'a str>, &'a Origin)>) -> Result<()> {
    let mut taken = std::collections::HashMap::new();
    for (name, origin) in names.filter_map(|(name, origin)| Some((name?, origin))) {
        if let Some(first) = taken.insert(name, origin) {
            bail!("{origin}: the name {name:?} is taken at {first}; choose another");
        }
    }
    Ok(())
}

pub fn read(path: &Path) -> Result<String> {
    use std::io::Read;
    let mut text = String::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_string(&mut text)).map_err(
        |error| {
            let advice = if error.kind() == std::io::ErrorKind::InvalidData { "; save it as UTF-8" } else { "" };
            anyhow::anyhow!("cannot read {}: {error}{advice}", path.display())
        },
    )?;
    ensure!(text.len() as u64 <= MAX_FILE_SIZE, "{} is larger than 16 MiB; is it a configuration?", path.display());
    Ok(text)
}

fn deserialize<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    let document = explain::Document::new(path, text);
    let mut root = DeTable::parse(text).map_err(|error| document.explain(&error))?;
    reshape::reshape(root.get_mut(), &document)?;
    T::deserialize(Deserializer::from(root)).map_err(|error| document.explain(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORE: &str = "[[store]]\ntype = 'null'\n";

    fn error(source: &str) -> String {
        format!("{:#}", Config::parse(&format!("{STORE}[[source]]\n{source}"), Path::new("a.toml"), false).unwrap_err())
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_its_fix() {
        for (source, line, advice) in [
            ("type = 'taildir'\npath = 'x'", 5, "did you mean `paths`?"),
            ("type = 'taildir'\npaths = 'x'\ncatgory = 'y'", 6, "did you mean `category`?"),
            ("type = 'tail'", 4, "did you mean `taildir`?"),
            ("paths = 'x'", 3, "add `type`"),
            ("type = 'taildir'", 3, "add `paths`"),
            ("type = 'stdin'\nmax_event_size = '1 mango'", 5, "such as \"512KiB\""),
            (
                "type = 'stdin'\ninterceptors = [\n{ type = 'wasm', plugin = 'x', timeot = '1s' }]",
                6,
                "did you mean `timeout`?",
            ),
            ("type = 'stdin'\ncategory = '${EDGE_AGENT_UNSET}'", 5, "EDGE_AGENT_UNSET is not set"),
            ("type = stdin", 4, "quoted"),
            ("type = 'stdin'\ninclude = 'x'", 5, "above the first [table]"),
            ("type = \"\\d\"", 4, "single quotes"),
        ] {
            let message = error(source);
            assert!(message.starts_with(&format!("a.toml:{line}:")) && message.contains(advice), "{message}");
        }
    }

    #[test]
    fn a_file_as_people_save_it_reads_the_same() {
        let clean =
            format!("{STORE}[[source]]\ntype = 'taildir'\npaths = 'X'\nstart_at = 'end'\nheaders = {{ Zone = 'A' }}\n");
        let typed = format!(
            "\u{feff}{}",
            clean
                .replace("taildir", "TAILDIR")
                .replace("start_at = 'end'", "Start_At = 'End'")
                .replace('\n', "\r\n")
                .trim_end()
        );
        let [clean, typed] = [clean, typed]
            .map(|text| format!("{:?}", Config::parse(&text, Path::new("a.toml"), false).unwrap().sources));
        assert_eq!(clean, typed);
        assert!(clean.contains("\"Zone\": \"A\""));
    }

    #[test]
    fn variables_are_read_except_in_commands() {
        let text = format!(
            "{STORE}[[source]]\ntype = 'exec'\ncommand = 'echo ${{X}}'\ncategory = '${{CARGO_PKG_NAME}}${{NO_SUCH:-!}}$${{y}}'"
        );
        let source = &Config::parse(&text, Path::new("a.toml"), false).unwrap().sources[0];
        assert_eq!(source.category.as_deref(), Some("edge-agent!${y}"));
        assert!(format!("{:?}", source.kind).contains("echo ${X}"));
    }
}
