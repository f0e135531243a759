//! A replica whose data differs from the quorum's, or whose watch events do not arrive.

use std::sync::mpsc;
use std::time::Duration;

use zk_mutex::{Client, ZkRwLock, ZkSemaphore};
use zookeeper_client::{Acl, Acls, CreateMode, Permission};

use crate::fixture::{
    DEFAULT_TIMEOUT, Fixture, SECOND, SHORT_TIMEOUT, acquire, connect, connect_first_to,
    create_mutex, spawn_lock_once,
};
use crate::support::{
    Admin, Ensemble, Op, Relay, RelayAction, Server, TEST_TIMEOUT, Task, WAIT_TIMEOUT, assert_busy,
    unique_path, wait_until,
};

const UUID: &str = "_c_6a1f3c1e-52b7-4d0a-9d55-0c8f5e7b2a41";

/// Applies `change` on one follower without replicating it, and returns that follower.
pub fn make_follower_inconsistent(ensemble: &Ensemble, change: impl FnOnce(&Admin)) -> &Server {
    let leader = ensemble.leader();
    let follower = &ensemble.servers()[(leader + 1) % 3];
    // The follower writes its log asynchronously, so extra transactions give the earlier ones time
    // to reach the log before the kill.
    consume_zxids(follower);
    follower.restart_alone();
    let standalone_admin = Admin::connect(follower.hosts());
    change(&standalone_admin);
    follower.kill();
    // The follower skips the leader's transactions that have the same zxids as its local ones.
    consume_zxids(&ensemble.servers()[leader]);
    follower.restart();
    follower
}

/// Consumes 50 zxids with failing writes, which change no data.
fn consume_zxids(server: &Server) {
    let admin = Admin::connect(server.hosts());
    (0..50).for_each(|_| assert!(!admin.delete("/missing")));
}

/// Runs `operation` on a new client that first connects to `inconsistent` and holds another lock.
fn spawn_on_inconsistent_replica(
    inconsistent: &Server,
    consistent: &Server,
    operation: fn(&Client),
) -> Task<()> {
    let (client, relay) = connect_first_to(&inconsistent.hosts(), consistent, 2 * SHORT_TIMEOUT);
    // The latency ensures that the inconsistent replica wins any connection race.
    relay.set_round_trip(Duration::from_millis(100));
    Task::spawn(move || {
        let unrelated = create_mutex(&client, &unique_path("unrelated"));
        let guard = acquire(&unrelated);
        operation(&client);
        assert!(relay.requests() > 0, "the inconsistent replica granted the lock");
        assert_eq!(guard.ensure_held(), Ok(()));
    })
}

#[test]
fn inconsistent_follower_blocks_no_contender_permanently() {
    let (open, hidden) =
        (Acls::anyone_all(), [Acl::new_const(Permission::ADMIN, "world", "anyone")]);
    let phantom_nodes = [
        ("/waiter", "lock-", open),
        ("/poller", "lock-", open),
        ("/hidden", "lock-", Acls::new(&hidden)),
        ("/reader", "__WRIT__", open),
        ("/permit", "permits-2-lock-", open),
    ];
    let ensemble = Ensemble::start();
    let consistent = &ensemble.servers()[ensemble.leader()];
    let admin = Admin::connect(consistent.hosts());
    admin.create("/absent", "");
    for (dir, ..) in phantom_nodes {
        // Consumes the sequence number of the phantom node.
        assert!(admin.delete(&admin.create_sequential(&format!("{dir}/used-"), "")));
    }
    let inconsistent = make_follower_inconsistent(&ensemble, |standalone_admin| {
        assert!(standalone_admin.delete("/absent"));
        for (dir, label, acls) in phantom_nodes {
            let path = format!("{dir}/{UUID}-{label}0000000000");
            standalone_admin.create_with(&path, "", CreateMode::Ephemeral, acls);
        }
    });
    let follower_admin = Admin::connect(inconsistent.hosts());
    assert_eq!((follower_admin.exists("/absent"), admin.exists("/absent")), (false, true));
    for (dir, ..) in phantom_nodes {
        assert_eq!((follower_admin.children(dir).len(), admin.children(dir).len()), (1, 0));
    }

    let operations: [fn(&Client); 6] = [
        |client| drop(create_mutex(client, "/waiter").lock().unwrap()),
        |client| drop(create_mutex(client, "/hidden").lock().unwrap()),
        |client| drop(create_mutex(client, "/absent").lock().unwrap()),
        |client| drop(ZkRwLock::new(client, "/reader", ()).unwrap().read().unwrap()),
        |client| {
            let mutex = create_mutex(client, "/poller");
            wait_until("try_lock succeeds", TEST_TIMEOUT, || mutex.try_lock().is_ok());
        },
        |client| {
            let pool = ZkSemaphore::new(client, "/permit", 2).unwrap();
            let _permits = [pool.acquire().unwrap(), pool.acquire().unwrap()];
        },
    ];
    operations
        .map(|operation| spawn_on_inconsistent_replica(inconsistent, consistent, operation))
        .into_iter()
        .for_each(Task::join);
    admin.wait_for_children("/absent", 0);

    // The documented repair: wipe the replica and restart it.
    drop(follower_admin);
    inconsistent.wipe();
    inconsistent.restart();
    let client = connect(&inconsistent.hosts(), SHORT_TIMEOUT);
    assert_eq!(create_mutex(&client, "/waiter").try_lock_for(WAIT_TIMEOUT).map(drop), Ok(()));
}

