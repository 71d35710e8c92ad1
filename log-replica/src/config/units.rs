//! Sizes and spans of time as text, for settings and for the command's flags alike.

use std::time::Duration;

use bytesize::ByteSize;

use super::Config;

impl Config {
    /// A number of bytes, or how to write one.
    #[doc(hidden)]
    pub fn parse_size(text: &str) -> Result<u64, String> {
        let advice = "write a size such as 64MiB or 4096 (MiB is 1024 KiB, and MB is 1000 kB)";
        text.parse().map(|ByteSize(bytes)| bytes).map_err(|_| advice.into())
    }

    /// A span of time, or how to write one.
    #[doc(hidden)]
    pub fn parse_duration(text: &str) -> Result<Duration, String> {
        // humantime skips spaces inside a number, so it would read `1 30m` as 130 minutes.
        let mut words = text.split_whitespace().zip(text.split_whitespace().skip(1));
        let is_digit = |c: char| c.is_ascii_digit();
        let splits_a_number = words.any(|(a, b)| a.ends_with(is_digit) && b.starts_with(is_digit));
        let advice = "write a time such as 500ms, 10s, 1h30m or 7d (m is minutes, and M is months)";
        humantime::parse_duration(text).ok().filter(|_| !splits_a_number).ok_or(advice.into())
    }

    /// A span in words, so that whoever wrote `6m` for six months sees how it was read.
    #[doc(hidden)]
    pub fn describe_duration(span: Duration) -> String {
        let seconds = span.as_secs_f64();
        let units = [("day", 86_400.0), ("hour", 3600.0), ("minute", 60.0)];
        let fitting = units.into_iter().find(|(_, length)| seconds >= *length);
        let (unit, length) = fitting.unwrap_or(("second", 1.0));
        let count = (seconds / length * 10.0).round() / 10.0;
        format!("{count} {unit}{}", if count == 1.0 { "" } else { "s" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_mean_what_the_manual_says() {
        for (text, bytes) in
            [("1MB", 1_000_000), ("1m", 1_000_000), ("1 mib", 1 << 20), ("1.5KiB", 1536)]
        {
            assert_eq!(Config::parse_size(text), Ok(bytes), "{text}");
        }
        for (text, words) in [("6m", "6 minutes"), ("6M", "182.6 days"), ("30m 30 min", "1 hour")] {
            assert_eq!(Config::describe_duration(Config::parse_duration(text).unwrap()), words);
        }
    }

    #[test]
    fn a_number_with_separators_is_refused() {
        for text in ["1,5GiB", "1,000", "1 000", "1.000", "1e6"] {
            assert!(Config::parse_size(text).is_err(), "{text}");
        }
        for text in ["1 30m", "1,5h", "1:30", "30", "1h 30"] {
            assert!(Config::parse_duration(text).is_err(), "{text}");
        }
    }
}
