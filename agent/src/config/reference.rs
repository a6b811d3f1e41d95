//! The JSON schema and the reference page, both made from the settings' types.

use serde_json::{Value, json};

use super::Config;
use crate::observe::metrics;

fn raw() -> Value {
    let generator = schemars::generate::SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    generator.into_root_schema_for::<Config>().to_value()
}

pub fn schema() -> String {
    let mut schema = raw();
    flatten(&mut schema);
    serde_json::to_string_pretty(&schema).expect("plain data serializes") + "\n"
}

/// Each `type` of a table: its name, its description and its own keys.
fn kinds(table: &Value) -> Vec<(&str, &Value, &Value)> {
    let variants = table["properties"]["@kind"]["oneOf"].as_array().into_iter().flatten();
    let named = variants.filter_map(|variant| Some((variant["properties"].as_object()?.iter().next()?, variant)));
    named.map(|((name, keys), variant)| (name.as_str(), &variant["description"], keys)).collect()
}

/// Undoes what `reshape` does to a file, so that the schema describes what people write.
fn flatten(node: &mut Value) {
    match node {
        Value::Array(items) => items.iter_mut().for_each(flatten),
        Value::Object(entries) => {
            entries.retain(|key, value| key != "default" || !value.is_null());
            entries.values_mut().for_each(flatten);
        }
        _ => return,
    }
    let merge = |(name, description, own): (&str, &Value, &Value)| {
        let mut properties = serde_json::Map::from_iter([("type".into(), json!({ "const": name }))]);
        let keys = [&node["properties"], &own["properties"]].into_iter().filter_map(Value::as_object).flatten();
        properties.extend(keys.filter(|(key, _)| *key != "@kind").map(|(key, value)| (key.clone(), value.clone())));
        let required =
            Vec::from_iter([json!("type")].into_iter().chain(own["required"].as_array().cloned().unwrap_or_default()));
        json!({ "description": description, "type": "object", "properties": properties, "required": required, "additionalProperties": false })
    };
    let variants = Vec::from_iter(kinds(node).into_iter().map(merge));
    if !variants.is_empty() {
        *node = json!({ "oneOf": variants });
    }
}

pub fn page() -> String {
    let root = raw();
    let (top, mut page) = (&root["properties"], String::from(INTRODUCTION));
    page += &keys(&root, &["tls", "spool", "central", "http", "update", "source", "store"]);
    for name in ["tls", "spool", "central", "http", "update"].into_iter().filter(|name| !top[name].is_null()) {
        page += &format!("\n## [{name}]\n\n{}\n{}", describe(&top[name]), keys(&top[name], &[]));
    }
    let interceptor = &top["source"]["items"]["properties"]["interceptors"]["items"];
    for (title, table) in
        [("[[source]]", &top["source"]["items"]), ("interceptors", interceptor), ("[[store]]", &top["store"]["items"])]
    {
        page += &format!("\n## {title}\n\nEach has a `type`, from those below.\n{}", keys(table, &["@kind"]));
        page.extend(kinds(table).into_iter().map(|(name, text, own)| {
            format!("\n### {name}\n\n{}\n{}", text.as_str().unwrap_or_default(), keys(own, &[]))
        }));
    }
    page
}

const INTRODUCTION: &str = "# Configuration reference

<!-- Made from the settings' types by `edge-agent generate reference`. Edit those, not this. -->

The file is TOML; `edge-agent validate` checks it, and `conf/schema.json` teaches it to an editor.

- Relative paths start from the file. Sizes and durations are strings: `\"128MiB\"`, `\"30s\"`, `\"7d\"`.
- `${VAR}` and `${VAR:-default}` read the environment, except in commands and regular expressions. `$${` is a plain `${`.
- A list of strings may be written as its one item. Keys and the words that they take may be in any letter case.
- Regular expressions are those of Rust's `regex` crate, over bytes. `\\d`, `\\w` and `(?i)` are ASCII, unless the
  pattern has `(?u)`, `\\p` or a character outside ASCII.
- [Templates](stores.md#templates) are described with the stores.

## Top level
";

fn describe(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}

fn keys(table: &Value, except: &[&str]) -> String {
    let properties =
        table["properties"].as_object().into_iter().flatten().filter(|(key, _)| !except.contains(&key.as_str()));
    let rows = String::from_iter(properties.map(|(key, schema)| {
        let required = table["required"].as_array().is_some_and(|names| names.contains(&json!(key)));
        let default = match &schema["default"] {
            _ if required => "; required".into(),
            Value::String(word) if !word.is_empty() => format!("; `{word}` by default"),
            _ => String::new(),
        };
        format!("| `{key}` | {}{default} | {} |\n", kind_of(schema), describe(schema).replace('|', "\\|"))
    }));
    if rows.is_empty() { rows } else { format!("\n| Key | Value | Meaning |\n|---|---|---|\n{rows}") }
}

fn kind_of(schema: &Value) -> String {
    if let Some(words) = schema["enum"].as_array() {
        return Vec::from_iter(words.iter().filter_map(Value::as_str).map(|word| format!("`{word}`"))).join(", ");
    }
    let named = [&schema["title"], &schema["anyOf"][0]["title"], &schema["type"], &schema["type"][0]]
        .into_iter()
        .find_map(Value::as_str);
    named.unwrap_or("table").replace("array", "list").replace("object", "table")
}

pub fn metrics_page() -> String {
    let rows = metrics::ALL
        .iter()
        .map(|family| format!("| `{}` | {} | {} |\n", family.name, family.labels.join(", "), family.help));
    "# Metrics\n\n<!-- Made by `edge-agent generate metrics`. Edit the code, not this. -->\n\n| Name | Labels | Meaning |\n|---|---|---|\n".to_owned() + &String::from_iter(rows)
}
