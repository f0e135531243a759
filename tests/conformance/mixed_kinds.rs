//! Different lock types on one path.

use std::sync::Arc;

use zk_mutex::ZkSemaphore;

use crate::kinds::{KINDS, Kind, for_every_kind};
use zk_mutex::TryLockError;

use crate::support::{Task, retry_after_timeout, unique_path};
use crate::test_backend::{Holder, TestBackend, assert_granted};

on_both! {
    only_readers_share_a_path,
    free_permits_grant_no_other_kind_and_no_waiter_behind_it,
}

fn only_readers_share_a_path(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (local_client, remote_client) = (backend.client(), backend.client());
        let lock = case.open(&local_client);
        let _guard = lock.lock().unwrap();
        for (kind, client) in
            KINDS.into_iter().flat_map(|kind| [(kind, &local_client), (kind, &remote_client)])
        {
            // The naive lock has no queue position.
            if (kind == Kind::Naive) == (case.kind == Kind::Naive) {
                let other = kind.open(client, &case.path).unwrap();
                let try_lock = move || other.try_lock().map(drop);
                let attempt = Task::spawn(move || retry_after_timeout(try_lock)).join();
                if (kind, case.kind) == (Kind::Reader, Kind::Reader) {
                    assert_eq!(attempt, Ok(()));
                } else {
                    assert_eq!(attempt, Err(TryLockError::WouldBlock));
                }
            }
        }
    });
}

fn free_permits_grant_no_other_kind_and_no_waiter_behind_it(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("mixed"));
    let permit = || Arc::new(ZkSemaphore::new(&backend.client(), &path, 4).unwrap()) as _;
    let other = |kind: Kind| kind.open(&client, &path).unwrap();
    let locks = [permit(), permit(), other(Kind::Reader), permit(), other(Kind::Mutex), permit()];
    let mut queue = Vec::from(locks.map(|lock| Holder::enqueue(&client, lock)));
    for granted in [2, 1, 1, 1, 1] {
        assert_granted(&queue, granted);
        queue.drain(..granted).for_each(Holder::release);
    }
}
