//! Generates, for the other lock types, the methods that `mutex.rs` writes out. Each macro takes
//! the fields that it uses as arguments.

/// Generates the four forms of a locking method from a private `fn(&self, Call)`.
macro_rules! locking_methods {
    ($what:literal, $guard:ty, self.$acquire:ident => $lock:ident, $try:ident, $try_for:ident, $try_until:ident) => {
        #[doc = concat!("Blocks until this thread has ", $what, ".")]
        ///
        /// # Errors
        /// As [`ZkMutex::lock`](crate::ZkMutex::lock).
        #[track_caller]
        pub fn $lock(&self) -> Result<$guard, $crate::Error> {
            super::call::run_blocking(|call| self.$acquire(call))
        }

        super::macros::try_methods!($what, $guard, (&Self).$acquire => $try, $try_for, $try_until);
    };
}

/// Generates the three `try_` forms of a locking method from a private `fn(self: $receiver, Call)`.
macro_rules! try_methods {
    ($what:literal, $guard:ty, ($receiver:ty).$acquire:ident => $try:ident, $try_for:ident, $try_until:ident) => {
        #[doc = concat!("Acquires ", $what, " if no contender blocks it. Blocks for at most a second.")]
        ///
        /// # Errors
        /// As [`ZkMutex::try_lock_for`](crate::ZkMutex::try_lock_for).
        #[track_caller]
        pub fn $try(self: $receiver) -> Result<$guard, $crate::TryLockError> {
            self.$try_for(std::time::Duration::ZERO)
        }

        #[doc = concat!("Waits up to `timeout` for ", $what, ", and returns at most a second later.")]
        ///
        /// # Errors
        /// As [`ZkMutex::try_lock_for`](crate::ZkMutex::try_lock_for).
        #[track_caller]
        pub fn $try_for(self: $receiver, timeout: std::time::Duration) -> Result<$guard, $crate::TryLockError> {
            super::call::run_with_timeout(timeout, |call| self.$acquire(call))
        }

        #[doc = concat!("Waits until `deadline` for ", $what, ", and returns at most a second later.")]
        ///
        /// # Errors
        /// As [`ZkMutex::try_lock_for`](crate::ZkMutex::try_lock_for).
        #[track_caller]
        pub fn $try_until(self: $receiver, deadline: std::time::Instant) -> Result<$guard, $crate::TryLockError> {
            super::call::run_with_deadline(deadline, |call| self.$acquire(call))
        }
    };
}

/// Generates the method that makes a request and blocks on it.
macro_rules! owned_method {
    ($what:literal, $guard:ty, self.$request:ident => $owned:ident) => {
        #[doc = concat!("Blocks until it has ", $what, ", for a guard that borrows nothing.")]
        ///
        /// # Errors
        /// As [`ZkMutex::lock_owned`](crate::ZkMutex::lock_owned).
        #[track_caller]
        pub fn $owned(self: &std::sync::Arc<Self>) -> Result<$guard, $crate::Error> {
            self.$request().wait()
        }
    };
}

/// Generates methods that delegate to one of the lock's fields.
macro_rules! forward {
    (path => self.$raw:ident) => {
        /// The lock's path, without the client's chroot.
        pub fn path(&self) -> &str {
            self.$raw.path()
        }
    };
    (key => self.$raw:ident) => {
        /// The key that was given to `with_key`, or `None` for a lock from `new`.
        pub fn key(&self) -> Option<&str> {
            self.$raw.key()
        }
    };
    (contenders => self.$raw:ident) => {
        /// The holders and waiters of all clients, holders first.
        ///
        /// # Errors
        /// As [`Client::contenders`](crate::Client::contenders), which also says how long it blocks.
        pub fn contenders(&self) -> Result<Vec<$crate::Contender>, $crate::Error> {
            self.$raw.read_contenders()
        }
    };
    (get_mut, into_inner => self.$value:ident) => {
        /// The local value, without locking: `&mut self` shows that no guard exists here.
        pub fn get_mut(&mut self) -> &mut T {
            self.$value.get_mut()
        }

        /// Returns the local value, without locking.
        pub fn into_inner(self) -> T
        where
            T: Sized,
        {
            self.$value.into_inner()
        }
    };
}

