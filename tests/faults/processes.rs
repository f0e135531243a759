//! A contender in another process, which is killed, is stopped or exits.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Child;
use std::time::Duration;

use zk_mutex::{BatchedMutex, TryLockError, ZkRwLock, ZkSemaphore, try_lock_all_for};

use crate::fixture::{
    Fixture, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT, acquire, connect, create_mutex,
};
use crate::support::process::{self, TemporaryDirectory};
use crate::support::{Server, TEST_TIMEOUT, Task, wait_until};

/// Runs in the child process: holds the lock until `trigger_file` exists, and then prints the
/// result of `ensure_held`.
fn hold_until_triggered(task: &str) {
    let [hosts, path, trigger_file] = task.lines().collect::<Vec<_>>()[..] else {
        panic!("{task}")
    };
    let mutex = create_mutex(&connect(hosts, SHORT_TIMEOUT), path);
    let guard = acquire(&mutex);
    println!("\nreport: {}", guard.fencing_token().unwrap());
    wait_until("the trigger file exists", TEST_TIMEOUT, || Path::new(trigger_file).exists());
    println!("report: {:?}", guard.ensure_held());
}

struct Holder {
    child: Child,
    token: i64,
    last_report: Task<Option<String>>,
}

fn spawn_holder(test: &str, fixture: &Fixture, trigger_file: &Path) -> Holder {
    let task =
        format!("{}\n{}\n{}", Server::shared().hosts(), fixture.path, trigger_file.display());
    let mut child = process::rerun(test, &task).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    let mut reports = lines.filter_map(|line| line.strip_prefix("report: ").map(String::from));
    let token = reports.next().expect("the child acquired no lock").parse().unwrap();
    Holder { child, token, last_report: Task::spawn(move || reports.last()) }
}

#[test]
fn killed_holder_frees_the_lock() {
    if let Some(task) = process::rerun_task() {
        return hold_until_triggered(&task);
    }
    let (fixture, directory) = (Fixture::new(LONG_TIMEOUT), TemporaryDirectory::create());
    let test = "processes::killed_holder_frees_the_lock";
    let mut holder = spawn_holder(test, &fixture, &directory.path().join("trigger"));
    let other_waiter = fixture.spawn_waiter(&fixture.other_client);
    assert!(!other_waiter.is_done(), "the other client acquired the lock");
    holder.child.kill().unwrap();
    holder.child.wait().unwrap();
    assert!(other_waiter.join().token > holder.token);
    fixture.wait_until_empty();
}

#[test]
fn stopped_holder_is_lost_as_soon_as_it_resumes() {
    if let Some(task) = process::rerun_task() {
        return hold_until_triggered(&task);
    }
    let (fixture, directory) = (Fixture::new(LONG_TIMEOUT), TemporaryDirectory::create());
    let trigger_file = directory.path().join("trigger");
    let test = "processes::stopped_holder_is_lost_as_soon_as_it_resumes";
    let mut holder = spawn_holder(test, &fixture, &trigger_file);
    process::signal(&holder.child, "STOP");
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    fs::write(trigger_file, "").unwrap();
    process::signal(&holder.child, "CONT");
    assert_eq!(holder.last_report.join().as_deref(), Some("Err(Lost)"));
    holder.child.wait().unwrap();
    // The child's release has not affected its successor.
    assert_eq!((guard.ensure_held(), fixture.list_nodes().len()), (Ok(()), 1));
    assert!(guard.fencing_token().unwrap() > holder.token);
}

/// Runs in the child process: times out on a lock of the given kind, and exits without closing its
/// session.
fn time_out_and_exit(task: &str) -> ! {
    let [hosts, path, kind] = task.lines().collect::<Vec<_>>()[..] else { panic!("{task}") };
    let client = connect(hosts, LONG_TIMEOUT);
    let (busy, free) =
        (create_mutex(&client, &format!("{path}/z")), create_mutex(&client, &format!("{path}/a")));
    let (path, timeout) = (busy.path(), 2 * SECOND);
    let error = match kind {
        "mutex" => busy.try_lock_for(timeout).err(),
        "reader" => ZkRwLock::new(&client, path, ()).unwrap().try_read_for(timeout).err(),
        "permit" => ZkSemaphore::new(&client, path, 2).unwrap().try_acquire_for(timeout).err(),
        "batched" => {
            BatchedMutex::new(&client, path, (), SECOND).unwrap().try_lock_for(timeout).err()
        }
        "all" => try_lock_all_for([&free, &busy], timeout).err(),
        _ => panic!("{kind}"),
    };
    assert_eq!(error, Some(TryLockError::WouldBlock));
    std::process::exit(0)
}

#[test]
fn process_that_times_out_and_exits_leaves_no_node() {
    if let Some(task) = process::rerun_task() {
        time_out_and_exit(&task);
    }
    let test = "processes::process_that_times_out_and_exits_leaves_no_node";
    for kind in ["mutex", "reader", "permit", "batched", "all"] {
        let fixture = Fixture::new(LONG_TIMEOUT);
        let holder = create_mutex(&fixture.other_client, &format!("{}/z", fixture.path));
        let _guard = acquire(&holder);
        // With this latency, a delete that the child does not wait for is still in flight when it
        // exits.
        fixture.relay.set_round_trip(Duration::from_millis(60));
        let task = format!("{}\n{}\n{kind}", fixture.relay.hosts(), fixture.path);
        let mut child = process::rerun(test, &task).spawn().unwrap();
        let _child_stdin = child.stdin.take();
        assert!(child.wait().unwrap().success(), "{kind}");
        assert_eq!(fixture.admin.children(holder.path()).len(), 1, "{kind}");
        assert_eq!(fixture.admin.children(&format!("{}/a", fixture.path)), [""; 0], "{kind}");
    }
}
