//! Large requests and replies on a link with little bandwidth.
//!
//! In each test the client also holds an unrelated lock, which it must keep.

use std::assert_matches;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use zk_mutex::{Client, Error, OwnedZkMutexGuard, StoredMutex, TryLockError};
use zookeeper_client::{Acls, CreateMode};

use crate::crowd::{ClientGroup, Kazoo, Library, with_control};
use crate::support::{
    self, Admin, Direction, Relay, RelayAction, Server, TEST_TIMEOUT, block_on, unique_path,
    wait_until,
};
use crate::{CPU_LOCK, SESSION_TIMEOUT, connect_with_long_timeout, create_mutex};

const VALUE_BYTES: usize = 250_000;
/// The bandwidth at which a value takes a third of the session timeout.
const LOW_BANDWIDTH: Option<u64> = Some(50_000);
/// The session timeout of a test that waits for the client to give up.
const SHORT_SESSION_TIMEOUT: Duration = Duration::from_secs(6);
/// The bandwidth at which a value takes twice [`SHORT_SESSION_TIMEOUT`].
const INSUFFICIENT_BANDWIDTH: Option<u64> = Some(20_000);

with_control!(
    large_value_is_updated,
    waiters_in_many_long_queues_survive_dropped_connection,
    holder_keeps_lock_during_large_loads,
    holder_keeps_lock_while_long_queue_is_polled,
    holder_keeps_lock_while_missing_locks_are_watched,
);

fn large_value_is_updated(library: Library) {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let paths = fixture.store_large_values(1);
    let slow_down = || fixture.relay.set_bandwidth(LOW_BANDWIDTH);
    fixture.run_operation(library, Operation::Update, &paths, slow_down, || {});
}

fn waiters_in_many_long_queues_survive_dropped_connection(library: Library) {
    let _cpu_guard = CPU_LOCK.write();
    let fixture = Fixture::new();
    let paths = fixture.format_paths(64);
    let create_holder = |path| fixture.admin.create_sequential(&format_node_prefix(path, 0), "");
    let holders: Vec<_> = paths.iter().map(|path| create_holder(path)).collect();
    let drop_connection = || {
        let mut waiters = Vec::new();
        for path in &paths {
            fixture.admin.wait_for_children(path, 2);
            waiters.extend(format_contenders(path, 300));
        }
        fixture.create_nodes(&waiters);
        fixture.relay.set_bandwidth(Some(250_000));
        fixture.relay.cut();
        let received = fixture.count_received_bytes();
        wait_until("a listing has arrived", TEST_TIMEOUT, || {
            fixture.count_received_bytes() > received + 15_000 || matches!(library, Library::Kazoo)
        });
        holders.iter().for_each(|holder| _ = fixture.admin.delete(holder));
    };
    fixture.run_operation(library, Operation::Lock, &paths, || {}, drop_connection);
}

fn holder_keeps_lock_during_large_loads(library: Library) {
    let _cpu_guard = CPU_LOCK.write();
    let fixture = Fixture::new();
    // Together they take longer than a lease, and than the connect timeout.
    let paths = fixture.store_large_values(100);
    let slow_down = || fixture.relay.set_bandwidth(Some(2_000_000));
    fixture.run_operation(library, Operation::Load, &paths, slow_down, || {});
}

fn holder_keeps_lock_while_long_queue_is_polled(library: Library) {
    let _cpu_guard = CPU_LOCK.write();
    let fixture = Fixture::new();
    let path = format!("{}/queue", fixture.root);
    fixture.admin.create_sequential(&format_node_prefix(&path, 0), "");
    fixture.create_nodes(&format_contenders(&path, 3000));
    let slow_down = || fixture.relay.set_bandwidth(Some(1_000_000));
    fixture.run_operation(library, Operation::TryLock, &vec![path; 64], slow_down, || {});
}

