//! A migration at start-up: all replicas start together, and one of them does the work.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, TryLockError, ZkMutex, ZkMutexGuard};

const LATEST: u32 = 3;

/// `schema` stands for the version that the database records.
fn migrate(client: &Client, schema: &AtomicU32) -> Result<(), TryLockError> {
    let lock = ZkMutex::new(client, "/locks/migrations", ())?;
    let guard = lock.try_lock_for(Duration::from_secs(60))?;
    // Read the version under the lock, since an earlier holder may have migrated already.
    for version in schema.load(Ordering::SeqCst) + 1..=LATEST {
        guard.ensure_held()?;
        println!("migrating to version {version}");
        schema.fetch_add(1, Ordering::SeqCst);
    }
    Ok(ZkMutexGuard::unlock(guard)?)
}

fn main() {
    env_logger::init();
    let (ensemble, schema) = (FakeEnsemble::new(), AtomicU32::new(0));
    thread::scope(|scope| {
        for _ in 0..5 {
            scope.spawn(|| migrate(&ensemble.client(), &schema).expect("the migration failed"));
        }
    });
    assert_eq!(schema.into_inner(), LATEST);
}
