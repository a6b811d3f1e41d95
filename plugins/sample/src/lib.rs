//! Keeps one event in so many.

use std::num::NonZeroU64;

use edge_agent_sdk::{Event, Output, Result};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    #[serde(alias = "rate")]
    one_in: NonZeroU64,
    /// Events with the same value of this header are kept or dropped together, on every host.
    by_header: Option<String>,
    #[serde(skip)]
    seen: u64,
}

fn sample(config: &mut Config, event: Event, out: &mut Output) -> Result {
    let ticket = match config.by_header.as_ref().and_then(|name| event.header(name)) {
        Some(value) => xxhash_rust::xxh3::xxh3_64(value.as_bytes()),
        None => (config.seen, config.seen += 1).0,
    };
    if ticket % config.one_in == 0 {
        out.keep();
    }
    Ok(())
}

edge_agent_sdk::interceptor!(sample);

#[cfg(test)]
mod tests {
    use edge_agent_sdk::testing::{Record, config, run};

    #[test]
    fn every_third_is_kept() {
        let kept = run(super::sample, &mut config(r#"{"one_in": 3}"#).unwrap(), ["0", "1", "2", "3", "4"]).unwrap();
        assert_eq!(kept, ["0".into(), "3".into()]);
    }

    #[test]
    fn a_trace_is_kept_or_dropped_whole() {
        let events = (0..2000)
            .map(|number| Record { headers: [("trace".into(), (number / 2).to_string())].into(), ..Record::default() });
        let kept = run(super::sample, &mut config(r#"{"one_in": 10, "by_header": "trace"}"#).unwrap(), events).unwrap();
        assert!((140..260).contains(&kept.len()) && kept.chunks(2).all(|pair| pair[0] == pair[1]));
    }
}
