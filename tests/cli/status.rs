//! `zk-mutex status`.

use std::assert_matches;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde_json::Value;
use zk_mutex::Error;
use zookeeper_client::{Acl, Acls, AuthId, CreateMode, Permission};

use crate::harness::{HOLD, Launch, admin, read_status, read_status_json, run, zk_mutex};
use crate::support::{Op, Relay, RelayAction, Server, builder, unique_path};

#[test]
fn status_shows_the_holder_then_the_waiters() {
    let path = unique_path("queue");
    let holder = run(&[], &path, HOLD).start_holder();
    let waiter = run(&["--shared"], &path, "true").start();
    admin().wait_for_children(&path, 2);

    let text = zk_mutex(&["status", &path]).finish().assert_success();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines[0], format!("{path}: 1 holding, 1 waiting"));
    let queue = &read_status_json(&[&path])[0]["contenders"];
    for (i, (process, mode)) in [(holder, "exclusive"), (waiter, "shared")].iter().enumerate() {
        assert!(lines[i + 1].contains(&process.pid().to_string()), "{text}");
        assert_eq!(queue[i]["owner"]["pid"], process.pid().as_raw());
        assert_eq!(queue[i]["mode"], *mode);
        assert_eq!(queue[i]["holds"], i == 0);
        assert!(queue[i]["queued_at"].is_string() && queue[i]["session"].is_string());
    }
}

#[test]
fn status_finds_every_lock_below_a_directory() {
    let root_path = unique_path("tree");
    for lock in ["b-2", "b/deep", "a", "a "] {
        admin().create_sequential(&format!("{root_path}/{lock}/lock-"), "");
    }
    admin().create(&format!("{root_path}/idle"), "");
    let paths = |locks: Value| -> Vec<Value> {
        locks.as_array().unwrap().iter().map(|lock| lock["path"].clone()).collect()
    };
    let in_order = ["/a", "/a ", "/b/deep", "/b-2"];
    assert_eq!(
        paths(read_status_json(&[&format!("{root_path}/")])),
        in_order.map(|lock| format!("{root_path}{lock}"))
    );

    let chroot = format!("{}{root_path}", Server::shared().hosts());
    let from_root =
        zk_mutex(&["--hosts", &chroot, "status", "--json", "/"]).finish().assert_success();
    assert_eq!(paths(serde_json::from_str(&from_root).unwrap()), in_order);
}

#[test]
fn status_reads_each_node_once_and_pipelines_the_reads() {
    const LOCKS: usize = 150;
    const ROUND_TRIP: Duration = Duration::from_millis(200);
    let root_path = unique_path("many");
    for lock in 0..LOCKS {
        admin().create_sequential(&format!("{root_path}/{lock}/lock-"), lock.to_string());
    }
    let relay = Relay::to(Server::shared().addr());
    relay.set_round_trip(ROUND_TRIP);
    let (sender, receiver) = mpsc::channel();
    let subtree = root_path.clone();
    relay.on_request(move |request| {
        if request.path.starts_with(&subtree) {
            let _ = sender.send((request.op, Instant::now()));
        }
        RelayAction::Pass
    });

    let text = zk_mutex(&["--hosts", &relay.hosts(), "status", "--json", &root_path])
        .finish()
        .assert_success();
    let locks: Vec<Value> = serde_json::from_str(&text).unwrap();
    assert_eq!(locks.len(), LOCKS);
    for lock in locks {
        let data = lock["contenders"][0]["data"].as_str().unwrap();
        assert_eq!(lock["path"], format!("{root_path}/{data}"));
    }

    let requests: Vec<_> = receiver.try_iter().collect();
    let count = |expected| requests.iter().filter(|(op, _)| *op == expected).count();
    // Reads that share a `multi` count as one. The `zookeeper` backend sends each alone.
    let (lists, reads) = (count(Op::List), count(Op::GetData));
    assert!(lists <= 1 + LOCKS && reads <= LOCKS, "{lists} listings and {reads} reads");
    // A request that waited for the reply to the one before comes a whole round trip after it.
    let waits = requests.windows(2).filter(|pair| pair[1].1 - pair[0].1 >= ROUND_TRIP).count();
    // Four round trips are required. A stall of the machine counts as another.
    assert!(waits <= 10, "{waits} round trips after the first");
}

