//! Many mutexes that one client holds, for hand-overs during a snapshot.

use std::sync::Arc;

use zk_mutex::{Client, Error, OwnedZkMutexGuard, TryLockError, ZkMutex};

use super::{TEST_TIMEOUT, round_trip, wait_until};

/// A client that has locked each of its paths exactly once.
pub struct HeldLocks {
    guards: Vec<(String, OwnedZkMutexGuard<()>)>,
    client: Client,
}

impl HeldLocks {
    /// Locks each of `paths`, which must be free.
    pub fn acquire(client: Client, paths: &[String]) -> Self {
        let lock_path = |path: &String| {
            let mutex = Arc::new(ZkMutex::new(&client, path, ()).expect("a valid path"));
            let guard = mutex.request().wait_for(TEST_TIMEOUT);
            (path.clone(), guard.unwrap_or_else(|error| panic!("lock {path}: {error}")))
        };
        Self { guards: paths.iter().map(lock_path).collect(), client }
    }

    /// Unlocks each mutex, and closes the client.
    pub fn release(self) {
        // A client that closes while disconnected leaves its nodes until its session expires.
        wait_until("the holder is connected", TEST_TIMEOUT, || round_trip(&self.client));
        drop(self.guards);
        self.client.close();
    }

    /// Counts the guards that pass `ensure_held`.
    pub fn count_valid_guards(&self) -> usize {
        self.guards.iter().filter(|(_, guard)| guard.ensure_held().is_ok()).count()
    }

    /// Returns the paths that `other_client` can lock while the guard here passes `ensure_held`.
    pub fn find_double_grants(&self, other_client: &Client) -> Vec<&str> {
        let is_granted_twice = |path: &str, guard: &OwnedZkMutexGuard<()>| {
            let mutex = ZkMutex::new(other_client, path, ()).expect("a valid path");
            let mut is_granted_twice = false;
            // `try_lock` gives up on a server that is slow to reply.
            wait_until("try_lock gets a reply", TEST_TIMEOUT, || match mutex.try_lock() {
                Ok(second) => {
                    is_granted_twice = second.ensure_held().is_ok() && guard.ensure_held().is_ok();
                    true
                }
                Err(TryLockError::WouldBlock) => true,
                Err(TryLockError::Error(Error::Unavailable(_))) => false,
                Err(error) => panic!("try_lock {path}: {error}"),
            });
            is_granted_twice
        };
        let granted_twice =
            self.guards.iter().filter(|(path, guard)| is_granted_twice(path, guard));
        granted_twice.map(|(path, _)| path.as_str()).collect()
    }
}
