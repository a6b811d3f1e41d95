use super::disk::Sabotage::{Delay, Skip};
use super::scenario::play;

/// `SEEDS=FROM..TO` chooses others. A single one is played with its log.
#[test]
fn nothing_is_lost_or_repeated() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..400".into());
    let (from, to) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let seeds = from.parse::<u64>().unwrap()..to.parse().unwrap();
    if seeds.end - seeds.start == 1 {
        crate::observe::start_log();
    }
    let failed =
        seeds.filter(|seed| play(*seed, None).inspect_err(|error| eprintln!("seed {seed}: {error:#}")).is_err());
    assert_eq!(Vec::from_iter(failed.take(10)), [0; 0]);
}

#[test]
fn rare_stories_end_well() {
    play(1997, None).expect("a deleted segment comes back, and its successor does not");
    play(8047, None).expect("a store is reloaded after a failed sync");
}

#[test]
fn a_missing_sync_or_an_early_acknowledgement_is_noticed() {
    let faults = [
        Delay("agent/*.segment"),
        Delay("collector*.segment"),
        Skip("agent/state/spool/*.segment"),
        Skip("collector*.segment"),
        Skip("*/buffers/*.segment"),
        Skip("*/state/spool"),
        Skip("*/state/spool/cursors*"),
        Skip("*/state/routes/plan*"),
        Skip("*/state/routes"),
        Skip("*/buffers/list*"),
        Skip("*/buffers"),
        Skip("*.ledger"),
        Skip("*.ledger.new"),
        Skip("*/state/stores"),
        Skip("*/state"),
        Skip("*/out/?/*"),
        Skip("*/out/?"),
        Skip("*/out"),
    ];
    let unnoticed = faults.iter().filter(|fault| {
        let seed = (0..200).find(|seed| play(*seed, Some(**fault)).is_err() && play(*seed, None).is_ok());
        eprintln!("{fault:?} fails at seed {seed:?}");
        seed.is_none()
    });
    assert_eq!(format!("{:?}", Vec::from_iter(unnoticed)), "[]");
}