fn holder_keeps_lock_while_missing_locks_are_watched(library: Library) {
    let _cpu_guard = CPU_LOCK.write();
    let fixture = Fixture::new();
    let format_sibling = |index| format!("{}/{index:050}", fixture.root);
    fixture.create_nodes(&(0..5000).map(format_sibling).collect::<Vec<_>>());
    let slow_down = || fixture.relay.set_bandwidth(Some(2_000_000));
    fixture.run_operation(library, Operation::Watch, &fixture.format_paths(100), slow_down, || {});
}

/// The client has read only small values, so it does not expect the first read to be slow.
#[test]
fn unexpectedly_large_value_is_read() {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let path = fixture.store_large_values(1).remove(0);
    let holder = fixture.connect_holder();
    for _ in 0..10 {
        create_value(&holder.client, &format!("{}/small", fixture.root)).load().unwrap();
    }
    fixture.relay.set_bandwidth(LOW_BANDWIDTH);
    let value = create_value(&holder.client, &path);
    assert_eq!(value.try_lock_for(TEST_TIMEOUT).unwrap().len(), VALUE_BYTES);
    holder.assert_holds();
}

#[test]
fn holder_keeps_lock_during_large_stores() {
    let _cpu_guard = CPU_LOCK.write();
    let fixture = Fixture::new();
    let holder = fixture.connect_holder();
    // Together the stores take longer than a lease.
    fixture.relay.set_bandwidth(Some(2_000_000));
    let (client, all_hold) = (holder.client.clone(), Barrier::new(100));
    let store = move |path: &str| {
        let value = create_value(&client, path);
        let guard = value.lock();
        all_hold.wait();
        guard.unwrap().store("x".repeat(VALUE_BYTES)).unwrap();
    };
    run_on_threads(&fixture.format_paths(100), store, || {});
    holder.assert_holds();
}

#[test]
fn holder_keeps_lock_if_connection_dies_during_large_store() {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let path = fixture.store_large_values(1).remove(0);
    // A sixth of this timeout is left for the reconnect, which suffices on a busy machine.
    let holder = fixture.connect_holder_with(2 * SESSION_TIMEOUT);
    let value = create_value(&holder.client, &path);
    let mut guard = value.lock().unwrap();
    fixture.relay.on_nth(1, RelayAction::Stall, |request| request.is_store());
    guard.store("y".repeat(VALUE_BYTES)).unwrap();
    assert_eq!(fixture.relay.faults(), 1);
    guard.ensure_held().unwrap();
    holder.assert_holds();
}

#[test]
fn holder_that_cannot_read_value_fails_and_releases() {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let path = fixture.store_large_values(1).remove(0);
    fixture.relay.set_bandwidth_toward(Direction::Client, INSUFFICIENT_BANDWIDTH);
    let error = fixture.fail_to_update(&path);
    assert_matches!(error, Error::LimitExceeded(reason) if reason.contains("too large"));
}

#[test]
fn holder_that_cannot_store_fails_and_releases() {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let path = fixture.store_large_values(1).remove(0);
    fixture.relay.set_bandwidth_toward(Direction::Server, INSUFFICIENT_BANDWIDTH);
    let error = fixture.fail_to_update(&path);
    // The old value is as large as the new one, so the client cannot fence its write.
    assert_matches!(error, Error::OutcomeUnknown(reason) if reason.contains("too large"));
}

/// A server does that if its `jute.maxbuffer` is smaller than the request.
#[test]
fn store_that_closes_each_connection_fails_and_releases() {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let path = format!("{}/value", fixture.root);
    fixture.relay.on_request(|request| match request.bytes {
        VALUE_BYTES.. => RelayAction::CutBefore,
        _ => RelayAction::Pass,
    });
    let error = fixture.fail_to_update(&path);
    assert_matches!(error, Error::LimitExceeded(reason) if reason.contains("too large"));
    assert_eq!(create_value(&fixture.other_client, &path).load().unwrap(), "");
}

