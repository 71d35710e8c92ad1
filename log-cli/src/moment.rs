//! Moments in time, as people and programs write them. What could mean two things is refused.

use std::fmt;
use std::str::FromStr;

use jiff::fmt::temporal::Pieces;
use jiff::fmt::{rfc2822, strtime};
use jiff::tz::{Disambiguation, TimeZone};
use jiff::{SignedDuration, Timestamp, civil};
use tidelog::cluster::Config;
use tidelog::{Log, Offset, Result};

use crate::terminal::say;

/// A number is refused as Unix milliseconds if, read in another way, it is at most this many
/// seconds (twenty years) from now.
const PLAUSIBLE_SECONDS: u64 = 20 * 365 * 86_400;

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// In Unix milliseconds.
    millis: i64,
    /// It was written without an offset, and taken as UTC.
    lacks_offset: bool,
}

/// In Unix milliseconds.
pub fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub fn show(millis: i64) -> String {
    match Timestamp::from_millisecond(millis) {
        Ok(time) => time.strftime("%FT%TZ").to_string(),
        Err(_) => millis.to_string(),
    }
}

/// Rounds down, so that a reader who starts there skips nothing.
fn to_millis(since_epoch: SignedDuration) -> Option<i64> {
    since_epoch.as_nanos().div_euclid(1_000_000).try_into().ok()
}

/// Unix milliseconds for a date and time that says its offset from UTC or its time zone.
pub fn parse_timestamp(text: &str) -> Result<i64, String> {
    let text = text.trim();
    // RFC 2822 reads any zone name that it does not know, such as CET, as UTC.
    let is_offset = |zone: &str| zone.starts_with(['+', '-']) || ["GMT", "UTC"].contains(&zone);
    let time = match text.rsplit_once(' ').filter(|(_, zone)| is_offset(zone)) {
        Some((rest, zone)) => {
            let zone = if zone.starts_with(['+', '-']) { zone } else { "+0000" };
            let mail = rfc2822::DateTimeParser::new().parse_timestamp(format!("{rest} {zone}"));
            mail.or_else(|_| format!("{rest}{zone}").parse())
        }
        // A time that a zone has twice or never, when its clocks change, needs an offset too.
        None if text.ends_with(']') => jiff::fmt::temporal::DateTimeParser::new()
            .disambiguation(Disambiguation::Reject)
            .parse_zoned_datetime(text)
            .map(|zoned| zoned.timestamp()),
        None => text.parse(),
    };
    let advice = "write a date and time with its offset, such as 2026-01-31T08:00:00+05:00";
    let time = time.map_err(|cause| format!("{advice} ({cause})"))?;
    to_millis(time.as_duration()).ok_or(advice.into())
}

fn parse_as_utc(text: &str) -> Option<i64> {
    let pieces = Pieces::parse(text).ok()?;
    if pieces.offset().is_some() || pieces.time_zone_annotation().is_some() {
        return None;
    }
    let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    to_millis(TimeZone::UTC.to_timestamp(time).ok()?.as_duration())
}

/// What else `number` may well stand for, and how to write that.
fn other_reading(number: i64, now: i64) -> Option<(&'static str, String)> {
    let is_near = |seconds: i64| seconds.abs_diff(now / 1000) <= PLAUSIBLE_SECONDS;
    for (unit, per_second) in
        [("Unix seconds", 1), ("Unix microseconds", 1_000_000), ("Unix nanoseconds", 1_000_000_000)]
    {
        if is_near(number / per_second) {
            return Some((unit, format!("@{}", number / per_second)));
        }
    }
    // A year, a date, or a date and time, without separators.
    let digits = number.to_string();
    let rest =
        "00000101000000".get(digits.len()..).filter(|_| [4, 8, 12, 14].contains(&digits.len()))?;
    let time: civil::DateTime =
        strtime::parse("%Y%m%d%H%M%S", digits + rest).ok()?.to_datetime().ok()?;
    let time = TimeZone::UTC.to_timestamp(time).ok()?;
    is_near(time.as_second()).then(|| ("a date", show(time.as_millisecond())))
}

