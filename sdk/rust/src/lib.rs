//! Write an edge-agent plugin as one function over one event.
//!
//! ```
//! use edge_agent_sdk::{Event, Output, Result};
//!
//! #[derive(serde::Deserialize)]
//! struct Config {
//!     word: String,
//! }
//!
//! fn filter(config: &mut Config, event: Event, out: &mut Output) -> Result {
//!     if !event.text().contains(&config.word) {
//!         out.keep().set_header("checked", "yes");
//!     }
//!     Ok(())
//! }
//!
//! edge_agent_sdk::interceptor!(filter);
//!
//! let mut config = Config { word: "debug".into() };
//! let kept = edge_agent_sdk::testing::run(filter, &mut config, ["debug: a", "error: b"]).unwrap();
//! assert_eq!(kept[0].text(), "error: b");
//! ```
//!
//! The function's first argument is read from the `config` table with serde, once. It lives as
//! long as the plugin does, so fields marked `#[serde(skip)]` hold state.

mod event;
#[doc(hidden)]
pub mod glue;
mod output;
pub mod testing;

pub use event::Event;
pub use output::{Emitted, Output};

/// An error fails that one event, which by default becomes a dead letter.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The configuration of a plugin that has none.
pub type NoConfig = serde::de::IgnoredAny;

/// Writes a line to the agent's log.
pub fn log(message: &str) {
    match cfg!(target_family = "wasm") {
        true => glue::host::log(glue::host::Level::Info, message),
        false => eprintln!("{message}"),
    }
}

/// Adds to a counter that the agent publishes with its own metrics.
pub fn count(name: &'static str, amount: u64) {
    glue::COUNTS.with_borrow_mut(|counts| *counts.entry(name).or_default() += amount);
}

/// Makes the plugin an interceptor: `fn(&mut Config, Event, &mut Output) -> Result`.
#[macro_export]
macro_rules! interceptor {
    ($function:path) => {
        const _: () = {
            struct Plugin;
            impl $crate::glue::interceptor::Guest for Plugin {
                fn configure(config: String) -> ::std::result::Result<(), String> {
                    $crate::glue::configure(|state, event, out| $function(state, event, out), &config)
                }
                fn process(batch: $crate::glue::Batch) -> Option<$crate::glue::types::Output> {
                    $crate::glue::with_state(|state| $crate::glue::process($function, state, &batch))
                }
            }
            // Nothing exports it in a native build, where it would count as dead code.
            _ = (Plugin, <Plugin as $crate::glue::interceptor::Guest>::process);
            #[cfg(target_family = "wasm")]
    $crate::glue::interceptor::export_interceptor!(Plugin with_types_in $crate::glue::interceptor);
        };
    };
}

/// Makes the plugin a bucketer: `fn(&mut Config, Event, buckets: u32) -> u32`, which returns 1 to
/// `buckets`, or 0 for an event with no key.
#[macro_export]
macro_rules! bucketer {
    ($function:path) => {
        const _: () = {
            struct Plugin;
            impl $crate::glue::bucketer::Guest for Plugin {
                fn configure(config: String) -> ::std::result::Result<(), String> {
                    $crate::glue::configure(|state, event, buckets| $function(state, event, buckets), &config)
                }
                fn assign(batch: $crate::glue::Batch, buckets: u32) -> Vec<u32> {
                    $crate::glue::with_state(|state| $crate::glue::assign($function, state, &batch, buckets))
                }
            }
            // Nothing exports it in a native build, where it would count as dead code.
            _ = (Plugin, <Plugin as $crate::glue::bucketer::Guest>::assign);
            #[cfg(target_family = "wasm")]
    $crate::glue::bucketer::export_bucketer!(Plugin with_types_in $crate::glue::bucketer);
        };
    };
}