#[test]
fn waiter_that_cannot_list_queue_fails_and_leaves() {
    let _cpu_guard = CPU_LOCK.read();
    let fixture = Fixture::new();
    let path = format!("{}/queue", fixture.root);
    // The first node of a directory needs no listing.
    drop(create_mutex(&fixture.other_client, &path).lock().unwrap());
    let format_child = |index| format!("{path}/other-{index:01000}-child");
    fixture.create_nodes(&(0..VALUE_BYTES / 1000).map(format_child).collect::<Vec<_>>());
    fixture.relay.set_bandwidth_toward(Direction::Client, INSUFFICIENT_BANDWIDTH);
    let client = fixture.connect_with_short_timeout();
    let result = create_mutex(&client, &path).try_lock_for(TEST_TIMEOUT).map(drop);
    assert_matches!(
        result,
        Err(TryLockError::Error(Error::LimitExceeded(reason))) if reason.contains("too large")
    );
    fixture.assert_lock_is_released(&path);
}

/// What each of several threads does once, on its own path.
#[derive(Clone, Copy)]
enum Operation {
    Update,
    Load,
    Lock,
    TryLock,
    Watch,
}

impl Operation {
    fn run(self, client: &Client, path: &str) {
        match self {
            Self::Update => create_value(client, path).update(|text| text.push('y')).unwrap(),
            Self::Load => assert_eq!(create_value(client, path).load().unwrap().len(), VALUE_BYTES),
            Self::Lock => drop(create_mutex(client, path).lock().unwrap()),
            // All calls but the first start with a listing.
            Self::TryLock => (0..5).for_each(|_| {
                assert_matches!(
                    create_mutex(client, path).try_lock().map(drop),
                    Err(TryLockError::WouldBlock | TryLockError::Error(Error::Unavailable(_)))
                );
            }),
            Self::Watch => {
                let mut watcher = client.watch_holders(path).unwrap();
                assert_eq!(watcher.next_timeout(TEST_TIMEOUT), Ok(Some(Vec::new())));
                // The watcher lists the ancestor after its first update.
                assert_eq!(watcher.next_timeout(Duration::from_secs(1)), Ok(None));
            }
        }
    }

    fn kazoo_function(self) -> &'static str {
        match self {
            Self::Update => "update",
            Self::Load => "load",
            Self::Lock => "lock",
            Self::TryLock => "try_lock",
            Self::Watch => "watch",
        }
    }
}

struct Fixture {
    relay: Relay,
    root: String,
    admin: Admin,
    /// It does not use the relay.
    other_client: Client,
}

/// A client behind the relay, with its unrelated lock.
struct Holder {
    client: Client,
    guard: OwnedZkMutexGuard<()>,
}

impl Fixture {
    fn new() -> Self {
        support::init_log();
        let (server, root) = (Server::shared(), unique_path("slow-link"));
        let admin = Admin::connect(server.hosts());
        admin.create(&root, "");
        let other_client = connect_with_long_timeout(&server.hosts());
        Self { relay: Relay::to(server.addr()), root, admin, other_client }
    }

    fn connect_with_short_timeout(&self) -> Client {
        let builder = support::builder(self.relay.hosts()).session_timeout(SHORT_SESSION_TIMEOUT);
        builder.connect_timeout(TEST_TIMEOUT).connect().unwrap()
    }

    fn connect_holder(&self) -> Holder {
        self.connect_holder_with(SESSION_TIMEOUT)
    }

    fn connect_holder_with(&self, session_timeout: Duration) -> Holder {
        let builder = support::builder(self.relay.hosts()).session_timeout(session_timeout);
        let client = builder.connect().unwrap();
        let mutex = Arc::new(create_mutex(&client, &unique_path("unrelated")));
        Holder { guard: mutex.request().wait_for(TEST_TIMEOUT).unwrap(), client }
    }

