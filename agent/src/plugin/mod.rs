//! WebAssembly plugins: finding them, compiling them once, and calling them safely.

mod cache;
mod exchange;
mod isolation;

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use edge_agent_wasm_host::{Level, Limits, Observer, Plugin};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::observe::metrics::{self, Metric};
use crate::observe::{inert, may_log};
use crate::settings::{Origin, Period, Size, suggestion};
pub use cache::compile_stdin;
pub use edge_agent_wasm_host::World;
pub use exchange::{Filtered, assign, process};
pub use isolation::Runner;

macro_rules! bundled {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../../plugins/dist/", $name, ".wasm")))),*]
    };
}

const BUNDLED: &[(&str, &[u8])] = bundled!("access-log", "json", "json-bucket", "redact", "sample");
const MAX_PLUGIN_SIZE: u64 = 256 << 20;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct Settings {
    /// The name of a bundled plugin, or the path of a `.wasm` file.
    pub plugin: String,
    /// Handed to the plugin, once.
    #[serde(default)]
    #[schemars(with = "serde_json::Map<String, serde_json::Value>", skip_serializing_if = "toml::Table::is_empty")]
    pub config: toml::Table,
    /// The most memory that it may have; 128 MiB by default.
    pub max_memory: Option<Size>,
    /// How long it may take over one batch; 1s by default.
    pub timeout: Option<Period>,
    /// What becomes of an event that it fails on.
    #[serde(default)]
    pub on_error: OnError,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    #[default]
    DeadLetter,
    Drop,
    Pass,
}

impl Settings {
    /// Compiles the plugin if need be, and has it accept its configuration.
    pub fn load(&self, origin: &Origin, cache_dir: &Path, wanted: Option<World>) -> Result<Runner> {
        let load = || {
            let plugin = cache::load(&self.read(origin)?, cache_dir)?;
            match (wanted, plugin.world) {
                (Some(World::Interceptor), World::Bucketer) => {
                    bail!("it is a bucketer; name it under a bucket store's `by`")
                }
                (Some(World::Bucketer), World::Interceptor) => {
                    bail!("it is an interceptor; list it under a source's `interceptors`")
                }
                _ => self.start(plugin),
            }
        };
        load().with_context(|| format!("cannot load the plugin {}", self.plugin))
    }

    fn read(&self, origin: &Origin) -> Result<Cow<'static, [u8]>> {
        if self.plugin.contains(['/', '.']) {
            let path = origin.resolve(&self.plugin);
            let size = path.metadata().with_context(|| format!("cannot read {}", path.display()))?.len();
            ensure!(size <= MAX_PLUGIN_SIZE, "it is larger than 256 MiB");
            return Ok(std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?.into());
        }
        let names = || BUNDLED.iter().map(|(name, _)| *name);
        let found = BUNDLED.iter().find(|(name, _)| name.eq_ignore_ascii_case(&self.plugin));
        found.map(|(_, wasm)| Cow::Borrowed(*wasm)).with_context(|| {
            let listed =
                format!("those are {}, and a file is written as ./NAME.wasm", Vec::from_iter(names()).join(", "));
            format!("no bundled plugin has that name; {}", suggestion(&self.plugin, names()).unwrap_or(listed))
        })
    }

    fn start(&self, plugin: Plugin) -> Result<Runner> {
        let limits = Limits {
            memory: self.max_memory.map_or(128 << 20, |size| size.0 as usize),
            timeout: self.timeout.map_or(Duration::from_secs(1), |period| period.0),
        };
        let observer = Arc::new(Listener { plugin: self.plugin.clone(), counters: Mutex::default() });
        Runner::new(plugin, serde_json::to_string(&self.config)?, limits, observer)
    }
}

struct Listener {
    plugin: String,
    counters: Mutex<HashMap<String, Metric>>,
}

impl Observer for Listener {
    fn log(&self, level: Level, message: &str) {
        if may_log(&self.plugin) {
            match level {
                Level::Info => tracing::info!("plugin {}: {}", self.plugin, inert(message)),
                _ => tracing::warn!("plugin {}: {}", self.plugin, inert(message)),
            }
        }
    }

    /// A plugin chooses the names, so past a few they are counted together.
    fn count(&self, name: &str, amount: u64) {
        const MAX_COUNTERS: usize = 32;
        let mut counters = self.counters.lock();
        let fits = counters.contains_key(name) || (counters.len() < MAX_COUNTERS && name.len() <= 64);
        let name = if fits { name } else { "other" };
        counters.entry(name.to_owned()).or_insert_with(|| metrics::PLUGIN.with(&[&self.plugin, name])).add(amount);
    }
}
