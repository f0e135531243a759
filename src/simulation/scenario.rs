//! The parameters that a seed selects. Each scenario enables only a few features, so that rare
//! combinations occur often.

use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;

use super::bandwidth::SlowLink;
use super::fault_kind::FaultKind;
use super::multi::split_request;
use crate::Error;
use crate::connection::ServerRequest;
use crate::layout::name::Kind;

/// Every delay is a multiple of this duration, so that steps can also coincide.
pub const TIME_RESOLUTION: Duration = Duration::from_micros(100);

/// A limit on requests in flight that no run reaches.
const LARGE_WINDOW: usize = 128;
pub const NO_LIMIT: usize = usize::MAX;

/// Enough lock directories for a client to use many new ones in a row.
static MANY_DIRS: LazyLock<Vec<&str>> =
    LazyLock::new(|| (0..48).map(|key| &*format!("/k/{}/{key}", key % 16).leak()).collect());

/// Enough buckets for a client to assume that the last ones exist.
static BUCKETS: LazyLock<Vec<&str>> =
    LazyLock::new(|| (0..12).map(|bucket| &*format!("/k/%key-{bucket:03x}").leak()).collect());

#[derive(Debug)]
pub struct Scenario {
    /// The number of threads of each client.
    pub thread_counts: Vec<usize>,
    /// The number of clients of other libraries.
    pub foreign_client_count: usize,
    /// Whether an ACL forbids reading the lock nodes of foreign clients.
    pub hides_foreign_nodes: bool,
    pub dirs: &'static [&'static str],
    /// If there are any, each lock has one of these keys, and `dirs` are buckets that all keys share.
    pub keys: &'static [&'static str],
    /// A directory that an operator has created beforehand, with its ancestors.
    pub operator_dir: &'static str,
    pub keeps_directories: bool,
    pub kinds: &'static [Kind],
    /// The number of calls that start in the fault injection period.
    pub call_count: usize,
    /// Whether some calls have a deadline.
    pub has_deadlines: bool,
    /// Whether some calls are cancelled just as a packet reaches their client.
    pub has_cancels: bool,
    /// Whether some threads take several mutexes.
    pub has_groups: bool,
    /// Whether some threads have several outstanding requests on one lock.
    pub has_requests: bool,
    /// Whether the holders of a mutex read its value, and store.
    pub has_stores: bool,
    /// Whether some threads make update calls, and those that hold several mutexes store atomically.
    pub has_updates: bool,
    /// Whether some threads watch who holds a lock and, with `has_updates`, its value.
    pub has_watchers: bool,
    /// The longest hold, and the longest pause between a thread's calls.
    pub max_hold_time: Duration,
    /// Whether holders keep their guards until all faults so far have ended.
    pub holds_through_faults: bool,
    /// The longest session timeout that a server grants.
    pub timeout: Duration,
    /// Whether some connections get half of `timeout`.
    pub has_uneven_timeouts: bool,
    /// Whether the backend can resume a session.
    pub can_resume: bool,
    /// What `Connection::keeps_order` returns. The network reorders requests in either case.
    pub keeps_order: bool,
    /// The maximum number of requests in one `multi`, if the backend supports it.
    pub max_multi_size: Option<usize>,
    /// Whether the reply to a create outside a `multi` has the czxid.
    pub reports_czxid: bool,
    /// The maximum number of requests in flight on one connection.
    pub window: usize,
    /// The maximum number of simultaneous connections of one client.
    pub connection_limit: usize,
    /// Whether a connection sends pings on its own, even after its client has abandoned it.
    pub sends_pings: bool,
    /// The longest delay of one message.
    pub max_latency: Duration,
    /// `None` means that the bandwidth has no limit, and that all messages are small.
    pub slow_link: Option<SlowLink>,
    /// Selects the requests that often take nearly `max_latency`, so that whole round trips
    /// overtake them.
    slow_request_filter: fn(&ServerRequest) -> bool,
    pub fault_kinds: Vec<FaultKind>,
    /// One packet in this many triggers a fault.
    pub packets_per_fault: u32,
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        let scenario = Self::random(rng);
        match rng.u8(..32) {
            0 | 1 => scenario.with_recovering_connection(),
            2 => scenario.with_long_runs(rng),
            3 => scenario.with_many_directories(rng),
            4 | 5 => scenario.with_faults_during_stores(),
            6 => scenario.with_partition_after_resume(),
            7..=12 => Self { has_requests: true, keeps_order: rng.bool(), ..scenario },
            13 | 14 => scenario.with_slow_link(rng),
            15..=17 => scenario.with_updates(rng),
            18 | 19 => scenario.with_faults_during_stores().with_updates(rng),
            20..=22 => scenario.with_keys(rng),
            _ => scenario,
        }
    }

    /// Only this library's mutex, read-write lock and semaphore have keys.
    fn with_keys(self, rng: &mut Rng) -> Self {
        let has_naive_locks = self.kinds.contains(&Kind::Naive);
        Self {
            dirs: choose(rng, &[&BUCKETS[..1], &BUCKETS[..1], &BUCKETS[..2], &BUCKETS]),
            keys: choose(rng, &[&["a", "b"][..], &["a", "b", "c"]]),
            kinds: if has_naive_locks { &[Kind::Lock] } else { self.kinds },
            call_count: self.call_count * 2,
            foreign_client_count: 0,
            has_requests: rng.u8(..4) == 0,
            has_stores: false,
            ..self
        }
    }

    /// Makes values or listings take a good part of the timeout, or longer than it.
    fn with_slow_link(mut self, rng: &mut Rng) -> Self {
        // The padding of a listing would prevent the renewal of its directory.
        let has_faults = rng.bool();
        self.fault_kinds.retain(|&kind| has_faults && kind != FaultKind::Overflow);
        let slow_link = SlowLink::new(self.timeout, rng);
        let kinds: [&[Kind]; 3] = [&[Kind::Lock], &[Kind::Lock], &[Kind::Read, Kind::Write]];
        Self {
            slow_link: Some(slow_link),
            // Semaphores and watchers list periodically, so a slow link would never be idle.
            kinds: choose(rng, &kinds),
            has_watchers: self.has_watchers && slow_link.listing_padding == 0,
            has_stores: slow_link.value_padding > 0,
            has_uneven_timeouts: false,
            window: LARGE_WINDOW,
            connection_limit: NO_LIMIT,
            max_latency: Duration::from_millis(1),
            ..self
        }
    }

    /// Makes faults during a store frequent, which they are not in a random scenario.
    fn with_faults_during_stores(mut self) -> Self {
        self.fault_kinds.push(FaultKind::LateRequests);
        let (dirs, kinds, max_hold_time) = (&["/a"], &[Kind::Lock], self.max_latency * 32);
        Self {
            dirs,
            kinds,
            max_hold_time,
            has_stores: true,
            has_deadlines: false,
            has_cancels: false,
            packets_per_fault: 20,
            ..self
        }
    }

    fn with_updates(self, rng: &mut Rng) -> Self {
        Self {
            dirs: choose(rng, &[self.dirs, &["/a", "/b", "/c"]]),
            kinds: &[Kind::Lock],
            has_groups: rng.bool(),
            has_stores: true,
            has_updates: true,
            has_watchers: rng.bool(),
            ..self
        }
    }

    /// Makes a partition frequent just after a resume has shortened a holder's timeout.
    fn with_partition_after_resume(self) -> Self {
        Self {
            thread_counts: vec![1, 1],
            kinds: &[Kind::Read],
            max_hold_time: Duration::from_secs(12),
            timeout: Duration::from_secs(3),
            holds_through_faults: true,
            has_uneven_timeouts: true,
            can_resume: true,
            window: 1,
            fault_kinds: vec![FaultKind::Reset, FaultKind::Partition],
            packets_per_fault: 8,
            ..self
        }
    }

    fn with_many_directories(self, rng: &mut Rng) -> Self {
        let (thread_counts, call_count) = (vec![rng.usize(2..=8), 1], rng.usize(24..=40));
        let max_hold_time = Duration::from_millis(2);
        Self {
            thread_counts,
            dirs: &MANY_DIRS,
            call_count,
            max_hold_time,
            foreign_client_count: 0,
            has_stores: false,
            ..self
        }
    }

    /// Adds enough threads for creates to be deferred, and for runs of nodes too long to watch
    /// individually.
    fn with_long_runs(self, rng: &mut Rng) -> Self {
        let thread_counts = self.thread_counts.iter().map(|_| rng.usize(4..=14)).collect();
        Self { thread_counts, call_count: rng.usize(20..=90), ..self }
    }

    /// Makes it frequent that a lost guard keeps its session open while its connection recovers.
    fn with_recovering_connection(self) -> Self {
        Self {
            thread_counts: vec![3, 3],
            dirs: &["/a", "/b", "/c"],
            kinds: &[Kind::Naive, Kind::Lock],
            call_count: 6,
            max_hold_time: Duration::from_secs(12),
            timeout: Duration::from_secs(3),
            sends_pings: true,
            fault_kinds: vec![FaultKind::UnresponsiveConnection],
            packets_per_fault: 8,
            ..self
        }
    }

    fn random(rng: &mut Rng) -> Self {
        use Kind::{Lock, Naive, Permit, Read, Write};
        let kinds: [&[Kind]; 11] = [
            &[Lock],
            &[Lock],
            &[Naive],
            &[Naive, Lock],
            &[Read, Write],
            &[Read, Read, Read, Write],
            &[Permit(1)],
            &[Permit(2)],
            &[Permit(3)],
            &[Permit(2), Permit(2), Permit(2), Lock, Read],
            &[Lock, Read, Write, Permit(2), Permit(3), Naive],
        ];
        let dirs: [&[&str]; 6] = [
            &["/a"],
            &["/a"],
            &["/x/y/a"],
            &["/a", "/a/b"],
            &["/a", "/b"],
            &["/x/y/a", "/x/y/b", "/x/z/c"],
        ];
        let slow_request_filter: [fn(&ServerRequest) -> bool; 5] = [
            |_| false,
            |request| matches!(request, ServerRequest::Create { .. }),
            |request| matches!(request, ServerRequest::Get { .. } | ServerRequest::Delete { .. }),
            |request| matches!(request, ServerRequest::Get { .. } | ServerRequest::Delete { .. }),
            |request| matches!(request, ServerRequest::List { .. } | ServerRequest::Set { .. }),
        ];
        let max_thread_count = rng.usize(1..=3);
        let fault_kind_count = choose(rng, &[0, 1, 1, 2, 2, 3, 6]);
        Self {
            thread_counts: (0..rng.usize(2..=4)).map(|_| rng.usize(1..=max_thread_count)).collect(),
            foreign_client_count: choose(rng, &[0, 0, 0, 1, 2]),
            hides_foreign_nodes: rng.u8(..6) == 0,
            dirs: choose(rng, &dirs),
            keys: &[],
            operator_dir: choose(rng, &["/other", "/other", "/other", "/a", "/x/y", "/x/y/a"]),
            keeps_directories: rng.u8(..8) == 0,
            kinds: choose(rng, &kinds),
            call_count: rng.usize(4..=24),
            has_deadlines: rng.bool(),
            has_cancels: rng.u8(..4) == 0,
            has_groups: rng.u8(..3) == 0,
            has_requests: false,
            has_stores: rng.bool(),
            has_updates: false,
            has_watchers: rng.u8(..4) == 0,
            max_hold_time: Duration::from_millis(choose(rng, &[2, 30, 30, 500, 12_000])),
            holds_through_faults: rng.bool(),
            timeout: Duration::from_secs(choose(rng, &[3, 6, 15])),
            has_uneven_timeouts: rng.bool(),
            can_resume: rng.u8(..3) > 0,
            keeps_order: true,
            max_multi_size: choose(rng, &[None, None, Some(2), Some(64), Some(64)]),
            reports_czxid: rng.bool(),
            window: choose(rng, &[1, 3, LARGE_WINDOW, LARGE_WINDOW, LARGE_WINDOW]),
            connection_limit: choose(rng, &[1, 2, NO_LIMIT, NO_LIMIT, NO_LIMIT, NO_LIMIT]),
            sends_pings: rng.bool(),
            max_latency: Duration::from_millis(choose(rng, &[1, 10, 10, 150, 1200])),
            slow_link: None,
            slow_request_filter: choose(rng, &slow_request_filter),
            fault_kinds: (0..fault_kind_count).map(|_| choose(rng, FaultKind::ALL)).collect(),
            packets_per_fault: choose(rng, &[8, 20, 50]),
        }
    }

    pub fn is_slow(&self, request: &ServerRequest) -> bool {
        split_request(request).iter().any(self.slow_request_filter)
    }

    pub fn may_shut_down(&self) -> bool {
        self.fault_kinds
            .iter()
            .any(|fault_kind| matches!(fault_kind, FaultKind::Shutdown | FaultKind::Close))
    }

    pub fn mixes_permit_counts(&self) -> bool {
        self.kinds.contains(&Kind::Permit(2)) && self.kinds.contains(&Kind::Permit(3))
    }

    /// Whether a directory that cannot be renewed can exhaust its sequence numbers.
    pub fn may_exhaust_sequence_numbers(&self) -> bool {
        let shared = self.dirs.len() > 1
            || !self.keys.is_empty()
            || self.keeps_directories
            || self.dirs.contains(&self.operator_dir)
            || self.kinds.contains(&Kind::Naive)
            || self.fault_kinds.contains(&FaultKind::DirectoryDeleted);
        shared && self.fault_kinds.contains(&FaultKind::Overflow)
    }

    /// Whether the latency is low enough for a resume or a migration to use little of the lease.
    pub fn has_low_latency(&self) -> bool {
        self.get_max_round_trip() * 50 <= self.timeout
    }

    /// Includes the time for which a request waits for room in a small window.
    pub fn get_max_round_trip(&self) -> Duration {
        let queueing_factor = if self.window < LARGE_WINDOW { 20 } else { 1 };
        self.max_latency * 2 * queueing_factor
    }

    /// Whether a client can have too many nodes to migrate them before it tries a resume.
    pub fn may_resume_first(&self) -> bool {
        self.can_resume && self.window < LARGE_WINDOW
    }

    /// Whether only a further fault can prevent a session from being resumed.
    pub fn always_resumes(&self) -> bool {
        let has_no_connection_limit = self.connection_limit == NO_LIMIT;
        self.can_resume
            && has_no_connection_limit
            && !self.has_uneven_timeouts
            && !self.kinds.contains(&Kind::Naive)
    }

    /// Whether a server can reject a request with an error that the client must not retry.
    pub fn may_refuse_requests(&self) -> bool {
        let fills_quota =
            |kind: &FaultKind| matches!(kind, FaultKind::FullQuota | FaultKind::FullQuotaAndReset);
        self.fault_kinds.iter().any(fills_quota)
    }

    /// Whether one request can stall three connections in a row.
    pub fn may_fail_transfers(&self) -> bool {
        !self.has_sufficient_bandwidth() || !self.has_low_latency() || !self.fault_kinds.is_empty()
    }

    pub fn has_sufficient_bandwidth(&self) -> bool {
        self.slow_link.is_none_or(|link| link.is_sufficient(self.timeout, self.dirs.len()))
    }

    /// Whether `error` says that a client has given up a transfer, and that can happen.
    pub fn explains_transfer_error(&self, error: &impl ToString) -> bool {
        self.may_fail_transfers() && error.to_string().contains("too large")
    }

    /// Whether `error` can result from connecting to the servers of another ensemble.
    pub fn explains_zxid_error(&self, error: &Error) -> bool {
        self.fault_kinds.contains(&FaultKind::OtherEnsemble) && error.to_string().contains("zxid")
    }
}

pub fn choose<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// Returns a duration up to `max`, with each order of magnitude about equally likely.
pub fn draw_duration(rng: &mut Rng, max: Duration) -> Duration {
    let tick_count = max.div_duration_f64(TIME_RESOLUTION) as u32;
    let halvings = rng.u32(..=tick_count.max(1).ilog2().min(10));
    TIME_RESOLUTION * rng.u32(..=tick_count >> halvings)
}
