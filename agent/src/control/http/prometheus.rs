//! The metrics in Prometheus's text format.

use std::fmt::Write;

use crate::observe::metrics;

pub fn render() -> String {
    let mut text = String::new();
    for family in metrics::ALL {
        // A series that is there from the start lets an alert see its first increase.
        if family.labels.is_empty() {
            family.with(&[]);
        }
        let (name, kind) = (family.name, if family.name.ends_with("_total") { "counter" } else { "gauge" });
        let _ = writeln!(text, "# HELP {name} {}\n# TYPE {name} {kind}", family.help);
        for (values, value) in family.series() {
            let escaped =
                values.iter().map(|value| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
            let labels =
                Vec::from_iter(family.labels.iter().zip(escaped).map(|(label, value)| format!("{label}=\"{value}\"")));
            let _ = match labels.is_empty() {
                true => writeln!(text, "{name} {value}"),
                false => writeln!(text, "{name}{{{}}} {value}", labels.join(",")),
            };
        }
    }
    text
}
