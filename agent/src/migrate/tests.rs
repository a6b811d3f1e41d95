use std::path::Path;

use super::{System, Verdict, translate};
use crate::config::Config;

const SAMPLES: [(System, &str); 3] = [
    (System::Scribe, include_str!("../../../tests/e2e/legacy/scribe.conf")),
    (System::Flume, include_str!("../../../tests/e2e/legacy/flume.conf")),
    (System::Kids, include_str!("../../../tests/e2e/legacy/kids.conf")),
];

fn parsed(system: System, text: &str) -> toml::Table {
    let toml = translate(system, text, None).unwrap().toml;
    Config::parse(&toml, Path::new("a.toml"), false).unwrap();
    toml.parse().unwrap()
}

#[test]
fn a_file_as_people_save_it_gives_the_same() {
    for (system, text) in SAMPLES {
        let typed = format!("\u{feff}{}", text.replace('\n', " \t\r\n").replace("type", "Type").trim_end());
        assert_eq!(parsed(system, &typed), parsed(system, text));
    }
}

#[test]
fn a_key_that_nothing_takes_is_unsupported() {
    let extra = ["colour=red\n", "a.sinks.k.colour = red\n", "colour red;\n"];
    for ((system, text), line) in SAMPLES.into_iter().zip(extra) {
        let unsupported = |text: &str| {
            let remarks = translate(system, text, None).unwrap().remarks.into_iter();
            Vec::from_iter(remarks.filter(|it| it.verdict == Verdict::Unsupported).map(|it| (it.line, it.subject)))
        };
        assert_eq!(unsupported(text), []);
        let found = unsupported(&format!("{line}{text}"));
        assert!(matches!(&found[..], [(1, key)] if key.ends_with("colour")), "{found:?}");
    }
}

#[test]
fn scribe_prefers_the_shorter_prefix_and_drops_the_rest() {
    let store =
        |category| format!("<store>\ncategory={category}\ntype=network\nremote_host=a\nremote_port=1\n</store>\n");
    let config = parsed(System::Scribe, &(store("web_error*") + &store("web*")));
    let stores = config["store"].as_array().unwrap();
    assert_eq!((stores.len(), stores[0]["categories"][0].as_str()), (2, Some("web*")));
    assert_eq!(stores[1]["type"].as_str(), Some("null"));
}

#[test]
fn whatever_is_read_comes_out_as_toml() {
    for (system, text) in SAMPLES {
        crate::fuzz::mutations(text.as_bytes(), |input| {
            if let Ok(translation) = translate(system, &String::from_utf8_lossy(input), None) {
                translation.toml.parse::<toml::Table>().unwrap();
            }
        });
    }
}
