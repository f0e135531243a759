//! An ensemble whose servers have different configurations.

use std::assert_matches;
use std::sync::LazyLock;
use std::time::Instant;

use zk_mutex::{Error, TryLockError};
use zookeeper_client::{Acls, CreateMode};

use crate::fixture::{
    Fixture, LONG_TIMEOUT, SHORT_TIMEOUT, acquire, connect, create_mutex, spawn_lock_once,
};
use crate::support::{
    Admin, Ensemble, Op, Options, Relay, RelayAction, Server, Task, WAIT_TIMEOUT, unique_path,
    wait_until,
};

const DEFAULT_CONFIG: usize = 0;
/// The index of the server whose maxSessionTimeout is `SHORT_TIMEOUT`.
const LOW_TIMEOUT: usize = 1;
/// The index of the server that denies a write before it replies to earlier requests.
const EAGER_ACL_CHECK: usize = 2;

fn get_server(index: usize) -> &'static Server {
    static ENSEMBLE: LazyLock<Ensemble> = LazyLock::new(|| {
        Ensemble::with_each(|index| match index {
            LOW_TIMEOUT => Options::default()
                .config(format!("maxSessionTimeout={}", SHORT_TIMEOUT.as_millis())),
            EAGER_ACL_CHECK => Options::default().config("enableEagerACLCheck=true"),
            _ => Options::default(),
        })
    });
    &ENSEMBLE.servers()[index]
}

#[test]
fn lease_ends_before_next_grant_on_any_server_behind_load_balancer() {
    let admin = Admin::connect(get_server(DEFAULT_CONFIG).hosts());
    // Timing decides which server each connection reaches, so the test uses several clients.
    let orders =
        [[DEFAULT_CONFIG, LOW_TIMEOUT], [LOW_TIMEOUT, DEFAULT_CONFIG]].repeat(4).into_iter();
    let balancers: Vec<_> = orders
        .map(|order| Relay::balancing(&order.map(|index| get_server(index).addr())))
        .collect();
    let open = |balancer: &Relay| {
        create_mutex(&connect(&balancer.hosts(), 3 * SHORT_TIMEOUT), &unique_path("balanced"))
    };
    let mutexes: Vec<_> = balancers.iter().map(open).collect();
    let guards: Vec<_> = mutexes.iter().map(acquire).collect();
    let other_client = connect(&get_server(DEFAULT_CONFIG).hosts(), LONG_TIMEOUT);
    let other_waiters: Vec<_> =
        mutexes.iter().map(|ours| spawn_lock_once(&other_client, ours.path())).collect();
    mutexes.iter().for_each(|ours| drop(admin.wait_for_children(ours.path(), 2)));

    balancers.iter().for_each(Relay::silence);
    let lease_ends: Vec<_> =
        guards.iter().map(|guard| Instant::now() + guard.lease_remaining()).collect();
    for (lease_end, other_waiter) in lease_ends.into_iter().zip(other_waiters) {
        assert!(lease_end < other_waiter.join().at, "granted within the lease of the last holder");
    }
}

#[test]
fn load_balancer_over_equivalent_servers_needs_one_session() {
    let balancer =
        Relay::balancing(&[get_server(DEFAULT_CONFIG).addr(), get_server(LOW_TIMEOUT).addr()]);
    let client = connect(&balancer.hosts(), SHORT_TIMEOUT);
    drop(acquire(&create_mutex(&client, &unique_path("balanced"))));
    assert_eq!(client.stats().sessions, 1);
}

#[test]
fn out_of_order_denial_reaches_its_own_caller() {
    let fixture = Fixture::on(get_server(EAGER_ACL_CHECK), LONG_TIMEOUT);
    let forbidden = unique_path("forbidden");
    fixture.admin.create_with(&forbidden, "", CreateMode::Persistent, Acls::anyone_read());
    fixture.admin.create(&fixture.path, "");
    for _ in 0..5 {
        // Both creates reach the server at once, the allowed one first.
        let (faults, requests) = (fixture.relay.faults(), fixture.client.stats().requests);
        fixture.relay.on_nth(1, RelayAction::Stall, |request| request.op == Op::Create);
        let allowed = fixture.create_mutex();
        let allowed = Task::spawn(move || allowed.try_lock_for(WAIT_TIMEOUT).map(drop));
        wait_until("the first create is stalled", WAIT_TIMEOUT, || fixture.relay.faults() > faults);
        let refused = create_mutex(&fixture.client, &forbidden);
        let refused = Task::spawn(move || refused.try_lock_for(WAIT_TIMEOUT).map(drop));
        wait_until("both creates are sent", WAIT_TIMEOUT, || {
            fixture.client.stats().requests > requests + 2
        });
        fixture.relay.heal();

        assert_eq!(allowed.join(), Ok(()));
        let error = refused.join().unwrap_err();
        assert_matches!(error, TryLockError::Error(Error::PermissionDenied(_)));
        fixture.wait_until_empty();
    }
    assert_eq!(fixture.client.stats().sessions, 1);
}
