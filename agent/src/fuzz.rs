//! Seeded mutations of a valid input, for the tests of everything that parses.

/// Calls `parse` with many broken forms of `sample`. `FUZZ=N` makes them N times as many.
pub fn mutations(sample: &[u8], mut parse: impl FnMut(&[u8])) {
    const EDGES: [&[u8]; 8] = [
        b"\0",
        b"\x7f",
        b"\x80",
        b"\xff",
        b"\xff\xff\xff\xff",
        b"\x7f\xff\xff\xff",
        b"99999999999999999999",
        "é".as_bytes(),
    ];
    let scale: u64 = std::env::var("FUZZ").map_or(1, |scale| scale.parse().expect("FUZZ is a number"));
    for seed in 0..2_000 * scale {
        let (mut random, mut input) = (fastrand::Rng::with_seed(seed), sample.to_vec());
        for _ in 0..random.usize(1..=3) {
            let at = random.usize(..=input.len());
            let span = at..input.len().min(at + random.usize(..12));
            let (edge, from) = (EDGES[random.usize(..EDGES.len())], random.usize(..sample.len()));
            let (span, new) = match random.u8(..6) {
                0 => (at..input.len().min(at + 1), vec![random.u8(..)]),
                1 => (at..input.len().min(at + edge.len()), edge.to_vec()),
                2 => (span, Vec::new()),
                3 => (at..at, input[span].repeat(random.usize(1..40))),
                4 => (span, sample[from..sample.len().min(from + random.usize(..30))].to_vec()),
                _ => (at..input.len(), Vec::new()),
            };
            input.splice(span, new);
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parse(&input)));
        assert!(outcome.is_ok(), "seed {seed} gives b\"{}\"", input.escape_ascii());
    }
}
