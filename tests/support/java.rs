//! Finds Java, ZooKeeper and Curator.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::TemporaryDirectory;

const DEBIAN_JARS: &str = "/usr/share/java";

/// JVM flags that reduce start-up time and memory, at the cost of peak throughput.
pub const LIGHT: [&str; 4] =
    ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"];

/// The Python interpreter that can import Debian's `python3-kazoo`.
pub const PYTHON: &str = "/usr/bin/python3";

/// The `java` of `JAVA_HOME`, or else the one on the path.
pub fn executable() -> PathBuf {
    read_path_variable("JAVA_HOME").map_or_else(|| "java".into(), |home| home.join("bin/java"))
}

/// The class path of the ZooKeeper in `ZOOKEEPER_HOME`, or else of the one from `scripts/install`.
pub fn zookeeper_class_path() -> String {
    let home = read_path_variable("ZOOKEEPER_HOME").unwrap_or_else(find_installed_zookeeper);
    if home == Path::new(DEBIAN_JARS) {
        // A secure port needs the two Netty jars that the server's manifest omits.
        let netty = ["netty-codec", "netty-resolver"];
        let server = ["zookeeper", "zookeeper-jute", "slf4j-api", "slf4j-simple"];
        return build_debian_class_path(&[&server[..], &netty].concat());
    }
    let is_server = |name: &str| name.starts_with("zookeeper") && name.ends_with(".jar");
    let has_server = |directory: &PathBuf| {
        let mut files = directory.read_dir().into_iter().flatten().flatten();
        files.any(|file| is_server(&file.file_name().to_string_lossy()))
    };
    let jars = [home.join("lib"), home.clone()].into_iter().find(has_server).unwrap_or_else(|| {
        panic!("ZOOKEEPER_HOME is {}, which has no lib/zookeeper*.jar", home.display())
    });
    format!("{}/*", jars.display())
}

/// The class path of the Curator in `CURATOR_HOME`, or else of Debian's, with its dependencies.
pub fn curator_class_path() -> String {
    if let Some(home) = read_path_variable("CURATOR_HOME") {
        return format!("{}/*", home.display());
    }
    build_debian_class_path(&[
        "curator-client",
        "curator-framework",
        "curator-recipes",
        "guava",
        "slf4j-nop",
        "slf4j-api",
        "zookeeper",
        "zookeeper-jute",
    ])
}

/// Returns a command that runs the Java file `source` with the [`LIGHT`] flags. The caller adds the
/// program's arguments.
pub fn program(source: impl AsRef<Path>, class_path: &str) -> Command {
    program_with(&LIGHT, source, class_path)
}

/// As [`program`], with the JVM flags `flags`. Benchmarks pass none.
pub fn program_with(flags: &[&str], source: impl AsRef<Path>, class_path: &str) -> Command {
    let mut command = Command::new(executable());
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    command.args(flags).args(["-cp", class_path]).arg(source);
    command
}

/// Compiles the Java file `source` into a temporary directory, for a class that starts many times.
pub fn compile_source(source: &str, class_path: &str) -> TemporaryDirectory {
    let output_directory = TemporaryDirectory::create();
    // Only the launcher of javac expands a wildcard in a class path, so the JVM gets it here.
    let output = Command::new(executable())
        .args(LIGHT)
        .args(["-cp", class_path, "com.sun.tools.javac.Main", "-proc:none", "-d"])
        .arg(output_directory.path())
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source))
        .output()
        .expect("start java: run scripts/install");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output_directory
}

/// The directory into which `scripts/install` unpacks the current ZooKeeper.
fn find_installed_zookeeper() -> PathBuf {
    let cache_directory = read_path_variable("XDG_CACHE_HOME")
        .unwrap_or_else(|| env::home_dir().expect("HOME is not set").join(".cache"));
    let directory = cache_directory.join("zk-mutex/zookeeper");
    let is_installed = directory.join("lib/zookeeper.jar").exists();
    assert!(is_installed, "{} has no ZooKeeper: run scripts/install", directory.display());
    directory
}

fn read_path_variable(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn build_debian_class_path(names: &[&str]) -> String {
    let jar = |name| {
        let path = format!("{DEBIAN_JARS}/{name}.jar");
        assert!(Path::new(&path).exists(), "{path} is missing: run scripts/install");
        path
    };
    names.iter().map(jar).collect::<Vec<_>>().join(":")
}
