//! A configuration with all that it names loaded and checked, and nothing started.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::config::Config;
use crate::event::{Codec, Shared};
use crate::interceptor::Chain;
use crate::route::Routes;
use crate::source::taildir::Globs;
use crate::source::{self, Deliverable, Processor, central};
use crate::store;

pub struct Blueprint {
    pub config: Config,
    pub routes: Arc<Routes>,
    pub stores: Vec<(String, store::Prepared, Codec)>,
    pub sources: BTreeMap<String, Source>,
}

pub struct Source {
    /// A running source with the same one is kept, and only given the new processor.
    pub signature: String,
    /// The included file that it is from, if it is.
    pub fragment: Option<PathBuf>,
    pub processor: Processor,
    pub prepared: source::Prepared,
}

impl Blueprint {
    /// It may take long: a new plugin is compiled into `plugin_cache`.
    pub fn prepare(mut config: Config, plugin_cache: &Path) -> Result<Blueprint> {
        let site = store::Site {
            categories: Vec::new(),
            host: config.host().to_owned(),
            tls: config.tls.clone(),
            max_backoff: Duration::from_secs(5),
            plugin_cache: plugin_cache.to_owned(),
            bucket: None,
            copied: false,
        };
        let (mut routes, mut stores) = (Routes::default(), Vec::new());
        for (name, store) in store::distinct_names(&config.stores).into_iter().zip(&config.stores) {
            routes.0.insert(name.clone(), store.categories.to_vec());
            let overlaps = |other: &&store::Settings| {
                other.categories == store.categories
                    || other.categories.iter().any(|name| store.categories.contains(name))
            };
            let copied = config.stores.iter().filter(overlaps).count() > 1;
            let site = store::Site { copied, categories: store.categories.to_vec(), ..site.clone() };
            stores.push((name, store.prepare(&site)?, store.codec()));
        }
        let codec = stores.iter().map(|(.., codec)| *codec).max().unwrap_or(Codec::Plain);
        let (routes, mut sources) = (Arc::new(routes), BTreeMap::new());
        let (table, trees) =
            (routes.clone(), Vec::from_iter(stores.iter().map(|(name, ..)| name.clone()).zip(config.stores.clone())));
        let deliverable: Deliverable = Arc::new(move |category| {
            table.has_route(category)
                && trees.iter().all(|(name, tree)| tree.has_place_for(category) || !table.sends(category, name))
        });
        let source = |name: &str, signature: String, prepared: source::Prepared, shared, interceptors, rate_limit| {
            let chain = |_| Chain::new(name, interceptors, plugin_cache).map(Into::into);
            let processor = Processor {
                shared,
                chains: (0..prepared.copies).map(chain).collect::<Result<_>>()?,
                rate_limit,
                codec,
                deliverable: deliverable.clone(),
            };
            anyhow::Ok(Source {
                signature: format!("{signature} {:?}", prepared.credentials),
                fragment: None,
                processor,
                prepared,
            })
        };
        let mut skipped = BTreeMap::new();
        for (name, settings) in config.source_names().into_iter().zip(&config.sources) {
            let fragment = Some(settings.origin.file.clone()).filter(|file| *file != config.origin.file);
            let ready = settings.prepare(&config.tls).and_then(|prepared| {
                if let Some(globs) = &prepared.globs {
                    settings.origin.blame(check_no_loop(settings, globs, &config, &routes))?;
                }
                source(
                    &name,
                    settings.signature(),
                    prepared,
                    settings.shared(config.host()),
                    &settings.interceptors,
                    settings.rate_limit,
                )
            });
            match (ready, fragment) {
                (Ok(ready), fragment) => drop(sources.insert(name, Source { fragment, ..ready })),
                (Err(error), Some(file)) => drop(skipped.insert(file, format!("{error:#}"))),
                (Err(error), None) => return Err(error),
            }
        }
        sources.retain(|_, source| source.fragment.as_ref().is_none_or(|file| !skipped.contains_key(file)));
        if let Some(central) = &config.central {
            let prepared = central.prepare(&config.tls)?;
            sources.insert(
                central::NAME.into(),
                source(central::NAME, central.signature(), prepared, Shared::default(), &central.interceptors, None)?,
            );
        }
        config.skipped.extend(skipped);
        Ok(Blueprint { config, routes, stores, sources })
    }
}

/// A source that reads what it has stored would store it again, until the disk is full.
fn check_no_loop(source: &source::Settings, globs: &Globs, config: &Config, routes: &Routes) -> Result<()> {
    let category = source.category();
    let stores = store::distinct_names(&config.stores).into_iter().zip(&config.stores);
    let taking = stores.filter(|(name, _)| routes.sends(category.as_bytes(), name));
    match taking.flat_map(|(_, store)| store.sample_paths(category)).find(|path| globs.covers(path)) {
        Some(path) => anyhow::bail!(
            "this source would read its own output, such as {}, for ever; narrow `paths`, or add `exclude`",
            path.display()
        ),
        None => Ok(()),
    }
}
