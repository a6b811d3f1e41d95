//! Does what an event's body says, and upper-cases the others. It goes below the SDK, which would
//! not let it return anything malformed.

use std::hint::black_box;

use edge_agent_sdk::glue::types::{Bodies, Change, ChangeKind, Changes, Failure, Output};
use edge_agent_sdk::glue::{Batch, host};

pub struct Unruly;

fn bodies(batch: &Batch) -> impl Iterator<Item = &[u8]> {
    batch.bodies.data.split(|byte| *byte == b'\n').take(batch.bodies.ends.len())
}

fn depth(level: u64) -> u64 {
    if black_box(level) == u64::MAX { 0 } else { black_box(depth(level + 1)) + 1 }
}

impl edge_agent_sdk::glue::interceptor::Guest for Unruly {
    fn configure(_: String) -> Result<(), String> {
        Ok(())
    }

    fn process(batch: Batch) -> Option<Output> {
        let mut output = Output {
            bodies: Bodies { data: batch.bodies.data.to_ascii_uppercase(), ends: batch.bodies.ends.clone() },
            origins: (0..batch.bodies.ends.len() as u32).collect(),
            changes: Changes { entries: Vec::new(), text: Vec::new() },
            failures: Vec::new(),
        };
        for body in bodies(&batch) {
            match body {
                b"trap" => panic!(),
                b"loop" => while black_box(true) {},
                b"grow" => loop {
                    black_box(vec![1u8; 1 << 20]).leak();
                },
                b"leak" => _ = black_box(vec![1u8; 1 << 20]).leak(),
                b"recurse" => _ = black_box(depth(0)),
                b"offsets" => output.bodies.ends[0] = u32::MAX,
                b"origins" => output.origins[0] = u32::MAX,
                b"changes" => output.changes.entries.push(Change {
                    event: 0,
                    kind: ChangeKind::Header,
                    name_size: 9,
                    value_size: 9,
                }),
                b"failures" => output.failures.push(Failure { event: u32::MAX, reason: String::new() }),
                b"huge" => output.bodies = Bodies { data: vec![b'\n'; 70 << 20], ends: vec![(70 << 20) - 1] },
                b"chatter" => (0..10_000).for_each(|number| {
                    host::log(host::Level::Warning, "\x1b[2Jchatter");
                    host::count(&format!("counter {number}"), 1);
                }),
                _ => {}
            }
        }
        Some(output)
    }
}

#[cfg(target_family = "wasm")]
edge_agent_sdk::glue::interceptor::export_interceptor!(Unruly with_types_in edge_agent_sdk::glue::interceptor);