    /// Connects a holder and calls `before`. Then runs `operation` on each path, and calls `during`.
    fn run_operation(
        &self,
        library: Library,
        operation: Operation,
        paths: &[String],
        before: impl FnOnce(),
        during: impl FnOnce(),
    ) {
        let started_at;
        match library {
            Library::Ours => {
                let holder = self.connect_holder();
                before();
                started_at = Instant::now();
                let client = holder.client.clone();
                run_on_threads(paths, move |path| operation.run(&client, path), during);
                holder.assert_holds();
                // Only the test of waiters drops a connection.
                if !matches!(operation, Operation::Lock) {
                    assert_eq!(holder.client.stats().connections, 1, "a transfer was restarted");
                }
            }
            Library::Kazoo => {
                let (hosts, root) = (&self.relay.hosts(), &unique_path("unrelated"));
                let mut kazoo = Kazoo::start(&ClientGroup { library, hosts, root, size: 1 });
                before();
                started_at = Instant::now();
                kazoo.start_operation(operation.kazoo_function(), paths);
                during();
                assert_eq!(kazoo.finish().lost, 0);
            }
        }
        let (duration, connection_count) = (started_at.elapsed(), self.relay.connections());
        let byte_count = self.count_received_bytes();
        println!("{duration:.1?}, {byte_count} bytes received, {connection_count} connections");
    }

    /// Returns the error of an update to a large value, which must leave the lock to other clients.
    fn fail_to_update(&self, path: &str) -> Error {
        let client = self.connect_with_short_timeout();
        let value = create_value(&client, path);
        let update = thread::spawn(move || value.update(|text| *text = "y".repeat(VALUE_BYTES)));
        wait_until("the update returns", TEST_TIMEOUT, || update.is_finished());
        self.assert_lock_is_released(path);
        update.join().unwrap().unwrap_err()
    }

    #[track_caller]
    fn assert_lock_is_released(&self, path: &str) {
        drop(create_mutex(&self.other_client, path).try_lock_for(TEST_TIMEOUT).unwrap());
    }

    fn format_paths(&self, count: usize) -> Vec<String> {
        (0..count).map(|index| format!("{}/lock-{index}-a", self.root)).collect()
    }

    /// Returns the paths of `count` locks that have a large value each.
    fn store_large_values(&self, count: usize) -> Vec<String> {
        let paths = self.format_paths(count);
        let data = format!(r#"{{"format":1,"value":"{}"}}"#, "x".repeat(VALUE_BYTES));
        paths.iter().for_each(|path| self.admin.create(&format!("{path}%stored-value"), &data));
        paths
    }

    /// The nodes are persistent, because one session cannot own that many.
    fn create_nodes(&self, paths: &[String]) {
        let (client, options) =
            (self.admin.client(), CreateMode::Persistent.with_acls(Acls::anyone_all()));
        for batch in paths.chunks(500) {
            let mut writer = client.new_multi_writer();
            batch.iter().for_each(|path| writer.add_create(path, &[], &options).unwrap());
            block_on(writer.commit()).unwrap();
        }
    }

    fn count_received_bytes(&self) -> u64 {
        self.relay.bytes_toward(Direction::Client)
    }
}

impl Holder {
    /// The round trip waits behind every reply that is still in flight.
    #[track_caller]
    fn assert_holds(&self) {
        wait_until("a read is answered", TEST_TIMEOUT, || support::round_trip(&self.client));
        self.guard.ensure_held().unwrap();
    }
}

fn create_value(client: &Client, path: &str) -> StoredMutex<String> {
    StoredMutex::new(client, path).unwrap()
}

/// A node's path without its sequence number. Both libraries recognize kazoo's names.
fn format_node_prefix(path: &str, id: usize) -> String {
    format!("{path}/{id:032x}__lock__")
}

/// The paths of `count` contenders at the end of the queue of `path`.
fn format_contenders(path: &str, count: usize) -> Vec<String> {
    let sequences = 1_000_000..1_000_000 + count;
    sequences
        .map(|sequence| format!("{}{sequence:010}", format_node_prefix(path, sequence)))
        .collect()
}

/// Runs `work` on a thread for each path, and calls `during` in the meantime.
fn run_on_threads(
    paths: &[String],
    work: impl Fn(&str) + Send + Sync + 'static,
    during: impl FnOnce(),
) {
    let work = Arc::new(work);
    let spawn = |path: &String| {
        let (work, path) = (work.clone(), path.clone());
        thread::spawn(move || work(&path))
    };
    let threads: Vec<_> = paths.iter().map(spawn).collect();
    during();
    wait_until("the threads end", TEST_TIMEOUT, || threads.iter().all(|t| t.is_finished()));
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}
