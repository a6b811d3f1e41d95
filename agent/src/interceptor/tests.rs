use super::*;
use crate::config::Config;
use crate::event::tests::batch;
use crate::event::to_timestamp;

fn chain(interceptors: &str) -> Result<Chain> {
    let text = format!("store = [{{ type = 'null' }}]\n[[source]]\ntype = 'stdin'\ninterceptors = [{interceptors}]");
    Chain::new("test", &Config::parse(&text, Path::new("a.toml"), false)?.sources[0].interceptors, Path::new(""))
}

/// Each event that passes, as `category {headers} body`, after its time if it has one.
fn run(interceptors: &str, bodies: &[&str]) -> Vec<String> {
    let (passed, lossy) =
        (chain(interceptors).unwrap().run(vec![batch("c", bodies)], 0).passed, String::from_utf8_lossy);
    let shown = passed.iter().flat_map(Batch::events).map(|event| {
        let mut headers = Vec::new();
        event.collect_headers(&mut headers);
        let headers = Vec::from_iter(headers.iter().map(|(name, value)| format!("{}={}", lossy(name), lossy(value))));
        let time = if event.timestamp() == 0 { String::new() } else { format!("{} ", to_timestamp(event.timestamp())) };
        format!("{time}{} {{{}}} {}", lossy(event.category()), headers.join(" "), lossy(event.body))
    });
    shown.collect()
}

#[test]
fn filter_keeps_and_drops() {
    assert_eq!(run("{ type = 'filter', keep = 'a', drop = 'b' }", &["a", "ab", "c"]), ["c {} a"]);
}

#[test]
fn replace_fills_in_groups_at_every_match() {
    let replace = |pattern: &str, with: &str, body| {
        run(&format!("{{ type = 'replace', pattern = '{pattern}', with = '{with}' }}"), &[body])
    };
    assert_eq!(replace(r"(\d)(?<x>\w)", "$2_$1a${x}$$ $", "1b-2c"), ["c {} b_1ab$ $-c_2ac$ $"]);
    assert_eq!(replace("x*", "-", "axb"), ["c {} -a-b-"]);
    assert_eq!(replace("z", "-", "same"), ["c {} same"]);
    assert!(chain("{ type = 'replace', pattern = 'a', with = '$1' }").is_err());
}

#[test]
fn an_event_that_would_grow_without_bound_becomes_a_dead_letter() {
    let mut chain = chain(&format!("{{ type = 'replace', pattern = 'a', with = '{}' }}", "b".repeat(1000))).unwrap();
    let result = chain.run(vec![batch("c", &[&"a".repeat(1 << 20), "ok"])], 0);
    assert_eq!((result.passed.iter().map(Batch::len).sum::<usize>(), result.dead[0].len()), (1, 1));
}

#[test]
fn extract_and_set_route_by_content_and_keep_the_order() {
    let interceptors = r"{ type = 'extract', pattern = '^(?<level>[A-Z]+) (?<secret>\w+)' },
        { type = 'set', category = '{category}.{header.level|none}', headers = { level = 'x', at = '%Y' }, keep_existing = true },
        { type = 'set', category = 'pager', when = 'ERR', header = 'level' },
        { type = 'remove', headers = 'sec*' }";
    let expected =
        ["pager {level=ERR at=1970} ERR a", "c.none {at=1970 level=x} plain", "c.INFO {level=INFO at=1970} INFO b"];
    assert_eq!(run(interceptors, &["ERR a", "plain", "INFO b"]), expected);
}

#[test]
fn timestamps_are_read_in_each_format() {
    for (keys, body, expected) in [
        ("", "2026-07-01T10:00:00.5+02:00: x", "2026-07-01T08:00:00.5Z"),
        (", timezone = 'Europe/Paris'", "2026-07-01 10:00:00,250 INFO", "2026-07-01T08:00:00.25Z"),
        (", timezone = 'Europe/Paris'", "2026-01-01 10:00:00 INFO", "2026-01-01T09:00:00Z"),
        (
            r", pattern = '\[(.*?)\]', format = '%d/%b/%Y:%H:%M:%S %z'",
            "a [01/Jul/2026:10:00:00 -0100] b",
            "2026-07-01T11:00:00Z",
        ),
        (", format = 'unix'", "1782900000.25 x", "2026-07-01T10:00:00.25Z"),
        (", format = 'unix_ms'", "1782900000001", "2026-07-01T10:00:00.001Z"),
    ] {
        assert_eq!(
            run(&format!("{{ type = 'timestamp'{keys} }}"), &[body, "", "x"]),
            [format!("{expected} c {{}} {body}"), "c {} ".into(), "c {} x".into()]
        );
    }
    assert!(chain("{ type = 'timestamp', format = 'yyyy-MM-dd' }").is_err());
}

#[test]
fn each_event_gets_its_own_id_once() {
    let events = run("{ type = 'uuid', prefix = 'p-' }, { type = 'uuid' }", &["", ""]);
    assert_ne!(events[0], events[1]);
    assert!(events.iter().all(|event| uuid::Uuid::parse_str(&event["c {id=p-".len()..event.len() - 2]).is_ok()));
}
