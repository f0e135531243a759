//! The path and the key that name one lock.

use std::fmt;

use zk_mutex::{Client, Contender, Error};

#[derive(Clone, PartialEq)]
pub struct LockName {
    pub path: String,
    pub key: Option<String>,
}

impl LockName {
    pub fn new(path: &str, key: Option<&str>) -> Self {
        Self { path: path.to_owned(), key: key.map(str::to_owned) }
    }

    pub fn read_queue(&self, client: &Client) -> Result<Vec<Contender>, Error> {
        match &self.key {
            Some(key) => client.contenders_with_key(&self.path, key),
            None => client.contenders(&self.path),
        }
    }
}

impl fmt::Display for LockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path)?;
        self.key.iter().try_for_each(|key| write!(f, " with key {key:?}"))
    }
}
