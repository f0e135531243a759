//! What earlier connections have shown about a request: its size, and whether it gets through.
//!
//! No backend reports how many bytes have arrived, so a slow transfer looks like a dead connection.
//! The two differ in that a slow transfer *stalls* the next connection too:
//!
//! | Stalls in a row | The request |
//! |---|---|
//! | 1 | counts as large, and gets all the time that the lease allows |
//! | 2 | also fills the window, so that it is not blamed for another request's size |
//! | 3 | is not sent again, and fails with `ErrorCode::TooLarge` |

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::sizes::{LARGE_BYTES, Read, ReplySizes, count_reply_bytes, count_request_bytes};
use super::timing::SessionTimeout;
use super::window::{Estimate, MAX_WINDOW_BYTES};
use crate::clock::Time;
use crate::connection::{Reply, ServerRequest};
use crate::engine::ids::ConnectionId;

const MAX_STALLS: u32 = 3;
/// A server closes the connection at once if a request exceeds its `jute.maxbuffer`.
const MAX_UNANSWERED_WRITES: u32 = 10;

pub struct TransferHistory {
    reply_sizes: ReplySizes,
    /// When a large request was last answered.
    pub last_transfer_at: Time,
    /// The key comes from [`identify_transfer`].
    attempts: FxHashMap<u64, Attempts>,
}

/// The attempts at one transfer since it last succeeded.
#[derive(Default)]
struct Attempts {
    stall_count: u32,
    /// Each connection counts once, however many equal requests it has in flight.
    last_stalled_connection: Option<ConnectionId>,
    /// How often it was sent, if it is a write.
    write_count: u32,
    expires_at: Time,
    /// An exhausted transfer outlasts `expires_at` while others stall, unless the last to stall all succeed.
    extended_until: Time,
}

impl TransferHistory {
    pub fn new() -> Self {
        Self {
            reply_sizes: ReplySizes::new(),
            last_transfer_at: Time::ZERO,
            attempts: FxHashMap::default(),
        }
    }

    pub fn estimate_request(&self, request: &ServerRequest, now: Time) -> Estimate {
        let stall_count = self.find_attempts(request, now).map_or(0, |found| found.stall_count);
        let byte_count = if stall_count + 1 >= MAX_STALLS {
            MAX_WINDOW_BYTES
        } else {
            count_request_bytes(request) + self.reply_sizes.estimate_reply_bytes(request)
        };
        let has_stalled = stall_count > 0;
        Estimate { byte_count, is_large: byte_count > LARGE_BYTES || has_stalled, has_stalled }
    }

    /// Whether `request` has failed too often to be sent again. Equal requests then fail for some
    /// time too, so that each of their callers does not start the attempts again.
    pub fn should_give_up(
        &mut self,
        request: &ServerRequest,
        timeout: SessionTimeout,
        now: Time,
    ) -> bool {
        if !self.find_attempts(request, now).is_some_and(Attempts::is_exhausted) {
            return false;
        }
        if let Some(attempts) =
            identify_transfer(request).and_then(|key| self.attempts.get_mut(&key))
        {
            attempts.expires_at = attempts.expires_at.min(now + timeout.transfer_refusal_period());
        }
        true
    }

    pub fn record_send(&mut self, request: &ServerRequest, timeout: SessionTimeout, now: Time) {
        if request.is_write()
            && let Some(key) = identify_transfer(request)
        {
            self.remove_expired(now);
            self.renew_attempts(key, timeout, now).write_count += 1;
        }
    }

    /// Returns the size of `request` and its `reply`.
    pub fn record_reply(&mut self, request: &ServerRequest, reply: &Reply, now: Time) -> usize {
        self.reply_sizes.record_reply(request, reply);
        let byte_count = count_request_bytes(request) + count_reply_bytes(reply);
        if byte_count > LARGE_BYTES {
            self.last_transfer_at = now;
        }
        if !self.attempts.is_empty()
            && let Some(attempts) =
                identify_transfer(request).and_then(|key| self.attempts.get_mut(&key))
            && attempts.is_exhausted()
        {
            // Its reply was too late, but it is not the cause of this connection's later stalls.
            attempts.last_stalled_connection = None;
        }
        byte_count
    }

