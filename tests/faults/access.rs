//! Identities and access control lists.

use std::assert_matches;

use zk_mutex::{Acl, Client, ClientBuilder, Error, Permissions, StoredMutex, ZkMutexGuard};
use zookeeper_client::{self as zk, Acls, AuthId, CreateMode, Permission};

use crate::fixture::{Fixture, LONG_TIMEOUT, SECOND, acquire, create_mutex};
use crate::support::{self, Admin, Server, TEST_TIMEOUT, Task, block_on};

fn create_authenticated_builder(fixture: &Fixture, user: &str, password: &str) -> ClientBuilder {
    let builder = support::builder(fixture.relay.hosts()).session_timeout(LONG_TIMEOUT);
    builder.connect_timeout(TEST_TIMEOUT).digest_auth(user, password)
}

/// Creates a fixture whose `client` and `admin` both authenticate as `owner`.
fn create_authenticated_fixture() -> Fixture {
    let mut fixture = Fixture::new(LONG_TIMEOUT);
    fixture.client = create_authenticated_builder(&fixture, "owner", "secret").connect().unwrap();
    fixture.admin = Admin::connect_as(Server::shared().hosts(), "owner", "secret");
    fixture
}

/// Creates the lock directory, with all permissions for `admin` and `granted` for anyone else.
fn create_directory(fixture: &Fixture, granted: Permission) {
    let acl =
        [zk::Acl::new(Permission::ALL, AuthId::authed()), zk::Acl::new(granted, AuthId::anyone())];
    fixture.admin.create_with(&fixture.path, "", CreateMode::Persistent, Acls::new(&acl));
}

/// Asserts that `lock` on `path` fails with `PermissionDenied`. The call has no deadline, so it
/// would hang if the client retried the denied request.
#[track_caller]
fn assert_denied(client: &Client, path: &str) {
    let (mutex, before) = (create_mutex(client, path), client.stats().requests);
    let error = Task::spawn(move || mutex.lock().err()).join();
    assert_matches!(&error, Some(Error::PermissionDenied(reason)) if reason.contains(path));
    let requests = client.stats().requests - before;
    assert!(requests < 15, "{requests} requests for one denied call");
}

#[track_caller]
fn assert_private(fixture: &Fixture, path: &str) {
    let acl = fixture.admin.acl(path);
    assert!(matches!(&acl[..], [only] if only.id().starts_with("owner:")), "{path}: {acl:?}");
}

#[test]
fn lock_nodes_replacement_nodes_and_directories_are_private_to_creator() {
    let mut fixture = create_authenticated_fixture();
    let parent = fixture.path.clone();
    fixture.path += "/nested";
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let node = fixture.list_nodes().remove(0);
    for path in [&parent, &fixture.path, &format!("{}/{node}", fixture.path)] {
        assert_private(&fixture, path);
    }
    fixture.relay.cut();
    assert_private(
        &fixture,
        &format!("{}/{}", fixture.path, fixture.wait_until_reconnected(&node)),
    );
    assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
    fixture.wait_until_empty();
}

#[test]
fn wrong_or_missing_password_is_denied_immediately() {
    let fixture = create_authenticated_fixture();
    let ours = fixture.create_mutex();
    let _guard = acquire(&ours);
    for unauthorized in [
        &create_authenticated_builder(&fixture, "owner", "wrong").connect().unwrap(),
        &fixture.other_client,
    ] {
        assert_denied(unauthorized, &fixture.path);
        let contenders = unauthorized.contenders(&fixture.path);
        assert_matches!(contenders, Err(Error::PermissionDenied(_)));
    }
    assert_eq!(fixture.list_nodes().len(), 1);
}

#[test]
fn path_below_read_only_parent_is_denied_immediately() {
    let fixture = create_authenticated_fixture();
    create_directory(&fixture, Permission::READ);
    assert_denied(&fixture.other_client, &format!("{}/nested", fixture.path));
    assert_eq!(fixture.list_nodes(), [""; 0]);
}

#[test]
fn unlistable_directory_is_denied_and_keeps_no_node() {
    let fixture = create_authenticated_fixture();
    create_directory(&fixture, Permission::CREATE | Permission::DELETE);
    // The first node of a directory is granted without a listing, so consume sequence number 0.
    fixture.admin.delete(&fixture.admin.create_sequential(&format!("{}/used-", fixture.path), ""));
    assert_denied(&fixture.other_client, &fixture.path);
    fixture.wait_until_empty();
}

