//! Enforces a minimum interval between the starts of a job, by ZooKeeper's clock.

use std::time::Duration;

use super::reader::Reader;
use crate::connection::{CreateMode, ErrorCode, Reply, Response, ServerRequest};
use crate::layout::last_start::LastStart;
use crate::layout::path;
use crate::{Client, Error};

/// What [`Client::record_start`] decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the job may start only if its start was recorded"]
pub enum Start {
    /// The job may start, and the interval counts from now.
    Recorded,
    /// The last start is too recent. The value is the rest of the interval.
    TooSoon(Duration),
}

impl Client {
    /// Records that the job of the lock at `path` starts now, unless the last recorded start was
    /// less than `min_interval` ago by ZooKeeper's clock. Blocks for three round trips.
    ///
    /// Call it while holding that lock exclusively. The record is a persistent node beside the
    /// lock's directory. If it lies in the future, as after a clock was set back, it becomes now.
    ///
    /// ```
    /// use std::time::Duration;
    /// use zk_mutex::{Start, ZkMutex};
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let client = ensemble.client();
    ///
    /// let (mutex, hour) = (ZkMutex::new(&client, "/report", ())?, Duration::from_secs(3600));
    /// let _guard = mutex.lock()?;
    /// assert_eq!(client.record_start("/report", hour)?, Start::Recorded);
    /// assert!(matches!(client.record_start("/report", hour)?, Start::TooSoon(_)));
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, [`Error::BadValue`] if the node holds something else,
    /// and [`Error::PermissionDenied`] if it may not be made, read or written. After
    /// [`Error::Unavailable`], which takes the connect timeout, the start may be recorded or not.
    pub fn record_start(&self, path: &str, min_interval: Duration) -> Result<Start, Error> {
        let dir = path::resolve_lock(self.chroot(), path)?;
        let node = LastStartNode { reader: Reader::new(self), path: path::last_start_path(&dir) };
        let id = uuid::Uuid::new_v4();
        // A write is resent after a reconnect, so a write that fails with `BadVersion` may have
        // been applied. `id` identifies the record of this call.
        loop {
            let (data, version) = node.read_or_create()?;
            let last = LastStart::parse(&data).map_err(|reason| node.create_parse_error(reason))?;
            if last.is_some_and(|last| last.id == id) {
                return Ok(Start::Recorded);
            }
            // Only a write returns the leader's time. It also increments the version, so a delayed
            // write of a former holder fails.
            let Some((now, version)) = node.write(data, version)? else { continue };
            let record = match last {
                Some(last) if last.at > now => LastStart { at: now, ..last },
                Some(last) if now - last.at < min_interval => {
                    return Ok(Start::TooSoon(min_interval - (now - last.at)));
                }
                _ => LastStart { at: now, id, min_interval: Some(min_interval) },
            };
            if node.write(record.encode(), version)?.is_some() && record.id == id {
                return Ok(Start::Recorded);
            }
        }
    }
}

/// The node that stores the last start. All requests for it share one deadline.
struct LastStartNode<'a> {
    reader: Reader<'a>,
    path: String,
}

impl LastStartNode<'_> {
    /// Returns the node's data and version, and creates the node if it is missing.
    fn read_or_create(&self) -> Result<(Vec<u8>, i32), Error> {
        loop {
            match self.send_request(ServerRequest::Get { path: self.path.clone(), watch: false })? {
                Ok(Response::Data(data, stat)) => return Ok((data, stat.version)),
                Err(ErrorCode::NoNode) => {}
                other => return Err(self.create_reply_error("read", other)),
            }
            let (path, mode) = (self.path.clone(), CreateMode::Persistent);
            match self.send_request(ServerRequest::Create { path, data: Vec::new(), mode })? {
                Ok(_) | Err(ErrorCode::NodeExists) => {}
                other => return Err(self.create_reply_error("create", other)),
            }
        }
    }

    /// Returns the leader's time since 1970 and the new version, or `None` if the node has changed.
    fn write(&self, data: Vec<u8>, version: i32) -> Result<Option<(Duration, i32)>, Error> {
        match self.send_request(ServerRequest::Set {
            path: self.path.clone(),
            data,
            version: Some(version),
        })? {
            Ok(Response::Set(stat)) => {
                let now = Duration::from_millis(stat.mtime.try_into().unwrap_or(0));
                Ok(Some((now, stat.version)))
            }
            Err(ErrorCode::BadVersion | ErrorCode::NoNode) => Ok(None),
            other => Err(self.create_reply_error("write", other)),
        }
    }

    fn send_request(&self, request: ServerRequest) -> Result<Reply, Error> {
        Ok(self.reader.query(vec![request], &self.path)?.remove(0))
    }

    fn create_reply_error(&self, action: &str, reply: Reply) -> Error {
        let code =
            reply.map_or_else(|code| code, |response| ErrorCode::unexpected(action, &response));
        code.to_error(action, &self.path)
    }

    fn create_parse_error(&self, reason: &str) -> Error {
        Error::BadValue(format!(
            "cannot read {}: {reason}; delete it to reset the interval",
            self.path
        ))
    }
}
