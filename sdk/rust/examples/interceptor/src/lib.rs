//! Drops the events that contain a word.

use edge_agent_sdk::{Event, Output, Result, count};
use memchr::memmem::Finder;
use serde::{Deserialize, Deserializer, de::Error};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "finder")]
    word: Finder<'static>,
}

impl Default for Config {
    fn default() -> Config {
        Config { word: Finder::new("DEBUG") }
    }
}

fn finder<'de, D: Deserializer<'de>>(value: D) -> std::result::Result<Finder<'static>, D::Error> {
    match String::deserialize(value) {
        Ok(word) if !word.is_empty() => Ok(Finder::new(&word).into_owned()),
        _ => Err(Error::custom("`word` must be a string that is not empty")),
    }
}

pub fn intercept(config: &mut Config, event: Event, out: &mut Output) -> Result {
    if config.word.find(event.body()).is_some() {
        count("dropped", 1);
    } else {
        out.keep();
    }
    Ok(())
}

edge_agent_sdk::interceptor!(intercept);

#[cfg(test)]
mod tests {
    use edge_agent_sdk::testing::{config, run};

    #[test]
    fn events_with_the_word_are_dropped() {
        let kept = run(super::intercept, &mut config("{}").unwrap(), ["DEBUG a", "ERROR b"]).unwrap();
        assert_eq!(kept, ["ERROR b".into()]);
    }

    #[test]
    fn an_empty_word_is_refused() {
        assert!(config::<super::Config>(r#"{"word": ""}"#).is_err());
    }
}
