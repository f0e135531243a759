//! Every lock type behind one pair of traits, so that a test is written once.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use zk_mutex::naive::{NaiveMutex, NaiveMutexGuard};
use zk_mutex::{
    BatchedMutex, BatchedMutexGuard, Canceller, Client, Error, Lease, OwnedZkMutexGuard,
    OwnedZkRwLockReadGuard, OwnedZkRwLockWriteGuard, OwnedZkSemaphorePermit, Request, TryLockError,
    ZkMutex, ZkMutexGuard, ZkRwLock, ZkRwLockReadGuard, ZkRwLockWriteGuard, ZkSemaphore,
    ZkSemaphorePermit,
};

use crate::support::{TEST_TIMEOUT, Task, unique_path, wait_until};
use crate::test_backend::{TestBackend, enqueue};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Mutex,
    Naive,
    Batched,
    Writer,
    Reader,
    /// With one permit.
    Semaphore,
    /// `lock_all` over the path and a sibling that sorts before it.
    All,
}

pub const KINDS: [Kind; 7] = {
    use Kind::*;
    [Mutex, Naive, Batched, Writer, Reader, Semaphore, All]
};

pub trait AnyLock: Debug + Send + Sync {
    fn lock(&self) -> Result<Guard<'_>, Error>;
    fn try_lock(&self) -> Result<Guard<'_>, TryLockError>;
    fn try_lock_for(&self, timeout: Duration) -> Result<Guard<'_>, TryLockError>;
    fn try_lock_until(&self, deadline: Instant) -> Result<Guard<'_>, TryLockError>;
    fn path(&self) -> &str;
}

pub type Guard<'a> = Box<dyn AnyGuard + 'a>;

pub trait AnyGuard: Debug {
    fn ensure_held(&self) -> Result<(), Error>;
    fn lease_remaining(&self) -> Duration;
    fn hold_for(&self, duration: Duration) -> Result<(), Error>;
    fn fencing_token(&self) -> Result<i64, Error>;
    fn lease(&self) -> Lease;
    fn on_lost(&self, callback: Box<dyn FnOnce() + Send>);
    fn unlock(self: Box<Self>) -> Result<(), Error>;
    fn release_in_background(self: Box<Self>);
}

pub type OwnedGuard = Box<dyn AnyGuard + Send>;

/// A [`Request`] for any guard.
pub trait AnyRequest: Debug + Send {
    fn wait(self: Box<Self>) -> Result<OwnedGuard, Error>;
    fn wait_for(&mut self, timeout: Duration) -> Result<OwnedGuard, TryLockError>;
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<OwnedGuard, Error>>;
    fn canceller(&self) -> Canceller;
}

impl<G: AnyGuard + Send + 'static> AnyRequest for Request<G> {
    fn wait(self: Box<Self>) -> Result<OwnedGuard, Error> {
        Ok(Box::new(Request::wait(*self)?))
    }

    fn wait_for(&mut self, timeout: Duration) -> Result<OwnedGuard, TryLockError> {
        Ok(Box::new(Request::wait_for(self, timeout)?))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<OwnedGuard, Error>> {
        Future::poll(Pin::new(self), cx).map_ok(|guard| Box::new(guard) as OwnedGuard)
    }

    fn canceller(&self) -> Canceller {
        Request::canceller(self)
    }
}

impl Kind {
    pub fn open(self, client: &Client, path: &str) -> Result<Arc<dyn AnyLock>, Error> {
        let slice = Duration::from_millis(5);
        Ok(match self {
            Self::Mutex => Arc::new(ZkMutex::new(client, path, ())?),
            Self::Naive => Arc::new(NaiveMutex::new(client, path, ())?),
            Self::Batched => Arc::new(BatchedMutex::new(client, path, (), slice)?),
            Self::Writer => Arc::new(Writer(ZkRwLock::new(client, path, ())?)),
            Self::Reader => Arc::new(Reader(ZkRwLock::new(client, path, ())?)),
            Self::Semaphore => Arc::new(ZkSemaphore::new(client, path, 1)?),
            Self::All => Arc::new(All([
                ZkMutex::new(client, path, ())?,
                ZkMutex::new(client, format_sibling_path(path), ())?,
            ])),
        })
    }
}

fn format_sibling_path(path: &str) -> String {
    format!("/also{path}")
}

