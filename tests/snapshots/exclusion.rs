//! Locks that change holders during a snapshot keep exactly one holder.

use std::time::Duration;
use std::{array, thread};

use zk_mutex::ZkMutex;

use crate::fixture::{Fixture, configure_client};
use crate::support::held_locks::HeldLocks;
use crate::support::snapshots::SnapshotControl;
use crate::support::{Ensemble, Options, TEST_TIMEOUT, Task, round_trip, wait_until};

#[test]
fn handover_during_snapshot_excludes_waiter_after_restart() {
    let fixture = Fixture::start();
    let path = "/locks/job";
    let paths = [path.to_owned()];
    let first_holder = HeldLocks::acquire(fixture.connect(), &paths);

    let snapshot = fixture.start_snapshot();
    first_holder.release();
    let second_holder = HeldLocks::acquire(fixture.connect(), &paths);
    let waiter_client = configure_client(&fixture.server.hosts()).connect().unwrap();
    let waiter_mutex = ZkMutex::new(&waiter_client, path, ()).unwrap();
    let waiter = Task::spawn(move || waiter_mutex.lock().unwrap().ensure_held());
    fixture.admin.wait_for_children(path, 2);
    snapshot.finish();

    // The holder stays disconnected within its lease, since a migration would replace its node.
    fixture.relay.refuse();
    fixture.server.restart();
    wait_until("the waiter has reconnected", TEST_TIMEOUT, || round_trip(&waiter_client));
    thread::sleep(Duration::from_secs(1));
    assert_eq!(second_holder.count_valid_guards(), 1);
    assert!(!waiter.is_done(), "the waiter was granted {path} while the holder's guard is valid");

    fixture.relay.heal();
    second_holder.release();
    assert_eq!(waiter.join(), Ok(()));
}

#[test]
fn handovers_during_snap_sync_exclude_clients_of_follower() {
    // With the snapshot paused, every lock triggers the fault, so a few suffice.
    const LOCK_COUNT: usize = 30;
    let controls: [_; 3] = array::from_fn(|_| SnapshotControl::reserve());
    // initLimit bounds the sync, and so the pause.
    let options = Options::default().config("initLimit=300");
    let ensemble = Ensemble::with_each(|index| controls[index].configure_server(options.clone()));
    let leader_index = ensemble.leader();
    let follower = &ensemble.servers()[(leader_index + 1) % 3];
    let leader_hosts = ensemble.servers()[leader_index].hosts();
    let connect = |hosts: &str| configure_client(hosts).connect().unwrap();
    let paths: Vec<_> = (0..LOCK_COUNT).map(|index| format!("/locks/{index}")).collect();
    let first_holder = HeldLocks::acquire(connect(&leader_hosts), &paths);

    follower.wipe();
    let snapshot = controls[leader_index].start_snap_sync(|| follower.launch());
    first_holder.release();
    let second_holder = HeldLocks::acquire(connect(&leader_hosts), &paths);
    snapshot.finish();
    follower.wait_until_serving();

    let double_grants = second_holder.find_double_grants(&connect(&follower.hosts()));
    assert_eq!(double_grants.len(), 0, "locks with two valid holders");
    assert_eq!(second_holder.count_valid_guards(), LOCK_COUNT);
}
