//! Times as logs write them.

use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::TimeZone;

use super::{Nanos, SECOND, to_timestamp};

fn nanos(time: jiff::Timestamp) -> Option<Nanos> {
    time.as_nanosecond().try_into().ok()
}

pub fn rfc3339(text: &[u8]) -> Option<Nanos> {
    text.first().filter(|first| first.is_ascii_digit())?;
    nanos(jiff::fmt::temporal::DateTimeParser::new().parse_timestamp(text).ok()?)
}

/// Completes a parsed time: with `zone` if it has none, and with the latest year that does not
/// put it more than two days after `now`.
pub fn resolve(mut parsed: BrokenDownTime, zone: &TimeZone, now: Nanos) -> Option<Nanos> {
    let complete = |parsed: &BrokenDownTime| match parsed.offset().is_some() || parsed.timestamp().is_some() {
        true => nanos(parsed.to_timestamp().ok()?),
        false if parsed.iana_time_zone().is_some() => nanos(parsed.to_zoned_datetime().ok()?.timestamp()),
        false => nanos(zone.to_timestamp(parsed.to_datetime().ok()?).ok()?),
    };
    if parsed.year().is_some() || parsed.timestamp().is_some() {
        return complete(&parsed);
    }
    let year = zone.to_datetime(to_timestamp(now)).year();
    (year - 4..=year + 1).rev().find_map(|year| {
        parsed.set_year(Some(year)).ok()?;
        complete(&parsed).filter(|time| *time <= now + 2 * 86_400 * SECOND)
    })
}

#[test]
fn a_time_with_no_year_is_not_in_the_future() {
    let at = |text: &str, now: &str| {
        let parsed = jiff::fmt::strtime::parse("%b %d %H:%M", text).unwrap();
        to_timestamp(resolve(parsed, &TimeZone::UTC, rfc3339(now.as_bytes()).unwrap()).unwrap()).to_string()
    };
    assert_eq!(at("Dec 31 23:59", "2027-01-01T00:01:00Z"), "2026-12-31T23:59:00Z");
    assert_eq!(at("Jan 01 00:01", "2026-12-31T23:59:00Z"), "2027-01-01T00:01:00Z");
}
