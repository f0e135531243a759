//! A client's settings.

mod credentials;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use log::Level;

use self::credentials::validate_credentials;
use super::callbacks::StateCallback;
use super::{Client, State, fork};
use crate::connection::{self, Connector, Credentials, Settings, parse_connection_string};
use crate::layout::data::{ClientInfo, MAX_LABEL_BYTES};
use crate::layout::path;
use crate::{Acl, Error, Permissions, logging};

const MAX_SESSION_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
/// Keeps every request far below the size at which a server drops the connection.
const MAX_AUTH_BYTES: usize = 64 * 1024;

/// Settings for a [`Client`], from [`Client::builder`].
#[derive(Clone)]
#[must_use = "a builder does nothing until `connect` is called"]
pub struct ClientBuilder {
    hosts: String,
    acl: Option<Vec<Acl>>,
    has_verbatim_credentials: bool,
    info: ClientInfo,
    is_session_timeout_set: bool,
    keep_directories: bool,
    on_state_change: Option<StateCallback>,
    /// Every setting except the hosts and the ACL, which `connect` validates and fills in.
    settings: Settings,
}

impl Client {
    /// Connects with the default settings, and blocks until a server has answered.
    ///
    /// `hosts` is a list such as `"zk1:2181,zk2:2181/billing"`. The port defaults to 2181, and IPv6
    /// addresses go in brackets. All paths lie under the optional chroot, which is created on use.
    ///
    /// # Errors
    /// As [`ClientBuilder::connect`].
    pub fn connect(hosts: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(hosts).connect()
    }

    /// Returns a builder for `hosts`, which has the format of [`Client::connect`].
    pub fn builder(hosts: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::new(hosts.as_ref())
    }
}

impl ClientBuilder {
    fn new(hosts: &str) -> Self {
        Self {
            hosts: hosts.to_owned(),
            acl: None,
            has_verbatim_credentials: false,
            info: ClientInfo::default(),
            is_session_timeout_set: false,
            keep_directories: false,
            on_state_change: None,
            settings: Settings::default(),
        }
    }

    /// Selects the backend. The default is `zookeeper-client` if that feature is enabled.
    ///
    /// On `zookeeper`, TLS or SASL makes `connect` fail with [`Error::InvalidInput`].
    #[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
    pub fn backend(mut self, backend: crate::Backend) -> Self {
        self.settings.backend = backend;
        self
    }

