//! Certificate files that change while a client runs.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{assert_matches, fs, thread};

use log::Level;
use zk_mutex::{Client, Error, Tls, ZkMutex};

use crate::secrets::count_log_lines;
use crate::support::process::TemporaryDirectory;
use crate::support::secure::{Authority, Identity};
use crate::support::{Relay, TEST_TIMEOUT, round_trip, unique_path, wait_until};
use crate::{STRICT, assert_locks, assert_refused, strict_builder};

/// A CA bundle for [`STRICT`], a client certificate and its key.
struct PemFiles {
    ca_path: PathBuf,
    certificate_path: PathBuf,
    key_path: PathBuf,
    _directory: TemporaryDirectory,
}

impl PemFiles {
    fn create(identity: &Identity) -> Self {
        let directory = TemporaryDirectory::create();
        let [ca_path, certificate_path, key_path] =
            ["ca.pem", "client.pem", "client.key"].map(|name| directory.path().join(name));
        fs::write(&ca_path, STRICT.authority.pem()).unwrap();
        let files = Self { ca_path, certificate_path, key_path, _directory: directory };
        files.write_identity(identity);
        files
    }

    fn write_identity(&self, identity: &Identity) {
        fs::write(&self.certificate_path, &identity.certificate).unwrap();
        fs::write(&self.key_path, &identity.key).unwrap();
    }

    fn load_tls(&self) -> Result<Tls, Error> {
        Tls::from_ca_file(&self.ca_path)?.identity_files(&self.certificate_path, &self.key_path)
    }
}

fn force_reconnect(relay: &Relay, client: &Client) {
    let connection_count = relay.connections();
    relay.cut();
    wait_until("the client reconnects", TEST_TIMEOUT, || {
        relay.connections() > connection_count && round_trip(client)
    });
}

#[test]
fn holder_keeps_its_lock_across_renewal_and_expiry() {
    let relay = Relay::opaque(STRICT.tls_addr());
    let expiry = SystemTime::now() + Duration::from_secs(10);
    let files = PemFiles::create(&STRICT.authority.issue_until(&["client"], expiry));
    let client = strict_builder(&relay.hosts()).tls(files.load_tls().unwrap()).connect().unwrap();
    let mutex = ZkMutex::new(&client, unique_path("renewal"), ()).unwrap();
    let guard = mutex.lock().unwrap();

    files.write_identity(&STRICT.authority.issue(&["client"]));
    wait_until("the first certificate expires", TEST_TIMEOUT, || SystemTime::now() > expiry);
    force_reconnect(&relay, &client);
    assert_eq!(guard.ensure_held(), Ok(()));
}

#[test]
fn invalid_files_leave_the_last_valid_contents_in_use() {
    let relay = Relay::opaque(STRICT.tls_addr());
    // The server refuses the first certificate, so only the second can serve as the fallback.
    let files = PemFiles::create(&STRICT.authority.issue_expired(&["client"]));
    let tls = files.load_tls().unwrap();
    files.write_identity(&STRICT.authority.issue(&["client"]));
    let client = strict_builder(&relay.hosts()).tls(tls).connect().unwrap();
    let mutex = ZkMutex::new(&client, unique_path("renewal"), ()).unwrap();
    let guard = mutex.lock().unwrap();

    let renewed = STRICT.authority.issue(&["client"]);
    for (path, contents) in [
        (&files.certificate_path, &*renewed.certificate),
        (&files.key_path, &renewed.key[..renewed.key.len() / 2]),
        (&files.ca_path, ""),
    ] {
        fs::write(path, contents).unwrap();
        force_reconnect(&relay, &client);
    }
    fs::remove_file(&files.key_path).unwrap();
    force_reconnect(&relay, &client);
    assert_eq!(guard.ensure_held(), Ok(()));

    // Two reconnects have found the CA bundle empty.
    let count_warnings = |path| count_log_lines(Level::Warn, &format!("{path:?}"));
    wait_until("all errors are logged", TEST_TIMEOUT, || count_warnings(&files.key_path) == 3);
    assert_eq!(count_warnings(&files.ca_path), 1);
}

#[test]
fn replaced_ca_file_takes_effect_at_the_next_connection() {
    let files = PemFiles::create(&STRICT.authority.issue(&["client"]));
    let builder = strict_builder(&STRICT.tls_hosts()).tls(files.load_tls().unwrap());
    fs::write(&files.ca_path, Authority::create().pem()).unwrap();
    assert_refused(builder.clone(), Error::Tls, "not signed by an authority");
    fs::write(&files.ca_path, STRICT.authority.pem()).unwrap();
    assert_locks(builder);
}

#[test]
fn named_pipe_is_read_only_once() {
    let identity = STRICT.authority.issue(&["client"]);
    let files = PemFiles::create(&identity);
    fs::remove_file(&files.key_path).unwrap();
    assert!(Command::new("mkfifo").arg(&files.key_path).status().unwrap().success());
    let key_path = files.key_path.clone();
    thread::spawn(move || fs::write(key_path, identity.key));
    assert_locks(strict_builder(&STRICT.tls_hosts()).tls(files.load_tls().unwrap()));
}

#[test]
fn initially_invalid_file_error_names_the_path_and_cause() {
    let files = PemFiles::create(&STRICT.authority.issue(&["client"]));
    for (contents, cause) in [
        (STRICT.authority.issue(&["other"]).key.into_bytes(), "does not belong"),
        (b"\x30\x77\x02\x01\x01".to_vec(), "is DER"),
        (vec![b' '; 5 << 20], "4 MiB"),
    ] {
        fs::write(&files.key_path, contents).unwrap();
        assert_matches!(files.load_tls(), Err(Error::InvalidInput(message))
            if message.contains("client.key") && message.contains(cause));
    }
    let key = STRICT.authority.issue(&["client"]).key;
    assert_matches!(Tls::from_ca_file(&key), Err(Error::InvalidInput(message))
        if !message.contains("PRIVATE KEY"));
}
