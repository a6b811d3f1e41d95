//! Runs WebAssembly components that implement `wit/plugin.wit`, each within a memory cap and a
//! deadline, and with no files, network or environment.

mod sandbox;
mod ticker;
mod views;

use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use rustix::mm::{Advice, madvise};
use wasmtime::component::{Component, InstancePre, TypedFunc};
use wasmtime::{Config, Engine, Store, Trap};

pub use bindings::edge_agent::plugin::host::Level;
pub use bindings::edge_agent::plugin::types::{Change, ChangeKind, Failure};
use sandbox::Sandbox;
use views::Latin1Output;
pub use views::{BatchView, BodiesView, ChangesView, Output};

mod bindings {
    wasmtime::component::bindgen!({ path: "../../wit", world: "interceptor" });
}

const PACKAGE: &str = "edge-agent:plugin/";
const VERSION: &str = "0.1";

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let mut config = Config::new();
    config.epoch_interruption(true).wasm_backtrace_max_frames(None);
    Engine::new(&config).expect("the engine's settings are valid")
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum World {
    Interceptor,
    Bucketer,
}

/// Where a plugin's messages and counts go.
pub trait Observer: Send + Sync {
    fn log(&self, level: Level, message: &str);
    fn count(&self, name: &str, amount: u64);
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: usize,
    /// For each call.
    pub timeout: Duration,
}

/// Turns a component into machine code. It takes much memory, so it is for a short-lived process.
pub fn compile(wasm: &[u8]) -> Result<Vec<u8>> {
    ensure!(wasm.starts_with(b"\0asm"), "it is not WebAssembly; build it with `edge-agent plugin build`");
    ensure!(
        wasm.get(6) == Some(&1),
        "it is a core module and not a component; build it with `edge-agent plugin build`, or wrap it with `wasm-tools component new`"
    );
    Ok(ENGINE.precompile_component(wasm)?)
}

/// Feeds `hasher` all that compiled code depends on besides the component.
pub fn hash_target(hasher: &mut impl Hasher) {
    ENGINE.precompile_compatibility_hash().hash(hasher);
}

/// A compiled plugin, from which instances are made.
#[derive(Clone)]
pub struct Plugin {
    pre: InstancePre<Sandbox>,
    pub world: World,
}

impl Plugin {
    /// # Safety
    /// The file must hold what [`compile`] returned, and must not change while it is mapped.
    pub unsafe fn load(path: &Path) -> Result<Plugin> {
        // SAFETY: the caller vouches for the file.
        let component = unsafe { Component::deserialize_file(&ENGINE, path) }?;
        let shape = component.component_type();
        for (name, _) in shape.imports(&ENGINE) {
            if let Some((_, version)) = name.strip_prefix(PACKAGE).and_then(|rest| rest.split_once('@'))
                && version.rsplit_once('.').is_none_or(|(release, _)| release != VERSION)
            {
                bail!(
                    "it was built for version {version} of the plugin interface and this agent has {VERSION}; update the agent, or build it with this agent's SDK"
                );
            }
        }
        let exports = |name| component.get_export_index(None, name).is_some();
        let world = match (exports("configure"), exports("process"), exports("assign")) {
            (true, true, _) => World::Interceptor,
            (true, _, true) => World::Bucketer,
            _ => bail!(
                "it implements neither the `interceptor` nor the `bucketer` world; start from `edge-agent plugin new`"
            ),
        };
        let pre = sandbox::linker()?.instantiate_pre(&component);
        Ok(Plugin {
            pre: pre.map_err(|error| anyhow!("it needs more than WASI and the plugin interface: {error:#}"))?,
            world,
        })
    }

