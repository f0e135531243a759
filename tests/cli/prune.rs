//! `zk-mutex prune`.

#[path = "../conformance/idle_tree.rs"]
mod idle_tree;

use zk_mutex::Backend;

use self::idle_tree::History;
use crate::harness::{Launch, PROGRAM, zk_mutex};
use crate::support::{Admin, Options, backend};
use crate::terminal::Shell;

#[test]
fn prune_removes_idle_nodes_and_shows_progress_only_on_a_terminal() {
    let mut history = History::new(8 * 24);
    for path in ["/locks", "/locks/a", "/locks/b", "/other", "/other/a"] {
        history.create_directory(path);
    }
    history.create_deleted_value("/locks/b");
    history.age_hours = 6 * 24;
    history.create_directory("/locks/recent");
    let server = history.start_server(Options::default());
    let (hosts, admin) = (server.hosts(), Admin::connect(server.hosts()));
    let value_count = usize::from(backend() == Backend::default());
    let counts = format!("2 directories and {value_count} deleted values\n");

    let mut command = zk_mutex(&["prune", "/locks/", "--idle", "7d", "--hosts", &hosts]);
    let output = command.arg("--dry-run").finish().assert_success();
    assert_eq!(output, format!("/locks: scanned 4 nodes, would remove {counts}"));
    assert_eq!(admin.children("/locks").len(), 4);
    let mut command = zk_mutex(&["prune", "/locks", "--idle", "7d", "--hosts", &hosts]);
    assert_eq!(
        command.finish().assert_success(),
        format!("/locks: scanned 4 nodes, removed {counts}")
    );
    assert!(admin.exists("/locks/recent") && !admin.exists("/locks/a"));

    let shell = Shell::open("");
    shell.enter(&format!("{PROGRAM} prune /other --idle 7d --hosts {hosts}"));
    shell.screen.wait_for_text("\x1b[Kscanned 0, removed 0");
    shell.screen.wait_for_text("\x1b[K/other: scanned 1 nodes, removed 1 directories");
}

#[test]
fn idle_time_is_required_and_at_least_an_hour() {
    zk_mutex(&["prune", "/locks"]).finish().assert_exit_code(64, "--idle");
    for idle in ["59m", "7"] {
        zk_mutex(&["prune", "/locks", "--idle", idle]).finish().assert_exit_code(64, "one hour");
    }
}
