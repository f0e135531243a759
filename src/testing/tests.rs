use std::assert_matches;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::FakeEnsemble;
use crate::{Client, Error, State, TryLockError, ZkMutex};

const TEST_TIMEOUT: Duration = Duration::from_secs(20);

fn create_contender(ensemble: &FakeEnsemble) -> (Client, ZkMutex<()>) {
    let client = ensemble.client();
    let mutex = ZkMutex::new(&client, "/lock", ()).unwrap();
    (client, mutex)
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Checks that another client's waiter acquires after `fault`, and only once the holder is lost.
fn assert_handover(ensemble: &FakeEnsemble, fault: fn(&FakeEnsemble, &Client)) {
    let ((client, ours), (_, theirs)) = (create_contender(ensemble), create_contender(ensemble));
    let guard = ours.lock().unwrap();
    thread::scope(|scope| {
        let waiter =
            scope.spawn(|| theirs.try_lock_for(TEST_TIMEOUT).map(|_held| guard.ensure_held()));
        wait_until(|| ours.contenders().unwrap().len() == 2);
        fault(ensemble, &client);
        assert_eq!(waiter.join().unwrap(), Ok(Err(Error::Lost)));
    });
}

#[test]
fn an_expired_holder_is_lost_before_another_client_acquires() {
    for _ in 0..50 {
        assert_handover(&FakeEnsemble::new(), FakeEnsemble::expire);
    }
}

#[test]
fn a_cut_off_holder_is_lost_before_another_client_acquires() {
    assert_handover(
        &FakeEnsemble::with_session_timeout(Duration::from_secs(1)),
        FakeEnsemble::cut_off,
    );
}

#[test]
fn after_an_expiry_the_lock_is_free_and_the_client_works_at_once() {
    let ensemble = FakeEnsemble::new();
    let ((client, ours), (_, theirs)) = (create_contender(&ensemble), create_contender(&ensemble));
    for _ in 0..50 {
        let _lost = ours.try_lock().unwrap();
        ensemble.expire(&client);
        drop(theirs.try_lock().unwrap());
    }
}

#[test]
fn a_holder_that_is_healed_in_time_keeps_its_lock_and_token() {
    let ensemble = FakeEnsemble::new();
    let ((client, ours), (_, theirs)) = (create_contender(&ensemble), create_contender(&ensemble));
    let guard = ours.lock().unwrap();
    let (token, before) = (guard.fencing_token().unwrap(), theirs.contenders().unwrap());
    ensemble.cut_off(&client);
    ensemble.heal(&client);
    wait_until(|| theirs.contenders().unwrap().iter().all(|now| now.session != before[0].session));
    assert_eq!((guard.ensure_held(), guard.fencing_token()), (Ok(()), Ok(token)));
    assert_eq!(theirs.try_lock().err(), Some(TryLockError::WouldBlock));
}

#[test]
fn an_expiry_leaves_a_cut_off_client_cut_off() {
    let ensemble = FakeEnsemble::new();
    let (client, mutex) = create_contender(&ensemble);
    ensemble.cut_off(&client);
    ensemble.expire(&client);
    assert_matches!(mutex.try_lock(), Err(TryLockError::Error(Error::Unavailable(_))));
    ensemble.heal(&client);
    assert!(mutex.try_lock().is_ok());
}

#[test]
fn clients_outlive_the_handle_and_the_server_ends_with_the_last() {
    let ensemble = FakeEnsemble::new();
    let (server, (_, mutex)) = (Arc::downgrade(&ensemble.server), create_contender(&ensemble));
    drop(ensemble);
    assert!(mutex.try_lock().is_ok());
    drop(mutex);
    wait_until(|| Weak::strong_count(&server) == 0);
}

#[test]
fn a_client_gets_its_timeout_and_chroot() {
    let (ensemble, second) = (FakeEnsemble::new(), Duration::from_secs(1));
    let settings = Client::builder("zk1:2181/app").session_timeout(second);
    let (client, other) = (ensemble.connect(settings.clone()).unwrap(), ensemble.client());
    assert_eq!([client.session_timeout(), other.session_timeout()], [second, 15 * second]);
    let fixed = FakeEnsemble::with_session_timeout(2 * second);
    assert_eq!(fixed.connect(settings).unwrap().session_timeout(), 2 * second);

    let ours = ZkMutex::new(&client, "/lock", ()).unwrap();
    let theirs = ZkMutex::new(&other, "/app/lock", ()).unwrap();
    let guard = ours.lock().unwrap();
    assert_eq!(theirs.contenders().unwrap().len(), 1);
    ensemble.cut_off(&client);
    let _successor = theirs.try_lock_for(10 * second).unwrap();
    assert_eq!(guard.ensure_held(), Err(Error::Lost));
}

#[test]
fn deleting_a_holder_loses_only_that_lock() {
    let ensemble = FakeEnsemble::new();
    let ((client, ours), (other_client, theirs)) =
        (create_contender(&ensemble), create_contender(&ensemble));
    let bystander = ZkMutex::new(&client, "/other", ()).unwrap();
    let (guard, other) = (ours.lock().unwrap(), bystander.lock().unwrap());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| theirs.try_lock_for(TEST_TIMEOUT).map(drop));
        wait_until(|| ours.contenders().unwrap().len() == 2);
        assert!(!ensemble.delete_holder(&other_client, "/lock"), "a waiter is no holder");
        assert!(ensemble.delete_holder(&client, "/lock"));
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
    assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
    assert_eq!((other.ensure_held(), client.stats().sessions), (Ok(()), 1));
    assert!(!ensemble.delete_holder(&client, "/missing"));
}

