//! What the compiler enforces, and the value that a lock guards.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use static_assertions::{assert_impl_all, assert_not_impl_any};
use zk_mutex::naive::{NaiveMutex, NaiveMutexGuard};
use zk_mutex::{
    BatchedMutex, BatchedMutexGuard, Canceller, Client, Error, Lease, OwnedZkMutexGuard,
    OwnedZkRwLockReadGuard, OwnedZkRwLockWriteGuard, OwnedZkSemaphorePermit, Request, TryLockError,
    ZkMutex, ZkMutexGuard, ZkRwLock, ZkRwLockReadGuard, ZkRwLockWriteGuard, ZkSemaphore,
    ZkSemaphorePermit,
};

use crate::support::{assert_busy, unique_path};
use crate::test_backend::{BUSY_WAIT_TIMEOUT, TestBackend};

assert_impl_all!(Client: Clone, Send, Sync);
assert_impl_all!(Error: std::error::Error, Send, Sync);
assert_impl_all!(TryLockError: std::error::Error, Send, Sync, From<Error>);

// As in std, a mutex makes a `Send` value shareable, and a read-write lock needs `Sync` too.
assert_impl_all!(ZkMutex<Cell<u8>>: Send, Sync);
assert_impl_all!(NaiveMutex<Cell<u8>>: Send, Sync);
assert_impl_all!(BatchedMutex<Cell<u8>>: Send, Sync);
assert_impl_all!(ZkRwLock<u8>: Send, Sync);
assert_impl_all!(ZkSemaphore: Send, Sync);
assert_not_impl_any!(ZkMutex<Rc<u8>>: Send, Sync);
assert_not_impl_any!(ZkRwLock<Cell<u8>>: Sync);

assert_not_impl_any!(ZkMutexGuard<'static, u8>: Send, Clone);
assert_not_impl_any!(NaiveMutexGuard<'static, u8>: Send, Clone);
assert_not_impl_any!(BatchedMutexGuard<'static, u8>: Send, Clone);
assert_not_impl_any!(ZkRwLockWriteGuard<'static, u8>: Send, Clone);
assert_not_impl_any!(ZkRwLockReadGuard<'static, u8>: Send, Clone, std::ops::DerefMut);
assert_not_impl_any!(ZkSemaphorePermit<'static>: Send, Clone);

assert_impl_all!(OwnedZkMutexGuard<Cell<u8>>: Send);
assert_impl_all!(OwnedZkMutexGuard<[u8]>: Send, Sync);
assert_impl_all!(OwnedZkRwLockWriteGuard<[u8]>: Send, Sync);
assert_impl_all!(OwnedZkRwLockReadGuard<[u8]>: Send, Sync);
assert_impl_all!(OwnedZkSemaphorePermit: Send, Sync);
assert_not_impl_any!(OwnedZkMutexGuard<Cell<u8>>: Sync, Clone);
assert_not_impl_any!(OwnedZkMutexGuard<Rc<u8>>: Send, Sync);
assert_not_impl_any!(OwnedZkRwLockReadGuard<u8>: Clone, std::ops::DerefMut);
assert_impl_all!(Request<OwnedZkMutexGuard<Cell<u8>>>: Future, Send, Sync, Unpin);
assert_impl_all!(Canceller: Clone, Send, Sync);
assert_impl_all!(Lease: Clone, Send, Sync);

on_both! {
    value_belongs_to_lock_object_instead_of_path,
    owned_and_borrowed_guards_share_one_value_of_any_size,
}

fn owned_and_borrowed_guards_share_one_value_of_any_size(backend: &TestBackend) {
    let client = backend.client();
    let mutex: Arc<ZkMutex<[u8]>> =
        Arc::new(ZkMutex::new(&client, unique_path("value"), [1, 2]).unwrap());
    mutex.lock_owned().unwrap()[0] = 3;
    assert_eq!(*mutex.lock().unwrap(), [3, 2]);

    let lock: Arc<ZkRwLock<[u8]>> =
        Arc::new(ZkRwLock::new(&client, unique_path("value"), [1, 2]).unwrap());
    let mut writer = lock.write_owned().unwrap();
    let (reader, mut next_writer) = (lock.request_read(), lock.request_write());
    writer[0] = 3;
    let former_writer = OwnedZkRwLockWriteGuard::downgrade(writer);
    assert_eq!(*reader.wait().unwrap(), [3, 2]);
    assert_busy(|| next_writer.wait_for(BUSY_WAIT_TIMEOUT));
    assert_eq!(*former_writer, [3, 2]);
    drop(former_writer);
    next_writer.wait().unwrap()[1] = 4;
    assert_eq!(*lock.read_owned().unwrap(), [3, 4]);
}

fn value_belongs_to_lock_object_instead_of_path(backend: &TestBackend) {
    let client = backend.client();
    macro_rules! check {
        ($type:ident :: $lock:ident $(, $more:expr)?) => {
            let path = unique_path("value");
            let mut one = $type::new(&client, &path, vec![1] $(, $more)?).unwrap();
            let other = $type::new(&client, &path, "other" $(, $more)?).unwrap();
            one.$lock().unwrap().push(2);
            assert_eq!(*other.$lock().unwrap(), "other");
            assert_eq!(*one.$lock().unwrap(), [1, 2]);
            one.get_mut().push(3);
            assert_eq!(one.into_inner(), [1, 2, 3]);
        };
    }
    check!(ZkMutex::lock);
    check!(NaiveMutex::lock);
    check!(BatchedMutex::lock, Duration::from_millis(5));
    check!(ZkRwLock::write);
}
