//! The crate as a new user gets it, outside this checkout. `scripts/check-package` runs this.

mod support;

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use support::process::{TemporaryDirectory, create_supervised_command};
use support::{Server, unique_path};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const PACKAGE: &str = concat!(env!("CARGO_PKG_NAME"), "-", env!("CARGO_PKG_VERSION"));

/// Each feature set that the docs or an error message tell users to install the command with.
const COMMAND_FEATURES: [&str; 4] = ["cli", "cli,sasl", "cli,tls", "cli,tls,sasl"];

/// The documented options of the dependency, other than the defaults.
const LIBRARY_OPTIONS: [&str; 2] = [
    "default-features = false, features = ['zookeeper']",
    "features = ['tls', 'sasl', 'serde', 'testing']",
];

#[test]
#[ignore = "builds every dependency from scratch; run scripts/check-package"]
fn crate_builds_and_installs_from_package_git_and_path() {
    let (directory, server) = (TemporaryDirectory::create(), Server::start());
    let user = User { home: directory.path(), hosts: server.hosts() };
    let home = user.home.display();

    let manifest = format!("{CHECKOUT}/Cargo.toml");
    user.run("cargo", &["package", "--allow-dirty", "--no-verify", "--manifest-path", &manifest]);
    user.run("tar", &["-xzf", &format!("target/package/{PACKAGE}.crate")]);
    user.run_readme_example("from-package", &format!("path = '{home}/{PACKAGE}'"));

    // A repository of the files as they are now, committed or not.
    let url = format!("file://{home}/repository");
    user.run("git", &["init", "--quiet", "--bare", "repository"]);
    let git = ["--git-dir=repository", "--work-tree", CHECKOUT, "-c", "commit.gpgsign=false"];
    let author = ["-c", "user.name=check-package", "-c", "user.email=check-package@localhost"];
    user.run("git", &[&git[..], &["add", "--all"]].concat());
    user.run("git", &[&git[..], &author, &["commit", "--message=Snapshot"]].concat());
    user.run_readme_example("from-git", &format!("git = '{url}'"));
    for (index, options) in LIBRARY_OPTIONS.iter().enumerate() {
        user.run_readme_example(&format!("features-{index}"), &format!("git = '{url}', {options}"));
    }

    // All builds share one target directory, so most dependencies compile only once.
    user.run("git", &["clone", "--quiet", &url, "checkout"]);
    for features in COMMAND_FEATURES {
        user.check_install(&["--git", &url, "zk-mutex"], features);
    }
    user.check_install(&["--path", "checkout"], "cli,tls,sasl");
}

struct User<'a> {
    home: &'a Path,
    hosts: String,
}

impl User<'_> {
    /// Runs the README's first Rust block as the whole of a new project.
    fn run_readme_example(&self, project: &str, source: &str) {
        let readme = fs::read_to_string(self.home.join(PACKAGE).join("README.md")).unwrap();
        let block = readme.split("\n```rust").nth(1).and_then(|rest| rest.split_once('\n'));
        let (program, _) = block.and_then(|(_, rest)| rest.split_once("\n```")).expect("a block");

        self.run("cargo", &["new", "--vcs=none", project]);
        let manifest = self.home.join(project).join("Cargo.toml");
        let start = fs::read_to_string(&manifest).unwrap();
        fs::write(&manifest, format!("{start}zk-mutex = {{ {source} }}\n")).unwrap();
        fs::write(self.home.join(project).join("src/main.rs"), program).unwrap();
        self.run("cargo", &["build", "--manifest-path", &format!("{project}/Cargo.toml")]);
        print!("{}", self.run("timeout", &["60", &format!("target/debug/{project}")]));
    }

    /// Installs the command from `source` with `features`, and runs it.
    fn check_install(&self, source: &[&str], features: &str) {
        let options = ["--features", features, "--debug", "--force", "--root", "installed"];
        self.run("cargo", &[&["install"], source, &options].concat());

        let command = &format!("{}/installed/bin/zk-mutex", self.home.display());
        let path = &unique_path("installed");
        let status = self.run(command, &["run", path, "--", command, "status", path]);
        print!("{status}");
        assert!(status.starts_with(&format!("{path}: 1 holding, 0 waiting\n")));

        // A build with the feature rejects the value. A build without it must not connect either.
        for (feature, variable, value, value_error) in [
            ("tls", "ZK_TLS_CA", "/dev/null", "the CA bundle is empty"),
            ("sasl", "ZK_SASL", "a=b:c", "the SASL user name"),
        ] {
            let missing_feature_error = format!("--features cli,{feature}");
            let expected =
                if features.contains(feature) { value_error } else { &missing_feature_error };
            let refusal = collect_output(
                self.create_command(command).args(["status", "/"]).env(variable, value),
            );
            assert_eq!(refusal.status.code(), Some(64), "{refusal:?}");
            assert!(String::from_utf8_lossy(&refusal.stderr).contains(expected), "{refusal:?}");
        }
    }

    /// Returns the standard output of a program that must succeed.
    fn run(&self, program: &str, args: &[&str]) -> String {
        println!("$ {program} {}", args.join(" "));
        let Output { status, stdout, stderr } =
            collect_output(self.create_command(program).args(args));
        assert!(status.success(), "{status}\n{}", String::from_utf8_lossy(&stderr));
        String::from_utf8_lossy_owned(stdout)
    }

    fn create_command(&self, program: &str) -> Command {
        let mut command = create_supervised_command(program);
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"ZK_") {
                command.env_remove(name);
            }
        }
        command.current_dir(self.home).env("ZK_HOSTS", &self.hosts);
        command.env("CARGO_TARGET_DIR", self.home.join("target"));
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        command
    }
}

/// As `Command::output`, which would close the child's standard input and so kill it.
fn collect_output(command: &mut Command) -> Output {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _supervisor_pipe = child.stdin.take();
    child.wait_with_output().unwrap()
}
