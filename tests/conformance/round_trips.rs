//! The number of round trips that a free lock takes on an idle client. The tests count requests and
//! do not measure time.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use zk_mutex::naive::NaiveMutex;
use zk_mutex::{
    BatchedMutex, Client, StoredMutex, ZkMutex, ZkRwLock, ZkSemaphore, lock_all, unlock_all,
    update_all,
};

use crate::support::{self, Relay, RelayAction, Server, unique_path, uses_zookeeper_crate};
use crate::test_backend::connect_admin;

/// Longer than the pauses of a loaded machine, which would otherwise count as extra round trips.
const ROUND_TRIP: Duration = Duration::from_millis(400);

/// A client behind a relay with latency, and an existing parent directory.
struct RoundTripCounter {
    client: Client,
    parent: String,
    round_trip: Duration,
    arrivals: mpsc::Receiver<Instant>,
    relay: Relay,
}

impl RoundTripCounter {
    fn new() -> Self {
        let (relay, parent) = (Relay::to(Server::shared().addr()), unique_path("trips"));
        connect_admin().create(&parent, b"");
        let client = support::builder(relay.hosts()).connect().unwrap();
        let (sender, arrivals) = mpsc::channel();
        let prefix = parent.clone();
        relay.on_request(move |request| {
            if request.path.starts_with(&prefix) {
                _ = sender.send(Instant::now());
            }
            RelayAction::Pass
        });
        Self { client, parent, round_trip: ROUND_TRIP, arrivals, relay }
    }

    fn path(&self, key: impl std::fmt::Display) -> String {
        format!("{}/{key}", self.parent)
    }

    /// Runs `work`, and returns its number of round trips and its result. A request that waited for
    /// a reply arrives a whole round trip after the request of that reply.
    fn count<T>(&self, work: impl FnOnce() -> T) -> (usize, T) {
        let round_trip = self.round_trip;
        self.arrivals.try_iter().for_each(drop);
        self.relay.set_round_trip(round_trip);
        let start = Instant::now();
        let result = work();
        let end = Instant::now();
        self.relay.set_round_trip(Duration::ZERO);
        // The call does not wait for requests that it sends as it returns, such as a permit's mark.
        let awaited = self.arrivals.try_iter().filter(|&at| start <= at && at + round_trip <= end);
        let mut round_trips: Vec<Instant> = Vec::new();
        for at in awaited {
            if round_trips.last().is_none_or(|&first| at >= first + round_trip) {
                round_trips.push(at);
            }
        }
        (round_trips.len(), result)
    }
}

/// Asserts one round trip, or at most five on the `zookeeper` backend. That backend sends each
/// request from its own thread, so a request can overtake the preceding create, and its create
/// replies contain no token.
#[track_caller]
fn assert_one_round_trip(round_trips: usize, what: &str) {
    let max_round_trips = if uses_zookeeper_crate() { 5 } else { 1 };
    assert!((1..=max_round_trips).contains(&round_trips), "{what}: {round_trips} round trips");
}

#[test]
fn every_kind_of_free_lock_takes_one_round_trip_with_token() {
    type Acquire = fn(&RoundTripCounter, &str) -> usize;
    macro_rules! kind {
        ($lock:ident :: $take:ident ($($argument:expr),*)) => {
            (stringify!($lock::$take), (|counter, path| {
                let lock = $lock::new(&counter.client, path, $($argument),*).unwrap();
                let with_token = || lock.$take().inspect(|guard| _ = guard.fencing_token().unwrap());
                counter.count(|| with_token().unwrap()).0
            }) as Acquire)
        };
    }
    let kinds = [
        kind!(ZkMutex::lock(())),
        kind!(ZkRwLock::read(())),
        kind!(ZkRwLock::write(())),
        kind!(ZkSemaphore::acquire(2)),
        kind!(BatchedMutex::lock((), Duration::ZERO)),
        kind!(NaiveMutex::lock(())),
    ];
    std::thread::scope(|scope| {
        for (name, acquire) in kinds {
            scope.spawn(move || {
                let counter = RoundTripCounter::new();
                let theirs = counter.path("theirs");
                connect_admin()
                    .delete(&connect_admin().create_sequential(&format!("{theirs}/used-"), b""));
                for history in ["new", "kept"] {
                    assert_one_round_trip(
                        acquire(&counter, &counter.path("ours")),
                        &format!("{name}, {history}"),
                    );
                }
                assert_one_round_trip(
                    acquire(&counter, &theirs),
                    &format!("{name}, created by another client"),
                );
            });
        }
    });
}

