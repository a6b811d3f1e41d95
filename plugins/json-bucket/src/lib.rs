//! Buckets JSON lines by a field. When a bucket is added, only its share of the keys moves.

use edge_agent_sdk::Event;
use json_scan::Object;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    field: String,
}

fn assign(config: &mut Config, event: Event, buckets: u32) -> u32 {
    let text = str::from_utf8(event.body()).map_or_else(|_| event.text(), Into::into);
    let key = Object::parse(&text).and_then(|object| object.get(&config.field));
    key.map_or(0, |key| jump(xxhash_rust::xxh3::xxh3_64(key.as_bytes()), buckets) + 1)
}

/// Lamping and Veach's jump consistent hash.
fn jump(mut state: u64, buckets: u32) -> u32 {
    let mut bucket = 0;
    loop {
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let next = (f64::from(bucket + 1) * (1u64 << 31) as f64 / ((state >> 33) + 1) as f64) as u32;
        if next >= buckets {
            return bucket;
        }
        bucket = next;
    }
}

edge_agent_sdk::bucketer!(assign);

#[test]
fn a_new_bucket_takes_its_share_and_nothing_else_moves() {
    let bucket = |line: &str, buckets| {
        edge_agent_sdk::testing::bucket(assign, &mut Config { field: "u.id".into() }, line, buckets)
    };
    let lines = (0..10_000).map(|id| format!(r#"{{"u":{{"id":{id}}}}}"#));
    let moved = Vec::from_iter(
        lines.map(|line| (bucket(&line, 9), bucket(&line, 10))).filter(|(before, after)| before != after),
    );
    assert!((900..1100).contains(&moved.len()) && moved.iter().all(|(before, after)| *before > 0 && *after == 10));
    assert_eq!((bucket("{}", 9), bucket("text", 9)), (0, 0));
}
