//! Keyed locks: one queue for each key, in a fixed number of directories.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use zk_mutex::{
    Client, Contender, Error, Mode, TryLockError, ZkMutex, ZkRwLock, ZkRwLockWriteGuard,
    ZkSemaphore, lock_all, try_lock_all, try_lock_all_for, unlock_all,
};

use crate::support::{TEST_TIMEOUT, assert_busy, assert_free, unique_path, wait_until};
use crate::test_backend::{TestBackend, assert_increasing, connect_admin, connect_real_client};

/// Three keys of the bucket `%key-2e1`.
const COLLIDING_KEYS: [&str; 3] = ["order-1046", "order-382", "order-527"];

on_both!(
    key_excludes_only_itself,
    any_text_is_a_key,
    keyed_lock_and_plain_locks_do_not_exclude_each_other,
    waiters_are_granted_in_order_while_another_key_of_the_bucket_is_held,
    each_key_has_its_own_readers_and_permits,
    lock_all_takes_keys_of_one_bucket_in_any_order,
    inspection_shows_and_takes_keys,
);

fn create_mutex(client: &Client, path: &str, key: &str) -> ZkMutex<()> {
    ZkMutex::with_key(client, path, key, ()).unwrap()
}

fn key_excludes_only_itself(backend: &TestBackend) {
    let (path, clients) = (unique_path("keys"), [backend.client(), backend.client()]);
    let held = create_mutex(&clients[0], &path, COLLIDING_KEYS[0]);
    assert_eq!((held.path(), held.key()), (&*path, Some(COLLIDING_KEYS[0])));
    let _guard = held.lock().unwrap();

    let same_key = create_mutex(&clients[0], &path, COLLIDING_KEYS[0]);
    assert_eq!(same_key.lock().err(), Some(Error::Deadlock));
    for client in &clients {
        assert_busy(|| create_mutex(client, &path, COLLIDING_KEYS[0]).try_lock().map(drop));
        for key in [COLLIDING_KEYS[1], "ORDER-1046", "order-1046 "] {
            let other_key = create_mutex(client, &path, key);
            drop(assert_free(|| other_key.try_lock()));
        }
    }
}

fn any_text_is_a_key(backend: &TestBackend) {
    let (path, client, other_client) = (unique_path("keys"), backend.client(), backend.client());
    for key in ["", "..", "a/🔒 b", "\0\n\u{1b}[2J label=x admitted", "%41", &"🔒".repeat(256)]
    {
        let mutex = create_mutex(&client, &path, key);
        let guard = mutex.lock().unwrap();
        assert_busy(|| create_mutex(&other_client, &path, key).try_lock().map(drop));
        let holder = other_client.contenders_with_key(&path, key).unwrap().remove(0);
        assert_eq!((holder.key.as_deref(), holder.owner.unwrap().label), (Some(key), None));
        assert!(!format!("{mutex:?} {guard:?}").contains(char::is_control));
    }
    let error = ZkMutex::with_key(&client, &path, "x".repeat(1025), ()).unwrap_err();
    assert!(matches!(&error, Error::InvalidInput(text) if text.contains("1024")), "{error}");
}

fn keyed_lock_and_plain_locks_do_not_exclude_each_other(backend: &TestBackend) {
    let (path, client) = (unique_path("keys"), backend.client());
    let keyed = create_mutex(&client, &path, "a");
    let _guard = keyed.lock().unwrap();
    for plain_path in [path.clone(), format!("{path}/a")] {
        let plain = ZkMutex::new(&client, plain_path, ()).unwrap();
        drop(assert_free(|| plain.try_lock()));
    }
    assert_eq!(client.contenders(&path), Ok(vec![]));
    assert_eq!(client.subdirectories(&path), Ok(vec![format!("{path}/a")]));
}

fn waiters_are_granted_in_order_while_another_key_of_the_bucket_is_held(backend: &TestBackend) {
    let (path, clients) = (unique_path("keys"), [backend.client(), backend.client()]);
    let other_key = create_mutex(&clients[0], &path, COLLIDING_KEYS[1]);
    let _other_guard = other_key.lock().unwrap();

    let mutexes = clients.each_ref().map(|client| create_mutex(client, &path, COLLIDING_KEYS[0]));
    let mutexes = mutexes.map(Arc::new);
    let enqueue_request = |index: usize| {
        let request = mutexes[index % 2].request();
        wait_until("the request has queued", TEST_TIMEOUT, || {
            mutexes[0].contenders().unwrap().len() == index + 1
        });
        request
    };
    let requests: Vec<_> = (0..6).map(enqueue_request).collect();
    let tokens = requests
        .into_iter()
        .map(|mut request| request.wait_for(TEST_TIMEOUT).unwrap().fencing_token().unwrap());
    assert_increasing(&tokens.collect::<Vec<_>>());
}

