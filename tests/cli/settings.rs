//! Arguments, variables and credentials.

use std::fs;

use crate::harness::{HOLD, Launch, admin, run, zk_mutex};
use crate::support::process::TemporaryDirectory;
use crate::support::{Admin, Server, unique_path};

#[test]
fn there_is_no_default_host() {
    run(&[], "/a", "true").env_remove("ZK_HOSTS").finish().assert_exit_code(64, "ZK_HOSTS");
    zk_mutex(&["status", "/a"]).env("ZK_HOSTS", "").finish().assert_exit_code(64, "ZK_HOSTS");
}

#[test]
fn usage_error_exits_with_64_and_names_the_cause() {
    for (options, path, cause) in [
        (&["--timeout", "soon"][..], "/a", "soon"),
        (&["--timeout=-1"], "/a", "negative"),
        (&["--backend", "curator"], "/a", "zookeeper-client"),
        (&["--permits", "0"], "/a", "--permits"),
        (&["--permits", "2", "--shared"], "/a", "--shared"),
        (&["--auth-file", "/no/such/file"], "/a", "/no/such/file"),
        (&["--auth-file", "/dev/zero"], "/a", "larger than"),
        (&["--tls-cert", "c", "--tls-key", "k"], "/a", "--tls-ca"),
        (&["--tls-ca", "ca", "--tls-cert", "c"], "/a", "--tls-key"),
        (&["--session-timeout", "48h"], "/a", "(see --session-timeout)"),
        (&["--connect-timeout", "0"], "/a", "(see --connect-timeout)"),
        (&["--label", &"x".repeat(1025)], "/a", "(see --label)"),
        (&[], "relative", "relative"),
    ] {
        assert_eq!(run(options, path, "echo ran").finish().assert_exit_code(64, cause).stdout, "");
    }
    zk_mutex(&["run", "/a"]).finish().assert_exit_code(64, "COMMAND");
}

