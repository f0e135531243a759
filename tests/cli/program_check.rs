//! The check of the program before the run joins the queue.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{HOLD, Launch, admin, create_isolated_command, run, zk_mutex};
use crate::support::process::TemporaryDirectory;
use crate::support::{Relay, Server, unique_path};

/// Writes an executable file, and returns its path.
fn write_script(directory: &TemporaryDirectory, name: &str, text: &str) -> String {
    let file = directory.path().join(name).into_os_string().into_string().unwrap();
    // A file that this process opened for writing could be inherited by another test's child, and
    // `exec` would then fail with ETXTBSY.
    create_isolated_command("sh")
        .args(["-c", r#"printf %s "$1" >"$2""#, "-", text, &file])
        .finish()
        .assert_success();
    fs::set_permissions(&file, Permissions::from_mode(0o755)).unwrap();
    file
}

#[test]
fn program_that_cannot_run_fails_without_connecting() {
    let (directory, relay) = (TemporaryDirectory::create(), Relay::to(Server::shared().addr()));
    let path = unique_path("unrunnable");
    for (program, status, cause) in [
        ("no-such-program".to_owned(), 127, "not found in PATH"),
        ("/no/such/program".to_owned(), 127, "No such file"),
        (String::new(), 127, "No such file"),
        ("/etc/passwd".to_owned(), 126, "Permission denied"),
        ("/etc".to_owned(), 126, "Permission denied"),
        (write_script(&directory, "absolute", "#!/no/python -u\n"), 127, "/no/python"),
        (write_script(&directory, "env", "#!/usr/bin/env no-python\n"), 127, "no-python"),
        (write_script(&directory, "crlf", "#!/bin/sh\r\ntrue\r\n"), 127, r"/bin/sh\r"),
    ] {
        let mut command = zk_mutex(&["run", "-n", "-E", "0", "--min-interval", "4m", &path]);
        command
            .arg(program)
            .env("ZK_HOSTS", relay.hosts())
            .finish()
            .assert_exit_code(status, cause);
    }
    assert_eq!(relay.connections(), 0);
}

#[test]
fn shell_line_is_refused_only_if_it_is_certain_to_fail() {
    let (path, relay) = (unique_path("shell-line"), Relay::to(Server::shared().addr()));
    for line in ["/no/report", " ./no-report -v >/dev/null 2>&1", "/no/report && echo ran"] {
        let args = ["--hosts", &relay.hosts(), "run", &path, "-c", line];
        zk_mutex(&args).finish().assert_exit_code(127, "cannot run");
    }
    assert_eq!(relay.connections(), 0);

    for line in [
        "/no/report 2>&- || echo ran",
        "/no/report 2>&-; echo ran",
        "/no/report 2>&- & echo ran",
        "/no/report 2>&-\necho ran",
        "DIRECTORY=/no/such echo ran",
        "/bin/ech[o] ran",
        "cd / && echo ran",
    ] {
        assert_eq!(zk_mutex(&["run", &path, "-c", line]).finish().assert_success(), "ran\n");
    }
}

#[test]
fn script_that_exec_accepts_passes_the_check() {
    let (directory, path) = (TemporaryDirectory::create(), unique_path("runnable"));
    let first_lines =
        ["#!/bin/sh", "#! /bin/sh -e", "#!/usr/bin/env sh ", "#!/usr/bin/env -S sh -e", "#!", ""];
    for (index, first_line) in first_lines.into_iter().enumerate() {
        let name = format!("script-{index}");
        write_script(&directory, &name, &format!("{first_line}\necho ran\n"));
        let mut command = zk_mutex(&["run", &path, &name]);
        command.env("PATH", format!("/no/such:/usr/bin:/bin:{}", directory.path().display()));
        assert_eq!(command.finish().assert_success(), "ran\n", "{first_line}");
    }
}

#[test]
fn program_removed_during_the_wait_records_no_start() {
    let (directory, path) = (TemporaryDirectory::create(), unique_path("removed"));
    let script = write_script(&directory, "script", "#!/bin/sh\n");
    let holder = run(&[], &path, HOLD).start_holder();
    let waiters = [
        zk_mutex(&["run", "--min-interval", "1h", &path, &script]).start(),
        zk_mutex(&["run", &path, &script]).start(),
    ];
    admin().wait_for_children(&path, 3);
    fs::remove_file(&script).unwrap();
    holder.finish().assert_success();
    for waiter in waiters {
        waiter.wait().assert_exit_code(127, &script);
    }
    run(&["-n", "--min-interval", "1h"], &path, "true").finish().assert_success();
}
