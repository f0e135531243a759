//! The connection attempts of the whole process: how many may start, and in which order.
//!
//! Each attempt takes one of its server's permits. A success returns the permit at once, and renews
//! those of the attempts behind it, so a server that works sets the rate. Any other permit expires,
//! even if its attempt is still running. So a server that refuses gets a bounded rate of attempts,
//! and unanswered attempts cannot keep new ones from a server that has recovered, or that is one of
//! several behind a load balancer.
//!
//! A client starts no attempt while another of its attempts has a permit. Each surplus session
//! costs two writes, which would overload servers that are already slow.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

const PERMIT_DURATION: Duration = Duration::from_millis(200);
/// How long a permit lasts after the success of an attempt ahead of it.
const RENEWAL_DURATION: Duration = Duration::from_millis(500);
/// How long a success holds back the client's waiting attempts, while it checks the server's zxid.
const ZXID_CHECK_DURATION: Duration = Duration::from_millis(500);
/// A server's number of permits at first, and while attempts succeed.
const MAX_PERMIT_COUNT: usize = 64;
/// A server's number of permits while no attempt succeeds.
const MIN_PERMIT_COUNT: usize = 8;
/// A success adds this many permits. One of them replaces its own, if a slow server let that expire.
const PERMITS_PER_SUCCESS: usize = 2;
/// The earliest deadline goes first. A holder's is the end of its lease, and at most this far ahead.
const MAX_HOLDER_DELAY: Duration = Duration::from_secs(10);
/// The deadline of a client that holds no lock is this far ahead.
const NON_HOLDER_DELAY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ClientId(pub u64);

/// Identifies an attempt that has started.
pub(super) struct Permit {
    server: String,
    client: ClientId,
    /// A later attempt has a larger number.
    number: u64,
}

pub(super) struct AttemptQueue<A> {
    /// The servers that have a waiting attempt or a permit in use.
    servers: FxHashMap<String, ServerQueue<A>>,
    /// When each client's attempt has succeeded, for [`ZXID_CHECK_DURATION`].
    recent_successes: FxHashMap<ClientId, Instant>,
    last_number: u64,
}

struct ServerQueue<A> {
    /// The key is the deadline and a number.
    waiting: BTreeMap<(Instant, u64), WaitingAttempt<A>>,
    /// The permits in use, by their number.
    permits: BTreeMap<u64, PermitState>,
    permit_count: usize,
}

struct WaitingAttempt<A> {
    attempt: A,
    client: ClientId,
    queued_at: Instant,
}

struct PermitState {
    /// `None` once the attempt has failed.
    client: Option<ClientId>,
    expires_at: Instant,
}

impl<A> AttemptQueue<A> {
    pub fn new() -> Self {
        let (servers, recent_successes) = Default::default();
        Self { servers, recent_successes, last_number: 0 }
    }

    pub fn push(
        &mut self,
        attempt: A,
        server: &str,
        client: ClientId,
        lease_remaining: Option<Duration>,
        now: Instant,
    ) {
        let deadline =
            now + lease_remaining.map_or(NON_HOLDER_DELAY, |lease| lease.min(MAX_HOLDER_DELAY));
        self.last_number += 1;
        let queue = self.servers.entry(server.to_owned()).or_insert_with(ServerQueue::new);
        let waiting = WaitingAttempt { attempt, client, queued_at: now };
        queue.waiting.insert((deadline, self.last_number), waiting);
    }

    /// Takes the attempts that may start now.
    pub fn take_ready(&mut self, now: Instant) -> Vec<(A, Permit)> {
        self.remove_expired(now);
        let permits = self.servers.values().flat_map(|queue| queue.permits.values());
        let mut busy_clients: FxHashSet<_> = permits.filter_map(|permit| permit.client).collect();

        let mut ready = Vec::new();
        for (server, queue) in &mut self.servers {
            let free_count = queue.permit_count.saturating_sub(queue.permits.len());
            let claim_client = |_: &_, waiting: &mut WaitingAttempt<A>| {
                let success = self.recent_successes.get(&waiting.client);
                success.is_none_or(|&succeeded_at| succeeded_at < waiting.queued_at)
                    && busy_clients.insert(waiting.client)
            };
            for (_, waiting) in queue.waiting.extract_if(.., claim_client).take(free_count) {
                self.last_number += 1;
                let (client, number) = (waiting.client, self.last_number);
                let state = PermitState { client: Some(client), expires_at: now + PERMIT_DURATION };
                queue.permits.insert(number, state);
                ready.push((waiting.attempt, Permit { server: server.clone(), client, number }));
            }
        }
        ready
    }

    pub fn record_success(&mut self, permit: &Permit, now: Instant) {
        self.recent_successes.insert(permit.client, now);
        let Some(queue) = self.servers.get_mut(&permit.server) else { return };
        queue.permits.remove(&permit.number);
        queue.permit_count = (queue.permit_count + PERMITS_PER_SUCCESS).min(MAX_PERMIT_COUNT);
        for (_, later) in queue.permits.range_mut(permit.number..) {
            if later.client.is_some() {
                later.expires_at = now + RENEWAL_DURATION;
            }
        }
    }

