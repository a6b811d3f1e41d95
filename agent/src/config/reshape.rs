//! Adjusts the parsed file before serde reads it, keeping each value's place for messages.
//!
//! Serde's own way with a `type` key forgets those places. So each table that has one becomes
//! `{ shared keys, @kind = { type = { other keys } }, @origin }`.

use anyhow::{Context, Result};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::explain::Document;

pub const SOURCE_KEYS: &[&str] = &["name", "category", "headers", "interceptors", "rate_limit", "max_event_size"];
pub const STORE_KEYS: &[&str] = &["name", "categories"];
/// Their keys are the user's own words.
const FREE_FORM: &[&str] = &["headers", "config"];
/// `$` has a meaning of its own in them.
const LITERAL: &[&str] = &["command", "start", "pattern", "with", "keep", "drop", "when"];
/// Their values are one of a few words, in any letter case.
const WORDS: &[&str] = &[
    "type",
    "when_full",
    "start_at",
    "format",
    "compression",
    "protocol",
    "on_error",
    "success",
    "when_done",
    "by",
    "newline",
    "sequence_value",
    "path_time",
    "body",
    "multiline",
    "mechanism",
];

pub fn reshape(root: &mut DeTable, document: &Document) -> Result<()> {
    table(root, Level::Root, document)
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Root,
    Nested,
    Interceptor,
    FreeForm,
}

fn table(entries: &mut DeTable, level: Level, document: &Document) -> Result<()> {
    for (mut key, mut value) in std::mem::take(entries) {
        if level != Level::FreeForm {
            *key.get_mut() = key.get_ref().to_lowercase().into();
        }
        let name = if level == Level::FreeForm { "" } else { key.get_ref().as_ref() };
        if !LITERAL.contains(&name) {
            self::value(&mut value, name, level, document)?;
        }
        let span = key.span();
        if entries.insert(key, value).is_some() {
            return Err(document.error(span, "this key is given twice; remove one"));
        }
    }
    Ok(())
}

fn value(item: &mut Spanned<DeValue>, key: &str, level: Level, document: &Document) -> Result<()> {
    let span = item.span();
    match item.get_mut() {
        DeValue::String(text) => {
            *text = expand(text).map_err(|error| document.error(span, &format!("{error:#}")))?.into();
            // A timestamp's format is not a word.
            if WORDS.contains(&key) && !(key == "format" && level == Level::Interceptor) {
                *text = text.trim().to_lowercase().replace('-', "_").into();
            }
        }
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| value(item, key, level, document))?,
        DeValue::Table(entries) => {
            let inner = match key {
                _ if level == Level::FreeForm || FREE_FORM.contains(&key) => Level::FreeForm,
                "interceptors" => Level::Interceptor,
                _ => Level::Nested,
            };
            table(entries, inner, document)?;
            let shared = match key {
                "source" if level == Level::Root => SOURCE_KEYS,
                "store" | "stores" => STORE_KEYS,
                "interceptors" | "central" => &[],
                _ => return Ok(()),
            };
            if key != "central" {
                gather_kind(entries, shared, span.clone(), document)?;
            }
            let origin = format!("{}:{}", document.path.display(), document.line(span.start));
            entries.insert(
                Spanned::new(span.clone(), "@origin".into()),
                Spanned::new(span, DeValue::String(origin.into())),
            );
        }
        _ => {}
    }
    Ok(())
}

fn gather_kind(
    entries: &mut DeTable,
    shared: &[&str],
    span: std::ops::Range<usize>,
    document: &Document,
) -> Result<()> {
    let kind = entries
        .remove("type")
        .and_then(|kind| Some(Spanned::new(kind.span(), kind.get_ref().as_str()?.to_owned().into())));
    let kind = kind
        .ok_or_else(|| document.error(span.clone(), "this table does not say what it is; add `type`, as a string"))?;
    let own;
    (*entries, own) =
        std::mem::take(entries).into_iter().partition(|(key, _)| shared.contains(&key.get_ref().as_ref()));
    let placed = |table| Spanned::new(span.clone(), DeValue::Table(table));
    entries.insert(Spanned::new(span.clone(), "@kind".into()), placed(DeTable::from_iter([(kind, placed(own))])));
    Ok(())
}

/// Fills in `${NAME}` and `${NAME:-default}`; `$${` is a plain `${`.
pub fn expand(text: &str) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').context("a ${ is not closed; write $${ for a plain one")?;
        let (name, default) =
            inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default.to_owned())));
        let value = std::env::var(name).ok().filter(|value| !value.is_empty() || default.is_none()).or(default);
        expanded += &value.with_context(|| {
            format!("the environment variable {name} is not set; set it, or write ${{{name}:-default}}")
        })?;
        rest = after;
    }
    Ok(expanded + rest)
}
