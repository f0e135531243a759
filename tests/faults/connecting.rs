//! A server that is slow or stops serving in the middle of a connect.

use std::time::Duration;

use crate::fixture::{DEFAULT_TIMEOUT, connect};
use crate::support::{self, Relay, Server, WAIT_TIMEOUT, wait_until};

#[test]
fn abandoned_connect_attempt_leaves_no_connection() {
    let server = Server::start();
    let relay = Relay::opaque(server.addr());
    // Only the first handshake succeeds.
    relay.hang_up_on(1..200);
    drop(connect(&relay.hosts(), DEFAULT_TIMEOUT));
    // The one remaining connection is the metrics query itself.
    wait_until("no connection is left", WAIT_TIMEOUT, || {
        server.metric("zk_num_alive_connections") == 1
    });
}

#[test]
fn handshake_may_take_longer_than_a_short_connect_timeout() {
    const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
    let relay = Relay::to(Server::shared().addr());
    relay.set_round_trip(2 * CONNECT_TIMEOUT);
    let builder = support::builder(relay.hosts()).connect_timeout(CONNECT_TIMEOUT);
    let client = builder.connect_lazily().unwrap();
    wait_until("the client connects", WAIT_TIMEOUT, || client.stats().connections > 0);
}
