//! The interface's records as the host passes them: borrowed going in, so that a batch is copied
//! once, straight into the plugin's memory.

use wasmtime::component::{ComponentType, Lower};

use crate::Change;
use crate::bindings::edge_agent::plugin::types::{Bodies, Changes};
pub use crate::bindings::edge_agent::plugin::types::{Latin1Output, Output};

#[derive(ComponentType, Lower, Clone, Copy)]
#[component(record)]
pub struct BodiesView<'a> {
    pub data: &'a [u8],
    pub ends: &'a [u32],
}

#[derive(ComponentType, Lower, Clone, Copy)]
#[component(record)]
pub struct ChangesView<'a> {
    pub entries: &'a [Change],
    pub text: &'a [u8],
}

#[derive(ComponentType, Lower, Clone, Copy)]
#[component(record)]
pub struct BatchView<'a> {
    pub bodies: BodiesView<'a>,
    pub category: &'a str,
    pub timestamp: i64,
    pub headers: &'a [(String, String)],
    pub changes: Option<ChangesView<'a>>,
}

impl TryFrom<Latin1Output> for Output {
    type Error = wasmtime::Error;

    fn try_from(given: Latin1Output) -> wasmtime::Result<Output> {
        let bytes = |text: Option<String>| match text.unwrap_or_default() {
            text if text.is_ascii() => Ok(text.into_bytes()),
            text => text
                .chars()
                .map(u8::try_from)
                .collect::<Result<_, _>>()
                .map_err(|_| wasmtime::format_err!("a character is past U+00FF")),
        };
        Ok(Output {
            bodies: Bodies { data: bytes(given.data)?, ends: given.ends.unwrap_or_default() },
            origins: given.origins.unwrap_or_default(),
            changes: Changes { entries: given.entries.unwrap_or_default(), text: bytes(given.text)? },
            failures: given.failures.unwrap_or_default(),
        })
    }
}
