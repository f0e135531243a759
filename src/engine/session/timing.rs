//! Every duration that is derived from the granted session timeout, T.
//!
//! A promise depends on those marked **Safety**. Those marked **Tuning** trade load against how
//! long an outage the client survives; no value of theirs can cause two holders.

use std::time::Duration;

/// The shortest timeout that a server grants with ZooKeeper's sample configuration.
const USUAL_MINIMUM_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionTimeout(pub Duration);

/// The lease.
impl SessionTimeout {
    /// **Safety.** How long the lease lasts after an acknowledged write was sent. The remaining
    /// third is the margin for clock drift and for the holder to react.
    pub fn lease_after_write(self) -> Duration {
        self.0 * 2 / 3
    }

    /// **Safety.** The longest that a follower takes to report a session's activity to the leader:
    /// half a tick, where T is at least two ticks.
    pub fn touch_report_delay(self) -> Duration {
        self.0 / 4
    }

    /// **Safety.** The shortest timeout that a resume may set. The address has just granted T, but
    /// it may be a load balancer over servers that differ.
    pub fn min_timeout_after_resume(self) -> Duration {
        USUAL_MINIMUM_TIMEOUT.clamp(self.0 / 4, self.0 / 2)
    }

    /// **Tuning.** The remaining lease that a grant needs.
    pub fn min_lease_for_grant(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.** The time that a grant leaves for the next renewal to be acknowledged.
    pub fn renewal_margin(self) -> Duration {
        self.0 / 8
    }

    /// **Tuning.** The least extension of the lease that is worth a write outside the heartbeat.
    pub fn min_renewal_gain(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.** With less time than this left, a renewal does not wait for the heartbeat.
    pub fn urgent_renewal_threshold(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.** The least time between two recorded touches, which bounds their number.
    pub fn touch_sample_interval(self) -> Duration {
        self.0 / 64
    }

    /// **Tuning.**
    pub fn heartbeat_interval(self) -> Duration {
        self.0 / 8
    }

    /// **Tuning.** Each slow write renews the lease by less, so they follow each other sooner.
    pub fn slow_heartbeat_interval(self) -> Duration {
        self.0 / 16
    }
}

/// Connections.
impl SessionTimeout {
    /// **Tuning.** After this long without a reply, the client opens a second connection.
    pub fn unresponsive_after(self) -> Duration {
        self.0 / 4
    }

    /// **Safety** (progress). After this long without a reply a connection is closed, so that it
    /// cannot keep nodes alive for a client that receives nothing.
    pub fn close_unresponsive_after(self) -> Duration {
        self.0
    }

    /// **Tuning.** How long after the last reply a resume may start beside a slow migration. The
    /// shortened lease then still outlasts an outage of T/2, with T/48 left for the reconnect.
    pub fn resume_delay(self) -> Duration {
        (self.0 / 2 + self.0 / 48).saturating_sub(self.min_timeout_after_resume())
    }

    /// **Tuning.** How long each of two sessions is in use, if neither's nodes can migrate to the other.
    pub fn session_turn(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.** How long a new session waits unused for the reply to a resume. It leaves a third
    /// of the shortened lease for a migration.
    pub fn max_standby(self) -> Duration {
        self.min_timeout_after_resume() * 2 / 3
    }

    /// **Tuning.** A write that takes longer than this counts as slow.
    pub fn slow_write_threshold(self) -> Duration {
        self.0 / 16
    }

    /// **Tuning.** The longest that one connection attempt runs before the next starts beside it.
    pub fn max_attempt_stagger(self) -> Duration {
        self.0 / 8
    }

    /// **Tuning.** The longest pause between two passes over the servers.
    pub fn max_backoff(self) -> Duration {
        self.0 / 16
    }

    /// **Tuning.** The delays between attempts shrink toward the end of a lease, down to this.
    pub fn min_attempt_delay(self) -> Duration {
        self.0 / 128
    }

    /// **Tuning.** How long an inconsistent replica is avoided. A migration can still finish on it
    /// afterwards, if the other servers are unresponsive.
    pub fn server_exclusion_period(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.** How long a server's zxid may be behind before calls fail. The client's old
    /// session has expired by then.
    pub fn zxid_grace_period(self) -> Duration {
        self.0
    }
}

/// Large transfers.
impl SessionTimeout {
    /// **Tuning.** The window holds as many bytes as the connection carries in this time.
    pub fn window_transfer_time(self) -> Duration {
        self.0 / 16
    }

    /// **Tuning.** The lease that is left when the client stops waiting for a large transfer.
    pub fn reconnect_reserve(self) -> Duration {
        self.0 / 6
    }

    /// **Tuning.** A large transfer starts with a heartbeat, unless a write is more recent than this.
    pub fn max_renewal_age(self) -> Duration {
        self.0 / 32
    }

    /// **Tuning.** The longest that large requests wait for a new connection's small ones.
    pub fn max_transfer_delay(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.** Failed attempts at a transfer add up if they are less than this apart.
    pub fn transfer_history_duration(self) -> Duration {
        self.0 * 2
    }

    /// **Tuning.** How long equal requests fail at once, after the client has given up a transfer.
    pub fn transfer_refusal_period(self) -> Duration {
        self.0 / 2
    }
}

/// Background checks.
impl SessionTimeout {
    /// **Safety** (no orphans). How long after a reconnect a create from the old connection may
    /// still be applied.
    pub fn orphan_search_duration(self) -> Duration {
        self.0 * 3
    }

    /// **Tuning.**
    pub fn orphan_search_interval(self) -> Duration {
        self.0 / 4
    }

    /// **Tuning.**
    pub fn consistency_check_interval(self) -> Duration {
        self.0
    }
}
