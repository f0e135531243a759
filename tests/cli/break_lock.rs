//! `zk-mutex break`.

use crate::harness::{HOLD, Launch, PROGRAM, Process, admin, run, zk_mutex};
use crate::support::{Op, Relay, RelayAction, Server, unique_path};
use crate::terminal::Shell;

/// Returns a holder, and a shell in which `break` prompts for its eviction.
fn start_break_prompt() -> (Process, Shell) {
    let shell = Shell::open("");
    let holder = run(&[], &shell.path, HOLD).start_holder();
    shell.enter(&format!("{PROGRAM} break {}", shell.path));
    for text in [&format!("pid {}", holder.pid()), "may still be working", "[y/N]"] {
        shell.screen.wait_for_text(text);
    }
    (holder, shell)
}

#[test]
fn yes_evicts_every_holder_and_no_waiter() {
    let path = unique_path("break");
    let holders = [(); 2].map(|()| run(&["--shared"], &path, HOLD).start_holder());
    let waiter = run(&[], &path, HOLD).start();
    let before = admin().wait_for_children(&path, 3);
    let outcome =
        zk_mutex(&["break", "--yes", &path]).finish().assert_exit_code(0, "may still be working");
    for holder in holders {
        assert!(outcome.stderr.contains(&format!("pid {}", holder.pid())), "{outcome:?}");
        holder.wait().assert_exit_code(76, "lost");
    }
    assert!(before.contains(&admin().children(&path)[0]));
    waiter.finish().assert_success();
}

#[test]
fn break_without_a_terminal_requires_yes() {
    let path = unique_path("no-terminal");
    let holder = run(&[], &path, HOLD).start_holder();
    zk_mutex(&["break", &path]).finish().assert_exit_code(64, "--yes");
    holder.finish().assert_success();
}

#[test]
fn free_lock_is_not_an_error() {
    zk_mutex(&["break", "-y", &unique_path("free")]).finish().assert_exit_code(0, "nobody holds");
}

#[test]
fn holder_that_releases_before_each_read_is_no_permission_error() {
    let (path, relay) = (unique_path("contended"), Relay::to(Server::shared().addr()));
    let prefix = format!("{path}/lock-");
    admin().create_sequential(&prefix, "");
    relay.on_request(move |request| {
        let is_node_read = request.op == Op::GetData && request.path.starts_with(&prefix);
        if is_node_read && admin().delete(request.path) {
            admin().create_sequential(&prefix, "");
        }
        RelayAction::Pass
    });
    let args = ["--hosts", &relay.hosts(), "break", "-y", &path];
    zk_mutex(&args).finish().assert_exit_code(0, "nothing was deleted");
    assert_eq!(admin().children(&path).len(), 1);
}

#[test]
fn confirmation_evicts_the_holder() {
    let (holder, shell) = start_break_prompt();
    shell.enter(" Yes ");
    shell.wait_for_prompt(0);
    holder.wait().assert_exit_code(76, "lost");
}

#[test]
fn answer_other_than_yes_keeps_the_holder() {
    for keys in ["\n", "no\n", "\x04"] {
        let (holder, shell) = start_break_prompt();
        shell.press(keys);
        shell.wait_for_prompt(1);
        holder.finish().assert_success();
    }
}

#[test]
fn confirmation_does_not_apply_to_the_next_holder() {
    let (holder, shell) = start_break_prompt();
    holder.finish().assert_success();
    // In a recreated directory, the next holder has the same sequence number.
    admin().delete_all(&shell.path);
    let next = run(&[], &shell.path, HOLD).start_holder();
    shell.enter("y");
    shell.screen.wait_for_text("nothing was deleted");
    next.finish().assert_success();
}
