//! Gives events with the same first word the same bucket.

use edge_agent_sdk::Event;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {}

pub fn assign(_: &mut Config, event: Event, buckets: u32) -> u32 {
    let Some(size) = event.body().iter().position(|byte| *byte == b' ') else { return 0 };
    let hash = event.body()[..size].iter().fold(0, |hash, byte| (hash * 31 + u32::from(*byte)) % 65521);
    hash % buckets + 1
}

edge_agent_sdk::bucketer!(assign);

#[cfg(test)]
mod tests {
    use edge_agent_sdk::testing::bucket;

    #[test]
    fn the_first_word_decides() {
        let lines = ["alice in", "alice out", "bob in", "nobody"];
        assert_eq!(lines.map(|line| bucket(super::assign, &mut super::Config {}, line, 8)), [8, 8, 5, 0]);
    }
}
