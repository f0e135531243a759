//! The parent's handle to a worker process, with the worker's relays to the servers.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use crate::history::{History, Thread};
use crate::support::{Ensemble, Relay, process};
use crate::workload::{self, THREAD_COUNT, WorkerConfig};

/// The environment variable that makes a copy of this test binary run as a worker.
pub const CONFIG_VARIABLE: &str = "TORTURE_WORKER_ORDERS";

pub struct Worker {
    pub id: u32,
    /// One relay for each server.
    pub relays: Vec<Relay>,
    process: Child,
    reader: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn start(
        id: u32,
        seed: u64,
        has_credentials: bool,
        ensemble: &Ensemble,
        history: Arc<Mutex<History>>,
    ) -> Self {
        let relays: Vec<_> = ensemble.servers().iter().map(|s| Relay::to(s.addr())).collect();
        let hosts = relays.iter().map(Relay::hosts).collect::<Vec<_>>().join(",");
        let config = WorkerConfig { worker: id, hosts, seed, has_credentials };
        let mut process = Command::new(env::current_exe().unwrap())
            .args(["--exact", "promises_hold_under_random_faults", "--quiet", "--nocapture"])
            .env(CONFIG_VARIABLE, serde_json::to_string(&config).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // If the parent dies, a running worker reads EOF. A stopped worker gets SIGHUP from the
            // kernel, since its process group is then orphaned.
            .process_group(0)
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let reader = thread::spawn(move || {
            // The other lines come from the test harness.
            for line in lines.filter(|line| line.starts_with(['{', '"'])) {
                let report = serde_json::from_str(&line).unwrap();
                history.lock().record(report);
            }
        });
        Self { id, relays, process, reader: Some(reader) }
    }

    pub fn threads(&self) -> impl Iterator<Item = Thread> {
        (0..THREAD_COUNT).map(|index| Thread { worker: self.id, index })
    }

    pub fn send_signal(&self, name: &str) {
        process::signal(&self.process, name);
    }

    pub fn assert_alive(&mut self) {
        assert_eq!(self.process.try_wait().unwrap(), None, "worker {} ended", self.id);
    }

    pub fn send_command(&self, command: workload::Command) {
        let line = serde_json::to_string(&command).unwrap();
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").expect("the worker ended");
    }
}

/// Kills the process with SIGKILL, and records its remaining reports.
impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        let read = self.reader.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(read, Some(Ok(()))), "a report was unreadable");
    }
}
