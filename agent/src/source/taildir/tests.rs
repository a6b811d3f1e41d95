//! Drives a tailer over real files, step by step, with no waiting.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::tailer::{Harvest, Tailer};
use super::*;
use crate::event::tests::texts;
use crate::observe::metrics;
use crate::settings::Origin;

struct Rig {
    dir: tempfile::TempDir,
    settings: Settings,
    tailer: Option<Tailer>,
    cursors: BTreeMap<Bytes, Bytes>,
    started: bool,
    lines: Vec<String>,
    now: Instant,
    written: usize,
}

impl Rig {
    fn new(settings: &str) -> Rig {
        let (dir, settings) = (tempfile::tempdir().unwrap(), toml::from_str(settings).unwrap());
        Rig {
            dir,
            settings,
            tailer: None,
            cursors: BTreeMap::new(),
            started: false,
            lines: Vec::new(),
            now: Instant::now(),
            written: 0,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn append(&self, name: &str, text: impl AsRef<[u8]>) {
        File::options().append(true).create(true).open(self.path(name)).unwrap().write_all(text.as_ref()).unwrap();
    }

    /// Appends the next numbered lines.
    fn write(&mut self, name: &str, count: usize) {
        self.append(
            name,
            String::from_iter((self.written..self.written + count).map(|number| format!("{}\n", line(number)))),
        );
        self.written += count;
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn copytruncate(&self, from: &str, to: &str) {
        fs::copy(self.path(from), self.path(to)).unwrap();
        File::create(self.path(from)).unwrap();
    }

    fn gzip(&self, name: &str) {
        assert!(std::process::Command::new("gzip").arg(self.path(name)).status().unwrap().success());
    }

    /// Moves `app.log.N` and its archive to `N + 1`.
    fn shift(&self) {
        for (number, suffix) in (1..100).rev().flat_map(|number| [(number, ""), (number, ".gz")]) {
            let _ = fs::rename(
                self.path(&format!("app.log.{number}{suffix}")),
                self.path(&format!("app.log.{}{suffix}", number + 1)),
            );
        }
    }

    fn crash(&mut self) {
        self.tailer = None;
        let ids = self.cursors.keys().filter_map(|key| u64::from_str_radix(str::from_utf8(&key[5..]).ok()?, 16).ok());
        ids.for_each(trail::abandon);
    }

    fn step(&mut self, budget: usize, work: impl FnOnce(&mut Tailer, &mut Harvest, Instant)) {
        let tailer = self.tailer.get_or_insert_with(|| {
            let origin = Origin { file: self.dir.path().join("x.toml"), line: 0 };
            let rules = self
                .settings
                .rules(&Site {
                    has_category: false,
                    tls: &Default::default(),
                    origin: &origin,
                    max_event_size: 1 << 20,
                })
                .unwrap();
            let mut tailer = Tailer::new(self.dir.path().to_str().unwrap(), rules, !self.started);
            tailer.restore(
                self.cursors.iter().map(|(key, value)| (key.clone(), postcard::from_bytes(value).unwrap())).collect(),
                &Default::default(),
                self.now,
            );
            tailer
        });
        let mut harvest = Harvest { budget, ..Harvest::default() };
        work(tailer, &mut harvest, self.now);
        (tailer.first_start, self.started) = (false, true);
        self.lines.extend(texts(&harvest.batches));
        harvest.cursors.into_iter().for_each(|cursor| cursor.apply(&mut self.cursors));
    }

    fn scan(&mut self) {
        self.step(0, |tailer, harvest, now| drop(tailer.scan(harvest, now)));
    }

    /// As after a notification about the live file, with no scan.
    fn read(&mut self, budget: usize) {
        let live = self.path("app.log");
        self.step(budget, |tailer, harvest, now| {
            tailer.wake(&live);
            tailer.ring_alarms(now);
            tailer.read(harvest, now);
        });
    }

    fn drain(&mut self) {
        self.scan();
        self.read(4096);
        while let Some(tailer) = self.tailer.as_ref().filter(|tailer| tailer.has_work() || tailer.needs_scan) {
            if tailer.needs_scan { self.scan() } else { self.read(4096) }
        }
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.drain();
    }

    fn gaps(&self) -> u64 {
        metrics::GAPS.with(&[self.dir.path().to_str().unwrap()]).get()
    }

    #[track_caller]
    fn assert_all_once(&mut self) {
        self.drain();
        assert_eq!(self.lines, Vec::from_iter((0..self.written).map(line)));
        assert_eq!(self.gaps(), 0);
    }
}

fn line(number: usize) -> String {
    format!("{number} {}", "x".repeat(number * 7 % 50))
}

/// Runs a scenario with the live name alone, and with its rotations covered too.
fn with_either_glob(scenario: impl Fn(&mut Rig)) {
    for glob in ["app.log", "app.log*"] {
        let mut rig = Rig::new(&format!("paths = '{glob}'"));
        rig.write("app.log", 100);
        rig.drain();
        scenario(&mut rig);
        rig.assert_all_once();
    }
}

#[test]
fn a_renamed_file_is_followed_and_its_late_lines_are_read() {
    with_either_glob(|rig| {
        rig.rename("app.log", "app.log.1");
        rig.append("app.log", "");
        rig.wait(60);
        rig.write("app.log.1", 5);
        rig.write("app.log", 5);
    });
}

#[test]
fn copytruncate_is_seen_even_when_the_file_has_grown_past_the_offset() {
    with_either_glob(|rig| {
        rig.write("app.log", 10);
        rig.copytruncate("app.log", "app.log.1");
        rig.write("app.log", 500);
        rig.read(4096);
    });
}

#[test]
fn a_copy_is_not_read_while_the_truncation_is_still_to_come() {
    with_either_glob(|rig| {
        fs::copy(rig.path("app.log"), rig.path("app.log.1")).unwrap();
        // These reach the original alone, and are read before they are cut off.
        rig.write("app.log", 3);
        rig.drain();
        File::create(rig.path("app.log")).unwrap();
        rig.write("app.log", 3);
    });
}

#[test]
fn only_the_unread_lines_come_from_an_archive() {
    for stopped in [false, true] {
        with_either_glob(|rig| {
            if stopped {
                rig.crash();
            }
            rig.write("app.log", 2);
            rig.gzip("app.log");
            rig.write("app.log", 2);
            rig.drain();
            rig.wait(60);
        });
    }
}

#[test]
fn generations_that_came_and_went_while_stopped_are_read_in_order() {
    with_either_glob(|rig| {
        rig.crash();
        for _ in 0..12 {
            rig.write("app.log", 20);
            rig.shift();
            rig.rename("app.log", "app.log.1");
            rig.gzip("app.log.1");
        }
        rig.write("app.log", 1);
    });
}

#[test]
fn a_backlog_survives_its_file_being_deleted() {
    with_either_glob(|rig| {
        rig.write("app.log", 5000);
        fs::remove_file(rig.path("app.log")).unwrap();
        rig.write("app.log", 1);
        rig.scan();
        rig.wait(3600);
    });
}

#[test]
fn a_file_that_moves_to_another_inode_resumes() {
    for stopped in [false, true] {
        with_either_glob(|rig| {
            if stopped {
                rig.crash();
            }
            fs::copy(rig.path("app.log"), rig.path("new")).unwrap();
            rig.rename("new", "app.log");
            rig.write("app.log", 1);
        });
    }
}

#[test]
fn an_inode_with_other_content_is_another_file() {
    let mut rig = Rig::new("paths = '*.log'");
    let banner = format!("{}\n", "=".repeat(2000));
    rig.append("a.log", format!("{banner}first\n"));
    rig.drain();
    rig.crash();
    fs::write(rig.path("a.log"), format!("{banner}other\nmore\n")).unwrap();
    rig.rename("a.log", "b.log");
    rig.drain();
    assert_eq!(rig.lines[2..], [banner.trim(), "other", "more"]);
}

#[test]
fn live_files_with_equal_contents_are_all_read_and_so_is_a_tiny_one_written_again() {
    let mut rig = Rig::new("paths = '*'");
    ["messages", "syslog"].iter().for_each(|name| rig.append(name, "same\n".repeat(300)));
    rig.append("job", "ok\n");
    rig.drain();
    assert_eq!(rig.lines.len(), 601);
    std::thread::sleep(Duration::from_millis(10));
    fs::remove_file(rig.path("job")).unwrap();
    rig.append("job", "ok\n");
    rig.drain();
    assert_eq!(rig.lines.len(), 602);
}

#[test]
fn a_link_is_followed_through_rotation_of_its_target_and_to_a_new_target() {
    let mut rig = Rig::new("paths = 'pods/*.log'");
    ["pods", "real"].iter().for_each(|dir| fs::create_dir(rig.path(dir)).unwrap());
    std::os::unix::fs::symlink("../real/a", rig.path("pods/0.log")).unwrap();
    rig.write("real/a", 5);
    rig.drain();
    rig.crash();
    rig.write("real/a", 5);
    rig.rename("real/a", "real/a.1");
    rig.write("real/a", 5);
    rig.drain();
    rig.write("real/a", 5);
    rig.write("real/b", 5);
    std::os::unix::fs::symlink("../real/b", rig.path("pods/new")).unwrap();
    rig.rename("pods/new", "pods/0.log");
    rig.assert_all_once();
}

#[test]
fn neighbours_and_old_rotations_are_left_alone() {
    let mut rig = Rig::new("paths = 'app.log'");
    rig.append("app.log.1", "history\n");
    std::thread::sleep(Duration::from_millis(10));
    rig.write("app.log", 5);
    rig.drain();
    ["app-2.log", "app.log.lock", "other.log.1"].iter().for_each(|name| rig.append(name, "not ours\n"));
    rig.shift();
    rig.rename("app.log", "app.log.1");
    rig.write("app.log", 5);
    rig.assert_all_once();
}

#[test]
fn lines_that_vanish_unread_are_counted() {
    let mut rig = Rig::new("paths = 'app.log'\nmax_pinned = 1000");
    rig.write("app.log", 5000);
    rig.scan();
    fs::remove_file(rig.path("app.log")).unwrap();
    rig.scan();
    rig.drain();
    assert_eq!((rig.lines.len(), rig.gaps()), (0, 1));
}

#[test]
fn a_directory_that_is_not_mounted_yet_keeps_its_positions() {
    with_either_glob(|rig| {
        rig.crash();
        fs::create_dir(rig.path("away")).unwrap();
        rig.rename("app.log", "away/app.log");
        rig.wait(600);
        rig.rename("away/app.log", "app.log");
        rig.write("app.log", 1);
    });
}

#[test]
fn after_a_power_cut_reading_resumes_where_the_file_still_agrees() {
    let mut rig = Rig::new("paths = 'app.log'");
    rig.write("app.log", 100);
    rig.drain();
    let synced = rig.path("app.log").metadata().unwrap().len();
    rig.write("app.log", 10);
    rig.drain();
    rig.crash();
    File::options().write(true).open(rig.path("app.log")).unwrap().set_len(synced).unwrap();
    rig.write("app.log", 20);
    rig.assert_all_once();
}

#[test]
fn holes_are_skipped() {
    let mut rig = Rig::new("paths = '*'");
    File::create(rig.path("lastlog")).unwrap().set_len(1 << 40).unwrap();
    let writer = File::create(rig.path("app.log")).unwrap();
    for (offset, text) in [(0, "a\n"), (100, "b\n"), (5 << 30, "c\n")] {
        writer.set_len(0).unwrap();
        writer.write_all_at(text.as_bytes(), offset).unwrap();
        rig.drain();
    }
    assert_eq!(rig.lines, ["a", "b", "c"]);
}

#[test]
fn half_a_line_waits_through_a_restart_and_goes_out_after_two_minutes() {
    let mut rig = Rig::new("paths = 'app.log'");
    rig.append("app.log", "{\"a\":");
    rig.wait(100);
    rig.crash();
    rig.append("app.log", "1}\nlast");
    rig.drain();
    rig.wait(100);
    assert_eq!(rig.lines, ["{\"a\":1}"]);
    rig.wait(21);
    assert_eq!(rig.lines[1..], ["last"]);
}

#[test]
fn a_rotated_files_last_line_goes_out_before_the_next_files_first() {
    let mut rig = Rig::new("paths = 'app.log'");
    rig.append("app.log", "old");
    rig.drain();
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", "new\n");
    rig.drain();
    rig.wait(6);
    assert_eq!(rig.lines, ["old", "new"]);
}

#[test]
fn a_record_spans_a_rotation_and_a_restart_and_goes_out_when_idle() {
    let mut rig = Rig::new("paths = 'app.log'\nmultiline = { start = '^\\d' }");
    rig.append("app.log", b"1 \xff\n a\n");
    rig.drain();
    rig.crash();
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", " b\n2\n");
    rig.drain();
    assert_eq!(rig.lines, ["1 \u{fffd}\n a\n b"]);
    rig.wait(1);
    assert_eq!(rig.lines[1..], ["2"]);
}

#[test]
fn time_spent_paused_does_not_end_a_record() {
    let mut rig = Rig::new("paths = 'app.log'\nmultiline = 'java'");
    rig.append("app.log", "1\n");
    rig.drain();
    rig.append("app.log", " a\n2\n");
    rig.wait(600);
    assert_eq!(rig.lines, ["1\n a"]);
}

#[test]
fn start_at_end_skips_only_what_was_there_at_the_first_start() {
    let mut rig = Rig::new("paths = '*.log'\nstart_at = 'end'");
    rig.append("app.log", "old\nha");
    rig.drain();
    rig.crash();
    rig.append("app.log", "lf\n");
    rig.append("b.log", "new\n");
    rig.drain();
    assert_eq!(rig.lines, ["half", "new"]);
}

#[test]
fn an_ignored_old_file_is_read_from_its_end_when_it_grows() {
    let mut rig = Rig::new("paths = '*.log'\nignore_older = '1h'");
    rig.append("app.log", "old\n");
    File::open(rig.path("app.log")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    rig.drain();
    rig.write("app.log", 2);
    rig.assert_all_once();
}

#[test]
fn an_empty_file_that_is_filled_and_emptied_between_two_looks_leaves_its_copy() {
    let mut rig = Rig::new("paths = 'app.log'");
    rig.append("app.log", "");
    rig.scan();
    std::thread::sleep(Duration::from_millis(10));
    rig.write("app.log", 5);
    rig.copytruncate("app.log", "app.log.1");
    let streams = rig.tailer.as_mut().unwrap().streams.values_mut();
    streams.flat_map(|stream| &mut stream.trails).for_each(|trail| trail.progress.unread = true);
    let name = rig.path("app.log").into();
    rig.tailer.as_mut().unwrap().enqueue(name);
    rig.read(4096);
    rig.assert_all_once();
}

#[test]
fn a_file_that_is_seen_in_the_middle_of_its_first_write_is_read_after_its_rotation() {
    let mut rig = Rig::new("paths = 'app.log'");
    rig.append("app.log", "");
    let file = File::open(rig.path("app.log")).unwrap();
    let began = file.metadata().unwrap().modified().unwrap();
    std::thread::sleep(Duration::from_millis(10));
    rig.drain();
    rig.write("app.log", 5);
    file.set_modified(began).unwrap();
    rig.rename("app.log", "app.log.1");
    rig.write("app.log", 5);
    rig.assert_all_once();
}

#[test]
fn a_busy_file_takes_turns_with_a_quiet_one() {
    let mut rig = Rig::new("paths = '*.log'");
    rig.write("app.log", 10_000);
    rig.append("quiet.log", "quiet\n");
    rig.scan();
    (0..2).for_each(|_| rig.read(4096));
    assert!(rig.lines.len() < 500 && rig.lines.contains(&"quiet".into()));
}

/// Whatever is written must arrive once and in order, through any mix of these steps.
#[test]
fn model() {
    let seeds = std::env::var("SEEDS").map_or(150, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(["paths = 'app.log'", "paths = 'app.log*'"][random.usize(..2)]);
        let (mut steps, mut awake) = (Vec::new(), true);
        rig.append("app.log", "");
        rig.scan();
        for _ in 0..40 {
            let step = random
                .choice([
                    "write",
                    "write",
                    "write",
                    "rename",
                    "copytruncate",
                    "gzip",
                    "scan",
                    "read",
                    "read",
                    "crash",
                    "wait",
                ])
                .unwrap();
            steps.push(step);
            match step {
                "write" => rig.write("app.log", [1, 3, 200][random.usize(..3)]),
                "rename" => (rig.shift(), rig.rename("app.log", "app.log.1"), rig.append("app.log", "")).0,
                "copytruncate" => (rig.shift(), rig.copytruncate("app.log", "app.log.1")).0,
                "gzip" if rig.path("app.log.1").exists() => rig.gzip("app.log.1"),
                "scan" => (awake, _) = (true, rig.scan()),
                "read" if awake => rig.read(random.usize(40..3000)),
                "crash" => (awake, _) = (false, rig.crash()),
                "wait" => rig.now += Duration::from_secs(40),
                _ => {}
            }
        }
        rig.drain();
        rig.wait(20);
        let expected = Vec::from_iter((0..rig.written).map(line));
        let first_wrong = rig.lines.iter().zip(&expected).position(|(got, wanted)| got != wanted);
        assert!(
            rig.lines == expected,
            "seed {seed}: {} of {} lines, wrong from {first_wrong:?}, after {steps:?}",
            rig.lines.len(),
            expected.len()
        );
    }
}
