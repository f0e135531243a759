//! A server whose writes, and all requests queued behind them, wait for a slow fsync.

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::MAX_LEASE;
use crate::crowd::{ClientGroup, Library, with_control};
use crate::support::process::TemporaryDirectory;
use crate::support::{
    Admin, Op, Options, Relay, RelayAction, Server, TEST_TIMEOUT, java, wait_until,
};

const SECOND: Duration = Duration::from_secs(1);

with_control!(
    locks_survive_dropped_connection_on_slow_disk,
    locks_survive_dropped_connection_on_slow_busy_disk,
    locks_survive_dropped_connection_on_disk_that_has_been_slow,
    locks_survive_slowest_promised_writes_on_busy_disk,
);

fn locks_survive_dropped_connection_on_slow_disk(library: Library) {
    let fsync = if library.resumes_sessions() { SECOND } else { SECOND / 2 };
    let slow = SlowServer::start();
    slow.create_group(library, 1).assert_survives(|| {
        slow.set_fsync_delay(fsync);
        slow.write(fsync);
        slow.relay.cut();
        thread::sleep(MAX_LEASE);
        slow.set_fsync_delay(Duration::ZERO);
    });
}

fn locks_survive_dropped_connection_on_slow_busy_disk(library: Library) {
    // A migration takes seven round trips, and here each takes two fsyncs.
    let fsync = if library.resumes_sessions() { SECOND } else { SECOND / 4 };
    let slow = SlowServer::start();
    slow.create_group(library, 3)
        .assert_survives(|| slow.run_write_load(fsync, || slow.relay.cut()));
}

fn locks_survive_dropped_connection_on_disk_that_has_been_slow(library: Library) {
    let fsync = if library.resumes_sessions() { SECOND * 6 / 5 } else { SECOND / 4 };
    let slow = SlowServer::start();
    slow.create_group(library, 6).assert_survives(|| {
        slow.set_fsync_delay(fsync);
        thread::sleep(7 * SECOND);
        slow.run_write_load(fsync, || slow.relay.cut());
    });
}

fn locks_survive_slowest_promised_writes_on_busy_disk(library: Library) {
    let slow = SlowServer::start();
    slow.create_group(library, 3).assert_survives(|| {
        if let Library::Ours = library {
            // A heartbeat that arrives just after an fsync starts has the longest latency.
            slow.relay.on_nth(1, RelayAction::Stall, |request| request.op == Op::SetData);
            wait_until("a heartbeat is sent", TEST_TIMEOUT, || slow.relay.faults() > 0);
        }
        // A write waits for up to two fsyncs, which together take just under T/4.
        slow.run_write_load(SECOND * 9 / 5, || slow.relay.heal());
    });
}

struct SlowServer {
    relay: Relay,
    hosts: String,
    admin: Admin,
    _server: Server,
    directory: TemporaryDirectory,
}

impl SlowServer {
    fn start() -> Self {
        let directory = TemporaryDirectory::create();
        let delay = directory.path().join("delay");
        fs::write(&delay, "0").unwrap();
        // The source file ends the JVM's options, so the usual main class becomes an argument of
        // `SlowDisk`.
        let options = Options::default()
            .jvm_arg("-cp")
            .jvm_arg(java::zookeeper_class_path())
            .jvm_arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stalls/SlowDisk.java"))
            .jvm_arg(delay.to_str().unwrap());
        let server = Server::with(options);
        let (relay, admin) = (Relay::to(server.addr()), Admin::connect(server.hosts()));
        Self { hosts: relay.hosts(), relay, admin, _server: server, directory }
    }

    fn create_group(&self, library: Library, size: usize) -> ClientGroup<'_> {
        ClientGroup { library, hosts: &self.hosts, root: "/slow", size }
    }

    fn set_fsync_delay(&self, duration: Duration) {
        // The rename is atomic, so the server never reads a partial file.
        let temporary_path = self.directory.path().join("draft");
        fs::write(&temporary_path, duration.as_millis().to_string()).unwrap();
        fs::rename(temporary_path, self.directory.path().join("delay")).unwrap();
    }

    fn write(&self, min_duration: Duration) {
        let start = Instant::now();
        self.admin.set_data("/", "");
        assert!(start.elapsed() >= min_duration, "the disk is not slow");
    }

    /// Writes from another client for longer than a lease, so that each request waits for the
    /// current fsync and then for its own.
    fn run_write_load(&self, fsync: Duration, concurrent_action: impl FnOnce()) {
        self.set_fsync_delay(fsync);
        let start = Instant::now();
        let write = || {
            while start.elapsed() < MAX_LEASE {
                self.write(fsync);
            }
        };
        thread::scope(|scope| {
            scope.spawn(write);
            thread::sleep(fsync / 40);
            concurrent_action();
            thread::sleep(fsync / 2);
            scope.spawn(write);
        });
        self.set_fsync_delay(Duration::ZERO);
    }
}