/// One lock type on a unique path.
pub struct Case {
    pub kind: Kind,
    pub path: String,
    pub observer: Client,
}

/// Runs `test` for all lock types concurrently, each on a thread that is named after its type.
pub fn for_every_kind(backend: &TestBackend, test: impl Fn(&Case) + Sync) {
    for_kinds(&KINDS, backend, test);
}

/// Like [`for_every_kind`], for the lock types that support [`Case::request`].
pub fn for_every_request(backend: &TestBackend, test: impl Fn(&Case) + Sync) {
    for_kinds(&[Kind::Mutex, Kind::Writer, Kind::Reader, Kind::Semaphore], backend, test);
}

fn for_kinds(kinds: &[Kind], backend: &TestBackend, test: impl Fn(&Case) + Sync) {
    let observer = backend.client();
    thread::scope(|scope| {
        for &kind in kinds {
            let case = Case { kind, path: unique_path("lock"), observer: observer.clone() };
            let name = format!("{} for {kind:?}", thread::current().name().unwrap_or("a test"));
            let test = &test;
            thread::Builder::new().name(name).spawn_scoped(scope, move || test(&case)).unwrap();
        }
    });
}

impl Case {
    pub fn open(&self, client: &Client) -> Arc<dyn AnyLock> {
        self.kind.open(client, &self.path).unwrap()
    }

    /// Creates a request that is the only owner of its lock.
    pub fn request(&self, client: &Client) -> Box<dyn AnyRequest> {
        let path = &self.path;
        let rw_lock = || Arc::new(ZkRwLock::new(client, path, ()).unwrap());
        match self.kind {
            Kind::Mutex => Box::new(Arc::new(ZkMutex::new(client, path, ()).unwrap()).request()),
            Kind::Writer => Box::new(rw_lock().request_write()),
            Kind::Reader => Box::new(rw_lock().request_read()),
            Kind::Semaphore => {
                Box::new(Arc::new(ZkSemaphore::new(client, path, 1).unwrap()).request())
            }
            kind => panic!("{kind:?} has no request"),
        }
    }

    /// Opens a lock that conflicts with this kind: the same kind, or a writer for a reader.
    pub fn open_conflicting(&self, client: &Client) -> Arc<dyn AnyLock> {
        let kind = if self.kind == Kind::Reader { Kind::Writer } else { self.kind };
        kind.open(client, &self.path).unwrap()
    }

    /// Spawns `work` on a lock of `client`, and returns once it waits behind the holder.
    pub fn spawn_waiter<T: Send + 'static>(
        &self,
        client: &Client,
        work: impl FnOnce(&dyn AnyLock) -> T + Send + 'static,
    ) -> Task<T> {
        let lock = self.open(client);
        let work = move || work(&*lock);
        match self.kind {
            Kind::Naive => {
                // A naive lock waits without a node, after a failed create and a watch request.
                let before = client.stats().requests;
                let task = Task::spawn(work);
                wait_until("the task has sent its create and its watch", TEST_TIMEOUT, || {
                    client.stats().requests >= before + 2
                });
                task
            }
            Kind::All => enqueue(&self.observer, &format_sibling_path(&self.path), work),
            _ => enqueue(&self.observer, &self.path, work),
        }
    }

    /// Counts the nodes under this lock's directories, contenders or not.
    pub fn count_nodes(&self) -> usize {
        let count_children = |path: &str| {
            self.observer.contenders(path).unwrap().len()
                + self.observer.subdirectories(path).unwrap().len()
        };
        count_children(&self.path)
            + if self.kind == Kind::All {
                count_children(&format_sibling_path(&self.path))
            } else {
                0
            }
    }

    #[track_caller]
    pub fn wait_until_empty(&self) {
        wait_until("no node is left", TEST_TIMEOUT, || self.count_nodes() == 0);
    }
}

#[derive(Debug)]
struct Writer(ZkRwLock<()>);

#[derive(Debug)]
struct Reader(ZkRwLock<()>);

#[derive(Debug)]
struct All([ZkMutex<()>; 2]);