    pub fn instantiate(&self, config: &str, limits: Limits, observer: Arc<dyn Observer>) -> Result<Instance> {
        /// Interpreters take a while to come up, however quick they are per batch.
        const START_UP: Duration = Duration::from_secs(5);
        let mut store = Store::new(&ENGINE, Sandbox::new(limits.memory, observer));
        store.limiter(|sandbox| sandbox);
        let patient = Limits { timeout: limits.timeout.max(START_UP), ..limits };
        let (entry, latin1, accepted) = guarded(&mut store, patient, |store| {
            let instance = self.pre.instantiate(&mut *store)?;
            let entry = match self.world {
                World::Interceptor => instance.get_func(&mut *store, "process"),
                World::Bucketer => instance.get_func(&mut *store, "assign"),
            };
            let entry = entry.ok_or_else(|| wasmtime::format_err!("its export is not a function"))?;
            let latin1 = entry.typed::<(BatchView,), (Option<Latin1Output>,)>(&*store).is_ok();
            match self.world {
                World::Interceptor if latin1 => {}
                World::Interceptor => drop(entry.typed::<(BatchView,), (Option<Output>,)>(&*store)?),
                World::Bucketer => drop(entry.typed::<(BatchView, u32), (Vec<u32>,)>(&*store)?),
            }
            let configure: TypedFunc<(&str,), (Result<(), String>,)> =
                instance.get_typed_func(&mut *store, "configure")?;
            Ok((entry, latin1, configure.call(store, (config,))?.0))
        })?;
        accepted.map_err(|reason| anyhow!("it refuses its config: {reason}"))?;
        self.release_start_up_pages();
        Ok(Instance { store, entry, latin1, limits })
    }

    /// Loading and starting touch most of an interpreter's image, and its batches need little of it.
    fn release_start_up_pages(&self) {
        let image = self.pre.component().image_range();
        let size = image.end.addr() - image.start.addr();
        // SAFETY: the image is a mapped file that is never written, so its pages come back the same.
        let _ = unsafe { madvise(image.start.cast_mut().cast(), size, Advice::LinuxDontNeed) };
    }
}

/// One running copy of a plugin. After any error it must be dropped.
pub struct Instance {
    store: Store<Sandbox>,
    entry: wasmtime::component::Func,
    /// It implements `latin1-interceptor`.
    latin1: bool,
    limits: Limits,
}

impl Instance {
    /// `None` means that the batch passes unchanged.
    pub fn process(&mut self, batch: BatchView) -> Result<Option<Output>> {
        let Instance { entry, latin1, .. } = *self;
        guarded(&mut self.store, self.limits, |store| {
            if latin1 {
                let (output,): (Option<Latin1Output>,) = entry.typed(&*store)?.call(store, (batch,))?;
                return output.map(Output::try_from).transpose();
            }
            Ok(entry.typed::<_, (Option<Output>,)>(&*store)?.call(store, (batch,))?.0)
        })
    }

    pub fn assign(&mut self, batch: BatchView, buckets: u32) -> Result<Vec<u32>> {
        let entry = self.entry;
        guarded(&mut self.store, self.limits, |store| {
            Ok(entry.typed::<_, (Vec<u32>,)>(&*store)?.call(store, (batch, buckets))?.0)
        })
    }
}

/// Why a call did not return.
#[derive(Debug)]
pub struct Fault {
    pub timed_out: bool,
    reason: String,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Fault {}

/// Runs guest code under the deadline, and says in plain words why it failed.
fn guarded<T>(
    store: &mut Store<Sandbox>,
    limits: Limits,
    call: impl FnOnce(&mut Store<Sandbox>) -> wasmtime::Result<T>,
) -> Result<T> {
    /// The most that one call may hand to the agent.
    const MAX_OUTPUT: usize = 64 << 20;
    store.set_epoch_deadline(ticker::ticks(limits.timeout));
    store.set_hostcall_fuel(MAX_OUTPUT);
    // WASI's streams block on the runtime, which panics on a thread that is driving tasks.
    let result = tokio::task::block_in_place(|| ticker::while_ticking(|| call(store)));
    let printed = store.data_mut().flush_output();
    result.map_err(|error| {
        let timed_out = error.downcast_ref() == Some(&Trap::Interrupt);
        let mut reason = match error.downcast_ref::<Trap>() {
            _ if timed_out => format!("it ran for longer than its `timeout` of {:?}", limits.timeout),
            _ if store.data().out_of_memory => {
                format!("it needs more than its `max_memory` of {} MiB", limits.memory >> 20)
            }
            Some(trap) => format!("it crashed ({trap})"),
            None => format!("it broke the plugin interface ({error:#})"),
        };
        reason.extend(printed.map(|last_line| format!(": {last_line}")));
        Fault { timed_out, reason }.into()
    })
}
