//! Text with `{fields}` of an event and strftime fields of its time.

use std::io::Write;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use jiff::fmt::strtime;
use jiff::tz::TimeZone;

use crate::event::{Event, HOST_HEADER, Nanos, SECOND, to_timestamp};
use crate::settings::{suggestion, text_setting};

/// Stands for `{seq}` in a rendered path, where no other NUL can be.
pub const SEQ_MARK: u8 = 0;
const SEQ_WIDTH: usize = 6;

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Literal(Vec<u8>),
    /// Literal text that has strftime fields in it.
    Time(String),
    Category,
    Header {
        name: String,
        default: Option<String>,
    },
    Collector,
    Ip,
    Bucket {
        width: usize,
    },
    Seq {
        width: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    text: String,
    parts: Vec<Part>,
}
text_setting!(Template, "template", "a string", numeric: true);

impl FromStr for Template {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Template> {
        ensure!(!text.contains('\0'), "a template cannot hold a NUL");
        let (mut parts, mut literal, mut rest) = (Vec::new(), String::new(), text);
        while let Some(at) = rest.find(['{', '}']) {
            literal.push_str(&rest[..at]);
            rest = &rest[at..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                literal.push_str(&rest[..1]);
                rest = &rest[2..];
                continue;
            }
            let field = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (field, after) = field.context("a brace has no partner; write {{ or }} for a plain one")?;
            parts.extend(literal_part(std::mem::take(&mut literal))?);
            parts.push(field_part(field)?);
            rest = after;
        }
        parts.extend(literal_part(literal + rest)?);
        Ok(Template { text: text.to_owned(), parts })
    }
}

/// Text that a template leaves as it is.
pub fn literal(text: &str) -> String {
    text.replace('%', "%%").replace('{', "{{").replace('}', "}}")
}

fn literal_part(text: String) -> Result<Option<Part>> {
    if !text.contains('%') {
        return Ok((!text.is_empty()).then(|| Part::Literal(text.into())));
    }
    strtime::format(&text, &to_timestamp(0).to_zoned_datetime(TimeZone::UTC))
        .with_context(|| format!("{text:?} has a wrong time field; write %% for a plain percent sign"))?;
    Ok(Some(Part::Time(text)))
}

fn field_part(field: &str) -> Result<Part> {
    let (name, default) =
        field.split_once('|').map_or((field, None), |(name, default)| (name, Some(default.to_owned())));
    if let Some(name) = name.strip_prefix("header.").or((name == "host").then_some("host")) {
        ensure!(!name.is_empty(), "{{header.}} needs a name, as in {{header.zone}}");
        return Ok(Part::Header { name: name.to_owned(), default });
    }
    let (name, width) = field.split_once(':').map_or((field, None), |(name, width)| (name, Some(width)));
    let width =
        width.map(|digits| digits.parse().ok().filter(|width| *width <= 20).context("a width is 0 to 20 digits"));
    Ok(match (name, width.transpose()?) {
        ("category", None) => Part::Category,
        ("collector", None) => Part::Collector,
        ("ip", None) => Part::Ip,
        ("bucket", width) => Part::Bucket { width: width.unwrap_or(0) },
        ("seq", width) => Part::Seq { width: width.unwrap_or(SEQ_WIDTH) },
        _ => bail!(
            "unknown field {{{field}}}; {}",
            suggestion(name, ["category", "host", "collector", "bucket", "seq"])
                .unwrap_or("use {category}, {host}, {collector}, {ip}, {bucket}, {seq} or {header.NAME}".into())
        ),
    })
}

impl Template {
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The width of each `{seq}`.
    pub fn seq_widths(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter_map(|part| match part {
            Part::Seq { width } => Some(*width),
            _ => None,
        })
    }

    /// Whether senders have a say in the result.
    pub fn has_values(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Category | Part::Header { .. }))
    }

    pub fn has_bucket(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Bucket { .. }))
    }

    /// Whether an attribute in some event's note could change the result.
    pub fn reads(&self, attribute: crate::event::Attribute) -> bool {
        use crate::event::Attribute::{Category, Header, NoHeader, Timestamp};
        self.parts.iter().any(|part| match (part, attribute) {
            (Part::Category, Category(_)) | (Part::Time(_), Timestamp(_)) => true,
            (Part::Header { name, .. }, Header(other, _) | NoHeader(other)) => name.as_bytes() == other,
            _ => false,
        })
    }

    /// With the category filled in, and a zero for every other field.
    pub fn sample(&self, category: &str) -> String {
        String::from_iter(self.parts.iter().map(|part| match part {
            Part::Literal(text) => String::from_utf8_lossy(text).into_owned(),
            Part::Time(format) => {
                strtime::format(format, &to_timestamp(0).to_zoned_datetime(TimeZone::UTC)).unwrap_or_default()
            }
            Part::Category => category.into(),
            _ => "0".into(),
        }))
    }

    /// The directory that all rendered paths lie under, as far as the literal start tells.
    pub fn fixed_dir(&self) -> &str {
        let fixed = &self.text[..self.text.find(['{', '}', '%']).unwrap_or(self.text.len())];
        &fixed[..fixed.rfind('/').map_or(0, |slash| slash + 1)]
    }
}

