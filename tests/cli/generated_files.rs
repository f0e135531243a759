//! `zk-mutex completions` and `zk-mutex man`, which need no server.

use std::fs;

use crate::harness::{Launch, PROGRAM, create_isolated_command, zk_mutex};

#[test]
fn bash_completes_an_option() {
    let script = format!(
        "source <({PROGRAM} completions bash); COMP_WORDS=(zk-mutex run --min); COMP_CWORD=2; \
         function=$(complete -p zk-mutex | sed 's/.*-F //; s/ .*//'); \
         $function zk-mutex --min run; echo ${{COMPREPLY[@]}}"
    );
    let mut bash = create_isolated_command("bash");
    let output = bash.args(["-c", &script]).env_remove("ZK_HOSTS").finish().assert_success();
    assert_eq!(output, "--min-interval\n");
}

#[test]
fn other_shells_get_a_script_and_an_unknown_shell_is_refused() {
    for shell in ["zsh", "fish"] {
        assert!(
            zk_mutex(&["completions", shell]).finish().assert_success().contains("min-interval")
        );
    }
    zk_mutex(&["completions", "csh"]).finish().assert_exit_code(64, "bash");
}

#[test]
fn manual_has_a_page_for_each_subcommand_and_no_value_from_the_environment() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("man1");
    zk_mutex(&["man"]).arg(&directory).env("ZK_HOSTS", "privatehost").finish().assert_success();
    for (page, expected) in [
        ("zk-mutex.1", "ZK_HOSTS"),
        ("zk-mutex-run.1", "permits"),
        ("zk-mutex-status.1", "json"),
        ("zk-mutex-break.1", "yes"),
        ("zk-mutex-prune.1", "idle"),
    ] {
        let text = fs::read_to_string(directory.join(page)).unwrap();
        assert!(text.contains(".TH ") && text.contains(expected), "{text}");
        assert!(!text.contains("privatehost"), "{text}");
    }
    zk_mutex(&["man"])
        .arg(directory.join("zk-mutex.1"))
        .finish()
        .assert_exit_code(70, "cannot write");
}
