//! The times at which something is shown anew.

use std::time::{Duration, Instant};

pub struct Beat {
    every: Duration,
    pub due: Instant,
}

impl Beat {
    pub fn new(every: Duration) -> Self {
        let due = Instant::now() + every;
        Self { every, due }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.every);
    }

    /// Says yes once for each beat. It does not drift, and beats that were missed are left out.
    pub fn has_come(&mut self) -> bool {
        let Some(late) = Instant::now().checked_duration_since(self.due) else {
            return false;
        };
        self.due += self.every;
        if late > self.every / 2 {
            self.due += late;
        }
        true
    }
}
