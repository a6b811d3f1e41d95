//! Looks into a JSON object without building it, for the plugins that read JSON lines.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// An object's members in order, each value as it was written.
pub struct Object<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Object<'de>, D::Error> {
        struct Members;
        impl<'de> Visitor<'de> for Members {
            type Value = Object<'de>;
            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("an object")
            }
            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some((Text(name), value)) = map.next_entry()? {
                    members.push((name, value));
                }
                Ok(Object(members))
            }
        }
        deserializer.deserialize_map(Members)
    }
}

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Option<Object<'a>> {
        serde_json::from_str(text).ok()
    }

    /// The value at a path such as `user.id`, whether that is nested or one name with a dot.
    /// A string is given without its quotes, and any other value as written.
    pub fn get(&self, path: &str) -> Option<Cow<'a, str>> {
        self.0.iter().rev().find_map(|(name, value)| match path.strip_prefix(name.as_ref())? {
            "" if value.get().starts_with('"') => serde_json::from_str(value.get()).ok().map(|Text(text)| text),
            "" => Some(value.get().into()),
            rest => Object::parse(rest.starts_with('.').then_some(value.get())?)?.get(&rest[1..]),
        })
    }
}
