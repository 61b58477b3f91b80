//! Durations as users type and read them.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// Reads `90s`, `1h 30m`, or Slurm's `HH:MM:SS` and `D-HH:MM:SS`.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.parse::<f64>().is_ok() {
        return Err(format!("`{text}` has no unit; write {text}s or {text}m"));
    }
    // To humantime a capital M is a month.
    let duration =
        parse_clock(text).or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    match duration {
        Some(Duration::ZERO) => Err("the duration must be more than zero".into()),
        Some(duration) if duration > LONGEST => Err(format!("`{text}` is more than 10 years")),
        Some(duration) => Ok(duration),
        None => Err(format!("`{text}` is not a duration; write 90s, 10m, 2h or HH:MM:SS")),
    }
}

fn parse_clock(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let [hours, minutes, seconds] = clock.split(':').collect::<Vec<_>>().try_into().ok()?;
    [(days, 86_400), (hours, 3600), (minutes, 60), (seconds, 1)]
        .into_iter()
        .map(|(count, unit)| {
            Some(Duration::from_secs(u64::from(count.parse::<u32>().ok()?) * unit))
        })
        .sum()
}

/// Cuts to the millisecond, which keeps the numbers in the run's files short.
pub fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1e3
}

/// The two largest units: `2h 05m`, `3m 20s`, `45s`, `0.3s`.
pub fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m {:02}s", s / 60, s % 60),
        s => format!("{}h {:02}m", s / 3600, s / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_units_and_slurm_clocks() {
        for (text, seconds) in [
            ("90s", 90),
            ("10m", 600),
            ("10M", 600),
            ("10 min", 600),
            ("1h 30m", 5400),
            ("00:10:00", 600),
            ("1-00:00:01", 86_401),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_ambiguous_or_absurd() {
        assert_eq!(parse("10").unwrap_err(), "`10` has no unit; write 10s or 10m");
        for text in ["10:00", "", "-5s", "0s", "soon", "99999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
