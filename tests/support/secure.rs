//! Servers with a secure port or with SASL, and certificates generated at run time.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};

use super::process::TemporaryDirectory;
use super::{Options, Port, Server, TEST_TIMEOUT, wait_until};

/// The one account of a server with SASL.
pub const USER: &str = "billing";
pub const PASSWORD: &str = "open sesame €5";

const SERIAL_NUMBER: u64 = 7;

/// A certificate authority with a new key and a unique name.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn create() -> Self {
        let mut params = create_params(&format!("authority {}", fastrand::u64(..)), &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().expect("make a key");
        Self(CertifiedIssuer::self_signed(params, key).expect("sign the authority"))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// The authority's own self-signed certificate and key.
    pub fn to_identity(&self) -> Identity {
        Identity { certificate: self.pem(), key: self.0.key().serialize_pem() }
    }

    /// Issues a certificate for the host names or addresses `names`. The first is its common name.
    pub fn issue(&self, names: &[&str]) -> Identity {
        self.sign(&create_params(names[0], names))
    }

    pub fn issue_expired(&self, names: &[&str]) -> Identity {
        self.issue_until(names, UNIX_EPOCH + Duration::from_secs(1_000_000_000))
    }

    /// As [`Self::issue`], with `expiry` rounded down to a whole second.
    pub fn issue_until(&self, names: &[&str], expiry: SystemTime) -> Identity {
        let mut params = create_params(names[0], names);
        params.not_after = expiry.into();
        self.sign(&params)
    }

    /// Returns a PEM revocation list for all certificates of this authority, which share one serial
    /// number.
    pub fn revoke_all(&self) -> String {
        let (past, future) = (date_time_ymd(2001, 1, 1), date_time_ymd(4001, 1, 1));
        let revoked = RevokedCertParams {
            serial_number: SERIAL_NUMBER.into(),
            revocation_time: past,
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: past,
            next_update: future,
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![revoked],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&self.0).and_then(|list| list.pem()).expect("sign a revocation list")
    }

    fn sign(&self, params: &CertificateParams) -> Identity {
        let key = KeyPair::generate().expect("make a key");
        let certificate = params.signed_by(&key, &self.0).expect("sign a certificate");
        Identity { certificate: certificate.pem(), key: key.serialize_pem() }
    }
}

fn create_params(common_name: &str, names: &[&str]) -> CertificateParams {
    let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
    let mut params = CertificateParams::new(names).expect("valid names");
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(SERIAL_NUMBER.into());
    params
}

/// The settings of a [`SecureServer`]. The default is a valid certificate and no authentication.
#[derive(Clone, Default)]
pub struct Security {
    /// Requires a client certificate on the secure port.
    pub client_certificate: bool,
    /// Requires SASL as [`USER`], on both ports.
    pub sasl: bool,
    /// Issues the server's certificate, instead of the default for `127.0.0.1` and `localhost`.
    pub certificate: Option<fn(&Authority) -> Identity>,
    pub options: Options,
}

/// A server with a TLS port in addition to its plaintext port.
pub struct SecureServer {
    /// The server, whose `hosts` and four-letter commands use the plaintext port.
    pub server: Server,
    /// The issuer of the server's certificate. The server trusts it for client certificates.
    pub authority: Authority,
    port: Port,
    files: TemporaryDirectory,
}

impl SecureServer {
    /// Starts a server and waits until both ports listen.
    pub fn with(security: Security) -> Self {
        let (authority, port, files) =
            (Authority::create(), Port::reserve(), TemporaryDirectory::create());
        let identity = match security.certificate {
            Some(issue) => issue(&authority),
            None => authority.issue(&["127.0.0.1", "localhost"]),
        };
        let keys = write_file(&files, "server.pem", &(identity.key + &identity.certificate));
        let trusted = write_file(&files, "trusted.pem", &authority.pem());
        let client_auth = if security.client_certificate { "need" } else { "none" };
        let mut options = security
            .options
            .config("serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory")
            .config(format!("secureClientPort={}", port.number()))
            .config("secureClientPortAddress=127.0.0.1")
            .config(format!("ssl.keyStore.location={}", keys.display()))
            .config(format!("ssl.trustStore.location={}", trusted.display()))
            .config(format!("ssl.clientAuth={client_auth}"));
        if security.sasl {
            let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
            let accounts = format!("Server {{ {module} required user_{USER}=\"{PASSWORD}\"; }};");
            let accounts = write_file(&files, "jaas.conf", &accounts);
            options = options
                .jvm_arg(format!("-Djava.security.auth.login.config={}", accounts.display()))
                .config(
                    "authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider",
                )
                .config("sessionRequireClientSASLAuth=true");
        }
        let server = Server::with(options);
        wait_until("the secure port listens", TEST_TIMEOUT, || {
            TcpStream::connect(port.addr()).is_ok()
        });
        Self { server, authority, port, files }
    }

    pub fn tls_addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// The connection string of the secure port.
    pub fn tls_hosts(&self) -> String {
        self.tls_addr().to_string()
    }

    /// Writes `text` to a file that is deleted when the server is dropped, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        write_file(&self.files, name, text)
    }
}

fn write_file(files: &TemporaryDirectory, name: &str, text: &str) -> PathBuf {
    let path = files.path().join(name);
    fs::write(&path, text).expect("write a file");
    path
}
