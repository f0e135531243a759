//! A server address that resolves to another ensemble, or to one that has lost its data.

use std::assert_matches;

use zk_mutex::Error;

use crate::fixture::{
    DEFAULT_TIMEOUT, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT, acquire, connect, create_mutex,
    spawn_lock_once,
};
use crate::support::{Admin, Relay, Server, Task, WAIT_TIMEOUT, unique_path, wait_until};

#[test]
fn waiter_is_not_granted_by_another_ensemble() {
    let (own_server, other_server) = (Server::shared(), Server::start());
    let (path, admin) = (unique_path("ensemble"), Admin::connect(own_server.hosts()));
    let holder = create_mutex(&connect(&own_server.hosts(), LONG_TIMEOUT), &path);
    let guard = acquire(&holder);
    let relay = Relay::to(own_server.addr());
    let client = connect(&relay.hosts(), DEFAULT_TIMEOUT);
    let waiter = spawn_lock_once(&client, &path);
    admin.wait_for_children(&path, 2);
    wait_until("the waiter has read the holder's node", WAIT_TIMEOUT, || {
        client.contenders(&path).is_ok_and(|queue| queue.len() == 2)
    });

    relay.redirect_to(other_server.addr());
    let connections_before = relay.connections();
    relay.cut();
    assert_eq!(guard.hold_for(3 * SECOND), Ok(()));
    assert!(relay.connections() > connections_before, "the client never reconnected");
    assert!(!waiter.is_done(), "granted while the holder has the lock");
    assert!(!Admin::connect(other_server.hosts()).exists(&path));

    relay.redirect_to(own_server.addr());
    let holder_token = guard.fencing_token().unwrap();
    drop(guard);
    assert!(waiter.join().token > holder_token);
}

#[test]
fn calls_fail_with_the_cause_after_a_wipe_and_a_new_client_works() {
    let (server, path) = (Server::start(), unique_path("wiped"));
    let old_mutex = create_mutex(&connect(&server.hosts(), SHORT_TIMEOUT), &path);
    drop(acquire(&old_mutex));
    server.kill();
    server.wipe();
    server.restart();

    let error = Task::spawn(move || old_mutex.lock().map(drop)).join().unwrap_err();
    assert_matches!(error, Error::Server(text) if text.contains("zxid") && text.contains("new Client"));
    drop(acquire(&create_mutex(&connect(&server.hosts(), SHORT_TIMEOUT), &path)));
}
