//! Reads what `status` shows.

use std::cmp::Ordering;

use zk_mutex::{Client, Contender, Deadlock, Error, LockRecords, Survey};

use crate::args::StatusArgs;
use crate::lock_name::LockName;

#[derive(PartialEq)]
pub struct Report {
    /// The path and the key that were asked for.
    pub root: LockName,
    pub root_exists: bool,
    /// In order of path, and then of key.
    pub locks: Vec<LockStatus>,
}

#[derive(PartialEq)]
pub struct LockStatus {
    pub name: LockName,
    pub contenders: Vec<Contender>,
    pub records: LockRecords,
    /// Each deadlock is listed once, at the first lock that one of its calls waits for.
    pub deadlocks: Vec<Deadlock>,
}

impl Report {
    /// Returns the report, and the subtrees that were skipped.
    pub fn read(client: &Client, args: &StatusArgs) -> Result<(Self, Vec<(String, Error)>), Error> {
        let root = LockName::new(&args.path, args.key.as_deref());
        let survey = client.survey(&root.path)?;
        let deadlocks = survey.find_deadlocks();
        let Survey { queues, skipped, path_exists, mut recorded_paths, .. } = survey;
        let mut report = Self { root, root_exists: path_exists, locks: Vec::new() };
        if report.root.key.is_some() {
            // A survey cannot tell the key of a queue whose nodes an ACL hides.
            let contenders = report.root.read_queue(client)?;
            if !contenders.is_empty() {
                report.locks.push(LockStatus::new(report.root.clone(), contenders));
            }
        } else {
            report.locks.extend(queues.into_iter().map(|(path, contenders)| {
                let key = contenders.iter().find_map(|contender| contender.key.clone());
                LockStatus::new(LockName { path, key }, contenders)
            }));
            // Programs take `[]` to mean that no lock is held.
            let shows_free_locks = args.all || !args.json;
            recorded_paths.insert(0, report.root.path.clone());
            report.add_records(client, recorded_paths, shows_free_locks)?;
            if args.all && report.find_plain_lock(&report.root.path).is_none() {
                report.locks.insert(0, LockStatus::new(report.root.clone(), Vec::new()));
            }
        }
        deadlocks.into_iter().for_each(|deadlock| report.add_deadlock(deadlock));
        Ok((report, skipped))
    }

    fn add_records(
        &mut self,
        client: &Client,
        mut paths: Vec<String>,
        shows_free_locks: bool,
    ) -> Result<(), Error> {
        paths.retain(|path| shows_free_locks || self.find_plain_lock(path).is_some());
        let mut free_locks = Vec::new();
        for (path, records) in paths.iter().zip(client.read_records(&paths)?) {
            if let Some(index) = self.find_plain_lock(path) {
                self.locks[index].records = records;
            } else if records != LockRecords::default() {
                let lock = LockStatus::new(LockName::new(path, None), Vec::new());
                free_locks.push(LockStatus { records, ..lock });
            }
        }
        // The sort is stable, so a plain lock stays ahead of the keys on its path.
        self.locks.splice(..0, free_locks);
        self.locks.sort_by(|a, b| compare_paths(&a.name.path, &b.name.path));
        Ok(())
    }

    fn add_deadlock(&mut self, deadlock: Deadlock) {
        let is_awaited = |lock: &&mut LockStatus| {
            let LockName { path, key } = &lock.name;
            deadlock.calls.iter().any(|call| call.path == *path && call.waiter.key == *key)
        };
        if let Some(lock) = self.locks.iter_mut().find(is_awaited) {
            lock.deadlocks.push(deadlock);
        }
    }

    /// The index in `locks` of the lock at `path` that has no key.
    fn find_plain_lock(&self, path: &str) -> Option<usize> {
        let is_earlier = |lock: &LockStatus| compare_paths(&lock.name.path, path).is_lt();
        let index = self.locks.partition_point(is_earlier);
        let name = &self.locks.get(index)?.name;
        (name.path == path && name.key.is_none()).then_some(index)
    }
}

impl LockStatus {
    fn new(name: LockName, contenders: Vec<Contender>) -> Self {
        Self { name, contenders, records: LockRecords::default(), deadlocks: Vec::new() }
    }
}

/// The order of a survey's lists.
fn compare_paths(a: &str, b: &str) -> Ordering {
    a.split('/').cmp(b.split('/'))
}
