//! Verifies that a session's server has the properties that the probe reported.
//!
//! Behind a load balancer, the probe and the session can reach different servers. A lease that is
//! computed from another server's timeout can outlast its session, and then two clients hold one
//! lock. A session's id identifies its server, but the crate exposes the id only as the owner of a
//! node. So the check runs on the first ephemeral node, before the engine learns of that node.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use zookeeper::{Stat, ZkError, ZkResult, ZooKeeper};

use super::connect_gate::{ConnectGate, ConnectPermit};
use super::probe::{self, Probe, ProbeResult, ServerProperties};
use crate::Error;
use crate::connection::{ErrorCode, Reply, Response, ServerRequest, Settings};

/// The maximum number of probes that try to reach a specific server behind a load balancer.
const MAX_PROBES: usize = 32;
/// The connection ends if the check is throttled this many times.
const MAX_THROTTLE_RETRIES: usize = 100;
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// Probes servers for one client. If a check finds stricter properties than were assumed, later
/// connections use those.
pub(super) struct ServerInspector {
    pub settings: Settings,
    strictest: Mutex<Option<ServerProperties>>,
    gate: ConnectGate,
}

impl ServerInspector {
    pub fn new(settings: Settings) -> Self {
        Self { settings, strictest: Mutex::new(None), gate: ConnectGate::default() }
    }

    /// Probes `address`. Returns the check for the session that the caller opens next, and the
    /// permit to keep until that session is open.
    pub fn inspect_server(
        self: &Arc<Self>,
        address: SocketAddr,
    ) -> Result<(ServerCheck, ConnectPermit<'_>), Error> {
        self.gate.ensure_free(address)?;
        let start = Instant::now();
        let probe = Probe::open(address, &self.settings)?;
        // The permit allows for the remaining steps at the handshake's speed. It is capped so that
        // an attempt that hangs cannot use up the lease.
        let duration = (start.elapsed() * 4).min(self.settings.session_timeout / 4);
        let permit = self.gate.acquire(address, duration)?;
        let ProbeResult { server, properties } = probe.read_properties()?;
        let properties =
            self.strictest.lock().map_or(properties, |known| known.merge_stricter(properties));
        let (is_verified, creates, session_id) = Default::default();
        Ok((
            ServerCheck {
                properties,
                server,
                address,
                inspector: self.clone(),
                is_verified,
                creates,
                session_id,
            },
            permit,
        ))
    }
}

/// The properties that are assumed for one session, and the state of their verification.
pub(super) struct ServerCheck {
    pub properties: ServerProperties,
    /// The id of the server that was probed.
    server: u8,
    address: SocketAddr,
    inspector: Arc<ServerInspector>,
    is_verified: OnceLock<bool>,
    /// Read-locked by each ephemeral create until its node has been checked.
    creates: RwLock<()>,
    /// The owner of the first node, until it has been reported.
    session_id: Mutex<Option<i64>>,
}

impl ServerCheck {
    pub fn take_session_id(&self) -> Option<i64> {
        self.session_id.lock().take()
    }

    /// Runs `request` through `send_request`, and delays a reply that could reveal an unverified node.
    /// `None` means that the connection must end.
    pub fn run_request(
        &self,
        client: &ZooKeeper,
        request: ServerRequest,
        send_request: impl FnOnce(ServerRequest) -> Option<Reply>,
    ) -> Option<Reply> {
        let reply = match request {
            _ if self.is_verified.get().is_some() => send_request(request),
            ServerRequest::Create { mode, .. } if mode.is_ephemeral() => {
                let _unchecked = self.creates.read();
                match send_request(request)? {
                    Ok(Response::Created(path, _)) => self.check_node(client, path),
                    refusal => Some(refusal),
                }
            }
            // The reply may include a node whose check is in progress.
            ServerRequest::Get { .. } | ServerRequest::List { .. } => {
                let reply = send_request(request);
                drop(self.creates.write());
                reply
            }
            _ => send_request(request),
        };
        reply.filter(|_| self.is_verified.get() != Some(&false))
    }

    /// Verifies the server that owns the new node at `path`, and returns the reply to its create.
    fn check_node(&self, client: &ZooKeeper, path: String) -> Option<Reply> {
        let mut czxid = None;
        if self.is_verified.get().is_none() {
            match read_stat_with_retries(client, &path) {
                Ok(Some(stat)) => {
                    czxid = Some(stat.czxid);
                    *self.session_id.lock() = Some(stat.ephemeral_owner);
                    self.is_verified.get_or_init(|| {
                        self.verify_server(probe::get_server_id(stat.ephemeral_owner))
                    });
                }
                // The node was deleted, so no lock can depend on it.
                Ok(None) => {}
                // No lock may depend on a node that cannot be checked.
                Err(ZkError::NoAuth) => {
                    client.delete(&path, None).ok()?;
                    return Some(Err(ErrorCode::NoAuth));
                }
                Err(_) => return None,
            }
        }
        Some(Ok(Response::Created(path, czxid)))
    }

    fn verify_server(&self, server: u8) -> bool {
        if server == self.server {
            return true;
        }
        let run_probe = |_| {
            Probe::open(self.address, &self.inspector.settings)
                .and_then(Probe::read_properties)
                .ok()
        };
        let Some(probed) =
            (0..MAX_PROBES).filter_map(run_probe).find(|probed| probed.server == server)
        else {
            return false;
        };
        let needed = self.properties.merge_stricter(probed.properties);
        if needed != self.properties {
            *self.inspector.strictest.lock() = Some(needed);
        }
        needed == self.properties
    }
}

/// Retries a throttled read here. Reporting `Throttled` would make the engine repeat a create that
/// has succeeded.
fn read_stat_with_retries(client: &ZooKeeper, path: &str) -> ZkResult<Option<Stat>> {
    for _ in 0..MAX_THROTTLE_RETRIES {
        match client.exists(path, false) {
            Err(ZkError::Unimplemented) => std::thread::sleep(RETRY_DELAY),
            result => return result,
        }
    }
    Err(ZkError::Unimplemented)
}
