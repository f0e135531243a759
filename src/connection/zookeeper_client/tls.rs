//! Configures a TLS connection, and diagnoses its failure, for which the crate gives no cause.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures_rustls::TlsConnector;
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription as Alert, CertificateError, ClientConfig};
use zookeeper_client as zk;

use super::io_thread::run_with_timeout;
use super::{lookup_pool, probe};
use crate::connection::pool::{self, Pool};
use crate::connection::{Host, port};
use crate::tls::{CaBundle, Identity, get_provider, is_version_1_error};
use crate::{Error, Tls};

/// A load can wait behind name lookups that hang, since they share a pool of threads.
const MAX_LOAD_WAIT: Duration = Duration::from_millis(250);

/// Loads the current certificates for each attempt, outside the I/O thread.
pub(super) struct ConfigLoader {
    tls: Tls,
    /// The result of the last load.
    certificates: Arc<Mutex<Result<Certificates, Error>>>,
    pool: Arc<Pool>,
}

/// The settings for one attempt.
pub(super) struct Config {
    pub host: Host,
    server_name: ServerName<'static>,
    certificates: Certificates,
}

/// The certificates in two forms: for the crate, and for the diagnostic handshake.
#[derive(Clone)]
struct Certificates {
    options: zk::TlsOptions,
    rustls: Arc<ClientConfig>,
}

impl ConfigLoader {
    /// Validates the certificates, and starts the threads that later attempts need. Blocks while it
    /// reads the files, if any.
    pub fn new(tls: Tls) -> Result<Self, Error> {
        let certificates = Arc::new(Mutex::new(Ok(Certificates::load(&tls)?)));
        lookup_pool::start_pool()?;
        Ok(Self { tls, certificates, pool: pool::get_shared_pool()? })
    }

    /// Reads the files again, and uses the last result if that takes longer than [`MAX_LOAD_WAIT`].
    pub async fn load_config(&self, host: Host) -> Result<Config, Error> {
        // The crate panics on a name that this check rejects.
        let server_name = ServerName::try_from(host.name.clone())
            .map_err(|_| Error::Tls("no certificate can be valid for this host name".to_owned()))?;
        let (tls, latest) = (self.tls.clone(), self.certificates.clone());
        let (sender, receiver) = oneshot::channel();
        self.pool.run(move |_| {
            if !sender.is_canceled() {
                let loaded = Certificates::load(&tls);
                *latest.lock() = loaded;
                _ = sender.send(());
            }
        });
        run_with_timeout(MAX_LOAD_WAIT, receiver).await;
        let certificates = self.certificates.lock().clone()?;
        Ok(Config { host, server_name, certificates })
    }
}

impl Certificates {
    /// Blocks while it reads the files of `tls`, if any.
    fn load(tls: &Tls) -> Result<Self, Error> {
        // Without a default provider, the crate would panic in any program that builds rustls with
        // both `ring` and `aws-lc-rs`. This call has no effect if a provider is installed already.
        let _ = aws_lc_rs::default_provider().install_default();

        let (ca_bundle, identity) = tls.load_certificates()?;
        // The crate's error is omitted, because it can quote a line of a key.
        let options = build_options(&ca_bundle, identity.as_deref()).map_err(|_| {
            Error::InvalidInput("the zookeeper-client crate rejected the certificates".to_owned())
        })?;
        let rustls = build_client_config(&ca_bundle, identity.as_deref())
            .map_err(|error| Error::Tls(error.to_string()))?;
        Ok(Self { options, rustls: Arc::new(rustls) })
    }
}

impl Config {
    pub fn options(&self) -> zk::TlsOptions {
        self.certificates.options.clone()
    }

    /// Repeats the handshake with the first address that accepts a connection, as the crate did.
    pub async fn explain_failure(&self, addresses: &[SocketAddr]) -> Error {
        let connector = TlsConnector::from(Arc::clone(&self.certificates.rustls));
        let mut failure = port::handshake_closed_error();
        for &address in addresses {
            let socket = match probe::open_socket(address).await {
                Ok(socket) => socket,
                Err(error) => {
                    failure = error;
                    continue;
                }
            };
            // In TLS 1.3 the server rejects a client certificate only after the handshake.
            let response = match connector.connect(self.server_name.clone(), socket).await {
                Ok(stream) => probe::exchange(stream, port::STATUS_COMMAND).await,
                Err(error) => Err(error),
            };
            let Err(error) = response else { return port::handshake_closed_error() };
            let cause = self.find_permanent_cause(&error, address).await;
            return cause.map_or_else(port::handshake_closed_error, Error::Tls);
        }
        failure
    }

    /// Returns the cause of a failed handshake, or `None` if a retry may succeed.
    async fn find_permanent_cause(&self, error: &io::Error, address: SocketAddr) -> Option<String> {
        let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
            let reason = "this port speaks plain text: use the server's secureClientPort";
            return probe::is_plain_text_port(address).await.then(|| reason.to_owned());
        };
        Some(match error {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => "the server's certificate is not signed by an authority in the CA bundle".into(),
            rustls::Error::InvalidCertificate(CertificateError::Other(cause))
                if cause.to_string().contains("CaUsedAsEndEntity") =>
            {
                "the server's certificate is a CA certificate, which `openssl req -x509` creates by \
                 default: create it again with `-addext basicConstraints=critical,CA:FALSE \
                 -addext subjectAltName=DNS:HOST`"
                    .into()
            }
            error if is_version_1_error(error) => "the server's certificate is not X.509 version 3: \
                sign it again with its host names in a `subjectAltName` extension"
                .into(),
            // The text quotes the names in the certificate, which the server controls.
            rustls::Error::InvalidCertificate(reason) => {
                let reason = reason.to_string().replace(char::is_control, " ");
                format!("the server's certificate is not valid: {reason}")
            }
            rustls::Error::AlertReceived(Alert::InternalError | Alert::UserCanceled) => {
                return None;
            }
            rustls::Error::AlertReceived(
                alert @ (Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRequired
                | Alert::CertificateRevoked
                | Alert::CertificateUnknown
                | Alert::UnknownCA
                | Alert::UnsupportedCertificate),
            ) => {
                if self.certificates.rustls.client_auth_cert_resolver.has_certs() {
                    format!("the server refused the client certificate ({alert:?})")
                } else {
                    format!("the server demands a client certificate, and none is set ({alert:?})")
                }
            }
            rustls::Error::InvalidMessage(_) => "this port does not speak TLS".into(),
            error => format!("the handshake failed: {error}"),
        })
    }
}

fn build_options(
    ca_bundle: &CaBundle,
    identity: Option<&Identity>,
) -> Result<zk::TlsOptions, zk::Error> {
    let options = zk::TlsOptions::new().with_pem_ca(&ca_bundle.pem)?;
    match identity {
        Some(identity) => options.with_pem_identity(&identity.certificate_pem, &identity.key_pem),
        None => Ok(options),
    }
}

fn build_client_config(
    ca_bundle: &CaBundle,
    identity: Option<&Identity>,
) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(get_provider())
        .with_safe_default_protocol_versions()?
        .with_webpki_verifier(Arc::clone(&ca_bundle.verifier));
    let Some(identity) = identity else { return Ok(builder.with_no_client_auth()) };
    let resolver = SingleCertAndKey::from(Arc::clone(&identity.certified_key));
    Ok(builder.with_client_cert_resolver(Arc::new(resolver)))
}
