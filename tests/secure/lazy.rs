//! A client that connects in the background, to servers that refuse it.

use std::assert_matches;
use std::sync::Arc;

use log::Level;
use zk_mutex::{Error, State, Tls, ZkMutex};

use crate::secrets::count_log_lines;
use crate::support::secure::{Authority, USER};
use crate::support::{Relay, TEST_TIMEOUT, WAIT_TIMEOUT, unique_path, wait_until};
use crate::{OPEN, STRICT, builder, plain_builder};

#[test]
fn refusal_fails_current_and_later_waiters_and_watchers() {
    let untrusted = Tls::new(Authority::create().pem());
    for (settings, cause) in [
        (plain_builder(&STRICT.server.hosts()), "give a SASL user name"),
        (builder(&STRICT.server.hosts()), "give a SASL user name"),
        (builder(&STRICT.server.hosts()).sasl_digest_md5(USER, "wrong"), "SASL user name"),
        (builder(&OPEN.tls_hosts()).tls(untrusted), "not signed by an authority"),
    ] {
        let client = settings.connect_lazily().unwrap();
        let mutex = Arc::new(ZkMutex::new(&client, unique_path("lazy"), ()).unwrap());
        for _ in 0..2 {
            let mut watcher = client.watch_holders(mutex.path()).unwrap();
            let waiter = mutex.request().wait_for(TEST_TIMEOUT).unwrap_err();
            let watcher = watcher.next_timeout(TEST_TIMEOUT).unwrap_err();
            assert!(waiter.to_string().contains(cause), "{waiter}");
            assert!(watcher.to_string().contains(cause), "{watcher}");
            assert_matches!(watcher, Error::PermissionDenied(_) | Error::Tls(_));
        }
        assert_eq!((client.state(), client.stats().waiters), (State::Reconnecting, 0));
        client.close();
        assert_eq!(mutex.lock().err(), Some(Error::Shutdown));
    }
}

#[test]
fn refusal_without_waiters_logs_one_warning() {
    // The relay's address distinguishes this client's log lines from those of other tests.
    let relay = Relay::opaque(OPEN.tls_addr());
    let untrusted = Tls::new(Authority::create().pem());
    let _client = builder(&relay.hosts()).tls(untrusted).connect_lazily().unwrap();
    wait_until("four attempts are logged", WAIT_TIMEOUT, || {
        count_log_lines(Level::Debug, &relay.hosts()) >= 4
    });
    assert_eq!(count_log_lines(Level::Warn, &relay.hosts()), 1);
}
