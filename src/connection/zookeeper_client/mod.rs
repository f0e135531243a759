//! The connection on the `zookeeper-client` crate, which has TLS and SASL.
//!
//! The crate is asynchronous and spawns one task for each session. This module captures that task
//! and polls it on the I/O thread. So no runtime is needed, and the task cannot reconnect by
//! itself.

mod calls;
mod connector;
mod handshake;
mod history;
mod io_thread;
#[cfg(feature = "tls")]
mod lookup_pool;
mod mute;
mod probe;
mod request;
mod session;
#[cfg(feature = "tls")]
mod tls;
mod watches;

use std::sync::Arc;

use zookeeper_client as zk;

use self::connector::ClientConnector;
use super::{Connector, Settings};
use crate::Error;

/// Checks the certificates and credentials, without network I/O.
pub(crate) fn create_connector(settings: Settings) -> Result<Arc<dyn Connector>, Error> {
    let mut options = zk::Client::connector().with_fail_eagerly();
    if let Some(token) = settings.digest_token() {
        options = options.with_auth("digest", &token);
    }
    #[cfg(feature = "sasl")]
    if let Some(sasl) = settings.sasl.clone() {
        check_sasl(&sasl).map_err(|reason| Error::InvalidInput(reason.to_owned()))?;
        options = options.with_sasl(zk::SaslOptions::digest_md5(sasl.user, sasl.password));
    }
    Ok(Arc::new(ClientConnector::new(settings, options)?))
}

/// Rejects credentials that the crate would encode wrongly, which the server would report as a
/// wrong password.
#[cfg(feature = "sasl")]
fn check_sasl(sasl: &super::Credentials) -> Result<(), &'static str> {
    // DIGEST-MD5 hashes a text that fits Latin-1 in that encoding, but the crate always uses UTF-8.
    let is_latin_1 = |text: &str| !text.is_ascii() && text.chars().all(|c| c <= '\u{ff}');
    if sasl.user.is_empty() || sasl.user.contains(['"', '\\']) {
        Err("the SASL user name is empty, or holds a quote or a backslash")
    } else if is_latin_1(&sasl.user) || is_latin_1(&sasl.password) {
        Err("the SASL user name or password is Latin-1 text, which is not supported: use ASCII")
    } else {
        Ok(())
    }
}
