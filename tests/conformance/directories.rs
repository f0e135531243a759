//! Lock paths, and the directories that are created for them.

use zk_mutex::{Client, Error, ZkMutex, path_segment};

use crate::kinds::{KINDS, for_every_kind};
use crate::support::{self, Server, TEST_TIMEOUT, assert_busy, assert_free, unique_path};
use crate::test_backend::{TestBackend, assert_increasing, connect_admin, connect_real_client};

on_both! {
    invalid_path_error_names_cause,
    directory_outlives_its_client,
    closing_leaves_a_directory_that_is_in_use,
    each_key_maps_to_distinct_lock,
}

fn exists(observer: &Client, path: &str) -> bool {
    let (parent, _) = path.rsplit_once('/').unwrap();
    let siblings = observer.subdirectories(if parent.is_empty() { "/" } else { parent });
    siblings.unwrap().iter().any(|sibling| sibling == path)
}

fn invalid_path_error_names_cause(backend: &TestBackend) {
    let client = backend.client();
    let too_long = format!("/{}", "x".repeat(4096));
    for (path, cause) in [
        ("", "start"),
        ("locks/a", "start"),
        ("/", "root"),
        ("/locks//a", "empty"),
        ("/locks/../a", ".."),
        ("/locks/a\0", "forbids"),
        ("/locks/🔒", "percent-encode"),
        (&too_long, "4096"),
    ] {
        for kind in KINDS {
            let error = kind.open(&client, path).unwrap_err();
            let names_cause =
                matches!(&error, Error::InvalidInput(reason) if reason.contains(cause));
            assert!(names_cause, "{kind:?} on {path:?}: {error}");
        }
    }
}

fn directory_outlives_its_client(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let tokens = [(); 3].map(|()| {
            let token = case.open(&backend.client()).lock().unwrap().fencing_token().unwrap();
            assert!(exists(&case.observer, &case.path));
            token
        });
        assert_increasing(&tokens);
    });
}

fn closing_leaves_a_directory_that_is_in_use(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (creator, user) =
            (case.open(&backend.client()), case.open_conflicting(&backend.client()));
        drop(creator.lock().unwrap());
        let guard = user.try_lock_for(TEST_TIMEOUT).unwrap();
        drop(creator);
        assert_busy(|| case.open(&case.observer).try_lock().map(drop));
        assert_eq!(guard.unlock(), Ok(()));
    });
}

fn each_key_maps_to_distinct_lock(backend: &TestBackend) {
    let (client, other, root) = (backend.client(), backend.client(), unique_path("keys"));
    let contender_name = "_c_00000000-0000-0000-0000-000000000000-lock-0000000000";
    let addresses = ["ada@example.com", "Ada@example.com", "https://example.com/a?b=c#d"];
    let special_keys = ["", ".", "..", "/", "%2F", "%", " ", "\0", "\n", "🔒", "é", "e\u{301}"];
    let keys = addresses.into_iter().chain(special_keys).chain([contender_name]);
    let mutexes: Vec<_> = keys
        .map(|key| ZkMutex::new(&client, format!("{root}/{}", path_segment(key)), ()).unwrap())
        .collect();
    let _guards: Vec<_> = mutexes.iter().map(|mutex| assert_free(|| mutex.try_lock())).collect();
    assert_eq!(client.subdirectories(&root).unwrap().len(), mutexes.len());
    for mutex in &mutexes {
        assert_busy(|| ZkMutex::new(&other, mutex.path(), ()).unwrap().try_lock().map(drop));
    }
}

fn lock_and_release(client: &Client, path: &str) {
    drop(ZkMutex::new(client, path, ()).unwrap().lock().unwrap());
}

#[test]
fn only_lock_directories_and_their_inner_ancestors_get_the_mark() {
    let chroot = unique_path("chroot") + "/billing";
    let client = support::builder(Server::shared().hosts() + &chroot).connect().unwrap();
    lock_and_release(&client, "/users/7/profile");
    lock_and_release(&client, "/ledger");
    drop(client);
    for path in ["/users/7", "/users/7/profile", "/ledger"] {
        assert_eq!(
            connect_admin().data(&format!("{chroot}{path}")),
            b"zk-mutex-directory",
            "{path}"
        );
    }
    for path in ["", "/users"] {
        assert_eq!(connect_admin().data(&format!("{chroot}{path}")), b"", "{path}");
    }
}

#[test]
fn keep_directories_omits_mark() {
    let client = support::builder(Server::shared().hosts()).keep_directories().connect().unwrap();
    let path = unique_path("kept") + "/7/profile";
    lock_and_release(&client, &path);
    assert_eq!(connect_admin().data(&path), b"");
}

#[test]
fn directory_with_the_earlier_mark_is_not_removed() {
    let path = unique_path("earlier-mark");
    connect_admin().create(&path, b"zk-mutex");
    let czxid = connect_admin().stat(&path).unwrap().czxid;
    lock_and_release(&connect_real_client(), &path);
    assert_eq!(connect_admin().stat(&path).map(|stat| stat.czxid), Some(czxid));
}

#[test]
fn deleted_directory_is_recreated() {
    let (client, root) = (connect_real_client(), unique_path("deleted"));
    let mutex = ZkMutex::new(&client, format!("{root}/zähler/锁"), ()).unwrap();
    let tokens = [(); 3].map(|()| {
        let token = mutex.lock().unwrap().fencing_token().unwrap();
        connect_admin().delete_all(&root);
        token
    });
    assert_increasing(&tokens);
}
