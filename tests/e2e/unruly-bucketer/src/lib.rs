//! Gives each event the bucket that its body names, whether or not there is one.

use edge_agent_sdk::{Event, NoConfig};

fn assign(_: &mut NoConfig, event: Event, _: u32) -> u32 {
    event.text().parse().expect("a number")
}

edge_agent_sdk::bucketer!(assign);
