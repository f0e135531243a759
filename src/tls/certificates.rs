//! Parses and validates a CA bundle, and a client certificate with its key.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, RootCertStore};

use super::pem::{Section, split_sections};

/// The trusted authorities and their revocation lists.
pub(crate) struct CaBundle {
    /// The bundle in canonical PEM.
    pub pem: String,
    pub verifier: Arc<WebPkiServerVerifier>,
}

/// A client certificate chain and the matching private key.
pub(crate) struct Identity {
    /// The chain in canonical PEM.
    pub certificate_pem: String,
    /// The key in canonical PEM.
    pub key_pem: String,
    pub certified_key: Arc<CertifiedKey>,
}

impl CaBundle {
    pub(super) fn parse([input]: [&[u8]; 1]) -> Result<Self, String> {
        Self::parse_sections(input).map_err(|error| format!("the CA bundle {error}"))
    }

    fn parse_sections(input: &[u8]) -> Result<Self, String> {
        let sections = split_sections(input)?;
        let (mut roots, mut revocation_lists) = (RootCertStore::empty(), Vec::new());
        let mut pem = String::new();
        for section in select_certificates(&sections)? {
            roots.add(section.decode()?).map_err(|_| section.describe_corruption())?;
            pem += &section.to_pem();
        }
        for section in sections.iter().filter(|section| section.label == "X509 CRL") {
            revocation_lists.push(section.decode()?);
            pem += &section.to_pem();
        }
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), get_provider())
            .with_crls(revocation_lists)
            .build()
            .map_err(|error| format!("cannot be used: {error}"))?;
        Ok(Self { pem, verifier })
    }
}

impl Identity {
    pub(super) fn parse([certificate_input, key_input]: [&[u8]; 2]) -> Result<Self, String> {
        let certificate_error = |error| format!("the client certificate {error}");
        let sections = split_sections(certificate_input).map_err(certificate_error)?;
        let certificates = select_certificates(&sections).map_err(certificate_error)?;
        let chain: Result<_, _> = certificates.iter().map(|section| section.decode()).collect();
        let chain = chain.map_err(certificate_error)?;
        let (key, key_pem) =
            parse_private_key(key_input).map_err(|error| format!("the client key {error}"))?;
        let certified_key =
            CertifiedKey::from_der(chain, key, &get_provider()).map_err(describe_identity_error)?;
        Ok(Self {
            certificate_pem: certificates.into_iter().map(Section::to_pem).collect(),
            key_pem,
            certified_key: Arc::new(certified_key),
        })
    }
}

/// Whether `error` is about an X.509 version 1 certificate, which `openssl x509 -req` creates when
/// it is given no extension.
pub(crate) fn is_version_1_error(error: &rustls::Error) -> bool {
    // The cause is a webpki type, which rustls does not export.
    matches!(error, rustls::Error::InvalidCertificate(CertificateError::Other(cause))
        if cause.to_string().contains("UnsupportedCertVersion"))
}

/// Returns at least one certificate. Fails on a section whose certificates rustls would skip.
fn select_certificates(sections: &[Section]) -> Result<Vec<&Section>, String> {
    let mut certificates = Vec::new();
    for section in sections {
        let command = match section.label.as_str() {
            "CERTIFICATE" => {
                certificates.push(section);
                continue;
            }
            "TRUSTED CERTIFICATE" => "openssl x509",
            "PKCS7" => "openssl pkcs7 -print_certs",
            _ => continue,
        };
        return Err(format!(
            "has a {} section at line {}, which is not supported: \
             convert that section with `{command} -in FILE -out FILE.pem`",
            section.label, section.line_number
        ));
    }
    if certificates.is_empty() {
        return Err("has no BEGIN CERTIFICATE section".to_owned());
    }
    Ok(certificates)
}

/// Returns the first private key in `input`, decoded and as canonical PEM.
fn parse_private_key(input: &[u8]) -> Result<(PrivateKeyDer<'static>, String), String> {
    let sections = split_sections(input)?;
    let section = sections.iter().find(|section| section.label.ends_with("PRIVATE KEY"));
    let section = section.ok_or("has no BEGIN PRIVATE KEY section")?;
    if section.label.starts_with("ENCRYPTED") || section.body.starts_with("Proc-Type:") {
        return Err("is encrypted: write an unencrypted copy with \
                    `openssl pkey -in FILE -out FILE.pem`"
            .to_owned());
    }
    Ok((section.decode()?, section.to_pem()))
}

fn describe_identity_error(error: rustls::Error) -> String {
    match error {
        rustls::Error::InconsistentKeys(_) => {
            "the client key does not belong to the client certificate, \
             which must come before any intermediates"
                .to_owned()
        }
        error if is_version_1_error(&error) => {
            "the client certificate is not X.509 version 3: sign it again with an extension, as \
             `openssl x509 -req -extfile <(echo extendedKeyUsage=clientAuth)` does"
                .to_owned()
        }
        error => format!("the client certificate or its key cannot be used: {error}"),
    }
}

/// Returns the process's default provider, or else aws-lc-rs. It installs none, because the program
/// may still install its own before it connects.
pub(crate) fn get_provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| aws_lc_rs::default_provider().into())
}
