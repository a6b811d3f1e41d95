//! For lines that are JSON objects: keeps or drops them by field, removes fields, and lifts
//! fields into headers or the category.

use std::collections::BTreeMap;

use edge_agent_sdk::{Event, Output, Result};
use json_scan::Object;
use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    /// Every one of these must match.
    keep: Conditions,
    /// Any one of these is enough.
    drop: Conditions,
    remove: Vec<String>,
    /// From a header's name to a field.
    headers: BTreeMap<String, String>,
    category: Option<String>,
}

/// For each field, the values that count as a match.
#[derive(Default, Deserialize)]
#[serde(from = "serde_json::Map<String, Value>")]
struct Conditions(Vec<(String, Vec<String>)>);

impl From<serde_json::Map<String, Value>> for Conditions {
    fn from(table: serde_json::Map<String, Value>) -> Conditions {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let conditions = table.into_iter().flat_map(|(field, value)| match value {
            // TOML reads `user.id = 1` as a table in a table.
            Value::Object(inner) => Conditions::from(inner)
                .0
                .into_iter()
                .map(|(rest, values)| (format!("{field}.{rest}"), values))
                .collect(),
            Value::Array(values) => vec![(field, values.iter().map(text).collect())],
            value => vec![(field, vec![text(&value)])],
        });
        Conditions(conditions.collect())
    }
}

impl Conditions {
    fn matches(&self, object: &Object) -> impl Iterator<Item = bool> {
        self.0
            .iter()
            .map(|(field, values)| object.get(field).is_some_and(|found| values.iter().any(|value| *value == found)))
    }
}

fn filter(config: &mut Config, event: Event, out: &mut Output) -> Result {
    let text = str::from_utf8(event.body()).map_or_else(|_| event.text(), Into::into);
    let Some(object) = Object::parse(&text) else {
        // A cut or broken object may still hold what had to be removed.
        let mentions = |path: &String| text.contains(&format!("{}\"", path.rsplit('.').next().unwrap_or(path)));
        if config.remove.iter().any(mentions) {
            return Err("it is not a JSON object, and names a field that must be removed".into());
        }
        edge_agent_sdk::count("not_json", 1);
        out.keep();
        return Ok(());
    };
    if !config.keep.matches(&object).all(|matches| matches) || config.drop.matches(&object).any(|matches| matches) {
        return Ok(());
    }
    let remove = Vec::from_iter(config.remove.iter().map(String::as_str));
    let touches = |(name, _): &(std::borrow::Cow<str>, _)| remove.iter().any(|path| path.starts_with(name.as_ref()));
    let mut written = Ok(());
    let mut emitted = if object.0.iter().any(touches) {
        out.emit_with(|out| written = write_without(&object, &remove, out))
    } else {
        out.keep()
    };
    written?;
    for (header, value) in config.headers.iter().filter_map(|(header, field)| Some((header, object.get(field)?))) {
        emitted.set_header(header, &*value);
    }
    if let Some(category) = config.category.as_ref().and_then(|field| object.get(field)) {
        emitted.set_category(&*category);
    }
    Ok(())
}

fn write_without(object: &Object, paths: &[&str], out: &mut Vec<u8>) -> Result {
    out.push(b'{');
    for (index, (name, value)) in object.0.iter().filter(|(name, _)| !paths.contains(&name.as_ref())).enumerate() {
        out.extend((index > 0).then_some(b','));
        serde_json::to_writer(&mut *out, name)?;
        out.push(b':');
        let below = Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix(name.as_ref())?.strip_prefix('.')));
        write_value(value.get(), &below, out)?;
    }
    out.push(b'}');
    Ok(())
}

/// A path goes through a list into each of its objects.
fn write_value(json: &str, paths: &[&str], out: &mut Vec<u8>) -> Result {
    match json.as_bytes() {
        [b'{', ..] if !paths.is_empty() => write_without(&serde_json::from_str(json)?, paths, out)?,
        [b'[', ..] if !paths.is_empty() => {
            out.push(b'[');
            for (index, item) in serde_json::from_str::<Vec<&serde_json::value::RawValue>>(json)?.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write_value(item.get(), paths, out)?;
            }
            out.push(b']');
        }
        other => out.extend_from_slice(other),
    }
    Ok(())
}

edge_agent_sdk::interceptor!(filter);

#[cfg(test)]
mod tests {
    use edge_agent_sdk::testing::{self, Record};

    fn run(config: &str, lines: &[&str]) -> edge_agent_sdk::Result<Vec<Record>> {
        testing::run(super::filter, &mut testing::config(config).unwrap(), lines)
    }

    #[test]
    fn objects_are_kept_or_dropped_by_field_and_other_lines_pass() {
        let config = r#"{"keep": {"level": ["warn", "error"]}, "drop": {"http": {"status": 404}}}"#;
        let lines = [
            r#"{"level":"warn"}"#,
            r#"{"level":"info"}"#,
            r#"{"level":"error","http":{"status":404}}"#,
            "{}",
            "panic!",
        ];
        assert_eq!(run(config, &lines).unwrap(), [lines[0].into(), lines[4].into()]);
    }

    #[test]
    fn removed_fields_go_in_every_spelling_and_the_rest_stays_as_written() {
        let config = r#"{"remove": ["password", "user.mail"]}"#;
        let line = r#"{"n":1.50,"pass\u0077ord":"x","user":[{"mail":1,"id":2}],"user.mail":3,"password":{}}"#;
        assert_eq!(run(config, &[line]).unwrap()[0].text(), r#"{"n":1.50,"user":[{"id":2}]}"#);
        assert!(run(config, &[r#"{"password":"x","cut"#]).is_err());
        assert!(run(config, &[r#"{"user":{"\ud800":1,"mail":"x"}}"#]).is_err());
    }

    #[test]
    fn fields_are_lifted() {
        let lifted = &run(
            r#"{"category": "app", "headers": {"uid": "user.id", "none": "x"}}"#,
            &[r#"{"app":"a\"b","user":{"id":7}}"#],
        )
        .unwrap()[0];
        assert_eq!((lifted.category.as_str(), &lifted.headers), ("a\"b", &[("uid".into(), "7".into())].into()));
    }
}
