//! `StoredMutex`, whose value is stored in ZooKeeper.

use std::assert_matches;
use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use static_assertions::{assert_impl_all, assert_not_impl_any};
use zk_mutex::{Client, Error, StoredMutex, StoredMutexGuard, ZkMutex, path_segment};

use crate::support::{TEST_TIMEOUT, assert_busy, assert_free, unique_path, wait_until};
use crate::test_backend::{
    SHORT_SESSION_TIMEOUT, TestBackend, connect_admin, connect_real_client, enqueue,
};

assert_impl_all!(StoredMutex<std::rc::Rc<u8>>: Send, Sync);
assert_not_impl_any!(StoredMutexGuard<'static, u8>: Send, Clone, DerefMut);

on_both!(
    threads_of_several_clients_lose_no_update,
    each_store_of_a_hold_is_seen_by_load_and_by_the_next_holder,
    local_waiter_sees_store_of_intervening_client,
    stored_mutex_excludes_plain_mutex_on_same_path,
    guard_supports_lease_and_token_methods,
    panic_in_update_stores_nothing,
    deleted_value_reads_as_default,
    value_of_another_type_is_an_error_and_stays,
    value_that_is_too_large_or_would_not_read_back_is_not_sent,
    value_that_would_read_back_as_another_is_not_stored,
    older_struct_keeps_the_fields_of_a_newer_one_until_it_overwrites,
    floats_round_trip_exactly,
    value_node_is_not_listed_as_lock,
    holder_whose_lease_has_ended_stores_nothing,
);

pub fn create_counter(client: &Client, path: &str) -> StoredMutex<u64> {
    StoredMutex::new(client, path).unwrap()
}

fn format_value_path(path: &str) -> String {
    format!("{path}%stored-value")
}

#[track_caller]
fn assert_bad_value<T>(result: Result<T, Error>, expected_texts: &[&str]) {
    let Some(Error::BadValue(reason)) = result.err() else {
        panic!("expected BadValue with {expected_texts:?}")
    };
    assert!(expected_texts.iter().all(|text| reason.contains(text)), "{reason}");
    assert!(!reason.contains(char::is_control), "{reason:?}");
}

fn threads_of_several_clients_lose_no_update(backend: &TestBackend) {
    let (path, clients) =
        (unique_path("stored"), [backend.client(), backend.client(), backend.client()]);
    let mut observed: Vec<u64> = std::thread::scope(|scope| {
        // The first client has three threads, and the last has one.
        let threads = [0, 0, 0, 1, 1, 2].map(|index| {
            let hits = create_counter(&clients[index], &path);
            let add = move |_| hits.update(|n| std::mem::replace(n, *n + 1)).unwrap();
            scope.spawn(move || (0..50).map(add).collect::<Vec<_>>())
        });
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    observed.sort_unstable();
    assert!(observed.into_iter().eq(0..300));
    assert_eq!(create_counter(&backend.client(), &path).load(), Ok(300));
    assert!(clients.iter().all(|client| client.stats().losses == 0));
}

fn each_store_of_a_hold_is_seen_by_load_and_by_the_next_holder(backend: &TestBackend) {
    let path = unique_path("stored");
    let (ours, theirs) =
        (create_counter(&backend.client(), &path), create_counter(&backend.client(), &path));
    let mut guard = ours.lock().unwrap();
    assert_eq!((*guard, theirs.load()), (0, Ok(0)));
    for value in [7, 7, 3] {
        guard.store(value).unwrap();
        assert_eq!((*guard, theirs.load()), (value, Ok(value)));
    }
    drop(guard);
    assert_eq!(*assert_free(|| theirs.try_lock()), 3);
}

fn local_waiter_sees_store_of_intervening_client(backend: &TestBackend) {
    let (path, client, other) = (unique_path("stored"), backend.client(), backend.client());
    let first = create_counter(&client, &path);
    let mut guard = first.lock().unwrap();
    let waiters = [&other, &client, &client].map(|client| {
        let digits = create_counter(client, &path);
        enqueue(&other, &path, move || digits.lock()?.update(|n| std::mem::replace(n, *n * 10)))
    });
    guard.store(1).unwrap();
    drop(guard);
    assert_eq!(waiters.map(|waiter| waiter.join()), [Ok(1), Ok(10), Ok(100)]);
}

fn stored_mutex_excludes_plain_mutex_on_same_path(backend: &TestBackend) {
    let (path, client) = (unique_path("stored"), backend.client());
    let stored = create_counter(&client, &path);
    let plain = ZkMutex::new(&backend.client(), &path, ()).unwrap();
    let guard = stored.lock().unwrap();
    assert_busy(|| plain.try_lock());
    assert_eq!(ZkMutex::new(&client, &path, ()).unwrap().lock().err(), Some(Error::Deadlock));
    assert_eq!(stored.update(|_| ()), Err(Error::Deadlock));
    drop(guard);
    let _guard = plain.lock().unwrap();
    assert_busy(|| stored.try_lock());
}

fn guard_supports_lease_and_token_methods(backend: &TestBackend) {
    let hits = create_counter(&backend.client(), &unique_path("stored"));
    let guard = hits.lock().unwrap();
    let (token, lease) = (guard.fencing_token().unwrap(), guard.lease());
    assert_eq!(guard.hold_for(std::time::Duration::ZERO), Ok(()));
    assert!(!guard.lease_remaining().is_zero());
    assert_eq!(lease.ensure_held(), Ok(()));
    StoredMutexGuard::release_in_background(guard);
    assert_eq!(lease.ensure_held(), Err(Error::Lost));

    let guard = hits.lock().unwrap();
    assert!(guard.fencing_token().unwrap() > token);
    assert_eq!(StoredMutexGuard::unlock(guard), Ok(()));
}

fn panic_in_update_stores_nothing(backend: &TestBackend) {
    let hits = create_counter(&backend.client(), &unique_path("stored"));
    hits.update(|n| *n = 1).unwrap();
    let change_and_panic = |n: &mut u64| {
        *n = 2;
        panic!("on purpose");
    };
    assert!(catch_unwind(AssertUnwindSafe(|| hits.update::<()>(change_and_panic))).is_err());
    assert_eq!(*assert_free(|| hits.try_lock()), 1);
}

fn deleted_value_reads_as_default(backend: &TestBackend) {
    let hits = create_counter(&backend.client(), &unique_path("stored"));
    for _ in 0..2 {
        assert_eq!(hits.delete(), Ok(()));
        assert_eq!(hits.load(), Ok(0));
        hits.update(|n| *n += 5).unwrap();
        assert_eq!(hits.load(), Ok(5));
    }
}

fn value_of_another_type_is_an_error_and_stays(backend: &TestBackend) {
    let (path, client) = (unique_path("stored"), backend.client());
    let (text, hits) =
        (StoredMutex::<String>::new(&client, &path).unwrap(), create_counter(&client, &path));
    text.update(|text| text.push_str("two\nlines")).unwrap();
    assert_bad_value(hits.lock(), &[&path, "u64"]);
    assert_bad_value(hits.update(|_| ()), &[&path, "u64"]);
    assert_bad_value(hits.load(), &[&path, "u64"]);
    assert_eq!(*assert_free(|| text.try_lock()), "two\nlines");
    hits.delete().unwrap();
    assert_eq!(hits.load(), Ok(0));
}

fn value_that_is_too_large_or_would_not_read_back_is_not_sent(backend: &TestBackend) {
    let path = unique_path("stored");
    let mutex = StoredMutex::<(String, f64)>::new(&backend.client(), &path).unwrap();
    let largest = "x".repeat(256 * 1024 - r#"["",0.5]"#.len());
    let mut guard = mutex.lock().unwrap();
    guard.store((largest.clone(), 0.5)).unwrap();

    let rejection = guard.store((largest.clone() + "x", 0.5));
    assert_matches!(&rejection, Err(Error::LimitExceeded(reason)) if reason.contains(&path));
    assert_bad_value(guard.store((String::new(), f64::NAN)), &[&path, "read back"]);
    assert_eq!(guard.ensure_held(), Ok(()));
    assert!(guard.0 == largest && mutex.load().unwrap().0 == largest);
}

fn value_that_would_read_back_as_another_is_not_stored(backend: &TestBackend) {
    let path = unique_path("stored");
    let mutex = StoredMutex::<Option<Option<f64>>>::new(&backend.client(), &path).unwrap();
    mutex.update(|value| *value = Some(Some(1.5))).unwrap();
    for new_value in [Some(Some(f64::INFINITY)), Some(None)] {
        assert_bad_value(mutex.update(|value| *value = new_value), &[&path, "different value"]);
        assert_bad_value(mutex.lock().unwrap().store(new_value), &[&path, "different value"]);
    }
    assert_eq!(mutex.load(), Ok(Some(Some(1.5))));
}

fn older_struct_keeps_the_fields_of_a_newer_one_until_it_overwrites(backend: &TestBackend) {
    #[derive(Default, Serialize, Deserialize)]
    struct Version1 {
        row: u64,
    }
    let (path, client) = (unique_path("stored"), backend.client());
    let old = StoredMutex::<Version1>::new(&client, &path).unwrap();
    let new = StoredMutex::<Value>::new(&client, &path).unwrap();
    new.update(|value| *value = json!({"row": 0, "total": 500})).unwrap();
    old.update(|value| value.row += 1).unwrap();
    assert_eq!(new.load(), Ok(json!({"row": 1, "total": 500})));

    let mut guard = old.lock().unwrap();
    for row in [2, 3] {
        guard.store(Version1 { row }).unwrap();
        assert_eq!(new.load(), Ok(json!({"row": row, "total": 500})));
    }
    guard.overwrite(Version1 { row: 4 }).unwrap();
    guard.store(Version1 { row: 5 }).unwrap();
    assert_eq!(new.load(), Ok(json!({"row": 5})));
    drop(guard);

    let list = json!([{"row": 0, "total\n": 500}]);
    new.update(|value| value.clone_from(&list)).unwrap();
    let old_list = StoredMutex::<Vec<Version1>>::new(&client, &path).unwrap();
    assert_bad_value(old_list.update(|list| list[0].row = 1), &[&path, "array", "overwrite"]);
    assert_eq!(new.load(), Ok(list));
}

fn floats_round_trip_exactly(backend: &TestBackend) {
    let floats: Vec<f64> = (1..2000).map(|n| (1.0 / f64::from(n)).powi(9)).collect();
    let mutex = StoredMutex::<Vec<f64>>::new(&backend.client(), unique_path("stored")).unwrap();
    mutex.update(|stored| stored.clone_from(&floats)).unwrap();
    assert!(mutex.load().unwrap() == floats);
}

fn value_node_is_not_listed_as_lock(backend: &TestBackend) {
    let (parent, client) = (unique_path("stored"), backend.client());
    let path = format!("{parent}/hits");
    let hits = create_counter(&client, &path);
    let mut guard = hits.lock().unwrap();
    guard.store(1).unwrap();
    assert_eq!(client.subdirectories(&parent).unwrap(), [path.as_str()]);
    let survey = client.survey(&parent).unwrap();
    assert_eq!((survey.queues.len(), survey.skipped), (1, vec![]));

    let rejection = ZkMutex::new(&client, format_value_path(&path), ()).err();
    assert_matches!(rejection, Some(Error::InvalidInput(reason)) if reason.contains("stored value"));
    let lookalike =
        create_counter(&client, &format!("{parent}/{}", path_segment(&format_value_path("hits"))));
    assert_eq!(lookalike.update(|n| *n), Ok(0));
}

fn holder_whose_lease_has_ended_stores_nothing(backend: &TestBackend) {
    let (backend, path) =
        (backend.with_session_timeout(SHORT_SESSION_TIMEOUT), unique_path("stored"));
    let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
    let (ours, theirs) = (create_counter(&client, &path), create_counter(&backend.client(), &path));
    let mut guard = ours.lock().unwrap();
    guard.store(1).unwrap();
    network.refuse();
    wait_until("the client is disconnected", TEST_TIMEOUT, || {
        client.state() != zk_mutex::State::Connected
    });
    assert_eq!(guard.store(2), Err(Error::Lost));
    assert_eq!(theirs.update(|n| std::mem::replace(n, 3)), Ok(1));
    network.heal();
    assert_eq!(guard.store(4), Err(Error::Lost));
    assert_eq!((*guard, ours.load()), (1, Ok(3)));
}

#[test]
fn value_survives_lock_directory_removal() {
    let (path, client) = (format!("{}/nested/hits", unique_path("stored")), connect_real_client());
    create_counter(&client, &path).update(|n| *n = 1).unwrap();
    assert!(connect_admin().delete(&path));
    drop(client);
    assert_eq!(*create_counter(&connect_real_client(), &path).lock().unwrap(), 1);
}

#[test]
fn format_1_sample_is_read_and_updated_in_same_format() {
    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Checkpoint {
        offsets: BTreeMap<String, u64>,
    }
    let path = unique_path("stored");
    let sample = r#"{"format":1,"writers":[["00c0ffee00c0ffee",41]],"value":{"offsets":{"a":7}}}"#;
    connect_admin().create(&format_value_path(&path), sample);
    let checkpoint = StoredMutex::<Checkpoint>::new(&connect_real_client(), &path).unwrap();
    assert_eq!(checkpoint.update(|stored| stored.offsets.insert("a".into(), 8)), Ok(Some(7)));

    let written = String::from_utf8(connect_admin().data(&format_value_path(&path))).unwrap();
    let (head, rest) = written.split_once(r#",41],[""#).unwrap();
    assert_eq!(head, r#"{"format":1,"writers":[["00c0ffee00c0ffee""#);
    assert_eq!(&rest[16..], r#"",42]],"value":{"offsets":{"a":8}}}"#);
}

#[test]
fn manually_written_value_is_read() {
    let path = unique_path("stored");
    connect_admin().create(&format_value_path(&path), " { \"value\": 12,\r\n  \"format\": 1 }\r\n");
    assert_eq!(create_counter(&connect_real_client(), &path).update(|n| *n), Ok(12));
}

#[test]
fn field_beside_the_value_is_kept_until_the_value_is_deleted() {
    let path = unique_path("stored");
    connect_admin()
        .create(&format_value_path(&path), r#"{"format":1,"note":"by hand","value":12}"#);
    let hits = create_counter(&connect_real_client(), &path);
    hits.update(|n| *n += 1).unwrap();
    assert!(
        connect_admin()
            .data(&format_value_path(&path))
            .ends_with(br#""value":13,"note":"by hand"}"#)
    );
    hits.delete().unwrap();
    assert_eq!(hits.load(), Ok(0));
}

#[test]
fn corrupt_or_newer_data_is_error_until_deleted() {
    let client = connect_real_client();
    for (data, cause) in [
        (&b"12"[..], "not a JSON object"),
        (b"\xff\x1b[2J", "not a JSON object"),
        (br#"{"value":12}"#, "format"),
        (br#"{"format":1,"Value":41}"#, "Value"),
        (br#"{"format":1,"value":41,"value":0}"#, "twice"),
        (br#"{"format":1,"writers":7,"value":12}"#, "writers"),
        (br#"{"format":2,"writers":7,"value":12}"#, "upgrade"),
    ] {
        let path = unique_path("stored");
        connect_admin().create(&format_value_path(&path), data);
        let hits = create_counter(&client, &path);
        assert_bad_value(hits.update(|n| *n += 1), &[&path, cause]);
        assert_bad_value(hits.load(), &[&path, cause]);
        assert_eq!(connect_admin().data(&format_value_path(&path)), data);
        assert!(connect_admin().children(&path).is_empty());
        assert_eq!((hits.delete(), hits.load()), (Ok(()), Ok(0)));
    }
}
