//! Checking that a job's program can be executed, without executing it.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::exit::{self, Failure};

/// The length of the `#!` line that Linux reads.
const MAX_SHEBANG_LENGTH: u64 = 256;

/// Fails as `exec` would if `program`, or the interpreter in its `#!` line, is missing or may not be
/// executed.
pub fn ensure_executable(program: &OsStr) -> Result<(), Failure> {
    let check_file = |file: &Path| {
        check_permission(file)?;
        check_interpreter(file)
    };
    search_path(program, check_file).map_err(|error| build_exec_failure(program, &error))
}

/// Returns the file that the shell executes first for `line`, if its absence is certain to fail the
/// line. A name without a slash could be a builtin or a function.
pub fn find_shell_line_program(line: &OsStr) -> Option<&OsStr> {
    let line = line.to_str()?.trim();
    let program = line.split([' ', '\t']).next()?;
    let is_literal_path =
        program.contains('/') && program.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    let can_continue_after_failure =
        line.replace("&&", "").replace(">&", "").contains(['|', ';', '&', '\n']);
    (is_literal_path && !can_continue_after_failure).then_some(program.as_ref())
}

pub fn build_exec_failure(program: &OsStr, error: &io::Error) -> Failure {
    let status = match error.kind() {
        ErrorKind::NotFound => exit::NOT_FOUND,
        _ => exit::CANNOT_EXECUTE,
    };
    Failure::new(status, format!("cannot run {}: {error}", program.display()))
}

/// Succeeds if `check_file` accepts one of the files that `execvp` would try for `program`.
fn search_path(program: &OsStr, check_file: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        return check_file(program.as_ref());
    }
    let directories = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let files = env::split_paths(&directories).map(|directory| directory.join(program));
    let mut first_error = None;
    for file in files.filter(|file| file.exists()) {
        let Err(error) = check_file(&file) else { return Ok(()) };
        first_error.get_or_insert(error);
    }
    Err(first_error.unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, "not found in PATH")))
}

fn check_permission(file: &Path) -> io::Result<()> {
    if !file.metadata()?.is_file() {
        return Err(Errno::ACCESS.into());
    }
    Ok(access(file, Access::EXEC_OK)?)
}

fn check_interpreter(script: &Path) -> io::Result<()> {
    let Some(shebang) = read_shebang(script) else { return Ok(()) };
    let words = shebang.split(|byte| matches!(byte, b' ' | b'\t'));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).map(OsStr::from_bytes).collect();
    let Some((&interpreter, arguments)) = words.split_first() else { return Ok(()) };
    // The debug format shows the carriage return of a script with Windows line endings.
    let add_context = |name: &OsStr, error: io::Error| {
        io::Error::new(error.kind(), format!("interpreter {name:?}: {error}"))
    };
    check_permission(interpreter.as_ref()).map_err(|error| add_context(interpreter, error))?;

    // With an option or an assignment, `env` may search another PATH.
    if let [program] = *arguments
        && Path::new(interpreter).ends_with("env")
        && !program.as_bytes().starts_with(b"-")
        && !program.as_bytes().contains(&b'=')
    {
        search_path(program, check_permission).map_err(|error| add_context(program, error))?;
    }
    Ok(())
}

/// Returns the rest of the first line of `file`, if the file is readable and starts with `#!`.
fn read_shebang(file: &Path) -> Option<Vec<u8>> {
    let mut head = Vec::new();
    File::open(file).ok()?.take(MAX_SHEBANG_LENGTH).read_to_end(&mut head).ok()?;
    let line_end = head.iter().position(|&byte| byte == b'\n')?;
    Some(head[..line_end].strip_prefix(b"#!")?.to_vec())
}
