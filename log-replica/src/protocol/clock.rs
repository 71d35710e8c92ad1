//! The protocol's own time, which passes only while the node is running.
//!
//! A node that was paused, or whose clock jumped, has not seen its peers fall silent: it was not
//! listening. So one step never counts for more than a small part of any timeout. Safety does not
//! depend on time at all.

use std::time::Duration;

#[derive(Debug)]
pub(crate) struct Clock {
    driver: Duration,
    own: Duration,
    longest_step: Duration,
}

impl Clock {
    pub fn new(driver: Duration, longest_step: Duration) -> Self {
        Self { driver, own: Duration::ZERO, longest_step }
    }

    /// Takes the driver's time and returns the protocol's.
    pub fn advance(&mut self, driver: Duration) -> Duration {
        self.own += driver.saturating_sub(self.driver).min(self.longest_step);
        self.driver = driver;
        self.own
    }

    /// Takes the driver's time, and lets none of the protocol's pass.
    pub fn skip_to(&mut self, driver: Duration) {
        self.driver = driver;
    }

    /// The driver's time at which the protocol's will be `own`.
    pub fn driver_time(&self, own: Duration) -> Duration {
        self.driver.saturating_add(own.saturating_sub(self.own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jumps_in_either_direction_count_for_little() {
        let ms = Duration::from_millis;
        let mut clock = Clock::new(ms(1000), ms(50));
        assert_eq!(clock.advance(ms(1010)), ms(10));
        assert_eq!(clock.advance(ms(9000)), ms(60));
        assert_eq!(clock.advance(ms(5)), ms(60));
        assert_eq!(clock.driver_time(ms(80)), ms(25));
    }
}
