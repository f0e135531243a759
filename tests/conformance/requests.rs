//! Requests and their owned guards.

use std::assert_matches;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use zk_mutex::{Client, Error, State, TryLockError, ZkMutex, ZkSemaphore};

use crate::kinds::{AnyRequest, Case, OwnedGuard, for_every_request};
use crate::support::{
    TEST_TIMEOUT, Task, WAIT_TIMEOUT, assert_busy, assert_free, unique_path, wait_until,
};
use crate::test_backend::{
    BUSY_WAIT_TIMEOUT, GRACE_PERIOD, LONG_SESSION_TIMEOUT, SHORT_SESSION_TIMEOUT, TestBackend,
    wait_for_contenders,
};

on_both! {
    owned_guard_holds_on_any_thread_and_outlives_its_lock_and_client,
    waiting_awaiting_and_borrowing_exclude_each_other,
    wait_timeout_keeps_queue_position,
    requests_of_one_thread_are_granted_in_order,
    failed_request_does_not_block_later_requests,
    consumed_request_returns_error_and_does_not_affect_guard,
    cancelling_ends_one_wait_and_no_other,
    request_cancelled_at_any_time_leaves_no_node,
    cancelled_granted_request_releases_lock,
    request_cancelled_during_outage_leaves_no_node,
    grant_lost_before_collection_is_requested_again,
    errors_reach_waiting_and_later_requests,
    last_owner_of_a_client_does_not_block_an_executor,
    only_the_latest_waker_is_woken,
    blocking_or_panicking_waker_blocks_no_lease_renewal_or_thread,
}

fn await_request(mut request: Box<dyn AnyRequest>) -> Result<OwnedGuard, Error> {
    block_on(poll_fn(|cx| request.poll(cx)))
}

struct CallOnWake<F>(F);

impl<F: Fn()> Wake for CallOnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

#[track_caller]
fn poll_pending(request: &mut dyn AnyRequest, on_wake: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(CallOnWake(on_wake)));
    assert!(request.poll(&mut Context::from_waker(&waker)).is_pending());
}

#[track_caller]
fn wait_for_grants(client: &Client, count: u64) {
    wait_until("the request is granted", WAIT_TIMEOUT, || client.stats().grants == count);
}

fn owned_guard_holds_on_any_thread_and_outlives_its_lock_and_client(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let request = case.request(&backend.client());
        let guard = Task::spawn(move || request.wait().unwrap()).join();
        let other_lock = case.open_conflicting(&case.observer);
        assert_busy(|| other_lock.try_lock_for(BUSY_WAIT_TIMEOUT));
        assert_eq!(guard.hold_for(BUSY_WAIT_TIMEOUT), Ok(()));
        let token = guard.fencing_token().unwrap();
        assert!(format!("{guard:?}").contains(&case.path));
        let caller = case.observer.contenders(&case.path).unwrap().remove(0).owner.unwrap().caller;
        assert!(caller.contains("kinds.rs"), "{caller}");

        assert_eq!(Task::spawn(move || guard.unlock()).join(), Ok(()));
        assert!(assert_free(|| other_lock.try_lock()).fencing_token().unwrap() > token);
    });
}

fn waiting_awaiting_and_borrowing_exclude_each_other(backend: &TestBackend) {
    let (path, counter) = (unique_path("lock"), AtomicU32::new(0));
    let add_one = || {
        let observed = counter.load(SeqCst);
        thread::sleep(Duration::from_millis(1));
        counter.store(observed + 1, SeqCst);
    };
    let mutexes = [(); 2].map(|()| Arc::new(ZkMutex::new(&backend.client(), &path, ()).unwrap()));
    thread::scope(|scope| {
        for mutex in &mutexes {
            scope.spawn(|| (0..20).for_each(|_| _ = mutex.lock().inspect(|_| add_one())));
            scope.spawn(|| (0..20).for_each(|_| _ = mutex.lock_owned().inspect(|_| add_one())));
            scope.spawn(|| {
                (0..20).for_each(|_| _ = block_on(mutex.request()).inspect(|_| add_one()))
            });
        }
    });
    assert_eq!(counter.into_inner(), 120);
}

