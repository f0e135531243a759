//! The certificates of a TLS client.

mod certificates;
mod pem;
mod source;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub(crate) use self::certificates::{CaBundle, Identity, get_provider, is_version_1_error};
use self::source::Source;
use crate::Error;

/// The trusted authorities and the client's own certificate, for
/// [`ClientBuilder::tls`](crate::ClientBuilder::tls).
///
/// A server's certificate must name the host as the connection string spells it.
#[derive(Clone)]
pub struct Tls {
    ca_bundle: Arc<Source<CaBundle, 1>>,
    identity: Option<Arc<Source<Identity, 2>>>,
}

impl Tls {
    /// Trusts the authorities in this PEM text and no others, and obeys any revocation lists in it.
    ///
    /// The text is checked by [`connect`](crate::ClientBuilder::connect).
    pub fn new(ca_pem: impl Into<String>) -> Self {
        let ca_bundle = Source::from_texts([ca_pem.into()], CaBundle::parse);
        Self { ca_bundle: Arc::new(ca_bundle), identity: None }
    }

    /// As [`Self::new`], from a PEM file that is read now and again for each connection.
    ///
    /// While the file is missing or invalid, its last valid contents stay in use. A pipe is read
    /// only once.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if the file is unreadable, invalid or larger than 4 MiB now.
    pub fn from_ca_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let ca_bundle = Source::from_files([path.as_ref()], CaBundle::parse)?;
        Ok(Self { ca_bundle: Arc::new(ca_bundle), identity: None })
    }

    /// Presents a client certificate, followed by any intermediates. The key must not be encrypted.
    ///
    /// The texts are checked by [`connect`](crate::ClientBuilder::connect).
    #[must_use]
    pub fn identity(self, cert_pem: impl Into<String>, key_pem: impl Into<String>) -> Self {
        let identity = Source::from_texts([cert_pem.into(), key_pem.into()], Identity::parse);
        Self { identity: Some(Arc::new(identity)), ..self }
    }

    /// As [`Self::identity`], from PEM files that are read now and again for each connection, so
    /// that a renewed certificate needs no new client. Both paths may name the same file.
    ///
    /// While a file is missing or invalid, or the key does not match the certificate, the last
    /// valid pair stays in use. If either file is a pipe, the pair is read only once.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if a file is unreadable, invalid or larger than 4 MiB now, or the key
    /// does not match the certificate.
    pub fn identity_files(
        self,
        certificate_path: impl AsRef<Path>,
        key_path: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        let paths = [certificate_path.as_ref(), key_path.as_ref()];
        let identity = Source::from_files(paths, Identity::parse)?;
        Ok(Self { identity: Some(Arc::new(identity)), ..self })
    }

    /// Returns the certificates for the next connection. Blocks while it reads the files, if any.
    pub(crate) fn load_certificates(
        &self,
    ) -> Result<(Arc<CaBundle>, Option<Arc<Identity>>), Error> {
        let ca_bundle = self.ca_bundle.load()?;
        let identity = self.identity.as_deref().map(Source::load).transpose()?;
        Ok((ca_bundle, identity))
    }
}

// Any of the texts may contain a private key, since one file often serves for several.
impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("identity", &self.identity.is_some()).finish_non_exhaustive()
    }
}
