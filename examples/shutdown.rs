//! Shutting a service down so that its requests in flight can finish, with the client in a `static`.
//!
//! `shutdown()` fails every later locking call too, so it comes after the grace period, not on
//! SIGTERM itself.

use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, Error, ZkMutex};

static CLIENT: OnceLock<Client> = OnceLock::new();

const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// A request that takes a lock for each of its `accounts`, one after another.
fn handle_request(client: &Client, accounts: &[&str]) -> Result<(), Error> {
    for account in accounts {
        let mutex = ZkMutex::with_key(client, "/accounts", account, ())?;
        mutex.lock()?.hold_for(Duration::from_millis(10))?;
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    env_logger::init();
    let ensemble = FakeEnsemble::new();
    let client = CLIENT.get_or_init(|| ensemble.client());

    // Another process holds one account for longer than the grace period.
    let other_mutex = ZkMutex::with_key(&ensemble.client(), "/accounts", "busy", ())?;
    let _other_guard = other_mutex.lock()?;

    // Each request has a sender, so the channel is disconnected once all have finished.
    let (in_flight, all_finished) = mpsc::channel::<()>();
    let requests = [["ada", "bob"], ["eve", "busy"]].map(|accounts| {
        let in_flight = in_flight.clone();
        thread::spawn(move || {
            let _in_flight = in_flight;
            handle_request(client, &accounts)
        })
    });

    // On SIGTERM:
    // 1. Stop accepting requests.
    drop(in_flight);
    // 2. Wait for those in flight, which can still lock.
    _ = all_finished.recv_timeout(GRACE_PERIOD);
    // 3. Fail those that are left. Holders keep their locks until they have finished their step.
    client.shutdown();
    let outcomes = requests.map(|request| request.join().expect("the request panicked"));
    // 4. A `static` is never dropped. Without this, the session would stay until it expires.
    client.close();

    assert_eq!(outcomes, [Ok(()), Err(Error::Shutdown)]);
    println!("one request has finished, and the blocked one has left its queue");
    Ok(())
}