#[test]
fn login_file_is_read_in_utf8_and_utf16() {
    let (path, directory) = (unique_path("login"), TemporaryDirectory::create());
    let login = "app:pä ss:word";
    let _holder = run(&[], &path, HOLD).env("ZK_AUTH", login).start_holder();
    let attempt = || run(&["--no-wait"], &path, "true");
    attempt().finish().assert_exit_code(77, &path);
    attempt().env("ZK_AUTH", "app:wrong").finish().assert_exit_code(77, &path);

    let utf16 = format!("\u{feff}{login}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf8 = [login.to_owned(), format!("{login}\n"), format!("\u{feff}{login} \r\n\r\n")];
    let file = directory.path().join("login");
    for bytes in utf8.map(String::into_bytes).into_iter().chain([utf16]) {
        fs::write(&file, bytes).unwrap();
        // Only the correct login gets status 75. Any other gets 77.
        attempt().env("ZK_AUTH_FILE", &file).finish().assert_exit_code(75, "busy");
    }
}

#[test]
fn malformed_login_is_refused_without_being_quoted() {
    for login in ["", "s3cret", ":s3cret", "a:s3cret\nb:s3cret"] {
        let outcome = run(&[], "/a", "true").env("ZK_AUTH", login).finish();
        assert!(!outcome.assert_exit_code(64, "USER:PASSWORD").stderr.contains("s3cret"));
    }
}

#[test]
fn login_with_configuration_syntax_is_rejected_and_creates_no_node() {
    let (path, directory) = (unique_path("login"), TemporaryDirectory::create());
    let file = directory.path().join("login");
    for login in [
        "digest:billing:s3cret",
        "\"billing:s3cret\"",
        "ZK_AUTH=billing:s3cret",
        "billing: s3cret",
        "billing:s3cret # production",
    ] {
        fs::write(&file, login).unwrap();
        for (variable, value) in [("ZK_AUTH", login), ("ZK_AUTH_FILE", file.to_str().unwrap())] {
            let outcome = run(&[], &path, "true").env(variable, value).finish();
            let outcome =
                outcome.assert_exit_code(64, r#"["USER","PASSWORD"] (see --auth-file or ZK_AUTH)"#);
            assert!(!outcome.stderr.contains("s3cret"), "{outcome:?}");
        }
    }
    assert!(!admin().exists(&path));
}

#[test]
fn login_in_json_form_is_used_verbatim() {
    let path = unique_path("login");
    let _holder = run(&[], &path, HOLD).env("ZK_AUTH", r#"["CN=app", " s3cret\n"]"#).start_holder();
    let owner = Admin::connect_as(Server::shared().hosts(), "CN=app", " s3cret\n");
    assert_eq!(owner.children(&path).len(), 1);
}

#[test]
fn login_given_as_a_file_name_is_not_quoted() {
    let outcome = run(&["--auth-file", "app:s3cret"], "/a", "true").finish();
    assert!(!outcome.assert_exit_code(64, "--auth-file").stderr.contains("s3cret"));
}

#[test]
fn chroot_with_a_comment_is_rejected() {
    let hosts = format!("{}/billing  # production", Server::shared().hosts());
    let outcome = run(&[], "/a", "echo ran").env("ZK_HOSTS", hosts).finish();
    assert_eq!(outcome.assert_exit_code(64, "zk1[/a;b] (see --hosts or ZK_HOSTS)").stdout, "");
}

#[test]
fn key_given_as_a_file_name_is_not_quoted() {
    let mut command = run(&["--tls-ca", "/dev/null", "--tls-cert", "/dev/null"], "/a", "true");
    let outcome = command.env("ZK_TLS_KEY", "-----BEGIN PRIVATE KEY-----\ns3cret").finish();
    assert!(!outcome.assert_exit_code(64, "TLS").stderr.contains("s3cret"));
}

#[test]
fn credentials_reach_neither_the_job_nor_the_log() {
    let mut command = run(&["--verbose"], &unique_path("secret"), "env");
    let outcome = command.env("ZK_AUTH", "app:s3cret").env("RUST_LOG", "trace").finish();
    assert!(outcome.status.success() && outcome.stdout.contains("ZK_HOSTS="), "{outcome:?}");
    assert!(!format!("{outcome:?}").contains("s3cret"), "{outcome:?}");
}

#[cfg(all(feature = "zookeeper", feature = "sasl"))]
#[test]
fn backend_option_selects_the_backend() {
    let by_option = &mut run(&["--backend", "zookeeper"], "/a", "true");
    let by_variable = &mut run(&[], "/a", "true");
    for command in [by_option, by_variable.env("ZK_BACKEND", " ZooKeeper\r")] {
        // Only this backend refuses SASL.
        command.env("ZK_SASL", "app:secret").finish().assert_exit_code(64, "(see --backend");
    }
}

#[cfg(all(feature = "tls", feature = "sasl"))]
#[test]
fn tls_and_sasl_settings_reach_a_secured_server() {
    use crate::support::secure::{Authority, PASSWORD, SecureServer, Security, USER};

    let server =
        SecureServer::with(Security { client_certificate: true, sasl: true, ..Default::default() });
    let write_windows_file =
        |name, text: &str| server.write(name, &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let identity = server.authority.issue(&["127.0.0.1"]);
    let attempt = |script| {
        let options = ["--hosts", &server.tls_hosts(), "--session-timeout", "60s", "-w", "20"];
        let mut command = run(&options, "/secured", script);
        command
            .env_remove("ZK_BACKEND")
            .env("ZK_TLS_CA", write_windows_file("ca", &server.authority.pem()))
            .env("ZK_TLS_CERT", write_windows_file("cert", &identity.certificate))
            .env("ZK_TLS_KEY", write_windows_file("key", &identity.key))
            .env("ZK_SASL_FILE", write_windows_file("login", &format!("{USER}:{PASSWORD}\n")));
        command
    };

    // The watchdog has the same settings, or the next run would not get the lock in time.
    drop(attempt(HOLD).start_holder());

    let inherited = attempt("env").finish().assert_success();
    let names = inherited.lines().filter_map(|line| Some(line.split_once('=')?.0));
    let mut names: Vec<_> = names.filter(|name| name.starts_with("ZK_")).collect();
    names.sort_unstable();
    assert_eq!(names, ["ZK_HOSTS", "ZK_MUTEX_RUNS", "ZK_MUTEX_TOKEN", "ZK_TLS_CA"]);

    let untrusted_ca = server.write("untrusted", &Authority::create().pem());
    attempt("env").env("ZK_TLS_CA", untrusted_ca).finish().assert_exit_code(77, "TLS");
    let wrong = format!("{USER}:wrong");
    attempt("env")
        .env_remove("ZK_SASL_FILE")
        .env("ZK_SASL", wrong)
        .finish()
        .assert_exit_code(77, "denied");

    // Each error names the option to change.
    attempt("env").env_remove("ZK_SASL_FILE").finish().assert_exit_code(77, "(see --sasl-file");
    attempt("env").env("ZK_TLS_CA", "/dev/null").finish().assert_exit_code(64, "(see --tls-ca");
    attempt("env").env("ZK_TLS_KEY", "/dev/null").finish().assert_exit_code(64, "(see --tls-key");
    let mut command = attempt("env");
    command.env_remove("ZK_TLS_CERT").env_remove("ZK_TLS_KEY");
    command.finish().assert_exit_code(77, "(see --tls-cert");
    command.env_remove("ZK_TLS_CA").finish().assert_exit_code(77, "(see --tls-ca");
}

#[cfg(feature = "tls")]
mod tls_files {
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::sync::LazyLock;

    use super::*;
    use crate::support::Relay;
    use crate::support::secure::{Authority, SecureServer, Security};

    static SERVER: LazyLock<SecureServer> = LazyLock::new(|| {
        SecureServer::with(Security { client_certificate: true, ..Security::default() })
    });

    /// Writes one file with a client key, its certificate and the server's authority.
    fn write_pem_file(directory: &TemporaryDirectory, issuer: &Authority) -> PathBuf {
        let identity = issuer.issue(&["client"]);
        let pem = identity.key + &identity.certificate + &SERVER.authority.pem();
        // `openssl pkcs12` prints a friendly name in Latin-1.
        let attributes = b"Bag Attributes\n    friendlyName: B\xfcro\n";
        let file = directory.path().join("all.pem");
        fs::write(&file, [attributes, pem.as_bytes()].concat()).unwrap();
        file
    }

    fn run_with_tls(hosts: &str, pem_file: &Path, path: &str, script: &str) -> Command {
        let mut command = run(&["--verbose", "--session-timeout", "60s", "-w", "20"], path, script);
        command.env_remove("ZK_BACKEND").env("ZK_HOSTS", hosts);
        command.envs(["ZK_TLS_CA", "ZK_TLS_CERT", "ZK_TLS_KEY"].map(|name| (name, pem_file)));
        command
    }

    #[test]
    fn reconnect_reads_the_files_again() {
        let (directory, relay) = (TemporaryDirectory::create(), Relay::opaque(SERVER.tls_addr()));
        let file = write_pem_file(&directory, &SERVER.authority);
        let holder =
            run_with_tls(&relay.hosts(), &file, &unique_path("reload"), HOLD).start_holder();

        // Only a client that has read this certificate is refused.
        write_pem_file(&directory, &Authority::create());
        relay.cut();
        holder.stderr.wait_for_text("refused the client certificate");
        write_pem_file(&directory, &SERVER.authority);
        assert!(holder.finish().status.success());
    }

    #[test]
    fn watchdog_releases_the_lock_while_the_files_are_invalid() {
        let (directory, path) = (TemporaryDirectory::create(), unique_path("invalid"));
        let file = write_pem_file(&directory, &SERVER.authority);
        let holder = run_with_tls(&SERVER.tls_hosts(), &file, &path, HOLD).start_holder();
        fs::write(&file, "").unwrap();
        drop(holder);

        // The timeout of this run is shorter than the session of the killed one.
        write_pem_file(&directory, &SERVER.authority);
        let outcome = run_with_tls(&SERVER.tls_hosts(), &file, &path, "true").finish();
        assert!(outcome.status.success(), "{outcome:?}");
    }

    #[test]
    fn key_is_read_from_a_pipe() {
        let directory = TemporaryDirectory::create();
        let file = write_pem_file(&directory, &SERVER.authority);
        let mut command = run_with_tls(&SERVER.tls_hosts(), &file, &unique_path("pipe"), "true");
        let mut process = command.env("ZK_TLS_KEY", "/dev/stdin").start();
        process.send(&String::from_utf8_lossy(&fs::read(&file).unwrap()));
        assert!(process.finish().status.success());
    }
}
