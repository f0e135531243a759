//! The `trace` log. It has a process of its own, because the logger is global.

mod support;

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use support::{Admin, Server, Task, WAIT_TIMEOUT, unique_path, wait_until};
use zk_mutex::ZkMutex;

struct RecordingLogger(Mutex<Vec<String>>);

static LOGGER: RecordingLogger = RecordingLogger(Mutex::new(Vec::new()));

impl Log for RecordingLogger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "zk_mutex"
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            self.0.lock().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

#[test]
fn waiter_logs_each_state_with_the_session_id_of_its_node() {
    log::set_logger(&LOGGER).unwrap();
    log::set_max_level(LevelFilter::Trace);
    let (hosts, path) = (Server::shared().hosts(), unique_path("trace"));
    let admin = Admin::connect(&hosts);
    let [holder, waiter] = [(); 2]
        .map(|()| ZkMutex::new(&support::builder(&hosts).connect().unwrap(), &path, ()).unwrap());
    let guard = holder.lock().unwrap();
    let waiter = Task::spawn(move || drop(waiter.lock().unwrap()));
    let nodes = admin.wait_for_children(&path, 2);

    let session_id = admin.owner(&format!("{path}/{}", nodes[1]));
    let prefix = format!("session {session_id:#x}: {path}: ");
    let wait_for_line = |expected: &str| {
        wait_until(&format!("a line has {prefix:?} and {expected:?}"), WAIT_TIMEOUT, || {
            LOGGER.0.lock().iter().any(|line| line.starts_with(&prefix) && line.contains(expected))
        });
    };
    wait_for_line("with sequence number 1");
    wait_for_line(&format!("watching {}", nodes[0]));
    drop(guard);
    waiter.join();
    for expected in ["is granted", "is released", "has no node left"] {
        wait_for_line(expected);
    }
}
