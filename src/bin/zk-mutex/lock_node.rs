//! The data that another process needs to find and delete a run's lock node.

use std::time::Duration;

use serde_json::{Value, json};

use crate::connect::Settings;
use crate::exit::Failure;
use crate::lock_name::LockName;
use crate::run_id::RunId;

#[derive(Clone)]
pub struct LockNodeLocator {
    pub settings: Settings,
    pub name: LockName,
    pub run_id: RunId,
}

impl LockNodeLocator {
    /// The result contains the credentials, so it must not be passed in arguments or in the
    /// environment.
    pub fn to_json(&self) -> Value {
        json!([self.settings.to_json(), self.name.path, self.name.key, self.run_id.0])
    }

    pub fn from_json(json: Value) -> Option<Self> {
        let (settings, path, key, run_id): (Value, _, _, _) = serde_json::from_value(json).ok()?;
        Some(Self {
            settings: Settings::from_json(settings)?,
            name: LockName { path, key },
            run_id: RunId(run_id),
        })
    }

    /// Deletes the run's node, if it still exists, over a new connection.
    pub fn delete_node(mut self, timeout: Duration) -> Result<(), Failure> {
        self.settings.connect_timeout = Some(timeout);
        let client = self.settings.connect()?;
        let queue = self.name.read_queue(&client)?;
        if let Some(own_node) = queue.iter().find(|contender| self.run_id.owns(contender)) {
            client.evict(&self.name.path, own_node)?;
        }
        Ok(())
    }
}