    /// The permit stays in use until it expires, but the client may try again.
    pub fn record_failure(&mut self, permit: &Permit) {
        let queue = self.servers.get_mut(&permit.server);
        if let Some(state) = queue.and_then(|queue| queue.permits.get_mut(&permit.number)) {
            state.client = None;
        }
    }

    /// Returns the permit of an attempt that was not made.
    pub fn release(&mut self, permit: &Permit) {
        if let Some(queue) = self.servers.get_mut(&permit.server) {
            queue.permits.remove(&permit.number);
        }
    }

    /// When [`Self::take_ready`] may return more, unless another method is called first.
    pub fn next_expiry(&self) -> Option<Instant> {
        let permits = self.servers.values().flat_map(|queue| queue.permits.values());
        let check_ends = self.recent_successes.values().map(|&time| time + ZXID_CHECK_DURATION);
        permits.map(|permit| permit.expires_at).chain(check_ends).min()
    }

    fn remove_expired(&mut self, now: Instant) {
        self.recent_successes.retain(|_, succeeded_at| now < *succeeded_at + ZXID_CHECK_DURATION);
        self.servers.retain(|_, queue| {
            let expired = queue.permits.extract_if(.., |_, permit| permit.expires_at <= now);
            queue.permit_count =
                queue.permit_count.saturating_sub(expired.count()).max(MIN_PERMIT_COUNT);
            !queue.waiting.is_empty() || !queue.permits.is_empty()
        });
    }
}

impl<A> ServerQueue<A> {
    fn new() -> Self {
        Self { waiting: BTreeMap::new(), permits: BTreeMap::new(), permit_count: MAX_PERMIT_COUNT }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_full_queue(now: Instant) -> AttemptQueue<u64> {
        let mut queue = AttemptQueue::new();
        (0..1000).for_each(|index| queue.push(index, "a", ClientId(index), None, now));
        queue
    }

    #[test]
    fn rate_falls_without_successes_and_rises_with_late_ones() {
        let now = Instant::now();
        let mut queue = create_full_queue(now);
        let first_attempts = queue.take_ready(now);
        assert_eq!(first_attempts.len(), MAX_PERMIT_COUNT);
        for period in 1..4 {
            assert_eq!(queue.take_ready(now + period * PERMIT_DURATION).len(), MIN_PERMIT_COUNT);
        }

        let later = now + 3 * PERMIT_DURATION;
        first_attempts.iter().for_each(|(_, permit)| queue.record_success(permit, later));
        assert_eq!(queue.take_ready(later).len(), MAX_PERMIT_COUNT - MIN_PERMIT_COUNT);
    }

    #[test]
    fn success_frees_its_permit_and_renews_only_later_ones() {
        let now = Instant::now();
        let mut queue = create_full_queue(now);
        let started = queue.take_ready(now);
        queue.record_success(&started[10].1, now);
        assert_eq!(queue.take_ready(now).len(), 1);

        queue.take_ready(now + PERMIT_DURATION);
        assert_eq!(queue.servers["a"].permits.len(), MAX_PERMIT_COUNT - 11);
    }

    #[test]
    fn second_attempt_of_a_client_waits_for_a_failure_or_an_expiry() {
        let now = Instant::now();
        let mut queue = AttemptQueue::new();
        for server in ["a", "b", "c", "d"] {
            queue.push((), server, ClientId(0), None, now);
        }
        let take_one = |queue: &mut AttemptQueue<()>, time| {
            let mut ready = queue.take_ready(time);
            assert_eq!((ready.len(), queue.take_ready(time).len()), (1, 0));
            ready.remove(0).1
        };
        let failed = take_one(&mut queue, now);
        queue.record_failure(&failed);
        take_one(&mut queue, now);

        let later = now + PERMIT_DURATION;
        let succeeded = take_one(&mut queue, later);
        queue.record_success(&succeeded, later);
        assert!(queue.take_ready(later).is_empty());
        assert_eq!(queue.next_expiry(), Some(later + ZXID_CHECK_DURATION));
        take_one(&mut queue, later + ZXID_CHECK_DURATION);
    }

    #[test]
    fn shortest_lease_goes_first_but_overtakes_no_attempt_that_has_waited_long() {
        let now = Instant::now();
        let later = now + NON_HOLDER_DELAY;
        let mut queue = AttemptQueue::new();
        for (index, lease_seconds, time) in
            [(0, None, now), (3, None, later), (2, Some(40), later), (1, Some(6), later)]
        {
            queue.push(index, "a", ClientId(index), lease_seconds.map(Duration::from_secs), time);
        }
        let order: Vec<_> = queue.take_ready(later).into_iter().map(|(index, _)| index).collect();
        assert_eq!(order, [0, 1, 2, 3]);
    }
}
