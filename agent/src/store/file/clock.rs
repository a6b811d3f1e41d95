//! When files rotate, on a local clock that may jump.

use jiff::tz::{Offset, TimeZone};

use crate::event::{Nanos, SECOND, to_timestamp};

const HOUR: Nanos = 3600 * SECOND;
const WEEK: Nanos = 7 * 24 * HOUR;

/// The first moment after `now` at which the local time is a multiple of `period`, plus `shift`.
pub fn next_rotation(now: Nanos, period: Nanos, shift: Nanos, zone: &TimeZone) -> Nanos {
    // 1970 began on a Thursday.
    let shift = shift + if period % WEEK == 0 { 4 * 24 * HOUR } else { 0 };
    let offset = Nanos::from(zone.to_offset(to_timestamp(now)).seconds()) * SECOND;
    let mut local = now + offset - (now + offset - shift).rem_euclid(period) + period;
    // An hour that comes twice is two hours of logs, but a day is one however long it is.
    if period <= HOUR {
        return local - offset;
    }
    loop {
        let moment = zone.to_timestamp(Offset::UTC.to_datetime(to_timestamp(local)));
        match moment.map_or(Nanos::MAX, |moment| moment.as_nanosecond() as Nanos) {
            moment if moment > now => return moment,
            _ => local += period,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotations(from: &str, period: Nanos, shift: Nanos, zone: &str) -> [String; 3] {
        let zone = TimeZone::get(zone).unwrap();
        let mut now = from.parse::<jiff::Timestamp>().unwrap().as_nanosecond() as Nanos;
        [(); 3].map(|()| {
            now = next_rotation(now, period, shift, &zone);
            to_timestamp(now).to_zoned_datetime(zone.clone()).strftime("%d %H:%M%z").to_string()
        })
    }

    #[test]
    fn days_turn_at_local_midnight_whatever_their_length() {
        assert_eq!(rotations("2026-01-01T00:00Z", 24 * HOUR, 0, "Asia/Tokyo")[0], "02 00:00+0900");
        let short = rotations("2026-03-07T12:00Z", 24 * HOUR, 0, "America/New_York");
        assert_eq!(short, ["08 00:00-0500", "09 00:00-0400", "10 00:00-0400"]);
        let long = rotations("2026-10-31T12:00Z", 24 * HOUR, 0, "America/New_York");
        assert_eq!(long, ["01 00:00-0400", "02 00:00-0500", "03 00:00-0500"]);
    }

    #[test]
    fn a_moment_that_is_skipped_or_repeated_rotates_once() {
        let skipped = rotations("2026-03-28T12:00Z", 24 * HOUR, 5 * HOUR / 4, "Europe/London");
        assert_eq!(skipped, ["29 02:15+0100", "30 01:15+0100", "31 01:15+0100"]);
        let repeated = rotations("2026-10-24T12:00Z", 24 * HOUR, 5 * HOUR / 4, "Europe/London");
        assert_eq!(repeated, ["25 01:15+0100", "26 01:15+0000", "27 01:15+0000"]);
        let within_the_repeat = rotations("2026-10-25T01:05Z", 24 * HOUR, 5 * HOUR / 4, "Europe/London");
        assert_eq!(within_the_repeat[0], "26 01:15+0000");
    }

    #[test]
    fn a_repeated_hour_is_two_files_and_weeks_begin_on_monday() {
        let hours = rotations("2026-11-01T04:30Z", HOUR, 0, "America/New_York");
        assert_eq!(hours, ["01 01:00-0400", "01 01:00-0500", "01 02:00-0500"]);
        assert_eq!(rotations("2026-01-01T00:00Z", WEEK, 0, "UTC")[0], "05 00:00+0000");
    }
}
