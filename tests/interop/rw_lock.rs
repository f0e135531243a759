//! `ZkRwLock` against Curator's `InterProcessReadWriteLock`, and kazoo's read and write locks.

use std::thread;

use zk_mutex::{Mode, ZkRwLockWriteGuard};

use crate::BUSY_WAIT_TIMEOUT;
use crate::fixture::Fixture;
use crate::peer::Library;
use crate::support::{TEST_TIMEOUT, assert_busy, assert_free, wait_until};

with_each! {
    [curator = Curator, kazoo = Kazoo]:
    our_reader_blocks_only_peer_writer,
    our_writer_blocks_peer_reader_and_writer,
    peer_reader_blocks_only_our_writer,
    peer_writer_blocks_our_reader_and_writer,
    our_downgrade_keeps_peer_writer_blocked,
    our_downgrade_grants_waiting_peer_reader,
}

fn our_reader_blocks_only_peer_writer(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    let guard = lock.read().unwrap();
    fixture.peer.acquire("read");
    fixture.peer.release("read");
    fixture.peer.start_acquiring("write");
    fixture.reconnect(0);
    fixture.peer.assert_waiting();
    drop(guard);
    fixture.peer.finish_acquiring();
    fixture.peer.release("write");
}

fn our_writer_blocks_peer_reader_and_writer(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    for recipe in ["read", "write"] {
        let guard = lock.write().unwrap();
        fixture.peer.start_acquiring(recipe);
        fixture.reconnect(0);
        fixture.peer.assert_waiting();
        drop(guard);
        fixture.peer.finish_acquiring();
        fixture.peer.release(recipe);
    }
}

fn peer_reader_blocks_only_our_writer(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    fixture.peer.acquire("read");
    assert_eq!(lock.contenders().unwrap()[0].mode, Mode::Shared);
    drop(assert_free(|| lock.try_read()));
    assert_busy(|| lock.try_write_for(BUSY_WAIT_TIMEOUT));
    fixture.wait_for_nodes(1);
    let writer = fixture.spawn(2, move || lock.try_write_for(TEST_TIMEOUT).map(drop));
    fixture.peer.release("read");
    assert_eq!(writer.join(), Ok(()));
}

fn peer_writer_blocks_our_reader_and_writer(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    fixture.peer.acquire("write");
    assert_eq!(lock.contenders().unwrap()[0].mode, Mode::Exclusive);
    assert_busy(|| lock.try_write_for(BUSY_WAIT_TIMEOUT));
    assert_busy(|| lock.try_read_for(BUSY_WAIT_TIMEOUT));
    fixture.wait_for_nodes(1);
    let reader = fixture.spawn(2, move || lock.try_read_for(TEST_TIMEOUT).map(drop));
    fixture.peer.release("write");
    assert_eq!(reader.join(), Ok(()));
}

fn our_downgrade_keeps_peer_writer_blocked(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    let guard = lock.write().unwrap();
    fixture.peer.start_acquiring("write");
    fixture.wait_for_nodes(2);
    let guard = ZkRwLockWriteGuard::downgrade(guard);
    fixture.wait_until_first_node_is("__READ__");
    fixture.peer.assert_waiting();
    drop(guard);
    fixture.peer.finish_acquiring();
    fixture.peer.release("write");
}

fn our_downgrade_grants_waiting_peer_reader(library: Library) {
    let fixture = Fixture::with(library);
    let lock = fixture.create_rw_lock();
    let guard = lock.write().unwrap();
    fixture.peer.start_acquiring("read");
    fixture.wait_for_nodes(2);
    fixture.peer.assert_waiting();
    let guard = ZkRwLockWriteGuard::downgrade(guard);
    fixture.peer.finish_acquiring();
    assert_eq!(guard.ensure_held(), Ok(()));
    fixture.peer.release("read");
}

/// Curator 5.4 queues the read node last, so any waiting writer is granted (CURATOR-621).
#[test]
fn curator_downgrade_blocks_our_writer_only_if_it_keeps_sequence_number() {
    let fixture = Fixture::with(Library::Curator);
    let lock = fixture.create_rw_lock();
    fixture.peer.acquire("write");
    let writer = fixture.spawn(2, move || lock.try_write_for(TEST_TIMEOUT).map(drop));
    fixture.peer.acquire("read");
    let keeps_its_number = fixture.wait_for_nodes(3)[2].contains("__WRIT__");
    fixture.peer.release("write");
    if keeps_its_number {
        thread::sleep(BUSY_WAIT_TIMEOUT);
        assert!(!writer.is_done());
    } else {
        wait_until("our writer acquires the lock", TEST_TIMEOUT, || writer.is_done());
    }
    fixture.peer.release("read");
    assert_eq!(writer.join(), Ok(()));
}

/// `admin` creates the read node as a Curator with the CURATOR-621 fix does. The write node is not
/// modified, so the waiter observes only a deletion, while its cached listing is still fresh.
#[test]
fn read_node_with_sequence_number_of_curator_write_node_blocks_our_writer() {
    let fixture = Fixture::with(Library::Curator);
    for _ in 0..8 {
        let lock = fixture.create_rw_lock();
        fixture.peer.acquire("write");
        let writer = fixture.spawn(2, move || lock.try_write_for(TEST_TIMEOUT).map(drop));
        let read_node = fixture.wait_for_nodes(2)[0].replace("__WRIT__", "__READ__");
        let read_node = format!("{}/{read_node}", fixture.path);
        fixture.admin.create(&read_node, "");
        fixture.peer.release("write");
        thread::sleep(BUSY_WAIT_TIMEOUT);
        assert!(!writer.is_done());
        fixture.admin.delete(&read_node);
        assert_eq!(writer.join(), Ok(()));
    }
}

#[test]
fn curator_downgrade_grants_our_waiting_reader() {
    let fixture = Fixture::with(Library::Curator);
    let lock = fixture.create_rw_lock();
    fixture.peer.acquire("write");
    let reader = fixture.spawn(2, move || lock.try_read_for(TEST_TIMEOUT).map(drop));
    fixture.peer.acquire("read");
    fixture.peer.release("write");
    assert_eq!(reader.join(), Ok(()));
    fixture.peer.release("read");
}