#[test]
fn directory_without_delete_permission_keeps_no_node_and_affects_no_other_lock() {
    let fixture = create_authenticated_fixture();
    create_directory(&fixture, Permission::CREATE | Permission::READ);
    let (other, undeletable) =
        (format!("{}-other", fixture.path), create_mutex(&fixture.other_client, &fixture.path));
    let other = create_mutex(&fixture.other_client, &other);
    let (other_guard, guard) = (acquire(&other), acquire(&undeletable));
    let next = fixture.spawn_waiter(&fixture.client);
    drop(guard);
    next.join();
    fixture.wait_until_empty();
    assert_eq!(ZkMutexGuard::unlock(other_guard), Ok(()));
}

#[test]
fn directory_without_delete_permission_costs_one_session_and_is_denied_until_its_acl_changes() {
    let fixture = create_authenticated_fixture();
    create_directory(&fixture, Permission::CREATE | Permission::READ);
    let mutex = create_mutex(&fixture.other_client, &fixture.path);
    drop(acquire(&mutex));
    fixture.wait_until_empty();
    for _ in 0..20 {
        assert_denied(&fixture.other_client, &fixture.path);
    }
    assert_eq!(fixture.other_client.stats().sessions, 2);

    fixture.admin.set_acl(&fixture.path, &[zk::Acl::new(Permission::ALL, AuthId::anyone())]);
    assert_eq!(ZkMutexGuard::unlock(acquire(&mutex)), Ok(()));
}

#[test]
fn explicit_acl_replaces_the_private_default() {
    let mut fixture = create_authenticated_fixture();
    let acl = [Acl::creator(), Acl::anyone(Permissions::READ)];
    fixture.client =
        create_authenticated_builder(&fixture, "owner", "secret").acl(acl).connect().unwrap();
    let ours = fixture.create_mutex();
    let _guard = acquire(&ours);
    let observed = fixture.other_client.contenders(&fixture.path).unwrap();
    assert_eq!(observed[0].owner.as_ref().map(|owner| owner.pid), Some(std::process::id()));
    assert_denied(&fixture.other_client, &fixture.path);
}

#[test]
fn waiter_does_not_poll_unreadable_holder_even_during_migration() {
    let fixture = create_authenticated_fixture();
    fixture.admin.create(&fixture.path, "");
    let ours = fixture.create_mutex();
    let (guard, unauthorized) = (acquire(&ours), fixture.spawn_waiter(&fixture.other_client));
    let node = fixture.list_nodes().remove(0);
    let anonymous_client = Admin::connect(Server::shared().hosts()).client();
    let read = block_on(anonymous_client.get_data(&format!("{}/{node}", fixture.path)));
    assert_eq!(read.err(), Some(zk::Error::NoAuth));

    let observed = fixture.other_client.contenders(&fixture.path).unwrap();
    assert!(observed[0].holds && observed[0].owner.is_none(), "{observed:?}");
    fixture.relay.cut();
    fixture.wait_until_reconnected(&node);
    assert_eq!(guard.hold_for(SECOND), Ok(()));
    assert!(!unauthorized.is_done(), "the anonymous client acquired the lock");
    assert!(fixture.other_client.stats().requests < 40, "{:?}", fixture.other_client.stats());
    drop(guard);
    unauthorized.join();
    fixture.wait_until_empty();
}

#[test]
fn stored_value_has_client_acl_and_denied_store_keeps_lock() {
    let fixture = create_authenticated_fixture();
    let node = format!("{}%stored-value", fixture.path);
    let ours = StoredMutex::<u64>::new(&fixture.client, &fixture.path).unwrap();
    let mut guard = ours.lock().unwrap();
    guard.store(1).unwrap();
    assert_private(&fixture, &node);
    let unauthorized = StoredMutex::<u64>::new(&fixture.other_client, &fixture.path).unwrap();
    assert_matches!(unauthorized.load(), Err(Error::PermissionDenied(reason)) if reason.contains(&node));

    fixture.admin.set_acl(&node, &[zk::Acl::new(Permission::READ, AuthId::anyone())]);
    assert_matches!(guard.store(2), Err(Error::PermissionDenied(reason)) if reason.contains(&node));
    assert_eq!((guard.ensure_held(), *guard, unauthorized.load()), (Ok(()), 1, Ok(1)));
}
