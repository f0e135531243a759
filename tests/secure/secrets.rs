//! No password or key reaches a log, an error or `Debug`.

use std::fmt::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use zk_mutex::{Tls, ZkMutex};

use crate::support::secure::{PASSWORD, USER};
use crate::support::{Relay, TEST_TIMEOUT, round_trip, unique_path, wait_until};
use crate::{OPEN, STRICT, builder, create_tls, plain_builder};

static RECORDER: Recorder = Recorder(Mutex::new(String::new()));

struct Recorder(Mutex<String>);

impl Log for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        // The documentation warns of what the `zookeeper` crate logs.
        if !record.target().starts_with("zookeeper::") {
            let _ = writeln!(
                self.0.lock(),
                "{} {}: {}",
                record.level(),
                record.target(),
                record.args()
            );
        }
    }

    fn flush(&self) {}
}

/// Call this before starting the first server, which would install another logger.
pub fn install_log_recorder() {
    let _ = log::set_logger(&RECORDER);
    log::set_max_level(LevelFilter::Trace);
}

/// Returns the number of recorded lines that have `level` and contain `text`.
pub fn count_log_lines(level: Level, text: &str) -> usize {
    let is_match = |line: &&str| line.starts_with(level.as_str()) && line.contains(text);
    RECORDER.0.lock().lines().filter(is_match).count()
}

#[test]
fn trace_log_errors_and_debug_contain_no_secret() {
    let [digest, wrong] = ["digest-secret", "wrong-secret"];
    let (identity, relay) = (STRICT.authority.issue(&["client"]), Relay::opaque(STRICT.tls_addr()));
    let tls = create_tls(&STRICT).identity(&identity.certificate, &identity.key);
    let good = builder(&relay.hosts())
        .tls(tls.clone())
        .sasl_digest_md5(USER, PASSWORD)
        .digest_auth(USER, digest);
    let mut output = format!("{tls:?} {good:?}");

    let plain = plain_builder(&OPEN.server.hosts()).digest_auth(USER, digest);
    let clients = [good.clone(), plain].map(|client| client.connect().unwrap());
    for client in &clients {
        let mutex = ZkMutex::new(client, unique_path("secrets"), ()).unwrap();
        let guard = mutex.lock().unwrap();
        output += &format!("{client:?} {mutex:?} {guard:?} {:?}", mutex.contenders());
    }
    relay.cut();
    wait_until("the client reconnects", TEST_TIMEOUT, || round_trip(&clients[0]));
    drop(clients);

    let on_one_line = identity.key.replace('\n', " ");
    for bad in [
        good.clone().sasl_digest_md5(USER, wrong),
        good.clone().tls(Tls::new(&on_one_line)),
        good.clone().tls(create_tls(&STRICT).identity(&on_one_line, &on_one_line)),
        good.clone().tls(create_tls(&STRICT).identity(&identity.certificate, &on_one_line)),
        good.tls(create_tls(&OPEN).identity(&identity.certificate, &identity.key)),
    ] {
        output += &format!("{bad:?}");
        output += &format!("{0} {0:?}", bad.connect().unwrap_err());
    }

    let log = RECORDER.0.lock().clone();
    assert!(log.contains("zk_mutex: ") && log.contains("rustls::"), "nothing was recorded");
    output += &log;
    // The second line of the key's Base64 is within its private part.
    for secret in [PASSWORD, digest, wrong, &identity.key.lines().nth(2).unwrap()[..24]] {
        let as_numbers = format!("{:?}", secret.as_bytes()).replace(['[', ']'], "");
        assert!(
            !output.contains(secret) && !output.contains(&as_numbers),
            "the output contains {secret}"
        );
    }
}
