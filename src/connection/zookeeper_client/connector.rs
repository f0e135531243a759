//! One connection attempt, as a future on the I/O thread: find the endpoint, perform the handshake,
//! and explain a failure.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use zookeeper_client as zk;

use super::handshake::{Endpoint, perform_handshake};
use super::history::AttemptHistory;
use super::io_thread::{IoThread, run_with_timeout};
use super::mute::mute_tracing;
use super::session::{self, EstablishedSession};
use super::{probe, request};
use crate::Error;
use crate::connection::resolver::{LookupResult, Resolver, select_address};
use crate::connection::{
    ConnectAttempt, ConnectTarget, ConnectionInfo, Connector, Events, Host, OnResult, Opened,
    ServerSessionId, Settings,
};

/// Half of a server's default `globalOutstandingLimit`, approximately.
const WINDOW: usize = 512;

/// The crate limits the handshake to 3/5 of the requested timeout, whatever the server grants.
const MIN_SESSION_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ClientConnector {
    settings: Settings,
    options: zk::Connector,
    acl: Vec<zk::Acl>,
    #[cfg(feature = "tls")]
    tls: Option<super::tls::ConfigLoader>,
    io_thread: Arc<IoThread>,
    resolver: Resolver,
    history: Mutex<AttemptHistory>,
}

/// The content of this backend's `SessionKey`.
struct SessionToResume {
    session: zk::SessionInfo,
    granted_timeout: Duration,
}

impl Connector for ClientConnector {
    fn servers(&self) -> Vec<String> {
        self.settings.hosts.iter().map(Host::to_string).collect()
    }

    #[cfg(feature = "serde")]
    fn acl_bytes(&self) -> usize {
        self.settings.count_acl_bytes()
    }

    fn connect(self: Arc<Self>, attempt: ConnectAttempt) {
        self.io_thread.clone().spawn(move || async move { self.run_attempt(attempt).await });
    }
}

impl ClientConnector {
    /// Starts the threads that all later attempts need. `options` has the credentials.
    pub fn new(settings: Settings, options: zk::Connector) -> Result<Self, Error> {
        Ok(Self {
            options,
            acl: settings.acl.iter().map(request::translate_acl).collect(),
            #[cfg(feature = "tls")]
            tls: settings.tls.clone().map(super::tls::ConfigLoader::new).transpose()?,
            io_thread: IoThread::get_shared()?,
            resolver: Resolver::new(&settings.hosts)?,
            history: Mutex::default(),
            settings,
        })
    }

    async fn run_attempt(&self, attempt: ConnectAttempt) {
        let ConnectAttempt { target, resume, events, on_result, .. } = attempt;
        let resume = resume.as_ref().and_then(|key| key.downcast_ref::<SessionToResume>());
        let endpoint = match self.find_endpoint(target, resume.is_some()).await {
            Ok(endpoint) => endpoint,
            Err(error) => return on_result(Err(error)),
        };
        let (options, timeout) = self.configure_handshake(resume);
        match perform_handshake(options, &endpoint, timeout).await {
            Ok(established) => {
                self.record_success(target, &endpoint);
                on_result(Ok(self.start_connection(established, events)));
            }
            Err(zk::Error::NoHosts) if resume.is_some() => {
                let cause = self.history.lock().get_last_cause(target.server);
                on_result(Err(cause));
            }
            Err(zk::Error::NoHosts) => self.report_cause(target.server, &endpoint, on_result).await,
            Err(zk::Error::AuthFailed) => on_result(Err(self.settings.authentication_error())),
            Err(error) => on_result(Err(Error::Unavailable(error.to_string()))),
        }
    }

