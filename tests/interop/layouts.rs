//! The documented incompatible pairs: the peer acquires its lock while this library holds one.

use zk_mutex::{TryLockError, ZkSemaphore};

use crate::fixture::Fixture;
use crate::peer::Library;
use crate::support::{assert_busy, assert_free};

/// Asserts that the peer's `recipe` ignores a lock from `try_acquire`, and that `try_acquire` is
/// still blocked by the peer's lock.
#[track_caller]
pub fn assert_one_way_exclusion<G>(
    fixture: &Fixture,
    recipe: &str,
    try_acquire: impl Fn() -> Result<G, TryLockError>,
) {
    let guard = assert_free(&try_acquire);
    fixture.peer.acquire(recipe);
    drop(guard);
    assert_busy(&try_acquire);
    fixture.peer.release(recipe);
    fixture.wait_for_nodes(0);
}

#[test]
fn kazoo_without_extra_lock_patterns_ignores_our_mutex() {
    let fixture = Fixture::with(Library::Kazoo);
    let mutex = fixture.create_mutex();
    assert_one_way_exclusion(&fixture, "default", || mutex.try_lock());
}

#[test]
fn curators_read_write_lock_ignores_our_mutex() {
    let fixture = Fixture::with(Library::Curator);
    let mutex = fixture.create_mutex();
    assert_one_way_exclusion(&fixture, "write", || mutex.try_lock());
    assert_one_way_exclusion(&fixture, "read", || mutex.try_lock());
}

with_each! {
    [curator = Curator, kazoo = Kazoo, zookeeper_client = ZookeeperClient]:
    peer_mutex_ignores_our_read_write_lock,
    peer_mutex_and_our_permits_exclude_each_other,
}

fn peer_mutex_ignores_our_read_write_lock(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    assert_one_way_exclusion(&fixture, "mutex", || lock.try_write());
}

fn peer_mutex_and_our_permits_exclude_each_other(library: Library) {
    let fixture = Fixture::with(library);
    let semaphore = ZkSemaphore::new(&fixture.client, &fixture.path, 3).unwrap();
    let permit = semaphore.acquire().unwrap();
    fixture.peer.start_acquiring("mutex");
    fixture.wait_for_nodes(2);
    fixture.peer.assert_waiting();
    drop(permit);
    fixture.peer.finish_acquiring();
    assert_busy(|| semaphore.try_acquire());
    fixture.peer.release("mutex");
}

#[test]
fn curators_semaphore_and_ours_ignore_each_other() {
    let fixture = Fixture::with(Library::Curator);
    let semaphore = ZkSemaphore::new(&fixture.client, &fixture.path, 1).unwrap();
    let permit = semaphore.acquire().unwrap();
    fixture.peer.acquire("semaphore");
    drop(permit);
    drop(assert_free(|| semaphore.try_acquire()));
    fixture.peer.release("semaphore");
}
