//! Where certificates come from: fixed PEM text, or files that are reloaded for each connection.

use std::fs::File;
use std::io::{self, Read};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use log::Level;
use parking_lot::Mutex;

use crate::{Error, logging};

/// Several times the size of a bundle of every public root certificate.
const MAX_FILE_BYTES: usize = 4 << 20;

/// Parses and validates the contents of `N` inputs. The error message never quotes them.
type Parser<T, const N: usize> = fn([&[u8]; N]) -> Result<T, String>;

/// A value that is parsed from `N` PEM inputs.
pub(super) enum Source<T, const N: usize> {
    Fixed(Result<Arc<T>, Error>),
    Files { paths: [PathBuf; N], parse: Parser<T, N>, state: Mutex<ReloadState<T>> },
}

pub(super) struct ReloadState<T> {
    last_valid: Arc<T>,
    /// The error of the latest reload, so that a retry loop logs it only once.
    last_error: Option<String>,
}

impl<T, const N: usize> Source<T, N> {
    pub fn from_texts(texts: [String; N], parse: Parser<T, N>) -> Self {
        let parsed = parse(texts.each_ref().map(String::as_bytes));
        Self::Fixed(parsed.map(Arc::new).map_err(Error::InvalidInput))
    }

    pub fn from_files(paths: [&Path; N], parse: Parser<T, N>) -> Result<Self, Error> {
        // Other errors quote the path, which would then be a private key.
        if paths.iter().any(|path| path.to_string_lossy().contains("-----BEGIN")) {
            let message = "a TLS file name contains PEM text: give the path of a file";
            return Err(Error::InvalidInput(message.to_owned()));
        }
        // The process may change its working directory. Symbolic links stay unresolved, because a
        // renewal often replaces a link.
        let paths = paths.map(|path| path::absolute(path).unwrap_or_else(|_| path.to_owned()));
        let value = Arc::new(parse_files(&paths, parse).map_err(Error::InvalidInput)?);
        // A second read of a pipe would block or return nothing.
        if !paths.iter().all(|path| path.is_file()) {
            return Ok(Self::Fixed(Ok(value)));
        }
        let state = Mutex::new(ReloadState { last_valid: value, last_error: None });
        Ok(Self::Files { paths, parse, state })
    }

    /// Returns the current value or, if the files are invalid now, the last valid one.
    pub fn load(&self) -> Result<Arc<T>, Error> {
        let (reloaded, state) = match self {
            Self::Fixed(value) => return value.clone(),
            Self::Files { paths, parse, state } => (parse_files(paths, *parse), state),
        };
        let mut state = state.lock();
        match reloaded {
            Ok(value) => *state = ReloadState { last_valid: Arc::new(value), last_error: None },
            Err(error) => {
                if state.last_error.as_ref() != Some(&error) {
                    let message = format_args!("using the last valid TLS files: {error}");
                    logging::log(Level::Warn, &message);
                }
                state.last_error = Some(error);
            }
        }
        Ok(Arc::clone(&state.last_valid))
    }
}

fn parse_files<T, const N: usize>(paths: &[PathBuf; N], parse: Parser<T, N>) -> Result<T, String> {
    let mut contents = [const { Vec::new() }; N];
    for (path, bytes) in paths.iter().zip(&mut contents) {
        *bytes = read_file(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    }
    parse(contents.each_ref().map(Vec::as_slice)).map_err(|error| {
        let quoted_paths = paths.each_ref().map(|path| format!("{path:?}"));
        format!("{}: {error}", quoted_paths.join(" and "))
    })
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    Ok(bytes)
}