#[test]
fn deleting_the_holder_of_a_key_loses_only_that_key() {
    let ensemble = FakeEnsemble::new();
    let client = ensemble.client();
    // There are more keys than buckets, so keys share a bucket.
    let create_lock = |key: usize| ZkMutex::with_key(&client, "/orders", key.to_string(), ());
    let locks: Vec<_> = (0..1100).map(|key| create_lock(key).unwrap()).collect();
    let guards = crate::lock_all(&locks).unwrap();
    for key in (0..locks.len()).rev() {
        assert!(ensemble.delete_holder_with_key(&client, "/orders", key.to_string()), "{key}");
        assert!(locks[key].contenders().unwrap().is_empty(), "{key}");
    }
    assert!(!ensemble.delete_holder_with_key(&client, "/orders", "0"));
    assert_eq!(guards[0].hold_for(TEST_TIMEOUT), Err(Error::Lost));
}

#[test]
fn extreme_timeouts_are_clamped() {
    for (asked, granted) in [(Duration::ZERO, 100), (Duration::MAX, 86_400_000)] {
        let client = FakeEnsemble::with_session_timeout(asked).client();
        assert_eq!(client.session_timeout().as_millis(), granted);
    }
}

#[test]
#[should_panic(expected = "does not come from this FakeEnsemble")]
fn a_client_of_another_ensemble_fails_the_test() {
    FakeEnsemble::new().expire(&FakeEnsemble::new().client());
}

#[test]
fn state_agrees_as_soon_as_a_fault_method_returns() {
    let ensemble = FakeEnsemble::with_session_timeout(Duration::from_mins(5));
    for _ in 0..30 {
        let (client, mutex) = create_contender(&ensemble);
        let _guard = mutex.lock().unwrap();
        ensemble.cut_off(&client);
        assert_eq!(client.state(), State::Reconnecting);
        ensemble.heal(&client);
        assert_eq!(client.state(), State::Connected);
        ensemble.expire(&client);
        assert_eq!(client.state(), State::Connected);
    }
}

#[test]
fn fault_methods_return_for_a_closed_client() {
    let ensemble = FakeEnsemble::new();
    let client = ensemble.client();
    client.close();
    ensemble.cut_off(&client);
    ensemble.heal(&client);
    assert_eq!(client.state(), State::Closed);
}

#[test]
fn client_with_many_locks_resumes_its_session() {
    let ensemble = FakeEnsemble::with_session_timeout(Duration::from_mins(1));
    let (client, observer) = (ensemble.client(), ensemble.client());
    let create_mutex = |index| ZkMutex::new(&client, format!("/locks/{index}"), ()).unwrap();
    let mutexes: Vec<_> = (0..300).map(create_mutex).collect();
    let guards = crate::lock_all(&mutexes).unwrap();
    let before = observer.survey("/locks").unwrap();
    for _ in 0..2 {
        ensemble.cut_off(&client);
        ensemble.heal(&client);
        assert_eq!(client.survey("/locks").unwrap(), before);
    }
    assert_eq!((client.stats().sessions, client.stats().connections), (1, 3));
    assert_eq!(crate::unlock_all(guards), Ok(()));
    wait_until(|| observer.survey("/locks").unwrap().queues.is_empty());
}

#[cfg(feature = "serde")]
#[test]
fn failed_store_has_an_unknown_outcome_and_is_applied_as_chosen() {
    use super::StoreFault;
    use crate::{StoredMutex, update_all};

    type Store = fn(&[StoredMutex<u32>; 2]) -> Result<(), Error>;
    let stores: [Store; 4] = [
        |[counter, _]| counter.update(|n| *n += 1),
        |[counter, _]| counter.request_update(|n| *n += 1).wait(),
        |[counter, _]| counter.lock()?.update(|n| *n += 1),
        |[first, second]| {
            update_all([first, second], |values| values.into_iter().for_each(|n| *n += 1))
        },
    ];
    for (fault, step) in [(StoreFault::Applied, 1), (StoreFault::NotApplied, 0)] {
        for store in stores {
            let ensemble = FakeEnsemble::new();
            let (client, other_mutex) = create_contender(&ensemble);
            let other_guard = other_mutex.lock().unwrap();
            let counters = ["/a", "/b"].map(|path| StoredMutex::new(&client, path).unwrap());
            // The first store creates the value's node, and the later ones change it.
            for round in 1..=2 {
                ensemble.fail_next_store(&client, fault);
                assert_matches!(store(&counters), Err(Error::OutcomeUnknown(_)));
                assert_eq!(store(&counters), Ok(()));
                assert_eq!(counters[0].load(), Ok(round * (step + 1)));
            }
            assert_eq!(other_guard.ensure_held(), Ok(()));
        }
    }
}

#[test]
fn token_comes_with_the_grant() {
    let ensemble = FakeEnsemble::new();
    let (client, mutex) = create_contender(&ensemble);
    let guard = mutex.lock().unwrap();
    ensemble.expire(&client);
    assert_matches!(guard.fencing_token(), Ok(1..));
}