fn wait_timeout_keeps_queue_position(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let other_lock = case.open_conflicting(&case.observer);
        let guard = other_lock.lock().unwrap();
        let mut request = case.request(&backend.client());
        wait_for_contenders(&case.observer, &case.path, 2);
        let later = case.open_conflicting(&backend.client());
        let later = Task::spawn(move || later.lock().map(drop));
        wait_for_contenders(&case.observer, &case.path, 3);

        assert_busy(|| request.wait_for(Duration::ZERO));
        let start = Instant::now();
        assert_busy(|| request.wait_for(BUSY_WAIT_TIMEOUT));
        assert!(start.elapsed() >= BUSY_WAIT_TIMEOUT);
        drop(guard);
        let guard = request.wait_for(Duration::MAX).unwrap();
        assert!(!later.is_done());
        drop(guard);
        assert_eq!(later.join(), Ok(()));
    });
}

fn consumed_request_returns_error_and_does_not_affect_guard(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let mut request = case.request(&backend.client());
        let guard = request.wait_for(TEST_TIMEOUT).unwrap();
        request.canceller().cancel();
        let error = request.wait().unwrap_err();
        assert!(
            matches!(&error, Error::InvalidInput(reason) if reason.contains(&case.path)),
            "{error}"
        );
        assert_busy(|| {
            case.open_conflicting(&case.observer).try_lock_for(BUSY_WAIT_TIMEOUT).map(drop)
        });
        assert_eq!(guard.unlock(), Ok(()));
    });
}

fn cancelling_ends_one_wait_and_no_other(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let (client, other_lock) = (backend.client(), case.open_conflicting(&case.observer));
        let guard = other_lock.lock().unwrap();
        let [first, second, third] = [(); 3].map(|()| case.request(&client));
        let cancellers = [first.canceller(), second.canceller()];
        let waiters = [Task::spawn(|| first.wait()), Task::spawn(|| await_request(second))];
        wait_for_contenders(&case.observer, &case.path, 4);

        for (canceller, waiter) in cancellers.iter().zip(waiters) {
            canceller.cancel();
            assert_eq!(waiter.join().err(), Some(Error::Cancelled));
            canceller.cancel();
        }
        wait_for_contenders(&case.observer, &case.path, 2);
        drop(guard);
        assert_eq!(third.wait().unwrap().unlock(), Ok(()));
    });
}

/// The cancellation times range from before the create to after the grant, with and without a
/// holder ahead.
fn request_cancelled_at_any_time_leaves_no_node(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    for_every_request(backend, |case| {
        let (client, _network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
        let other_lock = case.open_conflicting(&case.observer);
        for round in 0..80 {
            let ahead = (round % 4 < 2).then(|| other_lock.try_lock_for(WAIT_TIMEOUT).unwrap());
            let request = case.request(&client);
            let canceller = request.canceller();
            ahead.into_iter().for_each(|guard| guard.release_in_background());
            let pause = Duration::from_micros(round * round);
            if round % 2 == 0 {
                thread::sleep(pause);
                drop(request);
                continue;
            }
            let waiter = Task::spawn(|| request.wait());
            thread::sleep(pause);
            canceller.cancel();
            assert_matches!(waiter.join().map(|g| g.unlock()), Ok(Ok(())) | Err(Error::Cancelled));
        }
        wait_until("no node is left", WAIT_TIMEOUT, || case.count_nodes() == 0);
        assert_eq!((client.stats().holders, client.stats().waiters), (0, 0));
    });
}

fn cancelled_granted_request_releases_lock(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let (client, other_lock) = (backend.client(), case.open_conflicting(&case.observer));
        let dropped = case.request(&client);
        wait_for_grants(&client, 1);
        drop(dropped);
        other_lock.try_lock_for(WAIT_TIMEOUT).unwrap().unlock().unwrap();

        let mut cancelled = case.request(&client);
        wait_for_grants(&client, 2);
        cancelled.canceller().cancel();
        other_lock.try_lock_for(WAIT_TIMEOUT).unwrap().unlock().unwrap();
        assert_eq!(cancelled.wait_for(WAIT_TIMEOUT).err(), Some(Error::Cancelled.into()));
        assert_eq!(cancelled.wait().err(), Some(Error::Cancelled));
    });
}