#[test]
fn survey_exceeds_the_connect_timeout_only_while_replies_arrive() {
    let root_path = unique_path("slow");
    admin().create_sequential(&format!("{root_path}/1/2/3/4/5/6/7/8/9/lock-"), "");
    let relay = Relay::to(Server::shared().addr());
    let client = builder(relay.hosts()).connect_timeout(Duration::from_secs(3)).connect().unwrap();
    relay.set_round_trip(Duration::from_millis(300));
    assert_eq!(client.survey(&root_path).unwrap().queues.len(), 1);

    relay.silence();
    assert_matches!(client.survey(&root_path), Err(Error::Unavailable(_)));
}

#[test]
fn unreadable_subdirectory_is_skipped_and_unreadable_root_is_an_error() {
    let root_path = unique_path("forbidden");
    let secret = format!("{root_path}/secret");
    let unreadable = [Acl::new(Permission::CREATE, AuthId::anyone())];
    admin().create_with(&secret, "", CreateMode::Persistent, Acls::new(&unreadable));
    admin().create_sequential(&format!("{root_path}/visible/lock-"), "");

    let outcome = zk_mutex(&["status", &root_path]).finish();
    assert!(outcome.stderr.contains(&format!("skipped {secret}: ")), "{}", outcome.stderr);
    assert!(outcome.status.success(), "{outcome:?}");
    assert!(outcome.stdout.starts_with(&format!("{root_path}/visible: 1 holding")), "{outcome:?}");

    zk_mutex(&["status", &secret]).finish().assert_exit_code(77, &secret);
}

#[test]
fn free_lock_is_not_an_error() {
    let path = unique_path("free");
    assert!(zk_mutex(&["status", &path]).finish().assert_success().contains("no lock is held"));
    assert_eq!(read_status_json(&[&path]), Value::Array(Vec::new()));
    assert!(!admin().exists(&path));
}

#[test]
fn control_characters_in_node_data_are_escaped() {
    let (path, data) = (unique_path("escape"), "é\x1b[2J\x07\r\nforged\x7f\u{9b}\u{202e}\\");
    admin().create_sequential(&format!("{path}/lock-"), data);
    for args in [&["status", &path][..], &["status", "--json", &path]] {
        let text = zk_mutex(args).finish().assert_success();
        assert!(text.contains("forged") && !text.contains("\nforged"), "{text:?}");
        assert!(text.chars().all(|c| matches!(c, ' '..='~' | '\n' | 'é')), "{text:?}");
    }
    assert_eq!(read_status_json(&[&path])[0]["contenders"][0]["data"], data);
}

#[test]
fn job_is_shown_by_its_program_and_without_its_arguments() {
    for (command, program) in [
        (&["/bin/sh", "-c", "cat # secret"][..], "sh"),
        (&["-c", "/usr/bin/env PASSWORD=secret cat"], "env"),
        (&["-c", "PASSWORD=secret cat"], "sh"),
    ] {
        let path = unique_path("program");
        let holder = zk_mutex(&["run", &path]).args(command).start();
        admin().wait_for_children(&path, 1);
        let (text, json) = (read_status(&[&path]), read_status_json(&[&path]));
        assert!(text.ends_with(&format!(", for {program}\n")) && !text.contains(".rs"), "{text}");
        assert_eq!(json[0]["contenders"][0]["owner"]["program"], program);
        assert!(!json.to_string().contains("secret"), "{json}");
        holder.finish().assert_success();
    }
}
