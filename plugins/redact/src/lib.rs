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

impl Config {
    /// Returns whether the text has any secret.
    fn search(&mut self, text: &[u8]) -> bool {
        self.found.clear();
        let kinds: [(_, _, Finder); 3] = [
            (self.emails, "emails", find::emails),
            (self.cards, "cards", find::cards),
            (self.tokens, "tokens", find::tokens),
        ];
        for (_, counter, find) in kinds.into_iter().filter(|(wanted, ..)| *wanted) {
            let before = self.found.len();
            find(text, &mut self.found);
            if self.found.len() > before {
                edge_agent_sdk::count(counter, (self.found.len() - before) as u64);
            }
        }
        !self.found.is_empty()
    }

    /// Writes the text that was searched last, without what was found in it.
    fn replace(&mut self, text: &[u8], out: &mut Vec<u8>) {
        self.found.sort_by_key(|range| range.start);
        let mut copied = 0;
        for range in &self.found {
            if range.start >= copied {
                out.extend_from_slice(&text[copied..range.start]);
                out.extend_from_slice(self.with.as_bytes());
            }
            copied = copied.max(range.end);
        }
        out.extend_from_slice(&text[copied..]);
    }
}

fn redact(config: &mut Config, event: Event, out: &mut Output) -> Result {
    let body = event.body();
    let mut emitted = if config.search(body) { out.emit_with(|out| config.replace(body, out)) } else { out.keep() };
    // Sources copy parts of a message there, as syslog does its structured data.
    for (name, value) in event.headers() {
        if config.search(value.as_bytes()) {
            let mut redacted = Vec::new();
            config.replace(value.as_bytes(), &mut redacted);
            emitted.set_header(&name, redacted);
        }
    }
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