impl Moment {
    fn parse(text: &str, now: i64) -> Result<Self, String> {
        let exact = |millis| Self { millis, lacks_offset: false };
        if let Ok(number) = text.parse::<i64>() {
            return other_reading(number, now).map_or(Ok(exact(number)), |(what, spelling)| {
                Err(format!(
                    "a number means Unix milliseconds, but this looks like {what}: write \
                     {spelling} for that, or @{}.{:03} for so many milliseconds",
                    number / 1000,
                    number % 1000
                ))
            });
        }
        if let Some(seconds) = text.strip_prefix('@') {
            let span = seconds.parse::<f64>().ok().and_then(|_| format!("{seconds}s").parse().ok());
            return span.and_then(to_millis).map(exact).ok_or("write Unix seconds after @".into());
        }
        if let Ok(span) = Config::parse_duration(text.trim_end_matches(" ago")) {
            return Ok(exact(now.saturating_sub(span.as_millis().try_into().unwrap_or(i64::MAX))));
        }
        if let Some(millis) = parse_as_utc(text) {
            return Ok(Self { millis, lacks_offset: true });
        }
        parse_timestamp(text).map(exact).map_err(|advice| {
            format!("give how long ago (7d), Unix milliseconds or @SECONDS, or {advice}")
        })
    }

    /// In Unix milliseconds.
    pub fn millis(self) -> i64 {
        self.millis
    }

    /// Tells a user who may have meant local time that it was taken as UTC.
    pub fn warn_of_zone(self) {
        let time = Timestamp::from_millisecond(self.millis).ok().filter(|_| self.lacks_offset);
        let local = time.map(|time| time.to_zoned_datetime(TimeZone::system()));
        if let Some(local) = local.filter(|local| local.offset().seconds() != 0) {
            say(format!(
                "tidelog: the time has no offset, so it is read as {}; for local time, give the \
                 time of day and add {}",
                show(self.millis),
                local.strftime("%:z")
            ));
        }
    }

    /// Where to read from so as to skip no entry of this time or later.
    pub fn offset_in(self, log: &Log) -> Result<Offset> {
        log.offset_at(self.millis)
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&show(self.millis))
    }
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim(), now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2026-01-31T03:00:00Z
    const THEN: i64 = 1_769_828_400_000;
    const NOW: i64 = THEN + 3_600_000;

    #[test]
    fn the_usual_spellings_of_one_moment_agree() {
        for text in [
            "2026-01-31T03:00:00Z",
            "2026-01-31t03:00:00z",
            "2026-01-31T08:00:00.000+05:00",
            "2026-01-31T08:00:00,000999+05:00",
            "2026-01-31T08:30+05:30",
            "2026-01-30T19:00:00-0800",
            "2026-01-31 08:00:00+05",
            "2026-01-31 08:00:00 +0500",
            "2026-01-31 03:00:00 UTC",
            "2026-01-31 03:00",
            "20260131T030000Z",
            "Sat, 31 Jan 2026 08:00:00 +0500",
            "Sat, 31 Jan 2026 03:00:00 GMT",
            "1769828400000",
            "@1769828400",
            "@1769828400.0009",
            "1h",
            "60 min ago",
        ] {
            assert_eq!(Moment::parse(text, NOW).map(|it| it.millis), Ok(THEN), "{text}");
        }
    }

    #[test]
    fn what_could_mean_two_things_is_refused_with_a_way_to_write_it() {
        for (text, advice) in [
            ("1769828400", "@1769828400 for that"),
            ("1769828400000000", "microseconds"),
            ("1769828400000000000", "nanoseconds"),
            ("2026", "2026-01-01T00:00:00Z"),
            ("20260131", "2026-01-31T00:00:00Z"),
            ("20260131030000", "2026-01-31T03:00:00Z"),
            ("1769828400.5", "@SECONDS"),
            ("01/02/2026", "with its offset"),
            ("2026-02-30", "with its offset"),
            ("2026-01-31 08:00:00 PKT", "with its offset"),
            ("Sat, 31 Jan 2026 04:00:00 CET", "with its offset"),
            ("2026-01-31T08:00:00.000 05:00", "with its offset"),
            ("2026-01-31 8:00 PM", "with its offset"),
            ("2026-10-25T02:30[Europe/Berlin]", "with its offset"),
            ("08:00", "with its offset"),
        ] {
            let refusal = Moment::parse(text, NOW).unwrap_err();
            assert!(refusal.contains(advice), "{text}: {refusal}");
        }
    }
}
