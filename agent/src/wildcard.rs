//! Patterns over names that are not paths, such as categories.

/// `*` stands for any run of bytes and `?` for one.
pub fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let (mut p, mut n, mut retry) = (0, 0, None);
    while n < name.len() {
        match pattern.get(p) {
            Some(b'*') => (retry, p) = (Some((p + 1, n + 1)), p + 1),
            Some(byte) if *byte == name[n] || *byte == b'?' => (p, n) = (p + 1, n + 1),
            _ => match retry {
                Some((after_star, from)) => (retry, p, n) = (Some((after_star, from + 1)), after_star, from),
                None => return false,
            },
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
