//! The kinds of value that settings are made of. Each checks itself as it is read, so that an
//! error points at its line.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserialize, Deserializer, Visitor};

/// Where in the configuration something was written.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(from = "String")]
pub struct Origin {
    pub file: PathBuf,
    pub line: usize,
}

impl Origin {
    /// What relative paths start from: the file's directory, or the working one with no file.
    pub fn dir(&self) -> PathBuf {
        let dir = self.file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::path::absolute(dir).unwrap_or_else(|_| dir.to_owned())
    }

    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.dir().join(path).components().collect()
    }

    /// Adds this place to an error, unless a more exact one is there.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match self.line == 0 || self.file.as_os_str().is_empty() || error.is::<Origin>() {
            true => error,
            false => error.context(self.clone()),
        })
    }
}

impl From<String> for Origin {
    fn from(text: String) -> Origin {
        let (file, line) = text.rsplit_once(':').unwrap_or_default();
        Origin { file: file.into(), line: line.parse().unwrap_or(0) }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// Reads a string, or a number as its digits, and parses it.
pub fn parse<'de, D: Deserializer<'de>, T: FromStr<Err = anyhow::Error>>(
    deserializer: D,
    expected: &'static str,
) -> Result<T, D::Error> {
    struct Parser<T>(&'static str, std::marker::PhantomData<T>);
    impl<T: FromStr<Err = anyhow::Error>> Visitor<'_> for Parser<T> {
        type Value = T;
        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str(self.0)
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(|error| E::custom(format_args!("{error:#}")))
        }
        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }
    deserializer.deserialize_any(Parser(expected, std::marker::PhantomData))
}

pub fn text_schema(title: &str, numeric: bool) -> Schema {
    match numeric {
        true => json_schema!({ "type": ["string", "integer"], "title": title }),
        false => json_schema!({ "type": "string", "title": title }),
    }
}

/// Makes a type with `FromStr` a setting. `numeric` says whether a bare number makes sense.
macro_rules! text_setting {
    ($type:ty, $title:literal, $expected:literal, numeric: $numeric:literal) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::settings::parse(deserializer, $expected)
            }
        }
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }
            fn schema_name() -> std::borrow::Cow<'static, str> {
                $title.into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $crate::settings::text_schema($title, $numeric)
            }
        }
    };
}
pub(crate) use text_setting;

/// A number of bytes, above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub u64);
text_setting!(Size, "size", "a size such as \"128MiB\"", numeric: true);

impl FromStr for Size {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Size> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 > 0 => Ok(Size(size.0)),
            _ => bail!("{text:?} is not a size above zero; write one such as \"512KiB\" or \"2GiB\""),
        }
    }
}

/// A length of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span(pub Duration);
text_setting!(Span, "duration", "a duration such as \"30s\"", numeric: false);

impl Span {
    pub fn nanos(self) -> i64 {
        self.0.as_nanos() as i64
    }
}

impl FromStr for Span {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Span> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let lower = text.trim().to_lowercase();
        let spelled = match lower.as_str() {
            "hourly" => "1h",
            "daily" => "1d",
            "weekly" => "1w",
            other => other,
        };
        let days = jiff::SpanRelativeTo::days_are_24_hours();
        let signed = spelled.parse::<jiff::Span>().and_then(|span| span.to_duration(days));
        let duration = signed.ok().and_then(|signed| Duration::try_from(signed).ok()).filter(|d| *d < CENTURY);
        duration.map(Span).ok_or_else(|| {
            anyhow!("{text:?} is not a duration; write one such as \"500ms\", \"30s\", \"5m\", \"2h\" or \"7d\"")
        })
    }
}

/// A length of time that something repeats at or waits for, so not zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period(pub Duration);
text_setting!(Period, "duration", "a duration such as \"30s\"", numeric: false);

impl Period {
    pub fn nanos(self) -> i64 {
        self.0.as_nanos() as i64
    }
}

impl FromStr for Period {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Period> {
        let Span(duration) = text.parse()?;
        ensure!(duration >= Duration::from_millis(1), "{text:?} is too short; give 1ms or more, or leave the key out");
        Ok(Period(duration))
    }
}

/// A regular expression over bytes. Classes such as `\d` and `\w` are ASCII and `.` is any byte,
/// so text that is not UTF-8 matches too; `(?u)` switches to Unicode.
#[derive(Clone, Debug)]
pub struct Pattern(pub regex::bytes::Regex);
text_setting!(Pattern, "regex", "a regular expression", numeric: false);

impl FromStr for Pattern {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Pattern> {
        let unicode = !text.is_ascii() || text.contains("\\p") || text.contains("\\P");
        let regex = regex::bytes::RegexBuilder::new(text).unicode(unicode).build();
        Ok(Pattern(regex.context("this is not a regular expression")?))
    }
}

#[derive(Clone, Debug)]
pub struct Zone(pub jiff::tz::TimeZone);
text_setting!(Zone, "time zone", "a time zone such as \"Asia/Tokyo\"", numeric: false);

impl Default for Zone {
    fn default() -> Zone {
        Zone(jiff::tz::TimeZone::UTC)
    }
}

