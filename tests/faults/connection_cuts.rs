//! The connection is cut before and after each request of an operation.

use zk_mutex::{ZkMutexGuard, ZkRwLock, ZkRwLockWriteGuard, ZkSemaphore};
use zookeeper_client::{Acl, AuthId, Permission};

use crate::fixture::{Fixture, Grant, LONG_TIMEOUT, acquire};
use crate::support::{
    ROUND_TRIP_PATH, RelayAction, Request, Server, Task, WAIT_TIMEOUT, round_trip,
    uses_zookeeper_crate, wait_until,
};

/// Runs `scenario` once for each cut point, and asserts that at least `min_requests` requests were
/// cut. `scenario` calls its second argument to start the request count.
pub fn run_with_cut_at_each_request(
    min_requests: usize,
    scenario: impl Fn(&mut Fixture, &dyn Fn(&Fixture)),
) {
    let is_counted = |request: &Request<'_>| request.path != ROUND_TRIP_PATH;
    for action in [RelayAction::CutBefore, RelayAction::CutAfter] {
        let has_no_cut = |&n: &usize| {
            println!("{action:?} request {n}");
            let mut fixture = Fixture::new(LONG_TIMEOUT);
            scenario(&mut fixture, &|fixture| fixture.relay.on_nth(n, action, is_counted));
            fixture.wait_until_empty();
            fixture.relay.faults() == 0
        };
        let end = (1..50).find(has_no_cut).expect("the scenario sends 49 or more requests");
        assert!(end > min_requests, "only {} requests were cut", end - 1);
    }
}

/// The create of the replacement node, and the rewrite and the delete of the old node.
const MIGRATION_REQUEST_COUNT: usize = 3;

/// Queues `other_client` behind the holder, and makes the holder reconnect.
fn reconnect_with_waiter_queued(fixture: &Fixture, arm_fault: &dyn Fn(&Fixture)) -> Task<Grant> {
    let (node, other_waiter) =
        (fixture.list_nodes().remove(0), fixture.spawn_waiter(&fixture.other_client));
    arm_fault(fixture);
    fixture.relay.cut();
    fixture.wait_until_reconnected(&node);
    assert!(!other_waiter.is_done(), "the other client acquired the lock");
    other_waiter
}

#[test]
fn lock_in_new_directory_creates_one_node() {
    run_with_cut_at_each_request(5, |fixture, arm_fault| {
        fixture.path += "/nested";
        let mutex = fixture.create_mutex();
        arm_fault(fixture);
        let guard = acquire(&mutex);
        let token = guard.fencing_token().unwrap();
        wait_until("one node is left", WAIT_TIMEOUT, || fixture.list_nodes().len() == 1);
        let other_waiter = fixture.spawn_waiter(&fixture.other_client);
        assert!(!other_waiter.is_done(), "the other client acquired the lock");
        assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
        assert!(other_waiter.join().token > token);
    });
}

#[test]
fn waiter_is_granted_only_after_all_predecessors_are_deleted() {
    run_with_cut_at_each_request(4, |fixture, arm_fault| {
        let ahead = || fixture.admin.create_sequential(&format!("{}/lock-", fixture.path), "");
        let ahead = [ahead(), ahead(), ahead()];
        arm_fault(fixture);
        let waiter = fixture.spawn_waiter(&fixture.client);
        // The holder's node is deleted last. The other deletes simulate cancelled waiters.
        for node in ahead.iter().rev() {
            fixture.wait_until_settled();
            assert!(!waiter.is_done(), "granted behind {node}");
            fixture.admin.delete(node);
        }
        waiter.join();
    });
}

#[test]
fn unlock_grants_next_waiter() {
    run_with_cut_at_each_request(1, |fixture, arm_fault| {
        let mutex = fixture.create_mutex();
        let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
        arm_fault(fixture);
        assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
        other_waiter.join();
    });
}

#[test]
fn failed_try_lock_leaves_no_node() {
    run_with_cut_at_each_request(3, |fixture, arm_fault| {
        let holder = fixture.admin.create_sequential(&format!("{}/lock-", fixture.path), "");
        arm_fault(fixture);
        assert!(fixture.create_mutex().try_lock().is_err());
        fixture.wait_until_settled();
        fixture.admin.delete(&holder);
    });
}

