//! One client of a worker, and its locks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use zk_mutex::{BatchedMutex, Client, Error, StoredMutex, ZkMutex, ZkRwLock, ZkSemaphore};

use crate::history::{Close, LOCKS, Lock, PERMITS, PaddedCounter, Report, list_account_paths, now};
use crate::workload::{SESSION_TIMEOUT, WorkerConfig, configure_client};

pub struct Locks {
    pub client: Client,
    /// The number of clients that the worker created before this one.
    pub client_index: u32,
    /// One mutex for each lock, so that different lock types share a queue.
    pub mutexes: [Arc<ZkMutex<Lock>>; LOCKS.len()],
    pub batched: BatchedMutex<()>,
    pub table: Arc<ZkRwLock<()>>,
    pub pool: Arc<ZkSemaphore>,
    pub counter: StoredMutex<PaddedCounter>,
    pub accounts: [StoredMutex<i64>; 2],
    is_closed: AtomicBool,
}

impl Locks {
    pub fn new(config: &WorkerConfig, client_index: u32) -> Result<Self, Error> {
        let client = configure_client(&config.hosts, config.has_credentials)
            .label(config.worker.to_string())
            .session_timeout(SESSION_TIMEOUT)
            .connect_lazily()?;
        let create_mutex = |lock: Lock| match lock.key() {
            Some(key) => ZkMutex::with_key(&client, lock.path(), key, lock),
            None => ZkMutex::new(&client, lock.path(), lock),
        };
        let [table_key, pool_key] = [Lock::Table, Lock::Pool].map(|lock| lock.key().unwrap());
        Ok(Self {
            client_index,
            mutexes: LOCKS.map(|lock| create_mutex(lock).unwrap().into()),
            batched: BatchedMutex::new(&client, Lock::Left.path(), (), Duration::from_millis(10))?,
            table: ZkRwLock::with_key(&client, Lock::Table.path(), table_key, ())?.into(),
            pool: ZkSemaphore::with_key(&client, Lock::Pool.path(), pool_key, PERMITS)?.into(),
            counter: StoredMutex::new(&client, Lock::Counter.path())?,
            accounts: list_account_paths().map(|path| StoredMutex::new(&client, path).unwrap()),
            is_closed: AtomicBool::new(false),
            client,
        })
    }

    pub fn close(&self, worker: u32) {
        self.is_closed.store(true, SeqCst);
        Report::Close(Close { worker, client: self.client_index, at: now() }).send();
        self.client.close();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }
}
