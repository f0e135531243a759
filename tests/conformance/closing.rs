//! A client's state, from a lazy start to `close`.

use std::assert_matches;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use zk_mutex::{Client, Error, State, TryLockError, ZkMutex};

use crate::kinds::for_every_kind;
use crate::leases::subscribe_to_loss;
use crate::support::{
    self, Relay, Server, TEST_TIMEOUT, Task, WAIT_TIMEOUT, unique_path, wait_until,
};
use crate::test_backend::{
    BUSY_WAIT_TIMEOUT, GRACE_PERIOD, LONG_SESSION_TIMEOUT, SHORT_SESSION_TIMEOUT, TOLERANCE,
    TestBackend, wait_for_contenders,
};

on_both! {
    close_notifies_holder_before_other_client_acquires,
    close_fails_waiters_and_every_later_call,
    waiter_needs_at_most_one_request_after_holder_closes,
    close_returns_within_limit_during_outage_with_blocked_callback,
    callback_may_close_its_client,
    state_follows_the_connection,
    blocking_or_panicking_state_callback_loses_no_lock,
}

fn close_notifies_holder_before_other_client_acquires(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    for_every_kind(backend, |case| {
        let (client, _network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
        let (lock, other_lock) = (case.open(&client), case.open_conflicting(&case.observer));
        let guard = lock.lock().unwrap();
        let (lease, token) = (guard.lease(), guard.fencing_token());
        let loss = subscribe_to_loss(&lease);
        let successor = Task::spawn(move || {
            let _guard = other_lock.lock().unwrap();
            (Instant::now(), lease.ensure_held())
        });
        let start = Instant::now();
        let closer = Task::spawn(move || client.close());

        assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
        let (acquired, former_holder) = successor.join();
        assert_eq!(former_holder, Err(Error::Lost));
        // `close` waits for the callback for at most a quarter of the grace period.
        let notified = loss.recv_timeout(WAIT_TIMEOUT).unwrap();
        assert!(notified < acquired || acquired - start >= GRACE_PERIOD / 4);
        closer.join();
        assert_eq!(guard.fencing_token(), token);
        assert_eq!(guard.unlock(), Err(Error::Lost));
    });
}

fn close_fails_waiters_and_every_later_call(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (client, other_lock) = (backend.client(), case.open_conflicting(&case.observer));
        let guard = other_lock.lock().unwrap();
        let waiter = case.spawn_waiter(&client, |lock| lock.lock().err());
        client.close();
        assert_eq!(waiter.join(), Some(Error::Shutdown));
        drop(guard);
        case.wait_until_empty();

        client.close();
        assert_eq!(client.state(), State::Closed);
        assert_eq!(case.open(&client).lock().err(), Some(Error::Shutdown));
        assert_eq!(client.contenders(&case.path), Err(Error::Shutdown));
        assert_eq!(client.watch_holders(&case.path).unwrap().next(), Some(Err(Error::Shutdown)));
    });
}

fn waiter_needs_at_most_one_request_after_holder_closes(backend: &TestBackend) {
    // On a busy machine, the waiter may not have set its watch when the count begins.
    assert!((0..3).any(|_| count_requests_after_close(backend) <= 1));
}

