//! The interface's records as the host passes them: borrowed going in, so that a batch is copied
//! once, straight into the plugin's memory.

use wasmtime::component::{ComponentType, Lower};

use crate::Change;
pub use crate::bindings::edge_agent::plugin::types::Output;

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
    pub changes: ChangesView<'a>,
}
