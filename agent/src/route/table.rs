//! Which stores take a category.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Exact names and patterns; none at all means "whatever no other store names".
pub type Categories = Vec<String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes(pub BTreeMap<String, Categories>);

impl Routes {
    /// How well the best store's claim fits; `None` if there is no route.
    fn best(&self, category: &[u8]) -> Option<usize> {
        self.0.values().filter_map(|categories| fit(categories, category)).max()
    }

    pub fn sends(&self, category: &[u8], store: &str) -> bool {
        let own = self.0.get(store).and_then(|categories| fit(categories, category));
        own.is_some() && own == self.best(category)
    }

    pub fn has_route(&self, category: &[u8]) -> bool {
        self.0.values().any(|categories| fit(categories, category).is_some())
    }
}

/// An exact name beats any pattern, a longer pattern a shorter one, and any pattern the default.
fn fit(categories: &Categories, category: &[u8]) -> Option<usize> {
    if categories.is_empty() {
        return Some(0);
    }
    let matching = categories.iter().filter(|pattern| crate::wildcard::matches(pattern.as_bytes(), category));
    matching.map(|pattern| if pattern.contains(['*', '?']) { pattern.len() } else { usize::MAX }).max()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn routes(stores: &[(&str, &[&str])]) -> Routes {
        Routes(
            stores
                .iter()
                .map(|(name, list)| (name.to_string(), list.iter().map(|c| c.to_string()).collect()))
                .collect(),
        )
    }

    #[test]
    fn exact_then_longest_pattern_then_default() {
        let table = routes(&[
            ("any", &[]),
            ("exact", &["web.a"]),
            ("long", &["web.a*"]),
            ("short", &["web*"]),
            ("twin", &["web*"]),
        ]);
        let stores =
            |category: &str| Vec::from_iter(table.0.keys().filter(|store| table.sends(category.as_bytes(), store)));
        assert_eq!(stores("web.a"), ["exact"]);
        assert_eq!(stores("web.ab"), ["long"]);
        assert_eq!(stores("web.b"), ["short", "twin"]);
        assert_eq!(stores("db"), ["any"]);
        assert!(!routes(&[("exact", &["web"])]).has_route(b"db"));
    }
}
