//! What code that was written for `std::sync` expects of locks, guards and errors.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::panic::{RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use static_assertions::{assert_impl_all, assert_not_impl_any};
use zk_mutex::naive::NaiveMutex;
use zk_mutex::{
    BatchedMutex, Client, Error, Lease, OwnedZkMutexGuard, StoredMutex, TryLockError, ZkMutex,
    ZkMutexGuard, ZkRwLock, ZkSemaphore,
};

use crate::support::{TEST_TIMEOUT, Task, assert_busy, assert_free, unique_path};
use crate::test_backend::wait_for_contenders;
use crate::test_backend::{BUSY_WAIT_TIMEOUT, TestBackend};

assert_impl_all!(Client: UnwindSafe, RefUnwindSafe);
assert_impl_all!(Lease: UnwindSafe, RefUnwindSafe);
assert_impl_all!(ZkMutex<Vec<u8>>: UnwindSafe, RefUnwindSafe);
assert_impl_all!(ZkRwLock<u8>: UnwindSafe, RefUnwindSafe);
assert_impl_all!(BatchedMutex<u8>: UnwindSafe, RefUnwindSafe);
assert_impl_all!(NaiveMutex<u8>: UnwindSafe, RefUnwindSafe);
assert_impl_all!(ZkSemaphore: UnwindSafe, RefUnwindSafe);
assert_impl_all!(StoredMutex<u8>: UnwindSafe, RefUnwindSafe);
assert_impl_all!(ZkMutexGuard<'static, u8>: UnwindSafe, RefUnwindSafe);
assert_impl_all!(OwnedZkMutexGuard<u8>: UnwindSafe, RefUnwindSafe);
assert_not_impl_any!(ZkMutex<Cell<u8>>: RefUnwindSafe);
assert_not_impl_any!(ZkMutexGuard<'static, Cell<u8>>: UnwindSafe, RefUnwindSafe);

on_both! {
    guards_display_their_value,
    lock_is_free_after_a_caught_panic,
    try_forms_return_owned_guards,
}

fn guards_display_their_value(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("display"));
    let mutex = Arc::new(ZkMutex::new(&client, &path, 0).unwrap());
    let lock = Arc::new(ZkRwLock::new(&client, &path, 0).unwrap());
    let batched = BatchedMutex::new(&client, &path, 0, Duration::ZERO).unwrap();
    let naive = NaiveMutex::new(&client, &path, 0).unwrap();
    let stored = StoredMutex::<u8>::new(&client, &path).unwrap();
    macro_rules! assert_displayed {
        ($($guard:expr),*) => {$(assert_eq!(format!("{:>3}", $guard.unwrap()), "  0");)*};
    }
    assert_displayed!(
        mutex.lock(),
        mutex.lock_owned(),
        batched.lock(),
        naive.lock(),
        stored.lock()
    );
    assert_displayed!(lock.read(), lock.write(), lock.read_owned(), lock.write_owned());
}

fn lock_is_free_after_a_caught_panic(backend: &TestBackend) {
    let client = backend.client();
    let mutex = ZkMutex::new(&client, unique_path("unwind"), 0).unwrap();
    let outcome = catch_unwind(|| {
        let mut guard = mutex.lock().unwrap();
        *guard = client.stats().holders;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(outcome.is_err());
    assert_eq!(*assert_free(|| mutex.try_lock()), 1);
}

fn try_forms_return_owned_guards(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("owned"));
    let mutex = Arc::new(ZkMutex::new(&client, &path, ()).unwrap());
    let lock = Arc::new(ZkRwLock::new(&client, &path, ()).unwrap());
    let pool = Arc::new(ZkSemaphore::new(&client, &path, 2).unwrap());
    macro_rules! check {
        ($lock:ident: $try:ident, $try_for:ident, $try_until:ident, holders: $count:literal) => {
            let blocker = mutex.lock_owned().unwrap();
            assert_busy(|| $lock.$try());
            assert_busy(|| $lock.$try_for(BUSY_WAIT_TIMEOUT));
            assert_busy(|| $lock.$try_until(Instant::now() + BUSY_WAIT_TIMEOUT));
            wait_for_contenders(&client, &path, 1);

            let waiting_lock = $lock.clone();
            let waiter = Task::spawn(move || waiting_lock.$try_for(TEST_TIMEOUT).unwrap());
            wait_for_contenders(&client, &path, 2);
            drop(blocker);
            let mut guards = vec![waiter.join()];
            guards.resize_with($count, || assert_free(|| $lock.$try()));
            assert!(guards.iter().all(|guard| guard.ensure_held().is_ok()));
            assert_busy(|| mutex.try_lock());
            drop(guards);
        };
    }
    check!(mutex: try_lock_owned, try_lock_owned_for, try_lock_owned_until, holders: 1);
    check!(lock: try_write_owned, try_write_owned_for, try_write_owned_until, holders: 1);
    check!(lock: try_read_owned, try_read_owned_for, try_read_owned_until, holders: 3);
    check!(pool: try_acquire_owned, try_acquire_owned_for, try_acquire_owned_until, holders: 2);
}

#[test]
fn errors_convert_to_io_errors_and_back() {
    for (error, kind) in [
        (Error::Lost, ErrorKind::Other),
        (Error::Cancelled, ErrorKind::Other),
        (Error::Deadlock, ErrorKind::Deadlock),
        (Error::Unavailable("zk1".into()), ErrorKind::TimedOut),
        (Error::PermissionDenied("/a".into()), ErrorKind::PermissionDenied),
    ] {
        let converted = io::Error::from(TryLockError::Error(error.clone()));
        assert_eq!((converted.kind(), converted.to_string()), (kind, error.to_string()));
        assert_eq!(converted.downcast::<Error>().unwrap(), error);
    }
    assert_eq!(io::Error::from(TryLockError::WouldBlock).kind(), ErrorKind::WouldBlock);
}
