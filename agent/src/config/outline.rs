//! Just enough of a file to find, or to update, the agent that runs it, even while the rest is
//! wrong or is meant for another release.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use toml::de::{DeTable, Deserializer};

use super::{explain, places, read, reshape};
use crate::settings::Origin;
use crate::update;

pub struct Outline {
    pub origin: Origin,
    pub central: bool,
    pub named_data_dir: Option<PathBuf>,
    pub host: String,
    text: String,
}

impl Outline {
    pub fn read(path: &Path, central: bool) -> Result<Outline> {
        let text = read(path)?;
        let (root, _) = DeTable::parse_recoverable(&text);
        let key = |wanted: &str| {
            let found = root.get_ref().iter().find(|(key, _)| key.get_ref().eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.get_ref())
        };
        let string = |wanted| key(wanted).and_then(|value| value.as_str()).map(reshape::expand).transpose();
        let named = string("data_dir").with_context(|| format!("cannot read data_dir in {}", path.display()))?;
        Ok(Outline {
            origin: Origin { file: path.to_owned(), line: 0 },
            central: central || key("central").is_some(),
            named_data_dir: named.map(PathBuf::from),
            host: string("host").ok().flatten().unwrap_or_else(|| crate::process::HOST_NAME.clone()),
            text: text.clone(),
        })
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        let unit = std::fs::read_to_string(places::own_unit(places::unit(self.central))).unwrap_or_default();
        match unit.contains(&format!("--config {}\n", std::path::absolute(&self.origin.file)?.display())) {
            true => Ok(self.service_data_dir()),
            false => places::data_dir(self.named_data_dir.as_deref(), &self.origin, self.central),
        }
    }

    pub fn service_data_dir(&self) -> PathBuf {
        self.named_data_dir.as_ref().map_or_else(|| places::system_data(self.central), |dir| self.origin.resolve(dir))
    }

    pub fn update(&self) -> Result<update::Settings> {
        #[derive(Deserialize)]
        struct Wanted {
            update: Option<update::Settings>,
        }
        let document = explain::Document::new(&self.origin.file, &self.text);
        let mut root = DeTable::parse(&self.text).map_err(|error| document.explain(&error))?;
        let entries = std::mem::take(root.get_mut()).into_iter();
        *root.get_mut() = entries.filter(|(key, _)| key.get_ref().eq_ignore_ascii_case("update")).collect();
        reshape::reshape(root.get_mut(), &document)?;
        let wanted = Wanted::deserialize(Deserializer::from(root)).map_err(|error| document.explain(&error))?;
        let file = self.origin.file.display();
        wanted.update.with_context(|| format!("{file} has no [update]; add one, with `url` and `public_keys`"))
    }
}