impl FromStr for Zone {
    type Err = anyhow::Error;
    fn from_str(name: &str) -> Result<Zone> {
        let zone = match name.eq_ignore_ascii_case("local") {
            true => jiff::tz::TimeZone::try_system(),
            false => jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(name),
        };
        zone.map(Zone).map_err(|_| {
            anyhow!("unknown time zone {name:?}; write \"UTC\", \"local\", an offset such as \"+09:00\", or a name such as \"Asia/Tokyo\" (which needs tzdata)")
        })
    }
}

/// `HOST:PORT`. The host is resolved at each use.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}
text_setting!(Address, "address", "an address such as \"logs.example:4545\"", numeric: false);

impl FromStr for Address {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Address> {
        let parsed = text.trim().rsplit_once(':').and_then(|(host, port)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let plain = (!host.is_empty() && !host.contains([':', '/', ' '])).then_some(host);
            Some(Address { host: bracketed.or(plain)?.to_owned(), port: port.parse().ok()? })
        });
        parsed.ok_or_else(|| {
            anyhow!("{text:?} is not HOST:PORT; write an address such as \"logs.example:4545\" or \"[::1]:4545\"")
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Where a socket is.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Network(Address),
    Unix(PathBuf),
}
text_setting!(Place, "address", "an address such as \"logs.example:4545\"", numeric: false);

impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Place> {
        match text.strip_prefix("unix:").filter(|rest| rest.parse::<u16>().is_err()) {
            Some(path) => Ok(Place::Unix(path.into())),
            None => text.parse().map(Place::Network),
        }
    }
}

impl Place {
    pub fn resolved(&self, origin: &Origin) -> Place {
        match self {
            Place::Unix(path) => Place::Unix(origin.resolve(path)),
            network => network.clone(),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Place::Network(address) => address.fmt(f),
            Place::Unix(path) => path.display().fmt(f),
        }
    }
}

/// A password or a key. It prints as its hash, which is enough for a reload to see a change.
#[derive(Clone)]
pub struct Secret(pub String);
text_setting!(Secret, "string", "a string", numeric: true);

impl FromStr for Secret {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Secret> {
        ensure!(!text.is_empty(), "this secret is empty; give one, or leave the key out");
        Ok(Secret(text.to_owned()))
    }
}

impl Secret {
    /// It takes the same time wherever they differ.
    pub fn is(&self, given: &[u8]) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(self.0.as_bytes(), given).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&crate::process::sha256_hex(self.0.as_bytes()))
    }
}

/// A list, which may be written as its one item.
#[derive(Clone, Debug, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> List<T> {
        List(Vec::new())
    }
}

impl<T> std::ops::Deref for List<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<List<T>, D::Error> {
        struct Items<T>(std::marker::PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
            type Value = Vec<T>;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a list of strings")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(de::value::StrDeserializer::new(text))?])
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
            }
        }
        deserializer.deserialize_any(Items(std::marker::PhantomData)).map(List)
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn inline_schema() -> bool {
        true
    }
    fn schema_name() -> Cow<'static, str> {
        "list".into()
    }
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["array", "string"], "title": "list", "items": generator.subschema_for::<T>() })
    }
}

/// Makes names unique: where two are alike, by what else is given for each, then by number.
pub fn distinct_names(labels: Vec<(String, Option<String>)>) -> Vec<String> {
    let (mut uses, mut taken) = (std::collections::HashMap::<&str, usize>::new(), std::collections::HashSet::new());
    labels.iter().for_each(|(name, _)| *uses.entry(name).or_default() += 1);
    let names = labels.iter().map(|(name, detail)| {
        let name = detail
            .as_ref()
            .filter(|_| uses[name.as_str()] > 1)
            .map_or(name.clone(), |detail| format!("{name} [{detail}]"));
        let numbered = (2..).map(|number| format!("{name} #{number}"));
        std::iter::once(name.clone()).chain(numbered).find(|name| taken.insert(name.clone())).expect("endless")
    });
    names.collect()
}

/// "did you mean ...?" for the nearest of `known`, if any is near.
pub fn suggestion<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&wrong.to_lowercase(), name), name));
    let (score, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 0.8).then(|| format!("did you mean `{name}`?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_as_people_type_them() {
        for text in ["1MiB", "1 mib", " 1024KiB "] {
            assert_eq!(text.parse::<Size>().unwrap(), Size(1 << 20));
        }
        for text in ["1d", "24H", "daily", "23h 60m", "1440 min"] {
            assert_eq!(text.parse::<Span>().unwrap().0.as_secs(), 86_400, "{text}");
        }
        assert!("30".parse::<Span>().is_err() && "-1s".parse::<Span>().is_err());
        assert!("0s".parse::<Period>().is_err() && "0".parse::<Size>().is_err());
    }

    #[test]
    fn an_address_needs_a_host_and_a_port() {
        assert_eq!("[::1]:80".parse::<Address>().unwrap().host, "::1");
        for wrong in ["logs", "logs:", ":80", "::1:80", "tcp://logs:80", "logs:70000"] {
            assert!(wrong.parse::<Address>().is_err(), "{wrong}");
        }
    }
}
