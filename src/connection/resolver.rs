//! Resolves host names on a small pool of threads, and keeps the last addresses of each name.
//!
//! Each attempt asks for a lookup, so that clients follow a name that moves. All clients of the
//! process share the lookup that is in progress. A reconnect waits only briefly for it, and uses
//! the last addresses if it is slow or fails. A client's first connection never does, because no
//! zxid check would tell it that an address now belongs to another ensemble.

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Host;
use super::pool::{self, Pool};
use crate::Error;

/// A reconnect waits for a lookup until that has run for this long.
const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(100);

static NAMES: LazyLock<Mutex<FxHashMap<Host, Weak<Name>>>> = LazyLock::new(Mutex::default);

/// The addresses of a host, or the reason why it has none.
pub(super) type LookupResult = Result<Vec<SocketAddr>, Error>;

/// The addresses of one client's servers.
pub(super) struct Resolver(Vec<HostSource>);

enum HostSource {
    Address(SocketAddr),
    Name(Arc<Name>),
}

struct Name {
    resolve: Box<dyn Fn() -> LookupResult + Send + Sync>,
    pool: Arc<Pool>,
    state: Mutex<NameState>,
}

#[derive(Default)]
struct NameState {
    last_addresses: Option<Vec<SocketAddr>>,
    /// Set while a lookup is in progress.
    lookup_started_at: Option<Instant>,
    listeners: Vec<Box<dyn FnOnce(LookupResult) + Send>>,
}

/// A lookup, for whose result the caller waits at most [`Self::timeout`].
pub(super) struct PendingLookup {
    pub timeout: Duration,
    fallback: Option<Vec<SocketAddr>>,
}

impl Resolver {
    pub fn new(hosts: &[Host]) -> Result<Self, Error> {
        let create_source = |host: &Host| match host.name.parse() {
            Ok(ip) => Ok(HostSource::Address(SocketAddr::new(ip, host.port))),
            Err(_) => Name::get_shared(host).map(HostSource::Name),
        };
        hosts.iter().map(create_source).collect::<Result<_, _>>().map(Self)
    }

    /// Passes the addresses of `server` to `listener`, on any thread. Does not block.
    pub fn start_lookup(
        &self,
        server: usize,
        is_reconnect: bool,
        timeout: Duration,
        listener: impl FnOnce(LookupResult) + Send + 'static,
    ) -> PendingLookup {
        match &self.0[server] {
            HostSource::Address(address) => listener(Ok(vec![*address])),
            HostSource::Name(name) => {
                let started_at = name.start_lookup(Box::new(listener));
                let fallback = name.state.lock().last_addresses.clone();
                if is_reconnect && fallback.is_some() {
                    let timeout = MAX_RECONNECT_DELAY.saturating_sub(started_at.elapsed());
                    return PendingLookup { timeout, fallback };
                }
            }
        }
        PendingLookup { timeout, fallback: None }
    }

    /// Starts a lookup for each name that has no address yet, for a later reconnect.
    pub fn prefetch_addresses(&self) {
        for source in &self.0 {
            if let HostSource::Name(name) = source
                && name.state.lock().last_addresses.is_none()
            {
                name.start_lookup(Box::new(drop));
            }
        }
    }
}

impl PendingLookup {
    /// Returns the addresses to use. `result` is `None` if the lookup has timed out.
    pub fn finish(self, result: Option<LookupResult>) -> LookupResult {
        let result = result
            .unwrap_or_else(|| Err(Error::Unavailable("the name lookup timed out".to_owned())));
        result.or_else(|error| self.fallback.ok_or(error))
    }
}

/// Selects a different one of `addresses` for each `pass`.
pub(super) fn select_address(
    mut addresses: Vec<SocketAddr>,
    pass: usize,
) -> Result<SocketAddr, Error> {
    // Sorting keeps a name server's own rotation from cancelling the rotation by `pass`.
    addresses.sort_unstable();
    addresses.dedup();
    let index = pass.checked_rem(addresses.len());
    index
        .map(|index| addresses[index])
        .ok_or_else(|| Error::Unavailable("the name has no address".into()))
}

