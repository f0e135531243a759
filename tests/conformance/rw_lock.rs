//! Behaviour specific to `ZkRwLock`.

use std::sync::Arc;

use zk_mutex::{Client, Error, Mode, ZkRwLock, ZkRwLockWriteGuard};

use crate::kinds::Kind::{self, Reader, Writer};
use crate::support::{Task, assert_busy, assert_free, unique_path};
use crate::test_backend::{
    BUSY_WAIT_TIMEOUT, Holder, TestBackend, assert_granted, enqueue, get_hold_flags,
    wait_for_contenders,
};

on_both! {
    readers_share_one_value,
    reader_groups_and_writers_are_granted_in_arrival_order,
    writer_waits_for_every_reader_ahead,
    readers_join_holders_when_writer_between_is_cancelled,
    downgrade_grants_readers_and_blocks_writers,
    downgrade_never_grants_racing_writer,
    upgrade_is_a_deadlock,
    second_read_is_a_deadlock_only_behind_a_writer,
    node_names_match_curator,
}

fn enqueue_holders(observer: &Client, path: &str, queue: &[(Kind, &Client)]) -> Vec<Holder> {
    let holder = |(kind, client): &(Kind, &Client)| kind.open(client, path).unwrap();
    queue.iter().map(|entry| Holder::enqueue(observer, holder(entry))).collect()
}

fn readers_share_one_value(backend: &TestBackend) {
    let lock = Arc::new(ZkRwLock::new(&backend.client(), unique_path("share"), 7).unwrap());
    let guard = lock.read().unwrap();
    let same = lock.clone();
    assert_eq!(Task::spawn(move || *assert_free(|| same.try_read())).join(), *guard);
}

fn reader_groups_and_writers_are_granted_in_arrival_order(backend: &TestBackend) {
    let (a, b, path) = (&backend.client(), &backend.client(), unique_path("turns"));
    let groups: [&[_]; 5] = [
        &[(Reader, a), (Reader, b)],
        &[(Writer, a)],
        &[(Reader, b), (Reader, a), (Reader, a), (Reader, b)],
        &[(Writer, b)],
        &[(Writer, a)],
    ];
    let mut queue = enqueue_holders(a, &path, &groups.concat());
    for group in groups {
        assert_granted(&queue, group.len());
        assert_eq!(get_hold_flags(a, &path).iter().filter(|&&holds| holds).count(), group.len());
        queue.drain(..group.len()).for_each(Holder::release);
    }
}

fn writer_waits_for_every_reader_ahead(backend: &TestBackend) {
    let (clients, path) = ([(); 5].map(|()| backend.client()), unique_path("slowest"));
    let [a, b, c, d, e] = &clients;
    let kinds = [(Reader, a), (Reader, b), (Reader, c), (Reader, d), (Writer, e)];
    let mut queue = enqueue_holders(a, &path, &kinds);
    // The reader nearest to the writer releases first.
    for readers in (1..=4).rev() {
        assert_granted(&queue, readers);
        queue.remove(readers - 1).release();
    }
    assert_granted(&queue, 1);
}

fn readers_join_holders_when_writer_between_is_cancelled(backend: &TestBackend) {
    let (client, cancelled_client, path) =
        (backend.client(), backend.client(), unique_path("cancelled"));
    let mut queue = enqueue_holders(&client, &path, &[(Reader, &client)]);
    let writer = ZkRwLock::new(&cancelled_client, &path, ()).unwrap();
    let writer = enqueue(&client, &path, move || writer.write().err());
    queue.extend(enqueue_holders(
        &client,
        &path,
        &[(Reader, &backend.client()), (Reader, &client)],
    ));
    assert_granted(&queue, 1);
    cancelled_client.shutdown();
    assert_eq!(writer.join(), Some(Error::Shutdown));
    assert_granted(&queue, 3);
}

fn downgrade_grants_readers_and_blocks_writers(backend: &TestBackend) {
    let (local_client, remote_client, path) =
        (&backend.client(), &backend.client(), unique_path("downgrade"));
    let lock = ZkRwLock::new(local_client, &path, 0).unwrap();
    let mut guard = lock.write().unwrap();
    *guard = 1;
    let token = guard.fencing_token().unwrap();
    let mut queue = enqueue_holders(
        remote_client,
        &path,
        &[(Reader, remote_client), (Reader, local_client), (Writer, remote_client)],
    );
    assert_granted(&queue, 0);

    let guard = ZkRwLockWriteGuard::downgrade(guard);
    assert_granted(&queue, 2);
    queue.drain(..2).for_each(Holder::release);
    assert_granted(&queue, 0);
    assert_eq!((*guard, guard.ensure_held(), guard.fencing_token()), (1, Ok(()), Ok(token)));
    drop(guard);
    assert_granted(&queue, 1);
    queue.remove(0).release();
    wait_for_contenders(remote_client, &path, 0);
}

fn downgrade_never_grants_racing_writer(backend: &TestBackend) {
    let (client, other, path) = (backend.client(), backend.client(), unique_path("racing"));
    let lock = ZkRwLock::new(&client, &path, ()).unwrap();
    for round in 0..10 {
        let guard = lock.write().unwrap();
        let other_lock = ZkRwLock::new(if round % 2 == 0 { &other } else { &client }, &path, ());
        // The writer's cached listing is still fresh when the write node is deleted.
        let writer = enqueue(&client, &path, move || other_lock.unwrap().write().map(drop));
        let guard = ZkRwLockWriteGuard::downgrade(guard);
        guard.hold_for(BUSY_WAIT_TIMEOUT / 2).unwrap();
        assert!(!writer.is_done());
        drop(guard);
        assert_eq!(writer.join(), Ok(()));
    }
}

fn upgrade_is_a_deadlock(backend: &TestBackend) {
    let lock = ZkRwLock::new(&backend.client(), unique_path("upgrade"), ()).unwrap();
    let attempts = Task::spawn(move || {
        let guard = lock.read().unwrap();
        assert_eq!(lock.write().err(), Some(Error::Deadlock));
        assert_busy(|| lock.try_write());
        guard.ensure_held()
    });
    assert_eq!(attempts.join(), Ok(()));
}

fn second_read_is_a_deadlock_only_behind_a_writer(backend: &TestBackend) {
    let client = backend.client();
    for writers_client in [client.clone(), backend.client()] {
        let (client, path) = (client.clone(), unique_path("second-read"));
        let attempts = Task::spawn(move || {
            let lock = ZkRwLock::new(&client, &path, ()).unwrap();
            let guard = lock.read().unwrap();
            lock.read().unwrap().ensure_held().unwrap();

            let writer = enqueue_holders(&client, &path, &[(Writer, &writers_client)]);
            assert_eq!(lock.read().err(), Some(Error::Deadlock));
            assert_busy(|| lock.try_read());
            wait_for_contenders(&client, &path, 2);
            drop(guard);
            assert_granted(&writer, 1);
        });
        attempts.join();
    }
}

fn node_names_match_curator(backend: &TestBackend) {
    let (client, path) = (&backend.client(), unique_path("names"));
    let _queue = enqueue_holders(client, &path, &[(Reader, client), (Writer, client)]);
    let contenders = ZkRwLock::new(client, &path, ()).unwrap().contenders().unwrap();
    let shapes: Vec<_> = contenders.iter().map(|c| (&c.name[..3], &c.name[39..], c.mode)).collect();
    let reader = ("_c_", "-__READ__0000000000", Mode::Shared);
    assert_eq!(shapes, [reader, ("_c_", "-__WRIT__0000000001", Mode::Exclusive)]);
}
