//! All that a plugin can reach.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use wasmtime::component::{HasSelf, Linker, ResourceTable};
use wasmtime::{ResourceLimiter, Result};
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use crate::bindings::edge_agent::plugin::{host, types};
use crate::{Level, Observer};

/// How much of what a plugin prints in one call is kept.
const MAX_PRINTED: usize = 8 << 10;
const MAX_HANDLES: usize = 1_000;
const MAX_TABLE_SIZE: usize = 200_000;

pub struct Sandbox {
    wasi: WasiCtx,
    handles: ResourceTable,
    printed: Printed,
    observer: Arc<dyn Observer>,
    last_error: Option<String>,
    /// Shared by all of the component's memories and tables.
    memory_left: usize,
    pub out_of_memory: bool,
}

pub fn linker() -> Result<Linker<Sandbox>> {
    let mut linker = Linker::new(&crate::ENGINE);
    wasmtime_wasi::p2::add_to_linker_sync(&mut linker)?;
    crate::bindings::Interceptor::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)?;
    // The deadline interrupts only code that runs, so a plugin must have no way to wait.
    linker.allow_shadowing(true);
    let mut clock = linker.instance("wasi:clocks/monotonic-clock@0.2.12")?;
    let started = std::time::Instant::now();
    clock.func_wrap("now", move |_, (): ()| Ok((started.elapsed().as_nanos() as u64,)))?;
    clock.func_wrap("resolution", |_, (): ()| Ok((1u64,)))?;
    for name in ["subscribe-duration", "subscribe-instant"] {
        clock.func_new(name, |_, _, _, _| wasmtime::bail!("plugins cannot sleep"))?;
    }
    Ok(linker)
}

impl Sandbox {
    pub fn new(memory: usize, observer: Arc<dyn Observer>) -> Sandbox {
        let (printed, mut handles) = (Printed::default(), ResourceTable::new());
        handles.set_max_capacity(MAX_HANDLES);
        let mut wasi = WasiCtx::builder();
        wasi.stdout(printed.clone()).stderr(printed.clone()).max_random_size(1 << 20);
        wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        Sandbox {
            wasi: wasi.build(),
            handles,
            printed,
            observer,
            last_error: None,
            memory_left: memory,
            out_of_memory: false,
        }
    }

    /// Logs what the plugin printed, and returns its last words, which explain a crash.
    pub fn flush_output(&mut self) -> Option<String> {
        let printed = std::mem::take(&mut *self.printed.0.lock().expect("no holder panics"));
        let printed = String::from_utf8_lossy(&printed);
        printed.lines().for_each(|line| self.observer.log(Level::Info, line));
        self.last_error.take().or(printed.lines().last().map(str::to_owned))
    }

    fn grow(&mut self, bytes: usize) -> bool {
        let left = self.memory_left.checked_sub(bytes);
        self.out_of_memory |= left.is_none();
        left.inspect(|left| self.memory_left = *left).is_some()
    }
}

impl ResourceLimiter for Sandbox {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        Ok(self.grow(desired - current))
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        Ok(desired <= MAX_TABLE_SIZE && self.grow((desired - current) * size_of::<usize>()))
    }

    fn memories(&self) -> usize {
        16
    }
}

impl WasiView for Sandbox {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.handles }
    }
}

impl types::Host for Sandbox {}

impl host::Host for Sandbox {
    fn log(&mut self, level: Level, mut message: String) {
        message.truncate(message.floor_char_boundary(MAX_PRINTED));
        self.observer.log(level, &message);
        if level == Level::Error {
            self.last_error = Some(message);
        }
    }

    fn count(&mut self, name: String, amount: u64) {
        self.observer.count(&name, amount);
    }
}

/// Standard output and error. It never blocks or fails, and drops what it has no room for.
#[derive(Clone, Default)]
struct Printed(Arc<Mutex<Vec<u8>>>);

impl IsTerminal for Printed {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Printed {
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        // Only the preview that is not linked here asks for it.
        Box::new(tokio::io::sink())
    }

    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Printed {
    async fn ready(&mut self) {}
}

impl OutputStream for Printed {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let mut printed = self.0.lock().expect("no holder panics");
        let room = MAX_PRINTED - printed.len();
        printed.extend_from_slice(&bytes[..bytes.len().min(room)]);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}