impl Name {
    fn get_shared(host: &Host) -> Result<Arc<Self>, Error> {
        let mut names = NAMES.lock();
        if let Some(name) = names.get(host).and_then(Weak::upgrade) {
            return Ok(name);
        }
        let owned_host = host.clone();
        let name = Self::new(move || owned_host.resolve_addresses())?;
        names.retain(|_, name| name.strong_count() > 0);
        names.insert(host.clone(), Arc::downgrade(&name));
        Ok(name)
    }

    fn new(resolve: impl Fn() -> LookupResult + Send + Sync + 'static) -> Result<Arc<Self>, Error> {
        let pool = pool::get_shared_pool()?;
        Ok(Arc::new(Self { resolve: Box::new(resolve), pool, state: Mutex::default() }))
    }

    /// Joins the lookup in progress, if there is one. Returns when the lookup started.
    fn start_lookup(self: &Arc<Self>, listener: Box<dyn FnOnce(LookupResult) + Send>) -> Instant {
        let mut state = self.state.lock();
        state.listeners.push(listener);
        *state.lookup_started_at.get_or_insert_with(|| {
            let name = self.clone();
            self.pool.run(move |on_unblocked| {
                let result = (name.resolve)();
                on_unblocked();
                name.finish_lookup(&result);
            });
            Instant::now()
        })
    }

    fn finish_lookup(&self, result: &LookupResult) {
        let mut state = self.state.lock();
        state.lookup_started_at = None;
        if let Ok(addresses) = result {
            state.last_addresses = Some(addresses.clone());
        }
        let listeners = mem::take(&mut state.listeners);
        drop(state);
        listeners.into_iter().for_each(|listener| listener(result.clone()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver, Sender};

    use super::*;

    const TEST_TIMEOUT: Duration = Duration::from_secs(60);

    /// Returns a resolver for one name, each of whose lookups waits for a result from the sender.
    fn create_resolver() -> (Resolver, Sender<LookupResult>) {
        let (sender, results) = mpsc::channel();
        let results = Mutex::new(results);
        let name = Name::new(move || results.lock().recv().unwrap_or(Ok(Vec::new()))).unwrap();
        (Resolver(vec![HostSource::Name(name)]), sender)
    }

    fn start_lookup(
        resolver: &Resolver,
        is_reconnect: bool,
    ) -> (PendingLookup, Receiver<LookupResult>) {
        let (sender, receiver) = mpsc::channel();
        let listener = move |result| _ = sender.send(result);
        (resolver.start_lookup(0, is_reconnect, TEST_TIMEOUT, listener), receiver)
    }

    fn wait_for_result(
        (lookup, receiver): (PendingLookup, Receiver<LookupResult>),
    ) -> LookupResult {
        lookup.finish(Some(receiver.recv_timeout(TEST_TIMEOUT).unwrap()))
    }

    fn create_addresses(port: u16) -> LookupResult {
        Ok(vec![SocketAddr::from(([127, 0, 0, 1], port))])
    }

    #[test]
    fn only_a_reconnect_uses_the_last_addresses_after_a_slow_or_failed_lookup() {
        let (resolver, results) = create_resolver();
        resolver.prefetch_addresses();
        let first_lookup = start_lookup(&resolver, false);
        results.send(create_addresses(1)).unwrap();
        assert_eq!(wait_for_result(first_lookup), create_addresses(1));

        let (slow_lookup, _) = start_lookup(&resolver, true);
        assert!(slow_lookup.timeout <= MAX_RECONNECT_DELAY);
        assert_eq!(slow_lookup.finish(None), create_addresses(1));

        // One result answers all three lookups.
        let [reconnect, first_connect] = [true, false].map(|flag| start_lookup(&resolver, flag));
        let failure = Err(Error::Unavailable("no name server".to_owned()));
        results.send(failure.clone()).unwrap();
        assert_eq!(wait_for_result(reconnect), create_addresses(1));
        assert_eq!(wait_for_result(first_connect), failure);
    }

    #[test]
    fn reconnect_follows_a_name_that_has_moved() {
        let (resolver, results) = create_resolver();
        for port in [1, 2] {
            results.send(create_addresses(port)).unwrap();
            assert_eq!(wait_for_result(start_lookup(&resolver, true)), create_addresses(port));
        }
    }
}