#[test]
fn migrating_holder_keeps_lock_and_token() {
    run_with_cut_at_each_request(MIGRATION_REQUEST_COUNT, |fixture, arm_fault| {
        let mutex = fixture.create_mutex();
        let guard = acquire(&mutex);
        let original =
            fixture.admin.stat(&format!("{}/{}", fixture.path, fixture.list_nodes()[0])).unwrap();
        let other_waiter = reconnect_with_waiter_queued(fixture, arm_fault);
        assert_eq!(guard.fencing_token(), Ok(original.czxid));
        assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
        assert!(other_waiter.join().token > original.czxid);
    });
}

#[test]
fn holder_whose_migration_is_refused_resumes_its_session() {
    if uses_zookeeper_crate() {
        return;
    }
    run_with_cut_at_each_request(MIGRATION_REQUEST_COUNT, |fixture, arm_fault| {
        let mutex = fixture.create_mutex();
        let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
        let (nodes, token) = (fixture.list_nodes(), guard.fencing_token().unwrap());
        let session = fixture.admin.owner(&format!("{}/{}", fixture.path, nodes[0]));
        let acl = Acl::new(Permission::READ | Permission::DELETE, AuthId::anyone());
        fixture.admin.set_acl(&fixture.path, &[acl]);
        arm_fault(fixture);
        fixture.relay.cut();
        wait_until("the session is resumed", WAIT_TIMEOUT, || {
            let stats = fixture.client.stats();
            stats.connections > stats.sessions
                && round_trip(&fixture.client)
                && Server::shared().serves(session)
        });
        assert_eq!(fixture.list_nodes(), nodes);
        assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
        assert!(other_waiter.join().token > token);
    });
}

#[test]
fn migrating_permit_stays_held() {
    run_with_cut_at_each_request(MIGRATION_REQUEST_COUNT, |fixture, arm_fault| {
        let semaphore = ZkSemaphore::new(&fixture.client, &fixture.path, 2).unwrap();
        let permit = semaphore.try_acquire_for(WAIT_TIMEOUT).unwrap();
        let other_waiter = reconnect_with_waiter_queued(fixture, arm_fault);
        assert_eq!(permit.ensure_held(), Ok(()));
        drop(permit);
        other_waiter.join();
    });
}

#[test]
fn migrating_waiter_keeps_queue_position() {
    run_with_cut_at_each_request(MIGRATION_REQUEST_COUNT, |fixture, arm_fault| {
        let holder = fixture.admin.create_sequential(&format!("{}/lock-", fixture.path), "");
        let (waiter, behind) =
            (fixture.spawn_waiter(&fixture.client), fixture.spawn_waiter(&fixture.other_client));
        fixture.wait_until_settled();
        let node = fixture.list_nodes().remove(1);
        arm_fault(fixture);
        fixture.relay.cut();
        fixture.wait_until_reconnected(&node);
        assert!(!waiter.is_done(), "granted behind the holder");
        fixture.admin.delete(&holder);
        let (first, second) = (waiter.join(), behind.join());
        assert!(first.at < second.at && first.token < second.token, "{first:?} {second:?}");
    });
}

#[test]
fn downgrade_grants_next_reader_and_no_writer() {
    run_with_cut_at_each_request(3, |fixture, arm_fault| {
        let rw_lock = |client| ZkRwLock::new(client, &fixture.path, ()).unwrap();
        let (ours, reader, writer) = (
            rw_lock(&fixture.client),
            rw_lock(&fixture.other_client),
            rw_lock(&fixture.other_client),
        );
        let guard = ours.try_write_for(WAIT_TIMEOUT).unwrap();
        let node = fixture.list_nodes().remove(0);
        let reader = fixture.enqueue(|| Task::spawn(move || drop(reader.read().unwrap())));
        let writer = fixture.enqueue(|| Task::spawn(move || drop(writer.write().unwrap())));
        arm_fault(fixture);
        let guard = ZkRwLockWriteGuard::downgrade(guard);
        reader.join();
        fixture.wait_for_replacement_node(&node);
        assert_eq!(guard.ensure_held(), Ok(()));
        assert!(!writer.is_done(), "the writer acquired the lock");
        drop(guard);
        writer.join();
    });
}
