//! `ZkMutex` against the mutex of each library.

use std::sync::mpsc;
use std::thread;

use zk_mutex::{Mode, ZkMutex};

use crate::BUSY_WAIT_TIMEOUT;
use crate::fixture::Fixture;
use crate::peer::Library;
use crate::support::{Server, TEST_TIMEOUT, assert_busy, builder, get_sequence_suffix, wait_until};

with_each! {
    [curator = Curator, kazoo = Kazoo, zookeeper_client = ZookeeperClient]:
    peer_waits_for_our_holder,
    our_waiter_waits_for_peer_holder,
    peer_stays_blocked_while_our_holder_migrates,
    peer_stays_behind_while_our_waiter_migrates,
    contenders_include_peer_node_and_data,
    peer_lock_is_reusable_in_directory_that_we_created,
}

fn peer_waits_for_our_holder(library: Library) {
    let fixture = Fixture::with(library);
    let mutex = fixture.create_mutex();
    let guard = mutex.lock().unwrap();
    fixture.peer.start_acquiring("mutex");
    fixture.wait_for_nodes(2);
    fixture.peer.assert_waiting();
    drop(guard);
    fixture.peer.finish_acquiring();
    fixture.peer.release("mutex");
    fixture.wait_for_nodes(0);
}

fn our_waiter_waits_for_peer_holder(library: Library) {
    let fixture = Fixture::with(library);
    let mutex = fixture.create_mutex();
    fixture.peer.acquire("mutex");
    assert_busy(|| mutex.try_lock_for(BUSY_WAIT_TIMEOUT));
    fixture.wait_for_nodes(1);
    let waiter = fixture.spawn(2, move || mutex.try_lock_for(TEST_TIMEOUT).map(drop));
    fixture.peer.release("mutex");
    assert_eq!(waiter.join(), Ok(()));
}

fn peer_stays_blocked_while_our_holder_migrates(library: Library) {
    let fixture = Fixture::with(library);
    let mutex = fixture.create_mutex();
    let guard = mutex.lock().unwrap();
    fixture.peer.start_acquiring("mutex");
    for _ in 0..4 {
        fixture.reconnect(0);
        fixture.peer.assert_waiting();
    }
    assert_eq!(guard.ensure_held(), Ok(()));
    drop(guard);
    fixture.peer.finish_acquiring();
    fixture.peer.release("mutex");
}

fn peer_stays_behind_while_our_waiter_migrates(library: Library) {
    let fixture = Fixture::with(library);
    let (mutex, client, path) =
        (fixture.create_mutex(), fixture.client.clone(), fixture.path.clone());
    fixture.peer.acquire("mutex");
    let waiter = fixture.spawn(2, move || {
        let guard = mutex.try_lock_for(TEST_TIMEOUT).unwrap();
        wait_until("the peer has queued again", TEST_TIMEOUT, || {
            client.contenders(&path).unwrap().len() == 2
        });
        guard.hold_for(BUSY_WAIT_TIMEOUT).unwrap();
        client.contenders(&path).unwrap()
    });
    // A waiter whose create is unanswered at the cut gets a new sequence number.
    let holder_node = format!("{}/{}", fixture.path, fixture.wait_for_nodes(2)[0]);
    wait_until("the waiter watches the holder", TEST_TIMEOUT, || {
        Server::shared().command("wchp").contains(&holder_node)
    });
    for _ in 0..3 {
        fixture.reconnect(1);
    }
    fixture.peer.release("mutex");
    fixture.peer.acquire("mutex");
    let observed = waiter.join();
    let ours: Vec<_> = observed.iter().map(|contender| contender.owner.is_some()).collect();
    assert_eq!(ours, [true, false], "{observed:?}");
    fixture.peer.release("mutex");
}

/// The peer keeps one lock object for the path, and no client has a setting for directories.
fn peer_lock_is_reusable_in_directory_that_we_created(library: Library) {
    let fixture = Fixture::with(library);
    for _ in 0..3 {
        let client = builder(Server::shared().hosts()).connect().unwrap();
        drop(ZkMutex::new(&client, &fixture.path, ()).unwrap().try_lock_for(TEST_TIMEOUT).unwrap());
        fixture.peer.acquire("mutex");
        fixture.peer.release("mutex");
        fixture.wait_for_nodes(0);
        drop(ZkMutex::new(&client, &fixture.path, ()).unwrap().try_lock_for(TEST_TIMEOUT).unwrap());
        client.close();
        assert_eq!(fixture.admin.data(&fixture.path), b"zk-mutex-directory");
    }
}

fn contenders_include_peer_node_and_data(library: Library) {
    let fixture = Fixture::with(library);
    fixture.peer.acquire("mutex");
    let [holder] = <[_; 1]>::try_from(fixture.create_mutex().contenders().unwrap()).unwrap();
    assert_eq!(fixture.wait_for_nodes(1), [holder.name.as_str()]);
    assert_eq!((holder.holds, holder.mode), (true, Mode::Exclusive));
    assert_eq!(Ok(holder.sequence), get_sequence_suffix(&holder.name).parse());
    assert!(holder.session.is_some() && holder.queued_at.is_some(), "{holder:?}");
    assert!(holder.owner.is_none(), "{holder:?}");
    let data = holder.data.unwrap();
    match library {
        Library::Curator => assert!(data.parse::<std::net::IpAddr>().is_ok(), "{data:?}"),
        Library::Kazoo => assert_eq!(data, "kazoo"),
        Library::ZookeeperClient => assert_eq!(data, "zookeeper-client"),
    }
    fixture.peer.release("mutex");
}

#[test]
fn our_waiter_waits_for_kazoo_node_recreated_with_same_name() {
    // Only a hand-over without a new listing leaves the node name cached, so the test repeats.
    for _ in 0..5 {
        let fixture = Fixture::with(Library::Kazoo);
        let (first, second) = (fixture.create_mutex(), fixture.create_mutex());
        fixture.peer.acquire("mutex");
        let name = fixture.wait_for_nodes(1);
        let ((granted, holds), (release, released)) = (mpsc::channel(), mpsc::channel());
        let holder = fixture.spawn(2, move || {
            let _guard = first.try_lock_for(TEST_TIMEOUT).unwrap();
            granted.send(()).unwrap();
            released.recv_timeout(TEST_TIMEOUT).unwrap()
        });
        // Two round trips, in which the waiter sets its watch.
        fixture.client.contenders(&fixture.path).unwrap();
        fixture.peer.release("mutex");
        holds.recv_timeout(TEST_TIMEOUT).unwrap();

        fixture.admin.delete_all(&fixture.path);
        fixture.admin.create(&fixture.path, "");
        fixture.peer.acquire("mutex");
        assert_eq!(fixture.wait_for_nodes(1), name);
        let waiter = fixture.spawn(2, move || second.try_lock_for(TEST_TIMEOUT).map(drop));
        release.send(()).unwrap();
        holder.join();
        thread::sleep(BUSY_WAIT_TIMEOUT);
        assert!(!waiter.is_done(), "granted while kazoo holds the lock");
        fixture.peer.release("mutex");
        assert_eq!(waiter.join(), Ok(()));
    }
}