/// A follower that lacks the directory answers `NoNode` to creates that the quorum applies.
#[test]
fn follower_without_directory_causes_no_orphan_node_or_reconnect_storm() {
    let dirs = ["/migrated", "/closed/lock", "/timed-out", "/only"];
    let ensemble = Ensemble::start();
    let consistent = &ensemble.servers()[ensemble.leader()];
    let admin = Admin::connect(consistent.hosts());
    dirs.iter().for_each(|dir| admin.create(dir, ""));
    admin.set_acl("/closed", &[Acl::new_const(Permission::DELETE, "world", "anyone")]);
    let inconsistent = make_follower_inconsistent(&ensemble, |standalone_admin| {
        dirs.iter().for_each(|dir| assert!(standalone_admin.delete(dir)))
    });

    let first_relay = Relay::to(consistent.addr());
    let (migrating, _relay) = connect_first_to(&first_relay.hosts(), inconsistent, SHORT_TIMEOUT);
    let lock = create_mutex(&migrating, "/migrated");
    let guard = acquire(&lock);
    // Without a later change to the root, the follower would fail the zxid check.
    admin.create("/later", "");
    first_relay.refuse();
    wait_until("the migration has failed", WAIT_TIMEOUT, || guard.ensure_held().is_err());
    wait_until("the follower is in use", WAIT_TIMEOUT, || migrating.stats().sessions > 1);
    first_relay.heal();
    drop(guard);
    admin.wait_for_children("/migrated", 0);

    let (client, _relay) = connect_first_to(&inconsistent.hosts(), consistent, DEFAULT_TIMEOUT);
    assert!(create_mutex(&client, "/closed/lock").try_lock().is_err());
    admin.wait_for_children("/closed/lock", 0);

    let first_relay = Relay::to(inconsistent.addr());
    let (client, _relay) = connect_first_to(&first_relay.hosts(), consistent, DEFAULT_TIMEOUT);
    first_relay.set_round_trip(SECOND * 3 / 2);
    assert!(create_mutex(&client, "/timed-out").try_lock().is_err());
    wait_until("the create is applied", WAIT_TIMEOUT, || {
        admin.stat("/timed-out").unwrap().cversion > 0
    });
    first_relay.set_round_trip(Duration::ZERO);
    admin.wait_for_children("/timed-out", 0);

    // A client with no other server keeps its unrelated lock, and does not block another client.
    let (client, other_client) = (
        connect(&inconsistent.hosts(), DEFAULT_TIMEOUT),
        connect(&consistent.hosts(), DEFAULT_TIMEOUT),
    );
    let unrelated = create_mutex(&client, "/unrelated");
    let guard = acquire(&unrelated);
    assert!(create_mutex(&client, "/only").try_lock_for(2 * SECOND).is_err());
    drop(acquire(&create_mutex(&other_client, "/only")));
    drop(acquire(&create_mutex(&client, "/elsewhere")));
    assert_eq!((client.stats().sessions, guard.ensure_held()), (2, Ok(())));
}

/// Inside a `multi`, a follower that lacks the directory reports a successful create. Only its
/// listings reveal the inconsistency.
#[test]
fn waiter_leaves_a_follower_that_never_lists_its_node() {
    let ensemble = Ensemble::start();
    let consistent = &ensemble.servers()[ensemble.leader()];
    let admin = Admin::connect(consistent.hosts());
    admin.create("/unlisted", "");
    let inconsistent = make_follower_inconsistent(&ensemble, |standalone_admin| {
        assert!(standalone_admin.delete("/unlisted"))
    });
    let lock = create_mutex(&connect(&consistent.hosts(), DEFAULT_TIMEOUT), "/unlisted");
    let guard = acquire(&lock);

    let first_relay = Relay::to(consistent.addr());
    let (client, _relay) = connect_first_to(&first_relay.hosts(), inconsistent, DEFAULT_TIMEOUT);
    let waiter = spawn_lock_once(&client, "/unlisted");
    admin.wait_for_children("/unlisted", 2);
    // This request follows the waiter's create, so the waiter knows its node name before the
    // connection drops.
    drop(acquire(&create_mutex(&client, "/later")));
    first_relay.refuse();
    wait_until("the client is connected to the follower", WAIT_TIMEOUT, || {
        client.stats().connections > 1
    });
    first_relay.heal();
    drop(guard);
    waiter.join();
    admin.wait_for_children("/unlisted", 0);
}