#[test]
fn new_key_after_many_takes_one_round_trip_with_token() {
    let counter = RoundTripCounter::new();
    let mutex = |key| ZkMutex::new(&counter.client, counter.path(key), ()).unwrap();
    let earlier = (0..20).map(|key| mutex(key).lock().unwrap().fencing_token().unwrap()).max();
    let last = mutex(20);
    let (round_trips, (_guard, token)) = counter.count(|| {
        let guard = last.lock().unwrap();
        let token = guard.fencing_token().unwrap();
        (guard, token)
    });
    assert_one_round_trip(round_trips, "a new key");
    let node = format!("{}/{}", last.path(), connect_admin().children(last.path())[0]);
    assert_eq!(token, connect_admin().stat(&node).unwrap().czxid);
    assert!(earlier < Some(token));
}

#[test]
fn existing_directory_takes_one_round_trip_after_many_new_ones() {
    let counter = RoundTripCounter::new();
    let open_mutex = |key| ZkMutex::new(&counter.client, counter.path(key), ()).unwrap();
    (0..20).for_each(|key| drop(open_mutex(key).lock().unwrap()));
    let mutex = open_mutex(20);
    connect_admin()
        .delete(&connect_admin().create_sequential(&format!("{}/used-", mutex.path()), b""));
    assert_one_round_trip(counter.count(|| mutex.lock().unwrap()).0, "an existing directory");
}

#[test]
fn missing_parents_cost_no_round_trip() {
    let counter = RoundTripCounter::new();
    let open_mutex = |key: &str| ZkMutex::new(&counter.client, counter.path(key), ()).unwrap();
    let mutex = open_mutex("first/lock");
    assert_one_round_trip(counter.count(|| mutex.lock().unwrap()).0, "lock");
    let mutexes: Vec<_> = (0..10).map(|key| open_mutex(&format!("second/{key}"))).collect();
    assert_one_round_trip(counter.count(|| lock_all(&mutexes).unwrap()).0, "lock_all");
}

#[test]
fn ten_free_locks_take_one_round_trip() {
    let counter = RoundTripCounter::new();
    let mutex = |key| ZkMutex::new(&counter.client, counter.path(key), ()).unwrap();
    let mutexes: Vec<_> = (0..10).map(mutex).collect();
    for history in ["new", "kept"] {
        assert_one_round_trip(counter.count(|| lock_all(&mutexes).unwrap()).0, history);
    }
}

#[test]
fn ten_keys_are_locked_in_one_round_trip_and_unlocked_in_one() {
    let counter = RoundTripCounter::new();
    let mutex = |key: u8| ZkMutex::with_key(&counter.client, &counter.parent, key.to_string(), ());
    let mutexes: Vec<_> = (0..10).map(|key| mutex(key).unwrap()).collect();
    let (round_trips, guards) = counter.count(|| lock_all(&mutexes).unwrap());
    assert_one_round_trip(round_trips, "lock_all");
    assert_eq!(counter.count(|| unlock_all(guards)), (1, Ok(())));
    assert_eq!(counter.client.survey(&counter.parent).unwrap().queues, []);
}

#[test]
fn ten_free_locks_take_one_round_trip_at_high_latency() {
    let counter =
        RoundTripCounter { round_trip: Duration::from_millis(1200), ..RoundTripCounter::new() };
    let mutex = |key| ZkMutex::new(&counter.client, counter.path(key), ()).unwrap();
    let mutexes: Vec<_> = (0..10).map(mutex).collect();
    assert_one_round_trip(counter.count(|| lock_all(&mutexes).unwrap()).0, "high latency");
}

#[test]
fn stored_value_update_takes_two_round_trips() {
    let counter = RoundTripCounter::new();
    let hits = StoredMutex::<u64>::new(&counter.client, counter.path("hits")).unwrap();
    for history in ["new", "kept"] {
        let (round_trips, _) = counter.count(|| hits.update(|n| *n += 1).unwrap());
        // Without `multi`, the release takes a round trip of its own.
        let max_round_trips = match (uses_zookeeper_crate(), history) {
            (false, _) => 2,
            (true, "kept") => 5,
            (true, _) => 8,
        };
        assert!(
            (2..=max_round_trips).contains(&round_trips),
            "{history}: {round_trips} round trips"
        );
    }
}

#[test]
fn update_all_takes_two_round_trips() {
    if uses_zookeeper_crate() {
        return;
    }
    let counter = RoundTripCounter::new();
    let values = [0, 1, 2].map(|key| StoredMutex::<u64>::new(&counter.client, counter.path(key)));
    let values = values.map(Result::unwrap);
    // A new client expects large values, and reads them one at a time until it has seen small ones.
    values.iter().for_each(|value| assert_eq!(value.load(), Ok(0)));
    for history in ["new", "kept"] {
        let add_one = || update_all(values.each_ref(), |values| values.map(|n| *n += 1)).unwrap();
        assert_eq!(counter.count(add_one).0, 2, "{history}");
    }
}
