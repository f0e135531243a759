//! Limits that a test cannot reach on a real server: request id overflow and thread exhaustion.

use std::assert_matches;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::RwLock;

use super::ZkConnector;
use crate::Backend;
use crate::connection::pool::Pool;
use crate::connection::threads::{RESERVED_THREAD_COUNT, ThreadBody, ThreadSpawner};
use crate::connection::{
    ConnectTarget, ConnectionEvent, RequestId, ServerRequest, Settings, parse_connection_string,
};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSE_SESSION: [u8; 4] = (-11_i32).to_be_bytes();
const NO_NODE: i32 = -101;

/// Grants a session, and answers each request with `NoNode`.
fn serve_connection(mut stream: TcpStream) -> io::Result<()> {
    read_frame(&mut stream)?;
    stream.write_all([36, 0, 15_000, 0, 1, 16, 0, 0, 0, 0].map(i32::to_be_bytes).as_flattened())?;
    loop {
        let request = read_frame(&mut stream)?;
        let mut reply = [16, 0, 0, 1, NO_NODE].map(i32::to_be_bytes);
        reply[1].copy_from_slice(&request[..4]);
        stream.write_all(reply.as_flattened())?;
        if request[4..8] == CLOSE_SESSION {
            return Ok(());
        }
    }
}

fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

#[test]
fn connection_ends_before_its_request_counter_wraps() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (hosts, _) = parse_connection_string(&address).unwrap();
    thread::spawn(move || {
        listener.incoming().take(2).flatten().for_each(|stream| _ = serve_connection(stream))
    });
    let settings = Settings { backend: Backend::Zookeeper, hosts, ..Settings::default() };
    let connector = ZkConnector::new(settings, 3).unwrap();
    let (sender, events) = mpsc::channel();
    let report = Arc::new(move |event| _ = sender.send(event));
    let opened = connector.open_connection(ConnectTarget { server: 0, pass: 0 }, report).unwrap();

    let send_read = |_| {
        opened
            .connection
            .send(RequestId::default(), ServerRequest::Get { path: "/a".to_owned(), watch: false });
        events.recv_timeout(TEST_TIMEOUT).unwrap()
    };
    assert!((0..3).map(send_read).all(|event| matches!(event, ConnectionEvent::Reply(..))));
    assert_matches!(send_read(3), ConnectionEvent::Closed);
    opened.connection.close();
}

#[test]
fn blocked_calls_leave_threads_for_reconnecting() {
    const LIMIT: usize = 40;
    const CALLS: usize = 128;
    let tokens = Arc::new(());
    let running = {
        let tokens = Arc::downgrade(&tokens);
        move || tokens.strong_count() - 1
    };
    let start = move |body: ThreadBody| {
        if Arc::strong_count(&tokens) > LIMIT {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let token = tokens.clone();
        thread::Builder::new().spawn(move || {
            body();
            drop(token);
        })
    };
    let pool = Pool::new(Arc::new(ThreadSpawner::new(Box::new(start))), usize::MAX).unwrap();

    let blocker = Arc::new(RwLock::new(()));
    let write_guard = blocker.write();
    let (done, calls) = mpsc::channel();
    for _ in 0..CALLS {
        let (blocker, done) = (blocker.clone(), done.clone());
        pool.run(move |_| {
            drop(blocker.read());
            _ = done.send(());
        });
    }
    assert!(
        (LIMIT / 2..=LIMIT - RESERVED_THREAD_COUNT).contains(&running()),
        "{} threads",
        running()
    );

    drop(write_guard);
    (0..CALLS).for_each(|_| calls.recv_timeout(TEST_TIMEOUT).expect("each call is made"));
}
