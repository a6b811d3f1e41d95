//! Patterns over names that are not paths, such as categories.

/// `*` stands for any run of bytes and `?` for one.
pub fn matches(pattern: &[u8], name: &[u8]) -> bool {
    search(pattern, name, |pattern, byte| (pattern[0] == byte || pattern[0] == b'?').then_some(1))
}

/// Redis's patterns, which also have `[a-z]`, `[^a-z]`, and a backslash before a plain byte.
pub fn glob(pattern: &[u8], name: &[u8], ignore_case: bool) -> bool {
    let fold = |byte: u8| if ignore_case { byte.to_ascii_lowercase() } else { byte };
    search(pattern, name, |pattern, byte| match pattern {
        [b'\\', plain, ..] => (fold(*plain) == fold(byte)).then_some(2),
        [b'[', class @ ..] => {
            let (mut rest, mut found) = (class.strip_prefix(b"^").unwrap_or(class), false);
            loop {
                let (low, high);
                (low, high, rest) = match rest {
                    [] | [b']', ..] => break,
                    [b'\\', plain, rest @ ..] => (plain, plain, rest),
                    [low, b'-', high, rest @ ..] => (low, high, rest),
                    [plain, rest @ ..] => (plain, plain, rest),
                };
                found |= (fold(*low)..=fold(*high)).contains(&fold(byte));
            }
            (found != class.starts_with(b"^")).then_some(pattern.len() - rest.len().saturating_sub(1))
        }
        _ => (fold(pattern[0]) == fold(byte) || pattern[0] == b'?').then_some(1),
    })
}

/// `step` says how much of the pattern's start a byte uses up, if it fits there.
#[inline]
fn search(pattern: &[u8], name: &[u8], step: impl Fn(&[u8], u8) -> Option<usize>) -> bool {
    let (mut p, mut n, mut retry) = (0, 0, None);
    while n < name.len() {
        match (pattern.get(p), retry) {
            (Some(b'*'), _) => (retry, p) = (Some((p + 1, n + 1)), p + 1),
            (Some(_), _) if let Some(used) = step(&pattern[p..], name[n]) => (p, n) = (p + used, n + 1),
            (_, Some((after_star, from))) => (retry, p, n) = (Some((after_star, from + 1)), after_star, from),
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(|byte| *byte == b'*')
}

/// Whether any of the patterns matches; with none, everything does.
pub fn admits(patterns: &[String], name: &[u8]) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern.as_bytes(), name))
}

#[test]
fn stars_and_question_marks() {
    for (pattern, name, expected) in [
        ("web*", "web", true),
        ("*.err?r", "a.b.error", true),
        ("a*b*c", "abxbbc", true),
        ("a*b", "abc", false),
        ("web", "web2", false),
        ("?", "", false),
    ] {
        assert_eq!(matches(pattern.as_bytes(), name.as_bytes()), expected, "{pattern} {name}");
    }
}

#[test]
fn redis_patterns() {
    for (pattern, name, expected) in [
        ("h[ae]l*o", "hallo", true),
        ("h[^e]llo", "hello", false),
        ("h[a-c]llo", "hbllo", true),
        (r"a\*", "a*", true),
        (r"a\*", "ab", false),
        ("a[b", "ab", true),
        ("WEB.*", "web.a", false),
    ] {
        assert_eq!(glob(pattern.as_bytes(), name.as_bytes(), false), expected, "{pattern} {name}");
    }
    assert!(glob(b"W[D-F]B.*", b"web.a", true));
}