#[test]
fn tokens_increase_on_follower_that_retains_deleted_directory() {
    let ensemble = Ensemble::start();
    let consistent = &ensemble.servers()[ensemble.leader()];
    let inconsistent = make_follower_inconsistent(&ensemble, |standalone_admin| {
        standalone_admin.create("/kept", "")
    });
    let token =
        |client: &Client, path: &str| acquire(&create_mutex(client, path)).fencing_token().unwrap();

    let client = connect(&inconsistent.hosts(), DEFAULT_TIMEOUT);
    // After a series of new keys, the client creates a directory and its first node in one `multi`.
    let earlier = (0..20).map(|key| token(&client, &format!("/new-{key}"))).max().unwrap();
    assert!(!Admin::connect(consistent.hosts()).exists("/kept"));
    let later = token(&client, "/kept");
    assert!(later > earlier, "{later} follows {earlier}");
}

#[test]
fn client_leaves_follower_that_retains_its_deleted_node() {
    let ensemble = Ensemble::start();
    let leader = ensemble.leader();
    let first_relay = Relay::to(ensemble.servers()[leader].addr());
    let (client, _relay) = connect_first_to(
        &first_relay.hosts(),
        &ensemble.servers()[(leader + 1) % 3],
        SHORT_TIMEOUT,
    );
    let admin = Admin::connect(ensemble.servers()[leader].hosts());
    // The library does not remove a directory that it did not create.
    admin.create("/own", "");
    let lock = create_mutex(&client, "/own");
    let guard = acquire(&lock);
    let node = format!("/own/{}", admin.children("/own")[0]);
    drop(guard);
    admin.wait_for_children("/own", 0);
    make_follower_inconsistent(&ensemble, |standalone_admin| {
        standalone_admin.create_with(&node, "", CreateMode::Ephemeral, Acls::anyone_all());
    });

    first_relay.refuse();
    drop(acquire(&lock));
    first_relay.heal();
    let sessions = client.stats().sessions;
    wait_until("the client has left the follower", WAIT_TIMEOUT, || {
        client.stats().sessions > sessions
    });
}

#[test]
fn waiter_without_watch_events_is_still_granted() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    fixture.relay.drop_watch_events();
    let pool = |client| ZkSemaphore::new(client, format!("{}-pool", fixture.path), 1).unwrap();
    let (lock, our_pool, their_pool) = (
        create_mutex(&fixture.other_client, &fixture.path),
        pool(&fixture.client),
        pool(&fixture.other_client),
    );
    let held = (acquire(&lock), their_pool.try_acquire_for(WAIT_TIMEOUT).unwrap());
    let waiters = (
        fixture.spawn_waiter(&fixture.client),
        Task::spawn(move || drop(our_pool.acquire().unwrap())),
    );
    fixture.admin.wait_for_children(their_pool.path(), 2);
    fixture.wait_until_settled();

    drop(held);
    waiters.0.join();
    waiters.1.join();
    assert!(fixture.relay.watch_events() > 0);
}

#[test]
fn existence_check_of_live_holder_has_no_side_effect() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let lock = create_mutex(&fixture.other_client, &fixture.path);
    let guard = acquire(&lock);
    let node = format!("{}/{}", fixture.path, fixture.list_nodes()[0]);
    let before = fixture.admin.stat(&node);
    let (check_sender, existence_checks) = mpsc::channel();
    let target = node.clone();
    fixture.relay.on_request(move |request| {
        if request.op == Op::SetData && request.path == target {
            _ = check_sender.send(());
        }
        RelayAction::Pass
    });
    let waiter = spawn_lock_once(&fixture.client, &fixture.path);
    (0..2).for_each(|_| existence_checks.recv_timeout(WAIT_TIMEOUT).unwrap());

    assert_eq!(fixture.admin.stat(&node), before);
    assert_busy(|| fixture.create_mutex().try_lock().map(drop));
    assert_eq!((waiter.is_done(), fixture.relay.watch_events()), (false, 0));
    drop(guard);
    waiter.join();
}
