//! Takes e-mail addresses, card numbers and bearer tokens out of events.

mod find;

use std::ops::Range;

use edge_agent_sdk::{Event, Output, Result};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    emails: bool,
    cards: bool,
    tokens: bool,
    with: String,
    #[serde(skip)]
    found: Vec<Range<usize>>,
}

impl Default for Config {
    fn default() -> Config {
        Config { emails: true, cards: true, tokens: true, with: "[REDACTED]".into(), found: Vec::new() }
    }
}

type Finder = fn(&[u8], &mut Vec<Range<usize>>);

fn redact(config: &mut Config, event: Event, out: &mut Output) -> Result {
    let (body, found) = (event.body(), &mut config.found);
    found.clear();
    let kinds: [(_, _, Finder); 3] = [
        (config.emails, "emails", find::emails),
        (config.cards, "cards", find::cards),
        (config.tokens, "tokens", find::tokens),
    ];
    for (_, counter, find) in kinds.into_iter().filter(|(wanted, ..)| *wanted) {
        let before = found.len();
        find(body, found);
        if found.len() > before {
            edge_agent_sdk::count(counter, (found.len() - before) as u64);
        }
    }
    if found.is_empty() {
        out.keep();
        return Ok(());
    }
    found.sort_by_key(|range| range.start);
    out.emit_with(|out| {
        let mut copied = 0;
        for range in found.iter() {
            if range.start >= copied {
                out.extend_from_slice(&body[copied..range.start]);
                out.extend_from_slice(config.with.as_bytes());
            }
            copied = copied.max(range.end);
        }
        out.extend_from_slice(&body[copied..]);
    });
    Ok(())
}

edge_agent_sdk::interceptor!(redact);

#[test]
fn secrets_go_and_look_alikes_stay() {
    let run = |line| {
        edge_agent_sdk::testing::run(redact, &mut Config { with: "#".into(), ..Config::default() }, [line]).unwrap()[0]
            .text()
            .into_owned()
    };
    for (line, redacted) in [
        ("to a.b+c@mail.example.org, <X_1@EXAMPLE.ORG>.", "to #, <#>."),
        ("mail zoë@bücher.example. /a?u=bo%40example.org&x", "mail #. /a?u=#&x"),
        ("4111111111111111 4111-1111-1111-1111, 3782 822463 10005", "# #, #"),
        ("order 12 4111 1111 1111 1111 12/28 card_5555555555554444", "order 12 # 12/28 card_#"),
        ("Authorization: Bearer eyJ.a-b_c/d+e== x \"bearer  abc\"", "Authorization: Bearer # x \"bearer  #\""),
    ] {
        assert_eq!(run(line), redacted);
    }
    for line in [
        "4111111111111112",
        "at 1700000000004 ms",
        "41111111111111110000000",
        "getty@tty1 a@b pkg@1.2.3 @x.org",
        "forbearer x",
        "Bearer",
    ] {
        assert_eq!(run(line), line);
    }
}
