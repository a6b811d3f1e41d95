//! Flume's interceptors.

use super::patterns::{named_groups, replacement, time_format};
use super::type_of;
use crate::migrate::draft::{Part, table};
use crate::migrate::{Keys, Verdict};
use crate::settings::Pattern;
use crate::template::literal;

const MILLIS: &str = "%s%3f";

/// `labelled` says that events come with a host and a time. Returns whether that time is replaced.
pub fn translate(source: &mut Keys, chain: &mut Vec<Part>, labelled: bool) -> bool {
    let mut restamps = false;
    for name in source.list("interceptors") {
        let keys = &mut source.split_off(&format!("interceptors.{name}."));
        let set = |keys: &mut Keys, key, default: &str, value: &str, keeps| {
            let name = keys.take(key).unwrap_or(default.into());
            // Here every event has a `host`, also where Flume's had none.
            let keeps = keys.flag("preserveExisting").unwrap_or(keeps) && (labelled || name != "host");
            Part::new("set").with("headers", table([(name, value)])).flag("keep_existing", keeps)
        };
        let parts = match type_of(keys).trim_end_matches("interceptor") {
            "timestamp" => {
                let is_usual = keys.peek("headerName").is_none_or(|name| name == "timestamp");
                let part = set(keys, "headerName", "timestamp", MILLIS, false);
                restamps |= is_usual && part.get("keep_existing").is_none();
                Some(vec![part])
            }
            "host" => {
                let value = if keys.flag("useIP").unwrap_or(true) { "{ip}" } else { "{collector}" };
                Some(vec![set(keys, "hostHeader", "host", value, false)])
            }
            "static" => {
                let value = keys.take("value").unwrap_or("value".into());
                Some(vec![set(keys, "key", "key", &if value.contains("${") { value } else { literal(&value) }, true)])
            }
            "uuid" => {
                let header = keys.take("headerName").unwrap_or("id".into());
                let renews = keys.flag("preserveExisting") == Some(false);
                let removal = renews.then(|| Part::new("remove").with("headers", vec![&*header]));
                let uuid = Part::new("uuid").with("header", header).maybe("prefix", keys.take("prefix"));
                Some(removal.into_iter().chain([uuid]).collect())
            }
            "regex_filter" | "regexfiltering" => {
                let key = if keys.flag("excludeEvents") == Some(true) { "drop" } else { "keep" };
                let pattern = if keys.peek("regex").is_some() { regex(keys, "regex") } else { Some(".*".into()) };
                pattern.map(|pattern| vec![Part::new("filter").with(key, pattern)])
            }
            "search_replace" | "searchandreplace" => regex(keys, "searchPattern").map(|pattern| {
                keys.parsed("charset", "UTF-8; give the source an `encoding`", |name| {
                    name.eq_ignore_ascii_case("utf-8").then_some(())
                });
                let with = replacement(&keys.take("replaceString").unwrap_or_default());
                vec![Part::new("replace").with("pattern", pattern).with("with", with)]
            }),
            "regex_extractor" | "regexextractor" => extractor(keys),
            "remove_header" | "removeheader" => removal(keys),
            _ => {
                keys.remark(Verdict::Unsupported, "type", "it is left out; a plugin can do its work");
                None
            }
        };
        if parts.is_none() {
            keys.settle("*", Verdict::Unsupported, "its interceptor is left out");
        }
        chain.extend(parts.into_iter().flatten());
    }
    source.dismiss("interceptors.*", "its interceptor is not listed, so Flume did not run it");
    restamps
}

fn regex(keys: &mut Keys, key: &str) -> Option<String> {
    keys.require(key)?;
    let expected = "a regular expression without look-around or back-references";
    keys.parsed(key, expected, |text| text.parse::<Pattern>().is_ok().then(|| text.to_owned()))
}

fn extractor(keys: &mut Keys) -> Option<Vec<Part>> {
    let (pattern, mut names, mut parts) = (regex(keys, "regex")?, Vec::new(), Vec::new());
    for serializer in keys.list("serializers") {
        let keys = &mut keys.split_off(&format!("serializers.{serializer}."));
        let name = keys.require("name")?;
        match &*type_of(keys) {
            "" | "default" | "regexextractorinterceptorpassthroughserializer" => {}
            "regexextractorinterceptormillisserializer" if name == "timestamp" => {
                keys.require("pattern")?;
                let format = keys.parsed("pattern", "a date pattern that strftime can express", time_format)?;
                parts.push(
                    Part::new("timestamp").with("header", &*name).with("format", format).with("timezone", "local"),
                );
                parts.push(Part::new("set").with("headers", table([(&name, MILLIS)])));
            }
            _ => keys.remark(Verdict::Unsupported, "type", "the header gets the text as it is"),
        }
        names.push(name);
    }
    let pattern = named_groups(&pattern, &names);
    if names.is_empty() || pattern.parse::<Pattern>().is_err() {
        keys.remark(Verdict::Unsupported, "serializers", "each needs a name of letters, digits, dots and underscores");
        return None;
    }
    Some([Part::new("extract").with("pattern", pattern)].into_iter().chain(parts).collect())
}

fn removal(keys: &mut Keys) -> Option<Vec<Part>> {
    let separator = keys.parsed("fromListSeparator", "a regular expression", |text| regex::Regex::new(text).ok());
    let list = keys.take("fromList").unwrap_or_default();
    let listed =
        separator.map_or_else(|| Vec::from_iter(list.split(',')), |separator| separator.split(&list).collect());
    let listed = listed.into_iter().map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned);
    let names = Vec::from_iter(keys.take("withName").into_iter().chain(listed));
    let pattern = if keys.peek("matching").is_some() { Some(regex(keys, "matching")?) } else { None };
    let removes = !names.is_empty() || pattern.is_some();
    let part = Part::new("remove").list("headers", names).maybe("pattern", pattern.map(|it| format!("^(?:{it})$")));
    Some(Vec::from_iter(removes.then_some(part)))
}