/// Times are floored to a multiple of the first, plus the second.
pub type Rounding = (Nanos, Nanos);

/// A template with its clock, and the last time that it formatted.
pub struct Renderer {
    parts: Vec<Part>,
    zone: TimeZone,
    round: Option<Rounding>,
    /// In a path, the most bytes that one value may take; `None` copies values as they are.
    value_limit: Option<usize>,
    /// Formats without fractions of a second are formatted once a second.
    grain: Nanos,
    formatted_at: Option<Nanos>,
    formatted: Vec<String>,
}

impl Renderer {
    pub fn for_text(template: &Template, zone: TimeZone) -> Renderer {
        let fractional = template
            .text
            .split('%')
            .skip(1)
            .any(|field| field.trim_start_matches(|c: char| !c.is_ascii_alphabetic()).starts_with(['f', 'N']));
        let grain = if fractional { 1 } else { SECOND };
        let parts = template.parts.clone();
        Renderer { parts, zone, round: None, value_limit: None, grain, formatted_at: None, formatted: Vec::new() }
    }

    /// Renders paths, relative ones under `base`, in which each value stays within one name.
    pub fn for_path(template: &Template, base: &Path, zone: TimeZone, round: Option<Rounding>) -> Renderer {
        /// Of a name's 255 bytes, the rest is for sequence numbers, dates and working suffixes.
        const ROOM: usize = 200;
        let room_per_value = |name: &str| ROOM.saturating_sub(name.len()) / name.matches('{').count().max(1);
        let limit = template.text.split('/').filter(|name| name.contains('{')).map(room_per_value).min();
        let mut renderer =
            Renderer { round, value_limit: Some(limit.unwrap_or(ROOM)), ..Renderer::for_text(template, zone) };
        if !template.text.starts_with('/') {
            renderer.parts.insert(0, Part::Literal(base.join("").into_os_string().into_encoded_bytes()));
        }
        renderer
    }

    /// Appends the text for an event at a time.
    pub fn render(&mut self, event: &Event, time: Nanos, bucket: Option<u32>, out: &mut Vec<u8>) {
        self.format_time(time);
        let mut times = self.formatted.iter();
        let put = |value: &[u8], out: &mut Vec<u8>| match self.value_limit {
            Some(limit) => escape(value, limit, out),
            None => out.extend_from_slice(value),
        };
        for part in &self.parts {
            match part {
                Part::Literal(text) => out.extend_from_slice(text),
                Part::Time(_) => out.extend_from_slice(times.next().map_or(&[], |text| text.as_bytes())),
                Part::Category => put(event.category(), out),
                Part::Collector => put(crate::process::HOST_NAME.as_bytes(), out),
                Part::Ip => put(crate::process::HOST_ADDRESS.as_bytes(), out),
                Part::Bucket { width } => _ = write!(out, "{:0width$}", bucket.unwrap_or(0)),
                Part::Seq { .. } => out.push(SEQ_MARK),
                Part::Header { name, default } => match (event.header(name.as_bytes()), default) {
                    (Some(value), _) => put(value, out),
                    (None, Some(default)) => out.extend_from_slice(default.as_bytes()),
                    (None, None) if name.as_bytes() == HOST_HEADER => put(crate::process::HOST_NAME.as_bytes(), out),
                    (None, None) if self.value_limit.is_some() => out.extend_from_slice(b"%none"),
                    (None, None) => {}
                },
            }
        }
    }

    fn format_time(&mut self, time: Nanos) {
        let tick = time.div_euclid(self.grain);
        if self.formatted_at.replace(tick) == Some(tick) {
            return;
        }
        let offset = Nanos::from(self.zone.to_offset(to_timestamp(time)).seconds()) * SECOND;
        let excess = self.round.map_or(0, |(period, shift)| time.saturating_add(offset - shift).rem_euclid(period));
        // Floored on the local clock, so that a day that is 23 hours long still has one name.
        let fixed = TimeZone::fixed(self.zone.to_offset(to_timestamp(time)));
        let floored = to_timestamp(time.saturating_sub(excess)).to_zoned_datetime(fixed);
        let civil = floored.datetime();
        let zoned = floored.with_time_zone(self.zone.clone());
        let zoned =
            if zoned.datetime() == civil { zoned } else { self.zone.to_zoned_datetime(civil).unwrap_or(floored) };
        let formats = self.parts.iter().filter_map(|part| match part {
            Part::Time(format) => Some(strtime::format(format, &zoned).unwrap_or_default()),
            _ => None,
        });
        self.formatted = formats.collect();
    }
}

