//! What the macros expand to: the bindings, and the loops over a batch.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

pub use interceptor::edge_agent::plugin::{host, types};
pub use types::Batch;

use crate::event::events;
use crate::{Event, Output, Result};

pub mod interceptor {
    wit_bindgen::generate!({ world: "interceptor", pub_export_macro: true, export_macro_name: "export_interceptor" });
}

pub mod bucketer {
    wit_bindgen::generate!({
        world: "bucketer",
        pub_export_macro: true,
        export_macro_name: "export_bucketer",
        with: {
            "edge-agent:plugin/types@0.1.0": crate::glue::types,
            "edge-agent:plugin/host@0.1.0": crate::glue::host,
        },
    });
}

thread_local! {
    static STATE: RefCell<Box<dyn Any>> = RefCell::new(Box::new(()));
    /// Summed here and handed over once a batch.
    pub(crate) static COUNTS: RefCell<BTreeMap<&'static str, u64>> = RefCell::default();
}

/// The function is there to name the state's type.
pub fn configure<State: DeserializeOwned + 'static, Third, Returned>(
    _: impl Fn(&'static mut State, Event<'static>, Third) -> Returned,
    config: &str,
) -> std::result::Result<(), String> {
    std::panic::set_hook(Box::new(|panic| host::log(host::Level::Error, &panic.to_string())));
    // Lines and columns would be those of the JSON, which the user never saw.
    let plain = |error: serde_json::Error| error.to_string().split(" at line ").take(1).collect::<String>();
    STATE.set(Box::new(serde_json::from_str::<State>(config).map_err(plain)?));
    Ok(())
}

pub fn with_state<State: 'static, T>(work: impl FnOnce(&mut State) -> T) -> T {
    let result = STATE.with_borrow_mut(|state| work(state.downcast_mut().expect("configure comes first")));
    COUNTS.take().into_iter().for_each(|(name, amount)| host::count(name, amount));
    result
}

pub fn process<State>(
    mut function: impl FnMut(&mut State, Event, &mut Output) -> Result,
    state: &mut State,
    batch: &Batch,
) -> Option<types::Output> {
    let mut out = Output::new(&batch.bodies);
    for event in events(batch) {
        let result = function(state, event, &mut out);
        out.next_event(result);
    }
    out.finish()
}

pub fn assign<State>(
    mut function: impl FnMut(&mut State, Event, u32) -> u32,
    state: &mut State,
    batch: &Batch,
    buckets: u32,
) -> Vec<u32> {
    events(batch).map(|event| function(state, event, buckets)).collect()
}