/// Generates a guard's checks and release methods, which delegate to the field with its raw guard.
macro_rules! guard_methods {
    ($guard:ty $(where $value:ident)?, self.$raw:ident) => {
        guard_methods!($guard $(where $value)?, self.$raw, lease: |guard| guard.$raw.lease());
    };
    ($guard:ty $(where $value:ident)?, self.$raw:ident, lease: |$this:ident| $lease:expr) => {
        impl$(<$value: ?Sized>)? $guard {
            /// Checks that the lock is still held. Does no I/O.
            ///
            /// # Errors
            /// As [`ZkMutexGuard::ensure_held`](crate::ZkMutexGuard::ensure_held).
            pub fn ensure_held(&self) -> Result<(), $crate::Error> {
                self.$raw.ensure_held()
            }

            /// How long the lock is certain to last, or zero once it is lost. Does no I/O.
            pub fn lease_remaining(&self) -> std::time::Duration {
                self.$raw.lease_remaining()
            }

            /// A handle with which any thread can check this guard. Does no I/O.
            pub fn lease(&self) -> $crate::Lease {
                let $this = self;
                $lease
            }

            /// Runs `callback` once if the lock is lost: see
            /// [`Lease::on_lost`](crate::Lease::on_lost).
            pub fn on_lost(&self, callback: impl FnOnce() + Send + 'static) {
                self.lease().on_lost(callback);
            }

            /// Sleeps for `duration` with the lock held.
            ///
            /// # Errors
            /// Ends early with [`Lost`](crate::Error::Lost) or [`Shutdown`](crate::Error::Shutdown).
            pub fn hold_for(&self, duration: std::time::Duration) -> Result<(), $crate::Error> {
                self.$raw.hold_for(duration)
            }

            /// A number that is larger for each later holder. The first call may block for a read.
            ///
            /// # Errors
            /// As [`ZkMutexGuard::fencing_token`](crate::ZkMutexGuard::fencing_token).
            pub fn fencing_token(&self) -> Result<i64, $crate::Error> {
                self.$raw.fencing_token()
            }

            /// Drops the guard, and returns whether the lock was held until then.
            ///
            /// # Errors
            /// [`Lost`](crate::Error::Lost) if it was not.
            pub fn unlock(guard: Self) -> Result<(), $crate::Error> {
                // The check comes first, since the next thread of a batch may end the lease as soon
                // as it acquires the value.
                let held = guard.ensure_held();
                // The braces drop the other fields first.
                let raw = { guard }.$raw;
                held.and(raw.unlock())
            }

            /// Drops the guard, and does not wait for the delete. See
            /// [`ZkMutexGuard::release_in_background`](crate::ZkMutexGuard::release_in_background).
            pub fn release_in_background(guard: Self) {
                let raw = { guard }.$raw;
                raw.release_in_background();
            }
        }
    };
}

/// Implements a trait for a lock or a guard by delegating to one of its fields.
macro_rules! forward_trait {
    (Debug for $wrapper:ident $(<$($life:lifetime)? $(,)? $($value:ident)?>)? => self.$raw:ident) => {
        impl$(<$($value: ?Sized)?>)? std::fmt::Debug for $wrapper$(<$($life,)? $($value)?>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.$raw.format_debug(stringify!($wrapper), f)
            }
        }
    };
    (Display for $guard:ty) => {
        impl<T: ?Sized + std::fmt::Display> std::fmt::Display for $guard {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                T::fmt(self, f)
            }
        }
    };
    (Deref for $guard:ty => self.$value:ident) => {
        impl<T: ?Sized> std::ops::Deref for $guard {
            type Target = T;

            fn deref(&self) -> &T {
                &self.$value
            }
        }
    };
    (Deref for $guard:ty => self.$value:ident.$borrow:ident()) => {
        impl<T: ?Sized> std::ops::Deref for $guard {
            type Target = T;

            fn deref(&self) -> &T {
                self.$value.$borrow()
            }
        }
    };
    (DerefMut for $guard:ty => self.$value:ident.$with:ident()) => {
        impl<T: ?Sized> std::ops::DerefMut for $guard {
            fn deref_mut(&mut self) -> &mut T {
                self.$value.$with(|guard| &mut **guard)
            }
        }
    };
    (DerefMut for $guard:ty => self.$value:ident) => {
        impl<T: ?Sized> std::ops::DerefMut for $guard {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.$value
            }
        }
    };
}

pub(super) use {
    forward, forward_trait, guard_methods, locking_methods, owned_method, try_methods,
};
