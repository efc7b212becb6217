use std::{fmt, str::FromStr, time::SystemTime};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use sendoff_outbox::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A moment, written in RFC 3339. It also parses from a date or time in UTC, and from an age such as `15m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub SystemTime);

impl Time {
    /// Such as `5m 3s ago`, or `in 2h`.
    pub fn relative(&self) -> String {
        match self.0.elapsed() {
            Ok(age) => format!("{} ago", span(age.as_secs_f64())),
            Err(ahead) => format!("in {}", span(ahead.duration().as_secs_f64())),
        }
    }
}

/// Seconds in their two largest units, such as `3h 20m`.
pub fn span(seconds: f64) -> String {
    const UNITS: [(u64, char); 4] = [(86_400, 'd'), (3600, 'h'), (60, 'm'), (1, 's')];
    let whole = seconds as u64;
    let first = UNITS.iter().position(|(size, _)| whole >= *size).unwrap_or(3);
    let (size, unit) = UNITS[first];
    match UNITS.get(first + 1).map(|(smaller, unit)| (whole % size / smaller, unit)) {
        Some((rest @ 1.., next)) => format!("{}{unit} {rest}{next}", whole / size),
        _ => format!("{}{unit}", whole / size),
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Timestamp::try_from(self.0).unwrap_or(Timestamp::MAX).fmt(f)
    }
}

impl FromStr for Time {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        let ago = || Timestamp::now().checked_sub(humantime::parse_duration(text).ok()?).ok();
        let time = text.parse().ok().or_else(in_utc).or_else(ago);
        // PostgreSQL reads no year before the first in this form.
        let time = time.filter(|time: &Timestamp| TimeZone::UTC.to_datetime(*time).year() > 0);
        time.and_then(|time: Timestamp| time.try_into().ok()).map(Self).ok_or_else(|| {
            let forms =
                "an age such as 15m or 2d, a date such as 2027-01-02, or 2027-01-02T09:30:00Z";
            Error::Config(format!("a time is {forms}"))
        })
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_parse_as_people_type_them() {
        for text in ["2027-01-02", " 2027-01-02 00:00", "2027-01-02T01:00:00+01:00"] {
            assert_eq!(text.parse::<Time>().unwrap().to_string(), "2027-01-02T00:00:00Z");
        }
        assert_eq!("2d 3h".parse::<Time>().unwrap().relative(), "2d 3h ago");
        assert!("yesterday".parse::<Time>().is_err() && "2100y".parse::<Time>().is_err());
        assert_eq!([0.4, 60.0, 3725.0].map(span), ["0s", "1m", "1h 2m"]);
    }
}