    /// Sets a label that is stored in each of this client's lock nodes, such as the address that it
    /// serves on. Other clients read it from [`Owner::label`](crate::Owner::label).
    ///
    /// More than 1,024 bytes make `connect` fail with [`Error::InvalidInput`].
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.info.label = Some(label.into());
        self
    }

    /// Names the program for which this client locks, in a wrapper such as `zk-mutex run`. A
    /// [`Contender`](crate::Contender) then shows its first 256 bytes in place of a source line.
    pub fn program(mut self, name: impl Into<String>) -> Self {
        self.info.program = Some(name.into());
        self
    }

    /// Names threads of other processes that keep their locks for as long as this client waits, as
    /// one does that waits for this process to exit. Each name must be unique in the ensemble.
    ///
    /// With it, [`Survey::find_deadlocks`](crate::Survey::find_deadlocks) follows a cycle through
    /// child processes. The first 64 names count.
    pub fn parent_threads(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.info.parents = names.into_iter().map(Into::into).collect();
        self
    }

    /// How long a crashed or disconnected client keeps its locks. The default is 15 s.
    ///
    /// A longer timeout lets holders outlast longer outages and pauses. Servers clamp it, usually
    /// to between 4 and 40 s. [`Self::connect`] then logs a warning; see [`Client::session_timeout`].
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.settings.session_timeout = timeout;
        self.is_session_timeout_set = true;
        self
    }

    /// How long `connect` waits for a server, and so does each call that does I/O other than locking,
    /// such as `contenders` and `fencing_token`. The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// Authenticates with ZooKeeper's `digest` scheme, which sends the password in plain text.
    ///
    /// What the client creates is then open to this identity only, unless [`Self::acl`] says
    /// otherwise. A server accepts any password as some identity, so a wrong one shows as
    /// [`Error::PermissionDenied`] at the first path that the right one protects.
    ///
    /// Credentials that look like a mistake, such as a password with a trailing line break, make
    /// `connect` fail with [`Error::InvalidInput`]; see [`Self::verbatim_credentials`]. So does a
    /// user name of more than 1,024 bytes.
    pub fn digest_auth(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.settings.digest = Some(Credentials { user: user.into(), password: password.into() });
        self
    }

    /// Authenticates with SASL's DIGEST-MD5, on the `zookeeper-client` backend.
    ///
    /// What the client creates is then open to this user only, unless [`Self::acl`] says otherwise.
    /// A wrong password makes `connect` fail with [`Error::PermissionDenied`].
    #[cfg(feature = "sasl")]
    pub fn sasl_digest_md5(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.settings.sasl = Some(Credentials { user: user.into(), password: password.into() });
        self
    }

    /// Accepts user names and passwords that look like a mistake, for an account that really has
    /// such a spelling.
    ///
    /// By default a user name has only letters, digits and `-_.@+/\`, and is not a scheme such as
    /// `digest` in front of `user:password`. A digest password is not empty, quoted or an unexpanded
    /// variable, and has no white space around it, no invisible character, no final `\n` and no
    /// ` #` comment.
    pub fn verbatim_credentials(mut self) -> Self {
        self.has_verbatim_credentials = true;
        self
    }

    /// Uses TLS for every host, on the `zookeeper-client` backend, and never plain text.
    ///
    /// A client certificate leaves the default ACL open to all. Hosts usually have one certificate
    /// each, so the first host to create a lock's directory would otherwise exclude the others.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Self {
        self.settings.tls = Some(tls);
        self
    }

    /// The ACL of the nodes and directories that the client creates.
    ///
    /// The default is [`Acl::creator`] for a client with a password, and otherwise open to all.
    /// Every client of a lock needs to read, create and delete, and to write its own nodes.
    pub fn acl(mut self, entries: impl IntoIterator<Item = Acl>) -> Self {
        self.acl = Some(entries.into_iter().collect());
        self
    }

    /// Runs `callback` for each change of [`Client::state`], in order, from the first connection on.
    ///
    /// The callback runs on a dedicated thread, so it may block or panic; later changes then wait
    /// for it. A lost connection is not yet a lost lock: see
    /// [`Lease::on_lost`](crate::Lease::on_lost).
    pub fn on_state_change(mut self, callback: impl Fn(State) + Send + Sync + 'static) -> Self {
        self.on_state_change = Some(Arc::new(callback));
        self
    }

    /// Leaves this library's mark off the directories that this client creates, so that `prune`
    /// skips them and no client deletes them when their sequence numbers run out.
    pub fn keep_directories(mut self) -> Self {
        self.keep_directories = true;
        self
    }

    /// Checks the settings, and connects in the background for as long as it takes. Does not block.
    ///
    /// Until then the client is [`State::Reconnecting`], and calls behave as in an outage. If the
    /// servers refuse it, calls that are waiting for a lock fail with that error.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad connection string or setting, and in a process that was
    /// forked after its parent had started a client.
    pub fn connect_lazily(self) -> Result<Client, Error> {
        self.start_with_connector(connection::create_connector)
    }

    /// Blocks until one of the servers has opened a session.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] as for [`Self::connect_lazily`], [`Error::PermissionDenied`] or
    /// [`Error::Tls`] if the servers refuse this client, and [`Error::Unavailable`], with the hosts
    /// that were tried, after the connect timeout.
    pub fn connect(self) -> Result<Client, Error> {
        self.connect_through(connection::create_connector)
    }

    /// As [`Self::connect`], but calls `connector` with the validated settings to get the backend.
    pub(crate) fn connect_through(
        self,
        connector: impl FnOnce(Settings) -> Result<Arc<dyn Connector>, Error>,
    ) -> Result<Client, Error> {
        let requested = self.is_session_timeout_set.then_some(self.settings.session_timeout);
        let client = self.start_with_connector(connector)?.wait_until_connected()?;
        let granted = client.session_timeout();
        if let Some(requested) =
            requested.filter(|timeout| timeout.as_millis() != granted.as_millis())
        {
            logging::log(
                Level::Warn,
                &format_args!(
                    "the server granted a session timeout of {granted:?}, not the requested {requested:?}"
                ),
            );
        }
        Ok(client)
    }

    fn start_with_connector(
        self,
        connector: impl FnOnce(Settings) -> Result<Arc<dyn Connector>, Error>,
    ) -> Result<Client, Error> {
        fork::claim_process()?;
        validate_credentials(&self.settings, self.has_verbatim_credentials)
            .map_err(Error::InvalidInput)?;
        let Self { hosts, acl, info, keep_directories, on_state_change, mut settings, .. } = self;
        let (hosts, chroot) = parse_connection_string(&hosts)?;
        let chroot = if chroot.is_empty() { String::new() } else { path::resolve("", chroot)? };
        settings.hosts = hosts;
        settings.acl =
            acl.unwrap_or_else(|| match settings.digest.as_ref().or(settings.sasl.as_ref()) {
                Some(_) => vec![Acl::creator()],
                None => vec![Acl::anyone(Permissions::ALL)],
            });
        validate_settings(&settings, info.label.as_deref()).map_err(Error::InvalidInput)?;
        let connect_timeout = settings.connect_timeout;
        Client::start(
            connector(settings)?,
            &chroot,
            keep_directories,
            connect_timeout,
            info,
            on_state_change,
        )
    }
}