fn request_cancelled_during_outage_leaves_no_node(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    for_every_request(backend, |case| {
        let (client, network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
        let other_lock = case.open_conflicting(&case.observer);
        let guard = other_lock.lock().unwrap();
        let dropped = case.request(&client);
        // Wait for the first node: a request that overtook it would be requeueing when the
        // connection is cut.
        wait_for_contenders(&case.observer, &case.path, 2);
        let cancelled = case.request(&client);
        let canceller = cancelled.canceller();
        let waiter = Task::spawn(|| cancelled.wait());
        wait_for_contenders(&case.observer, &case.path, 3);

        network.cut_off();
        let mut unanswered = case.request(&client);
        assert_busy(|| unanswered.wait_for(BUSY_WAIT_TIMEOUT));
        drop((dropped, unanswered));
        canceller.cancel();
        assert_eq!(waiter.join().err(), Some(Error::Cancelled));
        assert_eq!(case.count_nodes(), 3, "a delete reached the server during the outage");

        network.heal();
        drop(guard);
        client.contenders(&case.path).unwrap();
        wait_until("no node is left", WAIT_TIMEOUT, || case.count_nodes() == 0);
    });
}

fn grant_lost_before_collection_is_requested_again(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    for_every_request(backend, |case| {
        let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
        let mut request = case.request(&client);
        wait_for_grants(&client, 1);
        network.cut_off();
        let other_lock = case.open_conflicting(&case.observer);
        let guard = other_lock.lock().unwrap();
        network.heal();
        assert_busy(|| request.wait_for(BUSY_WAIT_TIMEOUT));
        drop(guard);
        assert_eq!(request.wait().unwrap().ensure_held(), Ok(()));
    });
}

fn errors_reach_waiting_and_later_requests(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let (client, other_lock) = (backend.client(), case.open_conflicting(&case.observer));
        let _guard = other_lock.lock().unwrap();
        let [first, second] = [(); 2].map(|()| case.request(&client));
        let waiters = [Task::spawn(|| first.wait()), Task::spawn(|| await_request(second))];
        wait_for_contenders(&case.observer, &case.path, 3);
        client.shutdown();
        waiters
            .into_iter()
            .for_each(|waiter| assert_eq!(waiter.join().err(), Some(Error::Shutdown)));
        let error = case.request(&client).wait_for(Duration::ZERO).err();
        assert_eq!(error, Some(TryLockError::Error(Error::Shutdown)));
        wait_for_contenders(&case.observer, &case.path, 1);
    });

    let (client, path) = (backend.client(), unique_path("permits"));
    let [two, three] = [2, 3].map(|n| Arc::new(ZkSemaphore::new(&client, &path, n).unwrap()));
    let _permit = two.acquire_owned().unwrap();
    assert_matches!(three.acquire_owned(), Err(Error::PermitMismatch { ours: 3, theirs: 2, .. }));
}