fn each_key_has_its_own_readers_and_permits(backend: &TestBackend) {
    let (path, clients) = (unique_path("keys"), [backend.client(), backend.client()]);
    let [first_key, second_key, third_key] = COLLIDING_KEYS;
    let [ours, theirs] = clients.each_ref().map(|c| ZkRwLock::with_key(c, &path, first_key, ()));
    let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
    let writer = ours.write().unwrap();
    assert_busy(|| theirs.try_read());
    let _readers =
        (ZkRwLockWriteGuard::downgrade(writer), theirs.try_read_for(TEST_TIMEOUT).unwrap());

    let create_semaphore =
        |client, key, permits| ZkSemaphore::with_key(client, &path, key, permits);
    let pair = create_semaphore(&clients[0], second_key, 2).unwrap();
    let single = create_semaphore(&clients[1], third_key, 1).unwrap();
    let [first_permit, _second_permit] = [(); 2].map(|()| assert_free(|| pair.try_acquire()));
    let _single_permit = assert_free(|| single.try_acquire());

    let mismatch = Error::PermitMismatch { path: path.clone(), ours: 3, theirs: 2 };
    let triple = create_semaphore(&clients[1], second_key, 3).unwrap();
    assert_eq!(triple.try_acquire_for(TEST_TIMEOUT).err(), Some(TryLockError::Error(mismatch)));

    let waiter = Arc::new(create_semaphore(&clients[1], second_key, 2).unwrap());
    assert_busy(|| waiter.try_acquire());
    let mut request = waiter.request();
    drop(first_permit);
    drop(request.wait_for(TEST_TIMEOUT).unwrap());
}

fn lock_all_takes_keys_of_one_bucket_in_any_order(backend: &TestBackend) {
    let (path, is_held) = (unique_path("keys"), AtomicBool::new(false));
    thread::scope(|scope| {
        for rotation in 0..COLLIDING_KEYS.len() {
            let client = backend.client();
            let mut mutexes = COLLIDING_KEYS.map(|key| create_mutex(&client, &path, key));
            mutexes.rotate_left(rotation);
            let is_held = &is_held;
            scope.spawn(move || {
                for _ in 0..10 {
                    let guards = try_lock_all_for(&mutexes, TEST_TIMEOUT).unwrap();
                    assert!(!is_held.swap(true, SeqCst), "two holders");
                    thread::yield_now();
                    is_held.store(false, SeqCst);
                    assert_eq!(unlock_all(guards), Ok(()));
                }
            });
        }
    });
    let client = backend.client();
    let twice = ["a", "a"].map(|key| create_mutex(&client, &path, key));
    let error = lock_all(&twice).unwrap_err().to_string();
    assert!(error.contains(r#"with key "a" is given twice"#), "{error}");
}

fn inspection_shows_and_takes_keys(backend: &TestBackend) {
    let (path, client, operator) = (unique_path("keys"), backend.client(), backend.client());
    let mut watcher = operator.watch_holders_with_key(&path, COLLIDING_KEYS[1]).unwrap();
    assert_eq!(watcher.next_timeout(TEST_TIMEOUT), Ok(Some(vec![])));
    let mutexes = COLLIDING_KEYS.map(|key| create_mutex(&client, &path, key));
    let guards = assert_free(|| try_lock_all(&mutexes));
    let holders = watcher.next_timeout(TEST_TIMEOUT).unwrap().unwrap();
    assert_eq!(holders, mutexes[1].contenders().unwrap());

    let summarize = |(path, queue): (String, Vec<Contender>)| {
        let contenders = queue.into_iter().map(|contender| (contender.key, contender.holds));
        (path, contenders.collect::<Vec<_>>())
    };
    let surveyed: Vec<_> =
        operator.survey(&path).unwrap().queues.into_iter().map(summarize).collect();
    assert_eq!(surveyed, COLLIDING_KEYS.map(|key| (path.clone(), vec![(Some(key.into()), true)])));

    assert_eq!(operator.evict(&path, &holders[0]), Ok(true));
    wait_until("the holder is lost", TEST_TIMEOUT, || guards[1].ensure_held().is_err());
    assert_eq!((guards[0].ensure_held(), guards[2].ensure_held()), (Ok(()), Ok(())));
    assert_eq!(unlock_all(guards), Err(Error::Lost));
    wait_until("all are released", TEST_TIMEOUT, || {
        operator.survey(&path).unwrap().queues.is_empty()
    });
}

/// Format 1 of keyed locks. Every later release must read and write the same.
#[test]
fn stored_sample_is_read_and_written() {
    const KEY: &str = "a/🔒 b";
    const ENCODED_KEY: &str = " key=a/%F0%9F%94%92%20b";
    const NODE_PREFIX: &str = "36ca0990906bcff3-_c_";
    let (path, admin, client) = (unique_path("keys"), connect_admin(), connect_real_client());
    let bucket = format!("{path}/%key-0db");
    let sample = admin.create_sequential(
        &format!("{bucket}/{NODE_PREFIX}00000000-0000-4000-8000-000000000001-__READ__"),
        format!("zk-mutex host=h pid=1 thread=t caller=f.rs:2 since=3 call=4{ENCODED_KEY}"),
    );
    let mutex = create_mutex(&client, &path, KEY);
    assert_busy(|| mutex.try_lock());
    let reader = mutex.contenders().unwrap().remove(0);
    assert_eq!((reader.key.as_deref(), reader.mode), (Some(KEY), Mode::Shared));

    admin.delete(&sample);
    let _guard = mutex.lock().unwrap();
    let name = admin.wait_for_children(&bucket, 1).remove(0);
    assert!(name.starts_with(NODE_PREFIX) && name.contains("-lock-"), "{name}");
    assert!(admin.data(&format!("{bucket}/{name}")).ends_with(ENCODED_KEY.as_bytes()));
}
