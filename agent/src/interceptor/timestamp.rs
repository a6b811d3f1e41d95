//! `timestamp`: takes an event's time from its text.

use anyhow::{Context, Result};
use jiff::fmt::strtime::{self, BrokenDownTime};
use schemars::JsonSchema;
use serde::Deserialize;

use super::rewrite::rewrite;
use super::text::subject;
use super::{Interceptor, Outcome};
use crate::event::{Attribute, Batch, Nanos, SECOND, now, time};
use crate::observe::{metrics, warn_rarely};
use crate::settings::{Pattern, Zone};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Timestamp {
    /// strftime fields, or `"iso8601"` (the default), `"unix"` or `"unix_ms"`.
    pub format: Option<String>,
    /// Finds the time: its first group, or else all of its match. Without it, the text must begin with the time.
    pub pattern: Option<Pattern>,
    /// Reads this header in place of the body.
    pub header: Option<String>,
    /// For times that name no zone; UTC by default.
    #[serde(default)]
    pub timezone: Zone,
}

enum Format {
    Iso,
    Unix { unit: Nanos },
    Fields(String),
}

struct Parser {
    settings: Timestamp,
    format: Format,
}

impl Timestamp {
    pub fn build(&self) -> Result<Box<dyn Interceptor>> {
        let text = self.format.clone().unwrap_or("iso8601".into());
        let format = match text.to_lowercase().as_str() {
            "iso8601" | "rfc3339" => Format::Iso,
            "unix" => Format::Unix { unit: SECOND },
            "unix_ms" => Format::Unix { unit: SECOND / 1000 },
            _ => {
                let sample = strtime::format(&text, &jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC));
                let read_back = sample
                    .and_then(|sample| strtime::parse(&text, sample))
                    .context("`format` cannot be read with; for a zone, use %z")?;
                time::resolve(read_back, &self.timezone.0, now())
                    .context("`format` gives no day; write strftime fields, such as \"%Y-%m-%d %H:%M:%S\"")?;
                Format::Fields(text)
            }
        };
        Ok(Box::new(Parser { settings: self.clone(), format }))
    }
}

impl Parser {
    fn parse(&self, text: &[u8], read_at: Nanos) -> Option<Nanos> {
        let zone = &self.settings.timezone.0;
        let run = |belongs: fn(&u8) -> bool, from: usize| {
            from + text.iter().skip(from).take_while(|byte| belongs(byte)).count()
        };
        match &self.format {
            Format::Iso => {
                // A space may part the date from the time, and a comma the fraction.
                let end = run(|byte| byte.is_ascii_digit() || b":.,+-Zz".contains(byte), 11).min(text.len());
                let text = &text[..text[..end].iter().rposition(|byte| byte.is_ascii_alphanumeric())? + 1];
                let local =
                    || zone.to_timestamp(jiff::fmt::temporal::DateTimeParser::new().parse_datetime(text).ok()?).ok();
                time::rfc3339(text).or_else(|| local()?.as_nanosecond().try_into().ok())
            }
            Format::Unix { unit } => {
                let whole = run(u8::is_ascii_digit, 0);
                let fraction =
                    text.get(whole + 1..run(u8::is_ascii_digit, whole + 1)).filter(|_| text.get(whole) == Some(&b'.'));
                let places = std::iter::successors(Some(unit / 10), |place| Some(place / 10));
                let part: Nanos = fraction
                    .unwrap_or_default()
                    .iter()
                    .zip(places)
                    .map(|(digit, place)| Nanos::from(digit - b'0') * place)
                    .sum();
                str::from_utf8(&text[..whole]).ok()?.parse::<Nanos>().ok()?.checked_mul(*unit)?.checked_add(part)
            }
            Format::Fields(format) => time::resolve(BrokenDownTime::parse_prefix(format, text).ok()?.0, zone, read_at),
        }
    }
}

impl Interceptor for Parser {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome) {
        let (mut finder, mut missed) =
            (self.settings.pattern.as_ref().map(|pattern| (&pattern.0, pattern.0.capture_locations())), 0);
        // Neighbouring events often have the very same time.
        let mut last = (Vec::new(), None);
        rewrite(batch, outcome, |event, edit| {
            let text = subject(event, &self.settings.header);
            let found = match &mut finder {
                Some((regex, groups)) => regex
                    .captures_read(groups, text)
                    .map(|whole| groups.get(1).map_or(whole.as_bytes(), |(start, end)| &text[start..end])),
                None => Some(&text[..text.len().min(100)]),
            };
            if let Some(found) = found.filter(|found| *found != last.0) {
                last.0.clear();
                last.0.extend_from_slice(found);
                last.1 = self.parse(found, event.timestamp());
            }
            match found.and(last.1) {
                Some(time) => Attribute::Timestamp(time).pack(&mut edit.note),
                None => missed += 1,
            }
        });
        if missed > 0 {
            metrics::UNTIMED.with(&[]).add(missed);
            warn_rarely(
                "timestamp",
                format_args!("{missed} events have no time that `timestamp` can read, and keep the one they had"),
            );
        }
    }
}
