//! A real server that starts from a snapshot of transactions in the past.

use std::fs;

use crate::support::{Options, Server, java};

/// The data of a directory that the library created.
pub const MARK: &str = "zk-mutex-directory";

/// Transactions in the order of their zxids.
pub struct History {
    /// The age of the transactions that are added next.
    pub age_hours: u32,
    lines: String,
}

impl History {
    pub fn new(age_hours: u32) -> Self {
        Self { age_hours, lines: String::new() }
    }

    /// Appends a transaction. `operation` must be one that `IdleTree.java` supports.
    pub fn add_transaction(&mut self, operation: &str, path: &str, data: &str) {
        self.lines += &format!("{operation}\t{path}\t{}\t{data}\n", self.age_hours);
    }

    pub fn create_directory(&mut self, path: &str) {
        self.add_transaction("create", path, MARK);
    }

    /// Creates the value node that one store followed by a `delete()` leaves.
    pub fn create_deleted_value(&mut self, lock_path: &str) {
        let path = format!("{lock_path}%stored-value");
        self.add_transaction("create", &path, r#"{"format":1,"writers":[["a",1]],"value":7}"#);
        self.add_transaction("set", &path, r#"{"format":1,"writers":[["a",2]]}"#);
    }

    pub fn start_server(self, options: Options) -> Server {
        // The snapshot has no digest.
        let options = options.jvm_arg("-Dzookeeper.digest.enabled=false");
        Server::with(options.prepare(move |data_directory| {
            let history_path = data_directory.join("history");
            fs::write(&history_path, &self.lines).unwrap();
            let (source, class_path) =
                ("tests/conformance/IdleTree.java", java::zookeeper_class_path());
            let mut command = java::program_with(&java::LIGHT[1..], source, &class_path);
            let output = command.arg(data_directory).arg(history_path).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }))
    }
}
