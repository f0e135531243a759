//! Behaviour specific to `lock_all`.

use std::time::{Duration, Instant};

use zk_mutex::{Client, Error, TryLockError, ZkMutex, lock_all, try_lock_all, try_lock_all_for};

use crate::support::{Task, WAIT_TIMEOUT, assert_busy, assert_free, unique_path};
use crate::test_backend::{TestBackend, enqueue, wait_for_contenders};

on_both! {
    guards_are_returned_in_argument_order,
    callers_with_opposite_orders_do_not_deadlock,
    lock_all_acquires_all_or_none,
    one_deadline_covers_all_the_locks,
    duplicate_path_error_names_path,
    duplicate_path_through_two_clients_of_one_ensemble_is_refused,
    equal_paths_on_two_ensembles_are_locked_together,
    equal_paths_on_two_ensembles_do_not_deadlock_in_opposite_orders,
}

fn create_mutexes<const N: usize>(
    client: &Client,
    root: &str,
    names: [char; N],
) -> [ZkMutex<char>; N] {
    names.map(|name| ZkMutex::new(client, format!("{root}/{name}"), name).unwrap())
}

fn guards_are_returned_in_argument_order(backend: &TestBackend) {
    let mutexes = create_mutexes(&backend.client(), &unique_path("order"), ['c', 'a', 'b']);
    assert!(lock_all(&mutexes[..0]).unwrap().is_empty());
    let guards = lock_all(&mutexes).unwrap();
    assert_eq!(guards.iter().map(|guard| **guard).collect::<String>(), "cab");
}

fn callers_with_opposite_orders_do_not_deadlock(backend: &TestBackend) {
    let (one, other, root) = (backend.client(), backend.client(), unique_path("opposite"));
    let orders = [(&one, ['a', 'b', 'c']), (&one, ['c', 'b', 'a']), (&other, ['b', 'c', 'a'])];
    let callers = orders.map(|(client, names)| {
        let mutexes = create_mutexes(client, &root, names);
        Task::spawn(move || (0..20).try_for_each(|_| lock_all(&mutexes).map(drop)))
    });
    assert_eq!(callers.map(Task::join), [const { Ok(()) }; 3]);
}

fn lock_all_acquires_all_or_none(backend: &TestBackend) {
    let (client, other, root) = (backend.client(), backend.client(), unique_path("none"));
    let requested = create_mutexes(&client, &root, ['a', 'b', 'c']);
    let [a, b, c] = create_mutexes(&other, &root, ['a', 'b', 'c']);
    let _busy = b.lock().unwrap();
    assert_busy(|| try_lock_all(&requested));
    drop(assert_free(|| try_lock_all([&a, &c])));

    let waiter = enqueue(&other, b.path(), move || lock_all(&requested).err());
    client.shutdown();
    assert_eq!(waiter.join(), Some(Error::Shutdown));
    drop(assert_free(|| try_lock_all([&a, &c])));
}

fn one_deadline_covers_all_the_locks(backend: &TestBackend) {
    let (client, root) = (backend.client(), unique_path("deadline"));
    let requested = create_mutexes(&backend.client(), &root, ['a', 'b']);
    let [a, b] = create_mutexes(&client, &root, ['a', 'b']);
    let (first, _second) = (a.lock().unwrap(), b.lock().unwrap());
    let (timeout, spent_on_first) = (Duration::from_secs(2), Duration::from_millis(1500));
    let waiter = enqueue(&client, a.path(), move || {
        let start = Instant::now();
        assert_busy(|| try_lock_all_for(&requested, timeout));
        start.elapsed()
    });
    first.hold_for(spent_on_first).unwrap();
    drop(first);
    let waited = waiter.join();
    assert!((timeout..timeout + spent_on_first).contains(&waited), "{waited:?}");
    wait_for_contenders(&client, a.path(), 0);
}

fn duplicate_path_error_names_path(backend: &TestBackend) {
    let mutexes = create_mutexes(&backend.client(), &unique_path("duplicate"), ['b', 'a', 'b']);
    let error = lock_all(&mutexes).unwrap_err();
    let names_cause =
        matches!(&error, Error::InvalidInput(reason) if reason.contains(mutexes[0].path()));
    assert!(names_cause, "{error:?}");
    assert_eq!(try_lock_all(&mutexes).err(), Some(TryLockError::Error(error)));
    assert!(mutexes[1].contenders().unwrap().is_empty());
}

fn duplicate_path_through_two_clients_of_one_ensemble_is_refused(backend: &TestBackend) {
    let path = unique_path("duplicate");
    let mutexes = [(); 2].map(|()| ZkMutex::new(&backend.client(), &path, ()).unwrap());
    let is_named = |error| matches!(error, Error::InvalidInput(reason) if reason.contains(&path));
    assert!(is_named(lock_all(&mutexes).unwrap_err()));
    assert!(mutexes[0].contenders().unwrap().is_empty());
}

fn equal_paths_on_two_ensembles_are_locked_together(backend: &TestBackend) {
    let (other_backend, path) = (TestBackend::fake(), unique_path("ensembles"));
    let create_mutex =
        |backend: &TestBackend, id| ZkMutex::new(&backend.client(), &path, id).unwrap();
    let mutexes = [create_mutex(backend, 1), create_mutex(&other_backend, 2)];
    let (first, second) = (create_mutex(backend, 0), create_mutex(&other_backend, 0));
    let guards = lock_all(&mutexes).unwrap();
    assert_busy(|| first.try_lock());
    assert_busy(|| second.try_lock());
    drop(guards);

    // While `lock_all` waits for the second lock, it does not hold the first.
    let second_guard = second.lock().unwrap();
    assert_busy(|| try_lock_all(&mutexes));
    let waiter = enqueue(&other_backend.client(), &path, move || {
        lock_all(&mutexes).unwrap().iter().map(|guard| **guard).collect::<Vec<_>>()
    });
    drop(first.try_lock_for(WAIT_TIMEOUT).unwrap());
    drop(second_guard);
    assert_eq!(waiter.join(), [1, 2]);
}

fn equal_paths_on_two_ensembles_do_not_deadlock_in_opposite_orders(backend: &TestBackend) {
    let (other_backend, path) = (TestBackend::fake(), unique_path("ensembles"));
    let callers = [[backend, &other_backend], [&other_backend, backend]].map(|backends| {
        let mutexes = backends.map(|backend| ZkMutex::new(&backend.client(), &path, ()).unwrap());
        Task::spawn(move || (0..50).try_for_each(|_| lock_all(&mutexes).map(drop)))
    });
    assert_eq!(callers.map(Task::join), [const { Ok(()) }; 2]);
}