fn validate_settings(settings: &Settings, label: Option<&str>) -> Result<(), String> {
    let digest = settings.digest.as_ref();
    let acl_bytes = settings.count_acl_bytes();
    let identities = digest.into_iter().chain(&settings.sasl);
    let identity_bytes = identities.map(|id| id.user.len() + id.password.len()).sum();
    if !(Duration::from_millis(1)..=MAX_SESSION_TIMEOUT).contains(&settings.session_timeout) {
        Err(format!("the session timeout is {:?}: give 1 ms to 24 hours", settings.session_timeout))
    } else if settings.connect_timeout.is_zero() {
        Err("the connect timeout is zero".to_owned())
    } else if let Some(bytes) = label.map(str::len).filter(|&bytes| bytes > MAX_LABEL_BYTES) {
        Err(format!("the label has {bytes} bytes: give at most {MAX_LABEL_BYTES}"))
    } else if settings.acl.iter().any(Acl::lacks_digest_hash) {
        Err("the id of a digest ACL entry is not USER:HASH: give the Base64 hash of \
             USER:PASSWORD, not the password"
            .to_owned())
    } else if !settings.acl.iter().any(|acl| acl.permissions.contains(Permissions::WRITE)) {
        Err("the ACL lets nobody write, which a lock needs to outlast a reconnect".to_owned())
    } else if acl_bytes.max(identity_bytes) > MAX_AUTH_BYTES {
        Err(format!("the ACL or the credentials are longer than {MAX_AUTH_BYTES} bytes"))
    } else {
        Ok(())
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A string that does not parse may contain a password.
        f.debug_struct("ClientBuilder")
            .field("hosts", &parse_connection_string(&self.hosts).ok())
            .field("label", &self.info.label)
            .field("session_timeout", &self.settings.session_timeout)
            .field("connect_timeout", &self.settings.connect_timeout)
            .finish_non_exhaustive()
    }
}
