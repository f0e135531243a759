//! A leader election in which every replica follows the leader's address.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, Error, ZkMutex};

const ELECTION: &str = "/services/api/leader";

/// Runs for leader, and again after each loss. Returns on shutdown.
fn campaign(client: &Client) -> Result<(), Error> {
    let leadership = ZkMutex::new(client, ELECTION, ())?;
    loop {
        let guard = leadership.lock()?;
        // The leader's work goes here.
        match guard.hold_for(Duration::MAX) {
            Ok(()) | Err(Error::Lost) => {}
            Err(error) => return Err(error),
        }
    }
}

/// Sends the leader's address to `forward_to` each time it changes. Returns on shutdown.
fn follow_leader(client: &Client, forward_to: &Sender<Option<String>>) -> Result<(), Error> {
    for holders in client.watch_holders(ELECTION)? {
        let address = holders?.pop().and_then(|leader| leader.owner?.label);
        println!("the leader is at {address:?}");
        _ = forward_to.send(address);
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    env_logger::init();
    let ensemble = FakeEnsemble::new();
    // With real servers: `Client::builder(hosts).label(address).connect()`.
    let replica = |address| ensemble.connect(Client::builder("zk1:2181").label(address));
    let (a, b) = (replica("10.0.0.1:8080")?, replica("10.0.0.2:8080")?);
    let (forward_to, addresses) = mpsc::channel();
    let next_leader = || addresses.iter().flatten().next();
    let (first, second) = thread::scope(|scope| {
        scope.spawn(|| follow_leader(&b, &forward_to));
        scope.spawn(|| campaign(&a));
        let first = next_leader();
        scope.spawn(|| campaign(&b));

        ensemble.cut_off(&a);
        ensemble.expire(&a);
        let second = next_leader();
        a.shutdown();
        b.shutdown();
        (first, second)
    });
    assert_eq!(first.as_deref(), Some("10.0.0.1:8080"));
    assert_eq!(second.as_deref(), Some("10.0.0.2:8080"));
    Ok(())
}