/// On an unresponsive connection, a drop that waited for the delete or for the session close would
/// take a second.
fn last_owner_of_a_client_does_not_block_an_executor(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    for_every_request(backend, |case| {
        let time_drop = |as_guard: bool| {
            let (client, network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
            let case = Case {
                kind: case.kind,
                path: unique_path("lock"),
                observer: case.observer.clone(),
            };
            let request = case.request(&client);
            wait_for_grants(&client, 1);
            let owner: Box<dyn Send> = if as_guard {
                Box::new(await_request(request).unwrap())
            } else {
                Box::new(request)
            };
            network.cut_off();
            let _relay = network.into_relay();
            drop(client);
            let start = Instant::now();
            drop(owner);
            start.elapsed()
        };
        for as_guard in [false, true] {
            // A loaded machine may stall one attempt, but is unlikely to stall three.
            assert!(
                (0..3).any(|_| time_drop(as_guard) < GRACE_PERIOD / 2),
                "as a guard: {as_guard}"
            );
        }
    });

    let (sender, states) = mpsc::channel();
    let client = backend.client_with(|client| client.on_state_change(move |s| _ = sender.send(s)));
    let request =
        Arc::new(ZkMutex::new(&client.unwrap(), unique_path("lock"), ()).unwrap()).request();
    drop(block_on(request).unwrap());
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Connected));
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Closed));
}

fn only_the_latest_waker_is_woken(backend: &TestBackend) {
    for_every_request(backend, |case| {
        let other_lock = case.open_conflicting(&case.observer);
        let guard = other_lock.lock().unwrap();
        let mut request = case.request(&backend.client());
        let (sender, woken) = mpsc::channel();
        for task in ["first", "second"] {
            let sender = sender.clone();
            poll_pending(&mut *request, move || _ = sender.send(task));
        }
        drop(guard);
        assert_eq!(woken.recv_timeout(WAIT_TIMEOUT), Ok("second"));
        assert_eq!(await_request(request).unwrap().unlock(), Ok(()));
    });
}

fn blocking_or_panicking_waker_blocks_no_lease_renewal_or_thread(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    let (client, _network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
    let other_client = backend.client();
    let granted_with_waker = |on_wake: Box<dyn Fn() + Send + Sync>| {
        let path = unique_path("lock");
        let [theirs, ours] =
            [&other_client, &client].map(|c| Arc::new(ZkMutex::new(c, &path, ()).unwrap()));
        let _ahead = theirs.lock().unwrap();
        let mut request = ours.request();
        poll_pending(&mut request, on_wake);
        (ours, request)
    };

    let _first = granted_with_waker(Box::new(|| std::panic::resume_unwind(Box::new("in a waker"))));
    let ((entered, entered_receiver), (resume, resume_receiver)) =
        (mpsc::channel(), mpsc::channel());
    let resume_receiver = Mutex::new(resume_receiver);
    let (mutex, request) = granted_with_waker(Box::new(move || {
        _ = entered.send(());
        _ = resume_receiver.lock().unwrap().recv_timeout(TEST_TIMEOUT);
    }));
    entered_receiver.recv_timeout(WAIT_TIMEOUT).unwrap();

    let guard = request.wait().unwrap();
    let next = Task::spawn(move || mutex.lock().map(drop));
    assert_eq!(guard.hold_for(SHORT_SESSION_TIMEOUT), Ok(()));
    drop(guard);
    assert_eq!(next.join(), Ok(()));
    resume.send(()).expect("the waker must still be blocked");
}

fn requests_of_one_thread_are_granted_in_order(backend: &TestBackend) {
    let mutex = Arc::new(ZkMutex::new(&backend.client(), unique_path("order"), ()).unwrap());
    for _ in 0..10 {
        let requests: Vec<_> = (0..20).map(|_| mutex.request()).collect();
        for mut request in requests {
            drop(request.wait_for(WAIT_TIMEOUT).unwrap());
        }
    }
}

fn failed_request_does_not_block_later_requests(backend: &TestBackend) {
    let path = unique_path("mismatch");
    let theirs = ZkSemaphore::new(&backend.client(), &path, 2).unwrap();
    let _permit = theirs.acquire().unwrap();
    let ours = Arc::new(ZkSemaphore::new(&backend.client(), &path, 3).unwrap());
    let (_failed, mut later) = (ours.request(), ours.request());
    let outcome = later.wait_for(WAIT_TIMEOUT);
    assert_matches!(outcome, Err(TryLockError::Error(Error::PermitMismatch { .. })));
}
