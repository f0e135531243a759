//! The paths of a session's ephemeral nodes must fit in its closeSession transaction.

use std::assert_matches;
use std::mem;

use zk_mutex::{Error, TryLockError, ZkMutex};

use crate::fixture::{Fixture, LONG_TIMEOUT, SHORT_TIMEOUT, acquire, create_mutex};
use crate::support::{Server, WAIT_TIMEOUT, round_trip, wait_until, wait_until_reconnected};

const SERVER_LIMIT: usize = 1 << 20;
const PATH_BYTES: usize = 4000;

#[test]
fn lock_fails_before_session_grows_too_large_to_close() {
    let server = Server::start();
    let fixture = Fixture::on(&server, 3 * SHORT_TIMEOUT);
    let path =
        |n| format!("{}/{n:0>width$}", fixture.path, width = PATH_BYTES - fixture.path.len());
    let mutexes: Vec<_> =
        (0..SERVER_LIMIT / PATH_BYTES).map(|n| create_mutex(&fixture.client, &path(n))).collect();

    let mut guards: Vec<_> =
        mutexes.iter().map_while(|m| m.try_lock_for(WAIT_TIMEOUT).ok()).collect();
    assert!((240..250).contains(&guards.len()), "{} locks were taken", guards.len());
    let refused = &mutexes[guards.len()];
    let error = refused.try_lock_for(WAIT_TIMEOUT).err();
    assert_matches!(error, Some(TryLockError::Error(Error::LimitExceeded(_))));

    guards.pop();
    wait_until("the released path no longer counts", WAIT_TIMEOUT, || {
        refused.try_lock_for(WAIT_TIMEOUT).map(|guard| guards.push(guard)).is_ok()
    });

    // A client at the limit can still reconnect.
    let nodes = fixture.admin.children(refused.path());
    fixture.relay.cut();
    wait_until_reconnected(&fixture.admin, refused.path(), &nodes[0], || {
        round_trip(&fixture.client)
    });
    wait_until("each acquisition has one node", WAIT_TIMEOUT, || {
        server.metric("zk_ephemerals_count") == guards.len() as u64
    });
    assert!(guards.iter().all(|guard| guard.ensure_held().is_ok()));

    // The server expires the full session, and can read that transaction again after a restart.
    fixture.relay.refuse();
    mem::forget(guards);
    wait_until("the session has expired", WAIT_TIMEOUT, || {
        server.metric("zk_ephemerals_count") == 0
    });
    server.restart();
    assert_eq!(acquire(&create_mutex(&fixture.other_client, &path(0))).ensure_held(), Ok(()));
}

#[test]
fn overlong_path_is_invalid() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let path = |bytes: usize| format!("{:x<bytes$}", fixture.path);
    assert_eq!(acquire(&create_mutex(&fixture.client, &path(4096))).ensure_held(), Ok(()));
    let error = ZkMutex::new(&fixture.client, path(4097), ()).err();
    assert_matches!(error, Some(Error::InvalidInput(_)));
}