/// Implements [`AnyLock`] with four functions whose first argument is `$target`.
macro_rules! lock {
    ($type:ty, |$this:ident| $target:expr, $path:expr,
     $lock:path, $try:path, $try_for:path, $try_until:path) => {
        impl AnyLock for $type {
            fn lock(&self) -> Result<Guard<'_>, Error> {
                let $this = self;
                Ok(Box::new($lock($target)?))
            }

            fn try_lock(&self) -> Result<Guard<'_>, TryLockError> {
                let $this = self;
                Ok(Box::new($try($target)?))
            }

            fn try_lock_for(&self, timeout: Duration) -> Result<Guard<'_>, TryLockError> {
                let $this = self;
                Ok(Box::new($try_for($target, timeout)?))
            }

            fn try_lock_until(&self, deadline: Instant) -> Result<Guard<'_>, TryLockError> {
                let $this = self;
                Ok(Box::new($try_until($target, deadline)?))
            }

            fn path(&self) -> &str {
                let $this = self;
                $path
            }
        }
    };
    ($($mutex:ident),*) => {$(
        lock! { $mutex<()>, |this| this, $mutex::path(this),
            $mutex::lock, $mutex::try_lock, $mutex::try_lock_for, $mutex::try_lock_until }
    )*};
}

lock! { ZkMutex, NaiveMutex, BatchedMutex }
lock! { Writer, |this| &this.0, this.0.path(),
ZkRwLock::write, ZkRwLock::try_write, ZkRwLock::try_write_for, ZkRwLock::try_write_until }
lock! { Reader, |this| &this.0, this.0.path(),
ZkRwLock::read, ZkRwLock::try_read, ZkRwLock::try_read_for, ZkRwLock::try_read_until }
lock! { ZkSemaphore, |this| this, ZkSemaphore::path(this), ZkSemaphore::acquire,
ZkSemaphore::try_acquire, ZkSemaphore::try_acquire_for, ZkSemaphore::try_acquire_until }
lock! { All, |this| &this.0, this.0[0].path(), zk_mutex::lock_all,
zk_mutex::try_lock_all, zk_mutex::try_lock_all_for, zk_mutex::try_lock_all_until }

macro_rules! held {
    ($($guard:ty),*) => {$(
        impl AnyGuard for $guard {
            fn ensure_held(&self) -> Result<(), Error> {
                <$guard>::ensure_held(self)
            }

            fn lease_remaining(&self) -> Duration {
                <$guard>::lease_remaining(self)
            }

            fn hold_for(&self, duration: Duration) -> Result<(), Error> {
                <$guard>::hold_for(self, duration)
            }

            fn fencing_token(&self) -> Result<i64, Error> {
                <$guard>::fencing_token(self)
            }

            fn unlock(self: Box<Self>) -> Result<(), Error> {
                <$guard>::unlock(*self)
            }

            fn release_in_background(self: Box<Self>) {
                <$guard>::release_in_background(*self)
            }

            fn lease(&self) -> Lease {
                <$guard>::lease(self)
            }

            fn on_lost(&self, callback: Box<dyn FnOnce() + Send>) {
                <$guard>::on_lost(self, callback)
            }
        }
    )*};
}

held! {
    ZkMutexGuard<'_, ()>, NaiveMutexGuard<'_, ()>, BatchedMutexGuard<'_, ()>,
    ZkRwLockWriteGuard<'_, ()>, ZkRwLockReadGuard<'_, ()>, ZkSemaphorePermit<'_>,
    OwnedZkMutexGuard<()>, OwnedZkRwLockWriteGuard<()>, OwnedZkRwLockReadGuard<()>,
    OwnedZkSemaphorePermit
}

impl AnyGuard for Vec<ZkMutexGuard<'_, ()>> {
    fn ensure_held(&self) -> Result<(), Error> {
        self.iter().try_for_each(ZkMutexGuard::ensure_held)
    }

    fn lease_remaining(&self) -> Duration {
        self.iter().map(ZkMutexGuard::lease_remaining).min().unwrap()
    }

    fn hold_for(&self, duration: Duration) -> Result<(), Error> {
        self[0].hold_for(duration)
    }

    fn fencing_token(&self) -> Result<i64, Error> {
        self[0].fencing_token()
    }

    fn unlock(self: Box<Self>) -> Result<(), Error> {
        self.into_iter().try_for_each(ZkMutexGuard::unlock)
    }

    fn release_in_background(self: Box<Self>) {
        self.into_iter().for_each(ZkMutexGuard::release_in_background);
    }

    fn lease(&self) -> Lease {
        self[0].lease()
    }

    fn on_lost(&self, callback: Box<dyn FnOnce() + Send>) {
        self[0].on_lost(callback);
    }
}