/// Writes a value so that it is part of one file name, and differs from every other value's.
fn escape(value: &[u8], limit: usize, out: &mut Vec<u8>) {
    const HASH_SIZE: usize = 12;
    let plain = |byte: &u8| (b' '..=b'~').contains(byte) && !matches!(byte, b'/' | b'%' | b'\\');
    if value.is_empty() {
        return out.extend_from_slice(b"%empty");
    }
    if value.len() <= limit && value[0] != b'.' && value.iter().all(plain) {
        return out.extend_from_slice(value);
    }
    let mut escaped = String::new();
    let percent = |bytes: &[u8], escaped: &mut String| escaped.extend(bytes.iter().map(|byte| format!("%{byte:02X}")));
    for chunk in value[..value.len().min(limit + 4)].utf8_chunks() {
        for character in chunk.valid().chars() {
            let special = matches!(character, '/' | '%' | '\\') || (character == '.' && escaped.is_empty());
            match special || character.is_control() {
                true => percent(character.encode_utf8(&mut [0; 4]).as_bytes(), &mut escaped),
                false => escaped.push(character),
            }
        }
        percent(chunk.invalid(), &mut escaped);
    }
    if escaped.len() > limit {
        escaped.truncate(escaped.floor_char_boundary(limit.saturating_sub(2 * HASH_SIZE + 2)));
        escaped += "%~";
        escaped += &crate::process::sha256_hex(value)[..2 * HASH_SIZE];
    }
    out.extend_from_slice(escaped.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Attribute, Batch, Shared};

    fn path(template: &str, category: &[u8], zone: &str, time: &str, round: Option<Nanos>) -> String {
        let shared = Shared::default().with([Attribute::Category(category), Attribute::Header(b"zone", b"eu")]);
        let time = time.parse::<jiff::Timestamp>().unwrap().as_nanosecond() as Nanos;
        let zone = zone.parse::<crate::settings::Zone>().unwrap().0;
        let mut out = Vec::new();
        Renderer::for_path(&template.parse().unwrap(), Path::new("/logs"), zone, round.map(|period| (period, 0)))
            .render(&Batch::new(shared, Default::default()).common(), time, Some(7), &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn fields_and_local_time_are_filled_in() {
        let template = "{category}/{header.zone}{header.rack|-}{bucket:3}/%F_%H%M{{x}}";
        let rendered = path(template, b"web", "Asia/Tokyo", "2026-03-01T15:17:09Z", Some(600 * SECOND));
        assert_eq!(rendered, "/logs/web/eu-007/2026-03-02_0010{x}");
    }

    #[test]
    fn a_day_keeps_its_name_across_a_clock_change() {
        for time in ["2026-03-08T05:00:00Z", "2026-03-09T03:59:59Z"] {
            assert_eq!(
                path("%F %H%z", b"", "America/New_York", time, Some(86_400 * SECOND)),
                "/logs/2026-03-08 00-0500"
            );
        }
    }

    #[test]
    fn hostile_values_stay_distinct_single_names() {
        let (long, longer) = (vec![b'a'; 300], vec![b'a'; 301]);
        let values: [&[u8]; 14] = [
            b"",
            b".",
            b"..",
            b"../../x",
            b"/",
            b"%2F",
            b"a\0b",
            b"a\nb",
            b"\xff",
            b"%FF",
            b"%empty",
            "日志".as_bytes(),
            &long,
            &longer,
        ];
        let names = values.map(|value| path("{category}", value, "UTC", "2026-01-01T00:00:00Z", None)[6..].to_owned());
        for name in &names {
            assert!(
                !name.is_empty() && name.len() <= 200 && !name.starts_with('.') && !name.contains(['/', '\0', '\n']),
                "{name}"
            );
        }
        assert_eq!(names.iter().collect::<std::collections::HashSet<_>>().len(), names.len());
        assert_eq!(names[11], "日志");
    }

    #[test]
    fn a_misspelt_field_gets_a_suggestion() {
        assert!("{categroy}".parse::<Template>().unwrap_err().to_string().contains("did you mean `category`"));
        assert!("a{b".parse::<Template>().is_err() && "100%".parse::<Template>().is_err());
    }

    #[test]
    fn broken_templates_are_refused_or_rendered() {
        crate::fuzz::mutations(b"{category}/{header.a|b}{bucket:3}/%F_%-H%3f%%{{x}}{seq:5}{host}", |text| {
            let text = String::from_utf8_lossy(text);
            if text.parse::<Template>().is_ok() {
                assert!(path(&text, b"web", "UTC", "2026-01-01T00:00:00Z", None).len() < 1 << 16);
            }
        });
    }
}
