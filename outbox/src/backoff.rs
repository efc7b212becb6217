use std::time::Duration;

use crate::settings::LONGEST_DURATION;

/// Delays that double from a first one up to a cap, with jitter.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
}

impl Backoff {
    /// Starts at `first` and never exceeds `cap`.
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap }
    }

    /// The delay after this many failures. Jitter takes up to a quarter off, so the cap holds.
    pub fn delay(&self, failures: u32) -> Duration {
        let factor = 2_u32.saturating_pow(failures.saturating_sub(1));
        let full = self.first.saturating_mul(factor).min(self.cap).min(LONGEST_DURATION);
        full - full.mul_f64(fastrand::f64() / 4.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap() {
        let backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(20));
        for (failures, full) in [(1, 4.0), (2, 8.0), (3, 16.0), (4, 20.0), (u32::MAX, 20.0)] {
            let delay = backoff.delay(failures).as_secs_f64();
            assert!((full * 0.75..=full).contains(&delay), "{delay} after {failures}");
        }
    }

    #[test]
    fn extreme_settings_stay_within_bounds() {
        assert!(Backoff::new(Duration::MAX, Duration::MAX).delay(u32::MAX) <= LONGEST_DURATION);
        assert_eq!(Backoff::new(Duration::ZERO, Duration::MAX).delay(u32::MAX), Duration::ZERO);
    }
}
