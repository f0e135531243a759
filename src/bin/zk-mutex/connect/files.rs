//! Reads the file that an option names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::exit::Failure;

/// Several times the size of a bundle of every public root certificate.
const MAX_FILE_BYTES: usize = 4 << 20;

/// Returns the contents of `path`. `option` names the setting in an error message.
pub fn read_file(path: &Path, option: &str) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let result = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    let reason = match result {
        Ok(0..=MAX_FILE_BYTES) => return Ok(bytes),
        Ok(_) => "it is larger than 4 MiB".to_owned(),
        Err(error) => error.to_string(),
    };
    // A private key or a USER:PASSWORD that was given instead of a path must not be printed.
    let name = path.to_string_lossy();
    Err(Failure::usage(if name.contains("-----BEGIN") || name.contains(':') {
        format!("{option} takes the path of a readable file, not its contents: {reason}")
    } else {
        format!("cannot read {name}: {reason} (see {option})")
    }))
}
