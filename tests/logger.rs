//! The library's log messages, and loggers that panic or block. A process has only one logger.

mod support;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use support::{Admin, Relay, Server, TEST_TIMEOUT, WAIT_TIMEOUT};
use support::{process, round_trip, unique_path, wait_until};
use zk_mutex::naive::NaiveMutex;
use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, Error, ZkMutex};

/// Panics on each of the library's lines, and once on the `zookeeper` crate's watcher thread.
struct PanickingLogger {
    lines: Mutex<Vec<String>>,
    watcher_has_panicked: AtomicBool,
}

impl log::Log for PanickingLogger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        if record.target() == "zk_mutex" {
            self.lines.lock().push(record.args().to_string());
        } else if record.target() != "zookeeper::watch"
            || self.watcher_has_panicked.swap(true, SeqCst)
        {
            return;
        }
        panic!("the log cannot be written");
    }

    fn flush(&self) {}
}

#[test]
fn panicking_logger_does_not_stop_client() {
    static LOGGER: PanickingLogger = PanickingLogger {
        lines: Mutex::new(Vec::new()),
        watcher_has_panicked: AtomicBool::new(false),
    };
    log::set_logger(&LOGGER).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let is_logged = |text: &str| LOGGER.lines.lock().iter().any(|line| line.contains(text));

    let (server, path) = (Server::shared(), unique_path("logger"));
    let (relay, admin) = (Relay::to(server.addr()), Admin::connect(server.hosts()));
    let builder = support::builder(relay.hosts()).session_timeout(Duration::from_secs(8));
    let client = builder.connect_timeout(TEST_TIMEOUT).connect().unwrap();
    let mutex = ZkMutex::new(&client, &path, ()).unwrap();

    // Only the timer thread detects an unresponsive connection, so it must survive the first panic.
    for _ in 0..2 {
        relay.silence_open_connections();
        wait_until("the connection is replaced", TEST_TIMEOUT, || round_trip(&client));
    }
    wait_until("the disconnect is logged", TEST_TIMEOUT, || is_logged("it is unresponsive"));

    // Only the watcher thread receives the deletion event.
    let guard = mutex.try_lock_for(TEST_TIMEOUT).unwrap();
    wait_until("the holder watches its node", TEST_TIMEOUT, || {
        server.metric("zk_watch_count") == 1
    });
    assert!(admin.delete(&format!("{path}/{}", admin.children(&path)[0])));
    assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
    wait_until("the loss is logged", TEST_TIMEOUT, || is_logged("lost the lock"));
    let has_watcher_thread = support::uses_zookeeper_crate();
    assert_eq!(LOGGER.watcher_has_panicked.load(SeqCst), has_watcher_thread);
    drop(guard);
    assert_eq!(mutex.try_lock_for(TEST_TIMEOUT).map(drop), Ok(()));
}

/// The output of a `tracing` subscriber. A write blocks while a test holds the mutex.
static TRACING_OUTPUT: Mutex<String> = Mutex::new(String::new());

struct TracingWriter;

impl io::Write for TracingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TRACING_OUTPUT.lock().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn blocked_tracing_subscriber_does_not_stop_clients() {
    if process::rerun_task().is_none() {
        return assert_passes_in_subprocess("blocked_tracing_subscriber_does_not_stop_clients");
    }
    tracing_subscriber::fmt().with_writer(|| TracingWriter).init();
    let server = Server::start();
    let relay = Relay::to(server.addr());
    let connect = |hosts| support::builder(hosts).connect_timeout(TEST_TIMEOUT).connect().unwrap();
    let (dropped_client, other_client) = (connect(relay.hosts()), connect(server.hosts()));
    let mutex = ZkMutex::new(&other_client, "/lock", ()).unwrap();
    let guard = mutex.lock().unwrap();

    let output = TRACING_OUTPUT.lock();
    relay.cut();
    // The `zookeeper` crate logs on the threads of the connection, which then cannot reconnect.
    if !support::uses_zookeeper_crate() {
        wait_until("the client reconnects", WAIT_TIMEOUT, || {
            dropped_client.stats().connections > 1
        });
    }
    wait_until("the other client gets a reply", WAIT_TIMEOUT, || round_trip(&other_client));
    assert_eq!(guard.ensure_held(), Ok(()));

    drop(output);
    wait_until("the library's own warning is written", WAIT_TIMEOUT, || {
        TRACING_OUTPUT.lock().contains("it was dropped")
    });
}

