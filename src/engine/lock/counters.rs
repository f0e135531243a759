//! Counts waits and holds, for [`Stats`].

use std::time::Duration;

use crate::Stats;

#[derive(Default)]
pub struct LockCounters(Stats);

impl LockCounters {
    pub fn record_wait_started(&mut self) {
        self.0.waiters += 1;
    }

    pub fn record_grant(&mut self, time_waited: Duration) {
        self.record_wait_ended(time_waited);
        self.0.holders += 1;
        self.0.grants += 1;
    }

    pub fn record_give_up(&mut self, time_waited: Duration) {
        self.record_wait_ended(time_waited);
        self.0.gave_up += 1;
    }

    pub fn record_hold_ended(&mut self, time_held: Duration) {
        self.0.holders -= 1;
        self.0.time_held += time_held;
    }

    pub fn record_loss(&mut self) {
        self.0.losses += 1;
    }

    /// Adds the counts of locking to the session's counts of `traffic`.
    pub fn merge_into(&self, traffic: Stats) -> Stats {
        let Stats { requests, watch_events, connections, sessions, .. } = traffic;
        Stats { requests, watch_events, connections, sessions, ..self.0 }
    }

    fn record_wait_ended(&mut self, time_waited: Duration) {
        self.0.waiters -= 1;
        self.0.time_waited += time_waited;
    }
}
