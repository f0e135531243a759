//! A class data archive for the server, which reduces the CPU time of a JVM's start.
//!
//! The first test that needs the archive creates it in `CARGO_TARGET_TMPDIR`. A JVM that cannot use
//! the archive ignores it.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::{Admin, Ensemble, Options, java};

/// Returns the JVM flag for the archive, or `None` in an example, which has no
/// `CARGO_TARGET_TMPDIR`.
pub fn get_archive_flag() -> Option<String> {
    static ARCHIVE: LazyLock<Option<PathBuf>> = LazyLock::new(find_or_create_archive);
    ARCHIVE.as_ref().map(|archive| format!("-XX:SharedArchiveFile={}", archive.display()))
}

fn find_or_create_archive() -> Option<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (java::executable(), java::zookeeper_class_path()).hash(&mut hasher);
    let directory = Path::new(option_env!("CARGO_TARGET_TMPDIR")?);
    let archive = directory.join(format!("zookeeper-{:x}.jsa", hasher.finish()));

    // Several test binaries start at once.
    let lock_file = File::create(archive.with_extension("lock")).ok()?;
    lock_file.lock().ok()?;
    if !archive.exists() {
        let partial_archive = archive.with_extension("part");
        record_archive(&partial_archive);
        fs::rename(partial_archive, &archive).ok()?;
    }
    Some(archive)
}

/// Runs an ensemble in which one server serves a client, and writes its loaded classes to `archive`
/// on exit.
fn record_archive(archive: &Path) {
    const RECORDER_INDEX: usize = 0;
    let ensemble = Ensemble::with_each(|index| {
        let options = Options { archived_classes: false, ..Options::default() };
        match index {
            // Before Java 13 there is no such flag, and so no archive.
            RECORDER_INDEX => options
                .jvm_arg("-XX:+IgnoreUnrecognizedVMOptions")
                .jvm_arg(format!("-XX:ArchiveClassesAtExit={}", archive.display())),
            _ => options,
        }
    });
    let recorder = &ensemble.servers()[RECORDER_INDEX];
    let admin = Admin::connect(recorder.hosts());
    admin.delete(&admin.create_sequential("/lock/node-", ""));
    recorder.stop();
}
