//! What the names of rotated files look like.

use crate::source::files::strip_packing;

/// A live name that a file may have been rotated from.
#[derive(Debug, PartialEq)]
pub struct Base {
    pub name: Vec<u8>,
    /// Whether the name alone is evidence. `app-2.log` may well be a log of its own.
    pub convincing: bool,
}

/// Where a trailing number or date may begin, at its separator. The earliest comes first.
fn suffix_starts(name: &[u8]) -> impl Iterator<Item = usize> {
    let is_separator = |byte: &u8| matches!(byte, b'.' | b'-' | b'_');
    let run = name
        .iter()
        .rev()
        .take_while(|byte| byte.is_ascii_digit() || is_separator(byte) || matches!(byte, b'T' | b'Z' | b':'))
        .count();
    ((name.len() - run).max(1)..name.len())
        .filter(move |at| is_separator(&name[*at]) && name.get(at + 1).is_some_and(u8::is_ascii_digit))
}

fn digits(text: &[u8]) -> impl Iterator<Item = u8> {
    text.iter().filter(|byte| byte.is_ascii_digit()).map(|digit| digit - b'0')
}

fn is_date(text: &[u8]) -> bool {
    let day = Vec::from_iter(digits(text).take(8));
    text.first_chunk::<4>().is_some_and(|year| year.iter().all(u8::is_ascii_digit))
        && matches!(day[..], [2, 0, _, _, 0 | 1, _, 0..=3, _])
}

/// For `app.log.1`, `app.log-20260101.gz`, `app.log.old`, `app-2026-01-01.log` and the like.
pub fn bases(name: &[u8]) -> Vec<Base> {
    let bare = strip_packing(name).unwrap_or(name);
    let mut bases = Vec::from_iter(suffix_starts(bare).map(|at| Base { name: bare[..at].into(), convincing: true }));
    if let Some(dot) = memchr::memrchr(b'.', bare).filter(|_| bases.is_empty()) {
        let (stem, extension) = bare.split_at(dot);
        bases.extend(
            suffix_starts(stem)
                .map(|at| Base { name: [&stem[..at], extension].concat(), convincing: is_date(&stem[at + 1..]) }),
        );
        if matches!(extension, b".old" | b".bak") {
            bases.push(Base { name: stem.into(), convincing: false });
        }
    }
    bases.extend((bare != name).then(|| Base { name: bare.into(), convincing: true }));
    bases
}

/// All of a name's digits as one number. Within a stream it rises or falls with age.
pub fn rank(name: &[u8]) -> u128 {
    digits(name).fold(0, |rank: u128, digit| rank.wrapping_mul(10).wrapping_add(digit.into()))
}

#[test]
fn rotated_names_lead_back_to_the_live_one() {
    let evidence = |name: &str| {
        bases(name.as_bytes()).into_iter().find(|base| base.name == b"app.log").map(|base| base.convincing)
    };
    for name in [
        "app.log.1",
        "app.log.12.gz",
        "app.log-20260101.zst",
        "app.log.2026-01-01_10",
        "app.log.gz",
        "app-2026-01-01T10-00-00.000.log",
    ] {
        assert_eq!(evidence(name), Some(true), "{name}");
    }
    for name in ["app-2.log", "app-10.20.30.40.log", "app.1.log.gz", "app.log.old"] {
        assert_eq!(evidence(name), Some(false), "{name}");
    }
    for name in ["app.log", "app2.log", "app-error.log", "app.log.lock", "myapp.log.1"] {
        assert_eq!(evidence(name), None, "{name}");
    }
}
