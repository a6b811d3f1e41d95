use std::fs;

use futures_util::FutureExt;

use super::*;
use crate::event::Codec;
use crate::event::tests::{batch, texts};

fn open(dir: &Path, max_size: u64, when_full: WhenFull) -> Spool {
    Spool::open("spool", dir, Limits { max_size, when_full }).unwrap()
}

fn roomy(dir: &Path) -> Spool {
    open(dir, 1 << 30, WhenFull::Pause)
}

/// Commits the numbered event together with a cursor that counts it.
async fn put(spool: &Spool, number: u64) {
    let frames = Frame::pack(vec![batch("c", &[&format!("{number:0100}")])], Codec::Plain);
    let cursors = vec![Cursor::set("count", &(number + 1))];
    spool.append(Entry { frames, cursors, urgent: true }).await.unwrap();
}

async fn numbers(spool: &Spool) -> Vec<u64> {
    let (mut reader, mut numbers) = (spool.reader(Position::default()), Vec::new());
    while reader.position() < spool.head() {
        if let Some(stored) = reader.next().await {
            numbers.push(texts(&stored.frame.unpack().unwrap())[0].parse().unwrap());
        }
    }
    numbers
}

/// What a kill would leave: the files as they are, with no closing snapshot.
fn crash(spool: Spool, dir: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in dir.read_dir().unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file()) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    spool.close();
    copy
}

fn segments(dir: &Path) -> Vec<PathBuf> {
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut segments: Vec<_> = paths.filter(|path| segment::first_seq(path).is_some()).collect();
    segments.sort();
    segments
}

#[tokio::test]
async fn cursors_and_frames_agree_after_any_run_of_torn_commits() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut dir = tempfile::tempdir().unwrap();
    for round in 0..60 {
        let spool = roomy(dir.path());
        let count: u64 = spool.cursor(b"count").unwrap_or(0);
        assert_eq!(numbers(&spool).await, Vec::from_iter(0..count), "round {round}");
        if random.bool() {
            spool.append(Entry { cursors: vec![Cursor::set("other", &round)], ..Entry::default() }).await.unwrap();
        }
        let added = random.u64(0..3);
        for number in count..count + added {
            put(&spool, number).await;
        }
        dir = crash(spool, dir.path());
        if added > 0 && random.bool() {
            let last = segments(dir.path()).pop().unwrap();
            let mut bytes = fs::read(&last).unwrap();
            let at = bytes.len() - random.usize(1..170);
            if random.bool() {
                bytes.truncate(at)
            } else {
                bytes[at] ^= 1
            }
            fs::write(last, bytes).unwrap();
        }
    }
    assert!(roomy(dir.path()).head().seq > 10);
}

#[tokio::test]
async fn damage_anywhere_costs_only_the_commit_it_hits() {
    let dir = tempfile::tempdir().unwrap();
    let spool = roomy(dir.path());
    for number in 0..5 {
        put(&spool, number).await;
    }
    let original = crash(spool, dir.path());
    let bytes = fs::read(&segments(original.path())[0]).unwrap();
    for at in (0..bytes.len() * 3 / 5).step_by(13) {
        let dir = tempfile::tempdir().unwrap();
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x40;
        fs::write(segment::path(dir.path(), 0), damaged).unwrap();
        let spool = roomy(dir.path());
        assert_eq!(numbers(&spool).await.len(), 4, "byte {at}");
        assert_eq!(spool.cursor(b"count"), Some(5u64));
        assert_eq!(segments(&dir.path().join("damaged")).len(), 1);
        spool.close();
    }
}

#[tokio::test]
async fn a_missing_segment_is_stepped_over() {
    let dir = tempfile::tempdir().unwrap();
    let spool = open(dir.path(), 2400, WhenFull::Pause);
    for number in 0..6 {
        put(&spool, number).await;
    }
    spool.close();
    fs::remove_file(&segments(dir.path())[1]).unwrap();
    assert_eq!(numbers(&roomy(dir.path())).await, [0, 1, 4, 5]);
}

#[tokio::test]
async fn a_full_spool_pauses_until_its_slowest_reader_releases() {
    let dir = tempfile::tempdir().unwrap();
    let spool = open(dir.path(), 2000, WhenFull::Pause);
    let (fast, slow) = (spool.reader(Position::default()), spool.reader(Position::default()));
    for number in 0..20 {
        put(&spool, number).await;
    }
    fast.hold().release(spool.head());
    spool.flush().await.unwrap();
    assert!(spool.room().now_or_never().is_none());
    slow.hold().release(spool.head());
    spool.room().await;
    spool.close();
    assert!(segments(dir.path()).is_empty());
    let reopened = roomy(dir.path());
    assert_eq!((reopened.cursor(b"count"), reopened.head().seq), (Some(20u64), 20));
}

#[tokio::test]
async fn drop_oldest_keeps_the_newest_and_counts_the_rest() {
    let dir = tempfile::tempdir().unwrap();
    let spool = open(dir.path(), 2000, WhenFull::DropOldest);
    let _stuck = spool.reader(Position::default());
    for number in 0..50 {
        put(&spool, number).await;
    }
    spool.close();
    let kept = numbers(&roomy(dir.path())).await;
    assert_eq!(kept, Vec::from_iter(kept[0]..50));
    assert_eq!(crate::observe::metrics::LOST.with(&["spool_full"]).get(), kept[0]);
    assert!(kept[0] > 30);
}
