//! A configuration with all that it names loaded and checked, and nothing started.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::config::Config;
use crate::event::{Codec, Shared};
use crate::interceptor::Chain;
use crate::route::Routes;
use crate::source::{self, Processor, central};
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
    pub processor: Processor,
    pub prepared: source::Prepared,
}

impl Blueprint {
    /// It may take long: a new plugin is compiled into `plugin_cache`.
    pub fn prepare(config: Config, plugin_cache: &Path) -> Result<Blueprint> {
        let site = store::Site {
            host: config.host().to_owned(),
            tls: config.tls.clone(),
            max_backoff: Duration::from_secs(5),
        };
        let (mut routes, mut stores) = (Routes::default(), Vec::new());
        for (name, store) in store::distinct_names(&config.stores).into_iter().zip(&config.stores) {
            routes.0.insert(name.clone(), store.categories.to_vec());
            stores.push((name, store.prepare(&site)?, store.codec()));
        }
        let codec = if stores.iter().any(|(.., codec)| *codec == Codec::Zstd) { Codec::Zstd } else { Codec::Plain };
        let (routes, mut sources) = (Arc::new(routes), BTreeMap::new());
        let mut add =
            |name: String, signature: String, prepared: source::Prepared, shared, interceptors, rate_limit| {
                let chain = Chain::new(&name, interceptors, plugin_cache)?;
                let processor = Processor { shared, chain, rate_limit, codec, routes: routes.clone() };
                sources.insert(
                    name,
                    Source { signature: format!("{signature} {:?}", prepared.credentials), processor, prepared },
                );
                anyhow::Ok(())
            };
        for (name, source) in config.source_names().into_iter().zip(&config.sources) {
            add(
                name,
                source.signature(),
                source.prepare(&config.tls)?,
                source.shared(config.host()),
                &source.interceptors,
                source.rate_limit,
            )?;
        }
        if let Some(central) = &config.central {
            add(
                central::NAME.into(),
                central.signature(),
                central.prepare(&config.tls)?,
                Shared::default(),
                &central.interceptors,
                None,
            )?;
        }
        Ok(Blueprint { config, routes, stores, sources })
    }
}
