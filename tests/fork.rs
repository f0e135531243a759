//! Clients in a forked process. Each test forks a process of its own, which runs no other test.

mod support;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use std::{panic, process};

use fork::Fork;
use support::process::{rerun, rerun_task};
use support::{Server, TEST_TIMEOUT, round_trip, unique_path, wait_until};
use zk_mutex::{
    BatchedMutex, Error, TryLockError, ZkMutex, ZkRwLock, ZkSemaphore, try_lock_all_for,
};

/// Runs `body`, with the hosts of a server, as the test `test_name` in a new process.
fn run_in_new_process(test_name: &str, body: fn(&str)) {
    if let Some(hosts) = rerun_task() {
        return body(&hosts);
    }
    let mut child = rerun(test_name, &Server::shared().hosts()).spawn().unwrap();
    wait_until("the test process exits", TEST_TIMEOUT, || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}

/// Runs `body` in a forked child, and asserts that it does not panic.
fn run_in_forked_child(body: impl FnOnce() + panic::UnwindSafe) {
    match fork::fork().unwrap() {
        Fork::Child => process::exit(panic::catch_unwind(body).is_err().into()),
        Fork::Parent(pid) => assert_eq!(fork::waitpid(pid).unwrap(), 0),
    }
}

#[test]
fn client_after_fork_fails_immediately_and_parent_keeps_its_lock() {
    run_in_new_process("client_after_fork_fails_immediately_and_parent_keeps_its_lock", |hosts| {
        let client = support::builder(hosts).connect_timeout(TEST_TIMEOUT).connect().unwrap();
        let mutex = ZkMutex::new(&client, unique_path("fork"), ()).unwrap();
        let guard = mutex.lock().unwrap();

        run_in_forked_child(|| {
            let builder = support::builder(hosts).connect_timeout(Duration::from_secs(5));
            for result in [builder.clone().connect(), builder.connect_lazily()] {
                std::assert_matches!(result, Err(Error::InvalidInput(message))
                    if message.contains("fork before the first client"));
            }
        });

        assert!(round_trip(&client));
        assert_eq!(guard.ensure_held(), Ok(()));
    });
}

#[track_caller]
fn assert_fork_error<G>(result: Result<G, impl Into<TryLockError>>) {
    let error: Option<TryLockError> = result.err().map(Into::into);
    std::assert_matches!(error, Some(TryLockError::Error(Error::InvalidInput(message)))
        if message.contains("fork before the first client"));
}

#[test]
fn locking_call_on_inherited_client_fails_with_the_cause() {
    run_in_new_process("locking_call_on_inherited_client_fails_with_the_cause", |hosts| {
        let client = support::builder(hosts).connect_timeout(TEST_TIMEOUT).connect().unwrap();
        let create_mutex = || Arc::new(ZkMutex::new(&client, unique_path("fork"), ()).unwrap());
        let (free_mutex, held_mutex) = (create_mutex(), create_mutex());
        let rwlock = ZkRwLock::new(&client, unique_path("fork"), ()).unwrap();
        let semaphore = ZkSemaphore::new(&client, unique_path("fork"), 2).unwrap();
        let batched = BatchedMutex::new(&client, unique_path("fork"), (), Duration::ZERO).unwrap();
        let guard = held_mutex.lock().unwrap();
        let mut pending_request = held_mutex.request();
        let mut watcher = client.watch_holders(held_mutex.path()).unwrap();

        run_in_forked_child(AssertUnwindSafe(|| {
            // The timed calls come first, so that a missing check fails the test and does not hang.
            let timeout = Duration::from_secs(1);
            assert_fork_error(free_mutex.try_lock_for(timeout));
            assert_fork_error(held_mutex.try_lock_for(timeout));
            assert_fork_error(rwlock.try_read_for(timeout));
            assert_fork_error(semaphore.try_acquire_for(timeout));
            assert_fork_error(batched.try_lock_for(timeout));
            assert_fork_error(try_lock_all_for([&*free_mutex], timeout));
            assert_fork_error(pending_request.wait_for(timeout));
            assert_fork_error(free_mutex.request().wait_for(timeout));
            assert_fork_error(watcher.next_timeout(timeout));
            assert_fork_error(client.watch_holders(free_mutex.path()));
            assert_fork_error(free_mutex.lock());
            assert_fork_error(free_mutex.lock_owned());
        }));

        assert!(round_trip(&client));
        assert_eq!(guard.ensure_held(), Ok(()));
        drop(guard);
        assert!(pending_request.wait_for(TEST_TIMEOUT).is_ok());
    });
}

#[test]
fn fork_before_the_first_client_works_in_both_processes() {
    run_in_new_process("fork_before_the_first_client_works_in_both_processes", |hosts| {
        let lock_once = || {
            let client = support::builder(hosts).connect_timeout(TEST_TIMEOUT).connect().unwrap();
            let mutex = ZkMutex::new(&client, unique_path("fork"), ()).unwrap();
            assert_eq!(mutex.lock().unwrap().ensure_held(), Ok(()));
        };
        run_in_forked_child(lock_once);
        lock_once();
    });
}
