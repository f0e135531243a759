//! The settings that all connections of one client share.

use std::fmt;
use std::time::Duration;

use super::Host;
use crate::{Acl, Error};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    #[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
    pub backend: super::Backend,
    pub hosts: Vec<Host>,
    /// The requested timeout. The server may grant a shorter or a longer one.
    pub session_timeout: Duration,
    pub connect_timeout: Duration,
    pub digest: Option<Credentials>,
    pub sasl: Option<Credentials>,
    #[cfg(feature = "tls")]
    pub tls: Option<crate::Tls>,
    pub acl: Vec<Acl>,
}

#[derive(Clone)]
pub(crate) struct Credentials {
    pub user: String,
    pub password: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            #[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
            backend: super::Backend::default(),
            hosts: Vec::new(),
            session_timeout: Duration::from_secs(15),
            connect_timeout: DEFAULT_CONNECT_TIMEOUT,
            digest: None,
            sasl: None,
            #[cfg(feature = "tls")]
            tls: None,
            acl: Vec::new(),
        }
    }
}

impl Settings {
    /// The size of the ACL on the wire.
    pub(crate) fn count_acl_bytes(&self) -> usize {
        self.acl.iter().map(|acl| acl.scheme.len() + acl.id.len() + 12).sum()
    }

    #[cfg(feature = "zookeeper")]
    pub(super) fn has_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Limits one attempt on one server. A short connect timeout is for callers that wait, and must
    /// not keep a client from reconnecting to a slow server within its lease.
    pub(super) fn attempt_timeout(&self) -> Duration {
        self.connect_timeout.max(self.session_timeout.min(DEFAULT_CONNECT_TIMEOUT))
    }

    /// Returns `user:password`, the payload of the `digest` scheme.
    pub(super) fn digest_token(&self) -> Option<Vec<u8>> {
        self.digest.as_ref().map(|id| format!("{}:{}", id.user, id.password).into())
    }

    /// Returns the error for a session that the server closed because authentication failed.
    pub(super) fn authentication_error(&self) -> Error {
        let reason = match self.sasl {
            Some(_) => "the server refused the SASL user name or password",
            None => "the server demands authentication: give a SASL user name and password",
        };
        Error::PermissionDenied(reason.to_owned())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}
