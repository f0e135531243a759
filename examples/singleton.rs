//! A job that runs on one replica at a time, and stops when it loses the lock.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, Error, ZkMutex};

enum Event {
    Mail(&'static str),
    Lost,
}

/// Every replica runs this. It returns once the client is closed, or on an error that a retry
/// cannot fix.
fn run_replica(name: &str, client: &Client, inboxes: &Sender<Sender<Event>>) -> Result<(), Error> {
    let leadership = ZkMutex::new(client, "/jobs/mailer", ())?;
    loop {
        let guard = leadership.lock()?;
        println!("{name} leads");
        let (inbox, events) = mpsc::channel();
        let interrupt = inbox.clone();
        // The job blocks on its input, so the loss is sent as input. With a socket, shut the socket
        // down.
        guard.on_lost(move || _ = interrupt.send(Event::Lost));
        _ = inboxes.send(inbox);

        while let Ok(Event::Mail(mail)) = events.recv()
            && guard.ensure_held().is_ok()
        {
            println!("{name} sends {mail}");
        }
        println!("{name} steps down");
    }
}

fn wait_for_leader(inboxes: &Receiver<Sender<Event>>) -> Sender<Event> {
    inboxes.recv_timeout(Duration::from_secs(60)).expect("no replica became the leader")
}

fn main() {
    env_logger::init();
    let ensemble = FakeEnsemble::new();
    let (a, b) = (ensemble.client(), ensemble.client());
    let (sender, inboxes) = mpsc::channel();
    thread::scope(|scope| {
        let first = scope.spawn(|| run_replica("a", &a, &sender));
        let inbox = wait_for_leader(&inboxes);
        inbox.send(Event::Mail("an invoice")).expect("a leads");
        let second = scope.spawn(|| run_replica("b", &b, &sender));

        ensemble.cut_off(&a);
        ensemble.expire(&a);
        wait_for_leader(&inboxes).send(Event::Mail("a reminder")).expect("b leads");

        for (client, replica) in [(&a, first), (&b, second)] {
            client.close();
            assert_eq!(replica.join().expect("the replica panicked"), Err(Error::Shutdown));
        }
    });
}