    /// A resume goes to the address on which `target` has last succeeded, without a lookup.
    async fn find_endpoint(
        &self,
        target: ConnectTarget,
        is_resume: bool,
    ) -> Result<Endpoint, Error> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            let host = self.settings.hosts[target.server].clone();
            let config = tls.load_config(host).await?;
            return Ok(Endpoint::Tls(Box::new(config)));
        }
        if is_resume && let Some(address) = self.history.lock().find_address(target) {
            return Ok(Endpoint::Plain(address));
        }
        select_address(self.resolve_addresses(target.server).await?, target.pass)
            .map(Endpoint::Plain)
    }

    async fn resolve_addresses(&self, server: usize) -> LookupResult {
        let (sender, receiver) = oneshot::channel();
        let (is_reconnect, timeout) =
            (self.history.lock().has_connected, self.settings.attempt_timeout());
        let listener = move |result| _ = sender.send(result);
        let lookup = self.resolver.start_lookup(server, is_reconnect, timeout, listener);
        let result = run_with_timeout(lookup.timeout, receiver).await;
        lookup.finish(result.and_then(Result::ok))
    }

    /// Returns the options and the timeout. The engine decides how long it waits for a resume, so
    /// a short connect timeout, or a short requested session timeout, must not end one earlier.
    fn configure_handshake(&self, resume: Option<&SessionToResume>) -> (zk::Connector, Duration) {
        let mut options = self.options.clone();
        let mut session_timeout = self.settings.session_timeout.max(MIN_SESSION_TIMEOUT);
        let mut handshake_timeout = self.settings.attempt_timeout();
        if let Some(SessionToResume { session, granted_timeout }) = resume {
            options = options.with_session(session.clone());
            session_timeout = session_timeout.max(*granted_timeout);
            handshake_timeout = handshake_timeout.max(*granted_timeout);
        }
        // The crate's connection timeout is the idle time after which it drops a connection. It uses
        // the given value if that is at most 3/5 of the granted timeout, and otherwise 2/5. As the
        // session timeout, it reports the larger of the connection timeout and the granted one.
        let idle_timeout = Duration::from_millis(session_timeout.as_millis() as u64) * 3 / 5;
        let options =
            options.with_session_timeout(session_timeout).with_connection_timeout(idle_timeout);
        (options, handshake_timeout)
    }

    fn record_success(&self, target: ConnectTarget, endpoint: &Endpoint) {
        self.history.lock().record_success();
        match endpoint {
            Endpoint::Plain(address) => {
                self.history.lock().record_address(target, *address);
                self.resolver.prefetch_addresses();
            }
            #[cfg(feature = "tls")]
            Endpoint::Tls(_) => {}
        }
    }

    fn start_connection(&self, established: EstablishedSession, events: Events) -> Opened {
        let client = &established.client;
        let (session, granted_timeout) = (client.session().clone(), client.session_timeout());
        let info = ConnectionInfo {
            start_delay: Duration::ZERO,
            timeout: granted_timeout,
            server_session_id: ServerSessionId(Some(client.session_id().0)),
            key: Some(Arc::new(SessionToResume { session, granted_timeout })),
            max_in_flight: WINDOW,
            keeps_order: true,
            has_multi: true,
        };
        let connection =
            session::start_connection(&self.io_thread, established, self.acl.clone(), events);
        Opened { connection, info }
    }

    /// Reports a failure for which the crate gives no cause. A client that has had a session must
    /// try the next server at once, so it reports what an earlier probe found, and probes afterwards.
    async fn report_cause(&self, server: usize, endpoint: &Endpoint, on_result: OnResult) {
        let has_connected = self.history.lock().has_connected;
        if !has_connected {
            return on_result(Err(self.probe_endpoint(server, endpoint).await));
        }
        let last_cause = self.history.lock().get_last_cause(server);
        let should_probe = self.history.lock().start_probe_if_due(server);
        on_result(Err(last_cause));
        if should_probe {
            let cause = self.probe_endpoint(server, endpoint).await;
            self.history.lock().finish_probe(server, cause);
        }
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    async fn probe_endpoint(&self, server: usize, endpoint: &Endpoint) -> Error {
        let find_cause = async {
            match endpoint {
                Endpoint::Plain(address) => probe::explain_plain_failure(*address).await,
                #[cfg(feature = "tls")]
                Endpoint::Tls(config) => match self.resolve_addresses(server).await {
                    Ok(addresses) => config.explain_failure(&addresses).await,
                    Err(error) => error,
                },
            }
        };
        // A subscriber may also receive what rustls logs.
        let cause =
            run_with_timeout(self.settings.attempt_timeout(), mute_tracing(find_cause)).await;
        cause.unwrap_or_else(|| Error::Unavailable("no answer".to_owned()))
    }
}
