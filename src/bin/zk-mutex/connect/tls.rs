//! The PEM files of the TLS options.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use zk_mutex::ClientBuilder;

use super::files::read_file;
use crate::args::Connection;
use crate::exit::Failure;

#[derive(Clone)]
pub struct TlsFiles {
    ca_bundle: PemFile,
    /// The client certificate and its key.
    identity: Option<[PemFile; 2]>,
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    is_in_watchdog: bool,
}

#[derive(Clone)]
struct PemFile {
    path: PathBuf,
    /// The contents at startup.
    snapshot: String,
}

impl TlsFiles {
    pub fn read(args: &Connection) -> Result<Option<Self>, Failure> {
        let (ca_path, identity_paths) = match (&args.tls_ca, &args.tls_cert, &args.tls_key) {
            (None, None, None) => return Ok(None),
            (Some(ca_path), None, None) => (ca_path, None),
            (Some(ca_path), Some(cert_path), Some(key_path)) => {
                (ca_path, Some((cert_path, key_path)))
            }
            (None, ..) => {
                return Err(Failure::usage("a client certificate needs --tls-ca or ZK_TLS_CA too"));
            }
            _ => return Err(Failure::usage("give both of --tls-cert and --tls-key, or neither")),
        };
        let ca_bundle = PemFile::read(ca_path, "--tls-ca or ZK_TLS_CA")?;
        let identity = match identity_paths {
            Some((cert_path, key_path)) => Some([
                PemFile::read(cert_path, "--tls-cert or ZK_TLS_CERT")?,
                PemFile::read(key_path, "--tls-key or ZK_TLS_KEY")?,
            ]),
            None => None,
        };
        Ok(Some(Self { ca_bundle, identity, is_in_watchdog: false }))
    }

    /// Turns TLS on. The library then reads regular files again for each connection.
    ///
    /// The snapshot replaces a pipe, which has been read to its end. In the watchdog, which connects
    /// long after startup, it also replaces a file that has become invalid.
    #[cfg(feature = "tls")]
    pub fn configure(&self, builder: ClientBuilder) -> Result<ClientBuilder, Failure> {
        use zk_mutex::{Error, Tls};

        let select = |from_files: Option<Result<Tls, Error>>, from_snapshot| match from_files {
            Some(Ok(tls)) => Ok(tls),
            Some(Err(error)) if !self.is_in_watchdog => Err(super::hints::add_option_hint(error)),
            _ => Ok(from_snapshot),
        };
        let ca = &self.ca_bundle;
        let from_file = ca.path.is_file().then(|| Tls::from_ca_file(&ca.path));
        let mut tls = select(from_file, Tls::new(&ca.snapshot))?;
        if let Some([cert, key]) = &self.identity {
            let from_files = (cert.path.is_file() && key.path.is_file())
                .then(|| tls.clone().identity_files(&cert.path, &key.path));
            tls = select(from_files, tls.identity(&cert.snapshot, &key.snapshot))?;
        }
        Ok(builder.tls(tls))
    }

    #[cfg(not(feature = "tls"))]
    pub fn configure(&self, _: ClientBuilder) -> Result<ClientBuilder, Failure> {
        Err(Failure::usage("this build has no TLS: install it with --features cli,tls"))
    }

    pub fn to_json(&self) -> Value {
        let identity = self.identity.as_ref().map(|files| files.each_ref().map(PemFile::to_json));
        json!([self.ca_bundle.to_json(), identity])
    }

    pub fn from_json(json: Value) -> serde_json::Result<Self> {
        let (ca_bundle, identity): (_, Option<[_; 2]>) = serde_json::from_value(json)?;
        Ok(Self {
            ca_bundle: PemFile::from_parts(ca_bundle),
            identity: identity.map(|files| files.map(PemFile::from_parts)),
            is_in_watchdog: true,
        })
    }
}

impl PemFile {
    fn read(path: &Path, option: &str) -> Result<Self, Failure> {
        // The library ignores the non-ASCII bytes of PEM input, so a lossy conversion is exact.
        let snapshot = String::from_utf8_lossy_owned(read_file(path, option)?);
        Ok(Self { path: path.to_owned(), snapshot })
    }

    fn to_json(&self) -> Value {
        // Unlike a `Path`, an `OsStr` that is not UTF-8 can be serialized.
        json!([self.path.as_os_str(), self.snapshot])
    }

    fn from_parts((path, snapshot): (OsString, String)) -> Self {
        Self { path: path.into(), snapshot }
    }
}
