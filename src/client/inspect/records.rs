//! Describes the nodes beside a lock's directory: its stored value and its last start.

use std::time::{Duration, SystemTime};

use super::reader::{MAX_IN_FLIGHT, Reader};
use crate::connection::{Reply, Response, ServerRequest};
use crate::layout::last_start::LastStart;
use crate::layout::path;
use crate::layout::value::Record;
use crate::{Client, Error};

/// What is stored beside one lock. From [`Client::read_records`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockRecords {
    /// The value of its [`StoredMutex`](crate::StoredMutex).
    pub value: Option<ValueRecord>,
    /// The last start that [`Client::record_start`] recorded.
    pub last_start: Option<StartRecord>,
}

/// The size and age of a stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ValueRecord {
    /// The length of its JSON in bytes, or that of the node's data if that does not parse.
    pub size: usize,
    /// When its node was last written, by ZooKeeper's clock.
    pub modified_at: SystemTime,
}

/// The last start of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StartRecord {
    /// When it started, by ZooKeeper's clock.
    pub started_at: SystemTime,
    /// The interval that its caller gave, if the record has it.
    pub min_interval: Option<Duration>,
}

impl Client {
    /// The records of the lock at each of `paths`, such as the
    /// [`recorded_paths`](crate::Survey::recorded_paths) of a survey. Needs the feature `serde`.
    ///
    /// A record that is missing, deleted or may not be read is `None`. Each value is read in full,
    /// and the call blocks for as long as the server keeps answering.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, and [`Error::Unavailable`] once no answer has come
    /// for the connect timeout.
    pub fn read_records(&self, paths: &[impl AsRef<str>]) -> Result<Vec<LockRecords>, Error> {
        let mut records = vec![LockRecords::default(); paths.len()];
        let mut locks = Vec::new();
        for (path, record) in paths.iter().zip(&mut records) {
            let dir = path::resolve(self.chroot(), path.as_ref())?;
            // The root cannot be a lock.
            if dir != self.chroot() {
                locks.push((dir, record));
            }
        }
        let reader = Reader::with_reply_timeout(self);
        for batch in locks.chunks_mut(MAX_IN_FLIGHT / 2) {
            let nodes = batch
                .iter()
                .flat_map(|(dir, _)| [path::value_path(dir), path::last_start_path(dir)]);
            let reads = nodes.map(|path| ServerRequest::Get { path, watch: false });
            let replies = reader.query(reads.collect(), &batch[0].0)?;
            for ((_, record), [value, last_start]) in batch.iter_mut().zip(replies.as_chunks().0) {
                record.value = parse_value(value);
                record.last_start = parse_last_start(last_start);
            }
        }
        Ok(records)
    }
}

fn parse_value(reply: &Reply) -> Option<ValueRecord> {
    let Ok(Response::Data(data, stat)) = reply else { return None };
    let size = match Record::parse(data) {
        Ok(record) => record.value?.len(),
        Err(_) => data.len(),
    };
    let since_epoch = Duration::from_millis(stat.mtime.try_into().unwrap_or(0));
    Some(ValueRecord { size, modified_at: SystemTime::UNIX_EPOCH.checked_add(since_epoch)? })
}

fn parse_last_start(reply: &Reply) -> Option<StartRecord> {
    let Ok(Response::Data(data, _)) = reply else { return None };
    let LastStart { at, min_interval, .. } = LastStart::parse(data).ok()??;
    Some(StartRecord { started_at: SystemTime::UNIX_EPOCH.checked_add(at)?, min_interval })
}
