//! The configuration that is being written.

use toml::{Table, Value};

use super::{Keys, Verdict};

/// A source, an interceptor or a store.
#[derive(Clone, Debug, PartialEq)]
pub struct Part(Table);

impl From<Part> for Value {
    fn from(part: Part) -> Value {
        part.0.into()
    }
}

impl Part {
    pub fn new(kind: &str) -> Part {
        Part(Table::new()).with("type", kind)
    }

    /// A source whose clients are used to sending large messages whole.
    pub fn messages(kind: &str) -> Part {
        Part::new(kind).with("max_event_size", "16MiB")
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Part {
        self.0.insert(key.into(), value.into());
        self
    }

    pub fn maybe(self, key: &str, value: Option<impl Into<Value>>) -> Part {
        value.into_iter().fold(self, |part, value| part.with(key, value))
    }

    /// For a key that is false by default.
    pub fn flag(self, key: &str, value: bool) -> Part {
        self.maybe(key, value.then_some(true))
    }

    pub fn list(self, key: &str, items: Vec<impl Into<Value>>) -> Part {
        self.maybe(key, Some(items).filter(|items| !items.is_empty()))
    }

    pub fn without(mut self, key: &str) -> Part {
        self.0.remove(key);
        self
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Takes the place of a store that cannot be translated, so that its events are kept.
    pub fn stand_in(keys: &mut Keys) -> Part {
        keys.settle("*", Verdict::Unsupported, "its store is not translated; the events go to files under unmigrated/");
        Part::new("file").with("path", "unmigrated/{category}_{seq}.log")
    }

    /// `host` and `port` name the keys.
    pub fn network(protocol: &str, keys: &mut Keys, host: &str, port: &str) -> Part {
        let address = address(&keys.require(host).unwrap_or_default(), &keys.require(port).unwrap_or_default());
        let is_valid = address.contains("${") || address.parse::<crate::settings::Address>().is_ok();
        if !is_valid {
            keys.remark(Verdict::Unsupported, host, format_args!("{address:?} is no address; fill in `address`"));
        }
        let address = if is_valid { &address } else { "fill-me-in.invalid:1" };
        Part::new("network").with("protocol", protocol).with("address", address)
    }

    /// As a line, if it is short enough to read.
    fn inline(&self) -> Option<String> {
        Some(Value::from(self.clone()).to_string()).filter(|line| line.len() <= 100 && !line.contains('\n'))
    }

    fn render(&self, path: &str, out: &mut String) {
        let (mut keys, mut sections) = (Vec::from_iter(&self.0), String::new());
        keys.sort_by_key(|(key, _)| ["categories", "type"].iter().position(|first| first == key).unwrap_or(2));
        for (key, value) in keys {
            let part = |value: &Value| value.as_table().filter(|table| table.contains_key("type")).cloned().map(Part);
            let parts = value.as_array().and_then(|items| items.iter().map(part).collect::<Option<Vec<_>>>());
            match (part(value).filter(|_| key == "store"), parts) {
                (Some(part), _) if part.inline().is_none() => {
                    sections += &format!("\n[{path}.{key}]\n");
                    part.render(&format!("{path}.{key}"), &mut sections);
                }
                (_, Some(parts)) if let Some(lines) = parts.iter().map(Part::inline).collect::<Option<Vec<_>>>() => {
                    *out += &format!("{key} = [\n  {},\n]\n", lines.join(",\n  "));
                }
                (_, Some(parts)) => parts.iter().for_each(|part| {
                    sections += &format!("\n[[{path}.{key}]]\n");
                    part.render(&format!("{path}.{key}"), &mut sections);
                }),
                _ => *out += &format!("{key} = {value}\n"),
            }
        }
        *out += &sections;
    }
}

/// Each part with a comment.
#[derive(Default)]
pub struct Draft {
    pub sources: Vec<(String, Part)>,
    pub stores: Vec<(String, Part)>,
}

impl Draft {
    /// The old systems drop what no store takes, where edge-agent would keep dead letters.
    pub fn drop_the_rest(&mut self) {
        if self.stores.iter().all(|(_, store)| store.get("categories").is_some()) {
            self.stores
                .push(("All else was dropped. Without this, it is kept as dead letters".into(), Part::new("null")));
        }
    }

    pub fn render(&self) -> String {
        let mut out = String::new();
        for (path, parts) in [("source", &self.sources), ("store", &self.stores)] {
            for (comment, part) in parts {
                out += &format!("\n# {}.\n[[{path}]]\n", crate::observe::inert(comment));
                part.render(path, &mut out);
            }
        }
        out
    }
}

pub fn table<V: Into<Value>>(pairs: impl IntoIterator<Item = (impl Into<String>, V)>) -> Table {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

pub fn address(host: &str, port: &str) -> String {
    if host.contains(':') && !host.starts_with(['[', '$']) {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// In the largest unit that it is a whole number of.
pub fn seconds(count: i64) -> String {
    in_units(count, &[(86_400, "d"), (3600, "h"), (60, "m"), (1, "s")])
}

pub fn millis(count: i64) -> String {
    if count % 1000 == 0 { seconds(count / 1000) } else { format!("{count}ms") }
}

pub fn bytes(count: i64) -> String {
    let units =
        [(1 << 30, "GiB"), (1_000_000_000, "GB"), (1 << 20, "MiB"), (1_000_000, "MB"), (1 << 10, "KiB"), (1, "B")];
    in_units(count, &units)
}

fn in_units(count: i64, units: &[(i64, &str)]) -> String {
    let (size, name) = units.iter().find(|(size, _)| count % size == 0).expect("the last unit is 1");
    format!("{}{name}", count / size)
}

/// A number and one of some units, in any letter case.
pub fn amount(text: &str, units: &[(&str, i64)]) -> Option<i64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let (_, size) =
        units.iter().find(|(names, _)| names.split('|').any(|name| name.eq_ignore_ascii_case(unit.trim())))?;
    number.parse::<i64>().ok()?.checked_mul(*size)
}

/// Zero turns a limit off.
pub fn positive(number: &i64) -> bool {
    *number > 0
}
