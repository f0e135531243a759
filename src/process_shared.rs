//! A resource that all clients of the process share, and that ends with the last of them.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Error;

pub(crate) struct ProcessShared<T>(Mutex<Weak<T>>);

impl<T> ProcessShared<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Weak::new()))
    }

    /// Returns the instance that is in use, or else calls `start` for a new one.
    pub fn get_or_start(&self, start: impl FnOnce() -> io::Result<T>) -> Result<Arc<T>, Error> {
        let mut current = self.0.lock();
        if let Some(instance) = current.upgrade() {
            return Ok(instance);
        }
        let instance = start().map(Arc::new).map_err(Error::from_spawn_failure)?;
        *current = Arc::downgrade(&instance);
        Ok(instance)
    }
}
