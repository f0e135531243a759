//! A tokio service that locks an account for each request. A wait takes no thread.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, ZkMutex};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads the name of an account, and answers `done` or `busy`.
async fn handle_connection(client: Client, mut stream: TcpStream) -> Outcome<()> {
    let mut account = String::new();
    BufReader::new((&mut stream).take(100)).read_line(&mut account).await?;
    let mutex = Arc::new(ZkMutex::with_key(&client, "/accounts", account.trim(), ())?);

    // The timeout drops the request, which removes it from the queue.
    let Ok(granted) = tokio::time::timeout(LOCK_TIMEOUT, mutex.request()).await else {
        return Ok(stream.write_all(b"busy").await?);
    };
    let guard = granted?;
    tokio::time::sleep(Duration::from_millis(1)).await;
    guard.ensure_held()?;
    Ok(stream.write_all(b"done").await?)
}

async fn serve(client: Client, listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        let handled = handle_connection(client.clone(), stream);
        tokio::spawn(async { handled.await.inspect_err(|error| eprintln!("{error}")) });
    }
}

async fn call_service(service: SocketAddr, account: &str) -> Outcome<String> {
    let (mut stream, mut response) = (TcpStream::connect(service).await?, String::new());
    stream.write_all(format!("{account}\n").as_bytes()).await?;
    stream.read_to_string(&mut response).await?;
    Ok(response)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome<()> {
    env_logger::init();
    let ensemble = FakeEnsemble::new();
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let service = listener.local_addr()?;
    tokio::spawn(serve(ensemble.client(), listener));

    // Another client holds the lock of one account.
    let other_mutex = Arc::new(ZkMutex::with_key(&ensemble.client(), "/accounts", "ada", ())?);
    let guard = other_mutex.request().await?;
    let responses = tokio::try_join!(
        call_service(service, "ada"),
        call_service(service, "bob"),
        call_service(service, "bob")
    )?;
    assert_eq!(responses, ("busy".into(), "done".into(), "done".into()));

    drop(guard);
    assert_eq!(call_service(service, "ada").await?, "done");
    println!("one thread served all calls, and the busy account blocked no other");
    Ok(())
}
