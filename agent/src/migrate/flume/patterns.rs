//! Flume's and Java's small languages, in ours.

use regex::{Captures, Regex};

use crate::template::literal;

/// Replaces each match of a constant pattern.
fn rewrite(pattern: &str, text: &str, with: impl FnMut(&Captures) -> String) -> String {
    Regex::new(pattern).expect("a valid pattern").replace_all(text, with).into_owned()
}

/// The escapes of the HDFS sink.
pub fn template(text: &str) -> String {
    rewrite(r"\$\{[^}]*\}|%\{([^}|]+)\}|%\[(\w+)\]|%(.)|[{}%]", text, |found| {
        let letter = |letter| match letter {
            "n" => "%-m",
            "e" => "%-d",
            "k" => "%-H",
            "l" => "%-I",
            "c" => "%a %b %-d %H:%M:%S %Y",
            "D" => "%m/%d/%y",
            "t" => "%s%3f",
            _ if "YymdjHIMSpaAbBzs%".contains(letter) => &found[0],
            _ => "",
        };
        match [1, 2, 3].map(|group| found.get(group).map(|found| found.as_str())) {
            [Some(header), ..] => format!("{{header.{header}|}}"),
            [_, Some(field), _] => if field.eq_ignore_ascii_case("ip") { "{ip}" } else { "{collector}" }.into(),
            [.., Some(other)] => letter(other).into(),
            _ if found[0].starts_with('$') => found[0].into(),
            _ => literal(&found[0]),
        }
    })
}

/// A glob for a regular expression over a whole file name, and whether it means just the same.
pub fn glob(regex: &str) -> (String, bool) {
    let (mut exact, mut depth) = (true, 0);
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    let regex = regex.strip_suffix('$').unwrap_or(regex);
    let pattern = r"\$\{[^}]*\}|(\(\?:|\(|\)|\||\[[^\]]+\]|\\.|.)(\{\d+(?:,\d*)?\}|[*+?])?\??";
    let glob = rewrite(pattern, regex, |found| {
        let (Some(atom), repeat) = (found.get(1).map(|it| it.as_str()), found.get(2).map_or("", |it| it.as_str()))
        else {
            return found[0].into();
        };
        let one = match atom {
            "(" | "(?:" => (depth += 1, "{".into()).1,
            ")" => (depth -= 1, if repeat == "?" { return ",}".into() } else { "}".into() }).1,
            "|" => (exact &= depth > 0, ",".into()).1,
            "." => "?".into(),
            r"\d" => "[0-9]".into(),
            r"\w" => "[A-Za-z0-9_]".into(),
            _ if atom.len() > 1 && atom.starts_with('[') => {
                atom.replace("[^", "[!").replace(r"\d", "0-9").replace(r"\w", "A-Za-z0-9_").replace('\\', "")
            }
            _ if atom.starts_with('\\') && atom.ends_with(char::is_alphabetic) => (exact = false, "?".into()).1,
            _ => {
                (exact &= !["*", "+", "?"].contains(&atom), globset::escape(atom.strip_prefix('\\').unwrap_or(atom))).1
            }
        };
        match (repeat, repeat.trim_matches(['{', '}']).parse::<u8>()) {
            ("", _) => one,
            ("*", _) if atom == "." => "*".into(),
            ("+", _) if atom == "." => "?*".into(),
            (_, Ok(count)) if atom != ")" => one.repeat(count.into()),
            _ => (exact = false, if repeat == "+" || atom == ")" { one + "*" } else { "*".into() }).1,
        }
    });
    let glob = rewrite(r"\*+", &glob, |_| "*".into());
    if globset::Glob::new(&glob).is_ok() && depth == 0 { (glob, exact) } else { ("*".into(), false) }
}

/// Patterns with only `*` and `?`.
pub fn name_globs(regex: &str) -> Option<Vec<String>> {
    // The form that Flume's guide gives for "any name".
    let regex = regex.replace("([^ ]*", "(.*").replace("[^ ]*", ".*");
    let bare = regex.trim_start_matches('^').trim_end_matches('$');
    let bare =
        bare.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).filter(|it| !it.contains('(')).unwrap_or(bare);
    bare.split('|').map(glob).map(|(glob, exact)| (exact && !glob.contains(['[', '{'])).then_some(glob)).collect()
}

/// Gives the capturing groups these names, in order, and makes any further ones plain.
pub fn named_groups(regex: &str, names: &[String]) -> String {
    let mut names = names.iter();
    rewrite(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\(\?P?<\w+>|\(\?|\(", regex, |found| match &found[0] {
        open if open == "(" || open.starts_with("(?") && open.ends_with('>') => {
            names.next().map_or("(?:".into(), |name| format!("(?<{name}>"))
        }
        other => other.into(),
    })
}

/// Java escapes with a backslash, and ends a group's number at the first other character.
pub fn replacement(text: &str) -> String {
    rewrite(r"\\(.)|\$(\d+)", text, |found| match found.get(1) {
        Some(plain) => plain.as_str().replace('$', "$$"),
        None => format!("${{{}}}", &found[2]),
    })
}

/// Joda's date patterns.
pub fn time_format(pattern: &str) -> Option<String> {
    let mut known = true;
    let format = rewrite(r"'([^']*)'|y+|Y+|M+|d+|H+|h+|m+|s+|S+|E+|Z+|[a-zA-Z%]", pattern, |found| {
        let field = match (&found[0][..1], found[0].len()) {
            ("'", _) => return found[1].replace('%', "%%"),
            ("y" | "Y", 2) => "%y",
            ("y" | "Y", _) => "%Y",
            ("M", 1 | 2) => "%m",
            ("M", 3) => "%b",
            ("M", _) => "%B",
            ("d", _) => "%d",
            ("H", _) => "%H",
            ("h", _) => "%I",
            ("m", _) => "%M",
            ("s", _) => "%S",
            ("S", _) => "%f",
            ("a", _) => "%p",
            ("E", ..4) => "%a",
            ("E", _) => "%A",
            ("Z", 1) => "%z",
            ("Z", 2) => "%:z",
            ("%", _) => "%%",
            _ => (known = false, "").1,
        };
        field.into()
    });
    known.then_some(format)
}

#[test]
fn regular_expressions_become_globs() {
    for (regex, expected, exact) in [
        (".*log", "*log", true),
        (r"^app-\d{4}\.log.*$", "app-[0-9][0-9][0-9][0-9].log*", true),
        ("(access|error).log", "{access,error}?log", true),
        (r"a\d+\.log", "a[0-9]*.log", false),
        ("*.log", "[*]?log", false),
    ] {
        assert_eq!(glob(regex), (expected.into(), exact), "{regex}");
    }
    assert_eq!(name_globs(r"([^ ]*\.tmp)").unwrap(), ["*.tmp"]);
}

#[test]
fn escapes_groups_and_dates() {
    assert_eq!(template("/%Y/%n/%{zone}/%[IP]/%q{x}${HOME}"), "/%Y/%-m/{header.zone|}/{ip}/{{x}}${HOME}");
    assert_eq!(named_groups(r"[(]\((?:a)(b)(c)", &["x".into()]), r"[(]\((?:a)(?<x>b)(?:c)");
    assert_eq!(replacement(r"$1a\$"), "${1}a$$");
    assert_eq!(time_format("yyyy-MM-dd'T'HH:mm:ss.SSS").unwrap(), "%Y-%m-%dT%H:%M:%S.%f");
    assert_eq!(time_format("yyyy ww"), None);
}