fn count_requests_after_close(backend: &TestBackend) -> u64 {
    // The timeout is long enough that a heartbeat is unlikely to be counted.
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    let (client, _network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
    let (other_client, _other_network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
    let (observer, path) = (backend.client(), unique_path("lock"));
    let [ours, theirs] =
        [&client, &other_client].map(|c| Arc::new(ZkMutex::new(c, &path, ()).unwrap()));
    let _guard = ours.lock().unwrap();
    let mut request = theirs.request();
    wait_for_contenders(&observer, &path, 2);
    // This call takes two round trips, after which the waiter has listed the queue and set its
    // watch.
    other_client.contenders(&path).unwrap();

    let before = other_client.stats().requests;
    let closer = Task::spawn(move || {
        client.close();
        observer.contenders(&path).unwrap().len()
    });
    let _next = request.wait_for(WAIT_TIMEOUT).unwrap();
    let requests = other_client.stats().requests - before;
    assert_eq!(closer.join(), 1, "the node still exists after close returned");
    requests
}

fn close_returns_within_limit_during_outage_with_blocked_callback(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    let (client, network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
    let mutex = ZkMutex::new(&client, unique_path("lock"), ()).unwrap();
    let guard = mutex.lock().unwrap();
    let (resume, resume_receiver) = mpsc::channel();
    guard.on_lost(move || _ = resume_receiver.recv_timeout(TEST_TIMEOUT));
    network.cut_off();

    let start = Instant::now();
    client.close();
    assert!(start.elapsed() < GRACE_PERIOD + TOLERANCE, "{:?}", start.elapsed());
    assert_eq!((guard.ensure_held(), client.state()), (Err(Error::Lost), State::Closed));
    resume.send(()).expect("the callback must still be blocked");
}

fn callback_may_close_its_client(backend: &TestBackend) {
    let client = backend.client();
    let mutex = ZkMutex::new(&client, unique_path("lock"), ()).unwrap();
    let guard = mutex.lock().unwrap();
    let (client_clone, (sender, closed)) = (client.clone(), mpsc::channel());
    guard.on_lost(move || {
        client_clone.close();
        _ = sender.send(client_clone.state());
    });
    Task::spawn(move || client.close()).join();
    assert_eq!(closed.recv_timeout(WAIT_TIMEOUT), Ok(State::Closed));
}

fn state_follows_the_connection(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
    wait_until("the state is Connected", WAIT_TIMEOUT, || client.state() == State::Connected);
    network.cut_off();
    wait_until("the state is Reconnecting", WAIT_TIMEOUT, || client.state() == State::Reconnecting);
    network.heal();
    wait_until("the state is Connected again", WAIT_TIMEOUT, || client.state() == State::Connected);
    client.shutdown();
    assert_ne!(client.state(), State::Closed);
}

fn blocking_or_panicking_state_callback_loses_no_lock(backend: &TestBackend) {
    let ((resume, resume_receiver), (sender, states)) = (mpsc::channel(), mpsc::channel());
    let resume_receiver = Mutex::new(resume_receiver);
    let callback = move |state| {
        _ = sender.send(state);
        if state == State::Connected {
            _ = resume_receiver.lock().unwrap().recv_timeout(TEST_TIMEOUT);
            std::panic::resume_unwind(Box::new("in a callback"));
        }
    };
    let client =
        backend.client_with(|c| c.session_timeout(SHORT_SESSION_TIMEOUT).on_state_change(callback));
    let client = client.unwrap();
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Connected));

    let mutex = ZkMutex::new(&client, unique_path("lock"), ()).unwrap();
    let guard = mutex.lock().unwrap();
    assert_eq!(guard.hold_for(SHORT_SESSION_TIMEOUT), Ok(()));
    let loss = subscribe_to_loss(&guard.lease());
    client.close();
    loss.recv_timeout(WAIT_TIMEOUT).unwrap();
    resume.send(()).expect("the callback must still be blocked");
    drop(resume);
    assert_eq!(Task::spawn(move || states.iter().last()).join(), Some(State::Closed));
}

#[test]
fn lazy_client_starts_without_a_server_and_reports_each_change_in_order() {
    let relay = Relay::to(Server::shared().addr());
    relay.refuse();
    let (sender, states) = mpsc::channel();
    let builder = support::builder(relay.hosts()).on_state_change(move |s| _ = sender.send(s));
    let client = builder.connect_timeout(BUSY_WAIT_TIMEOUT).connect_lazily().unwrap();
    let mutex = Arc::new(ZkMutex::new(&client, unique_path("lock"), ()).unwrap());
    let request = mutex.request();
    assert_matches!(mutex.try_lock(), Err(TryLockError::Error(Error::Unavailable(_))));
    assert_eq!(client.state(), State::Reconnecting);

    relay.heal();
    drop(request.wait().unwrap());
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Connected));
    relay.cut();
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Reconnecting));
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Connected));
    client.close();
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Ok(State::Closed));
    assert_eq!(states.recv_timeout(WAIT_TIMEOUT), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn lazy_client_validates_settings_immediately() {
    let error = Client::builder("127.0.0.1:port").connect_lazily().unwrap_err();
    assert!(matches!(error, Error::InvalidInput(_)), "{error}");
}