    /// Any of `requests` may be the reason why their connection has no reply.
    pub fn record_stall<'a>(
        &mut self,
        requests: impl Iterator<Item = &'a ServerRequest>,
        connection: ConnectionId,
        timeout: SessionTimeout,
        now: Time,
    ) {
        self.remove_expired(now);
        for key in requests.filter_map(identify_transfer) {
            let attempts = self.renew_attempts(key, timeout, now);
            if attempts.last_stalled_connection.replace(connection) != Some(connection) {
                attempts.stall_count += 1;
            }
        }
        if self.attempts.values().any(|found| found.last_stalled_connection == Some(connection)) {
            // A caller whose earlier requests wait behind this stall has yet to get its refusal.
            for attempts in self.attempts.values_mut().filter(|attempts| attempts.is_exhausted()) {
                attempts.extended_until = now + timeout.transfer_refusal_period();
            }
        }
    }

    pub fn record_success(&mut self, request: &ServerRequest) {
        if !self.attempts.is_empty()
            && let Some(key) = identify_transfer(request)
            && let Some(succeeded) = self.attempts.remove(&key)
            && self.attempts.values().all(|other| succeeded.has_stalled_after(other))
        {
            self.attempts.values_mut().for_each(|attempts| attempts.extended_until = Time::ZERO);
        }
    }

    fn find_attempts(&self, request: &ServerRequest, now: Time) -> Option<&Attempts> {
        if self.attempts.is_empty() {
            return None;
        }
        self.attempts.get(&identify_transfer(request)?).filter(|found| found.is_current(now))
    }

    fn renew_attempts(&mut self, key: u64, timeout: SessionTimeout, now: Time) -> &mut Attempts {
        let attempts = self.attempts.entry(key).or_default();
        attempts.expires_at = now + timeout.transfer_history_duration();
        attempts
    }

    fn remove_expired(&mut self, now: Time) {
        self.attempts.retain(|_, attempts| attempts.is_current(now));
    }
}

impl Attempts {
    fn is_current(&self, now: Time) -> bool {
        now < self.expires_at.max(self.extended_until)
    }

    fn has_stalled_after(&self, other: &Self) -> bool {
        let get_number = |attempts: &Self| attempts.last_stalled_connection.map(|id| id.number);
        get_number(self) > get_number(other)
    }

    fn is_exhausted(&self) -> bool {
        self.stall_count >= MAX_STALLS || self.write_count >= MAX_UNANSWERED_WRITES
    }
}

/// A hash that is equal for all attempts at one transfer. `None` if `request` is certain to be small.
fn identify_transfer(request: &ServerRequest) -> Option<u64> {
    match request {
        // A store and its fence differ only in their data, and one may succeed without the other.
        ServerRequest::Create { path, data, .. } | ServerRequest::Set { path, data, .. } => {
            (data.len() > LARGE_BYTES).then(|| FxBuildHasher.hash_one((path, data)))
        }
        ServerRequest::Multi(parts) => parts.iter().find_map(identify_transfer),
        // A listing with a value's read counts as that read, which is then sent alone.
        ServerRequest::MultiRead(parts) => parts.last().and_then(identify_transfer),
        _ => Read::from_request(request).map(Read::compute_hash),
    }
}

#[cfg(test)]
mod tests {
    use std::iter;
    use std::time::Duration;

    use super::*;
    use crate::connection::Response;

    const TIMEOUT: SessionTimeout = SessionTimeout(Duration::from_secs(16));

    fn record_stall(history: &mut TransferHistory, request: &ServerRequest, second: u64) -> Time {
        let now = Time::ZERO + Duration::from_secs(second);
        let connection = ConnectionId { number: second, is_resume: false };
        history.record_stall(iter::once(request), connection, TIMEOUT, now);
        now
    }

    #[test]
    fn refusal_lasts_while_other_transfers_fail_and_ends_while_they_succeed() {
        let [refused, other, small] = ["/a", "/b", "/c"]
            .map(|path| ServerRequest::List { path: path.to_owned(), watch: false });
        for other_succeeds in [false, true] {
            let mut history = TransferHistory::new();
            let [.., mut now] =
                [1, 2, 3].map(|second| record_stall(&mut history, &refused, second));
            assert!(history.should_give_up(&refused, TIMEOUT, now));
            for second in [8, 13, 18] {
                record_stall(&mut history, &small, second);
                now = record_stall(&mut history, &other, second);
                history.record_success(&small);
                if other_succeeds {
                    history.record_success(&other);
                }
            }
            assert_eq!(history.should_give_up(&refused, TIMEOUT, now), !other_succeeds);
        }
    }

    #[test]
    fn stall_without_a_transfer_does_not_extend_a_refusal() {
        let refused = ServerRequest::List { path: "/a".to_owned(), watch: false };
        let mut history = TransferHistory::new();
        let [.., mut now] = [1, 2, 3].map(|second| record_stall(&mut history, &refused, second));
        history.record_reply(&refused, &Ok(Response::Children(Vec::new())), now);
        assert!(history.should_give_up(&refused, TIMEOUT, now));

        let connection = ConnectionId { number: 3, is_resume: false };
        for _ in 0..3 {
            now = now + Duration::from_secs(5);
            history.record_stall(iter::empty(), connection, TIMEOUT, now);
        }
        assert!(!history.should_give_up(&refused, TIMEOUT, now));
    }
}
