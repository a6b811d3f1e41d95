//! A log agent and collector. `docs/architecture.md` is the map.

pub mod cli;
mod config;
mod control;
mod dead_letters;
mod delivery;
mod disk;
mod event;
#[cfg(test)]
mod fuzz;
mod interceptor;
mod migrate;
mod observe;
mod pipeline;
mod plugin;
mod process;
mod route;
mod settings;
#[cfg(test)]
mod simulation;
mod source;
mod spool;
mod store;
mod succession;
mod task;
mod template;
mod update;
mod updater;
mod wildcard;
mod wire;