fn assert_passes_in_subprocess(test: &str) {
    let mut child = process::rerun(test, "").spawn().unwrap();
    wait_until("the child ends", 2 * TEST_TIMEOUT, || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}

/// Tests on `FakeEnsemble`, which use no backend.
mod fake {
    use super::*;

    /// Records the library's lines, each prefixed with its level. It blocks while a test holds
    /// `gate`.
    struct Recorder {
        gate: Mutex<()>,
        lines: Mutex<Vec<String>>,
    }

    static RECORDER: Recorder = Recorder { gate: Mutex::new(()), lines: Mutex::new(Vec::new()) };

    impl log::Log for Recorder {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.target() == "zk_mutex"
        }

        fn log(&self, record: &log::Record<'_>) {
            if self.enabled(record.metadata()) {
                drop(self.gate.lock());
                self.lines.lock().push(format!("{} {}", record.level(), record.args()));
            }
        }

        fn flush(&self) {}
    }

    fn find_log_lines(text: &str) -> Vec<String> {
        RECORDER.lines.lock().iter().filter(|line| line.contains(text)).cloned().collect()
    }

    /// Runs the `body` of `test` in a subprocess that logs to the recorder.
    fn run_with_recorder(test: &str, body: fn()) {
        if process::rerun_task().is_some() {
            log::set_logger(&RECORDER).unwrap();
            log::set_max_level(log::LevelFilter::Debug);
            return body();
        }
        assert_passes_in_subprocess(test);
    }

    /// Waits until all earlier log lines have reached the recorder.
    fn flush_log(client: &Client) {
        let path = unique_path("drain");
        drop(ZkMutex::new(client, &path, ()).unwrap().lock().unwrap());
        wait_until("the log is written", TEST_TIMEOUT, || find_log_lines(&path).len() == 2);
    }

    #[test]
    fn granted_session_timeout_is_logged_if_another_was_set() {
        run_with_recorder("fake::granted_session_timeout_is_logged_if_another_was_set", || {
            let ensemble = FakeEnsemble::with_session_timeout(Duration::from_secs(40));
            for seconds in [40, 60] {
                let builder = Client::builder("fake").session_timeout(Duration::from_secs(seconds));
                ensemble.connect(builder).unwrap();
            }
            flush_log(&ensemble.client());
            assert_eq!(
                find_log_lines("granted a"),
                ["WARN the server granted a session timeout of 40s, not the requested 60s"]
            );
        });
    }

    #[test]
    fn blocked_logger_does_not_stop_client_and_dropped_lines_are_reported() {
        run_with_recorder(
            "fake::blocked_logger_does_not_stop_client_and_dropped_lines_are_reported",
            || {
                let ensemble = FakeEnsemble::with_session_timeout(Duration::from_secs(2));
                let client = ensemble.client();
                let mutex = ZkMutex::new(&client, "/a", ()).unwrap();
                let gate = RECORDER.gate.lock();
                for _ in 0..1000 {
                    drop(mutex.lock().unwrap());
                }
                let guard = mutex.lock().unwrap();
                ensemble.cut_off(&client);
                assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
                drop(guard);
                ensemble.heal(&client);
                drop(mutex.try_lock_for(TEST_TIMEOUT).unwrap());
                let requests = client.stats().requests;
                wait_until("heartbeats continue", TEST_TIMEOUT, || {
                    client.stats().requests > requests + 2
                });

                drop(gate);
                wait_until("the gap is reported", TEST_TIMEOUT, || {
                    !find_log_lines("were dropped").is_empty()
                });
                wait_until("the warning is kept", TEST_TIMEOUT, || {
                    !find_log_lines("lost the lock").is_empty()
                });
                assert!(find_log_lines("DEBUG").len() < 2000);
            },
        );
    }

    #[test]
    fn dropping_client_flushes_log() {
        run_with_recorder("fake::dropping_client_flushes_log", || {
            // The drop waits with a timeout, so a busy machine may need another attempt.
            let complete = (0..5).any(|_| {
                let (ensemble, path) = (FakeEnsemble::new(), unique_path("last"));
                let mutex = ZkMutex::new(&ensemble.client(), &path, ()).unwrap();
                let gate = RECORDER.gate.lock();
                drop(mutex.lock().unwrap());
                let last_lines = thread::spawn(move || {
                    drop(mutex);
                    find_log_lines(&path)
                });
                thread::sleep(Duration::from_millis(50));
                drop(gate);
                last_lines.join().unwrap().len() == 2
            });
            assert!(complete);
        });
    }

    #[test]
    fn lost_lock_logs_one_warning_with_path_and_cause() {
        run_with_recorder("fake::lost_lock_logs_one_warning_with_path_and_cause", || {
            let ensemble = FakeEnsemble::with_session_timeout(Duration::from_secs(4));
            let client = ensemble.client();
            let mutex = ZkMutex::new(&client, "/leased", ()).unwrap();
            let naive = NaiveMutex::new(&client, "/naive-lock", ()).unwrap();
            let guards = (mutex.lock().unwrap(), naive.lock().unwrap());
            // No thread checks the guards, and the client is disconnected when the lease expires.
            ensemble.cut_off(&client);
            wait_until("both losses are logged", TEST_TIMEOUT, || {
                find_log_lines("lost the lock").len() == 2
            });
            ensemble.expire(&client);
            ensemble.heal(&client);
            drop(guards);

            let mutex = ZkMutex::new(&client, "/expired", ()).unwrap();
            let guard = mutex.lock().unwrap();
            ensemble.expire(&client);
            drop(guard);
            flush_log(&client);
            let expected = [
                "WARN lost the lock /naive-lock: a naive lock ends with its connection",
                "WARN lost the lock /leased: its lease ran out",
                "WARN lost the lock /expired: its node is gone",
            ];
            assert_eq!(find_log_lines("lost the lock"), expected);
            assert_eq!(find_log_lines("DEBUG acquired /leased").len(), 1);
            assert_eq!(find_log_lines("DEBUG released /leased").len(), 1);
        });
    }
}
