//! Distinguishes a full quota from throttling, for which the crate has a single error.
//!
//! A server publishes each quota and its usage under `/zookeeper/quota`, which this module reads.

use zookeeper::{ZkError, ZkResult, ZooKeeper};

use crate::connection::{ErrorCode, ServerRequest};

const ROOT: &str = "/zookeeper/quota";
const LIMITS: &str = "zookeeper_limits";
const USAGE: &str = "zookeeper_stats";

/// A request that a quota can refuse.
pub(super) struct Write {
    path: String,
    creates: bool,
    bytes: i64,
}

/// The nodes and bytes that a write adds. A server checks only the amounts that the write changes.
#[derive(Default)]
struct Growth {
    nodes: i64,
    bytes: i64,
}

impl Write {
    pub fn from_request(request: &ServerRequest) -> Option<Self> {
        let (path, data, creates) = match request {
            ServerRequest::Create { path, data, .. } => (path, data, true),
            ServerRequest::Set { path, data, .. } => (path, data, false),
            _ => return None,
        };
        Some(Self { path: path.clone(), creates, bytes: data.len() as i64 })
    }

    /// Returns the reason why the server refused the write. Blocks for one round trip, or for
    /// several if quotas exist.
    pub fn explain_refusal(&self, client: &ZooKeeper) -> ZkResult<ErrorCode> {
        match self.exceeds_quota(client) {
            Ok(true) => Ok(ErrorCode::Other("a quota is full".into())),
            // `NoNode` ends the search: there is no quota further down.
            Ok(false) | Err(ZkError::NoNode | ZkError::Unimplemented) => Ok(ErrorCode::Throttled),
            Err(ZkError::NoAuth) => {
                Ok(ErrorCode::Other(format!("a full quota or overload: {ROOT} is not readable")))
            }
            Err(error) => Err(error),
        }
    }

    fn exceeds_quota(&self, client: &ZooKeeper) -> ZkResult<bool> {
        let mut quota = ROOT.to_owned();
        for segment in self.path.split('/').skip(1) {
            quota = format!("{quota}/{segment}");
            if !client.get_children(&quota, false)?.iter().any(|child| child == LIMITS) {
                continue;
            }
            let read = |name| {
                let (data, _) = client.get_data(&format!("{quota}/{name}"), false)?;
                ZkResult::Ok(String::from_utf8_lossy_owned(data))
            };
            if self.compute_growth(client)?.exceeds(&read(LIMITS)?, &read(USAGE)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn compute_growth(&self, client: &ZooKeeper) -> ZkResult<Growth> {
        Ok(match (self.creates, client.exists(&self.path, false)?) {
            (true, None) => Growth { nodes: 1, bytes: self.bytes },
            (false, Some(stat)) => {
                Growth { nodes: 0, bytes: self.bytes - i64::from(stat.data_length) }
            }
            // A server refuses these requests before it checks the quota.
            (true, Some(_)) | (false, None) => Growth::default(),
        })
    }
}

impl Growth {
    fn exceeds(&self, limits: &str, used: &str) -> bool {
        let exceeds_limit = |limit, amount, increase: i64| {
            let after = parse_field(used, amount).unwrap_or(0).saturating_add(increase);
            increase != 0 && parse_field(limits, limit).is_some_and(|limit| after > limit)
        };
        exceeds_limit("countHardLimit", "count", self.nodes)
            || exceeds_limit("byteHardLimit", "bytes", self.bytes)
    }
}

/// Reads a text like `count=-1,bytes=-1=;byteHardLimit=-1;countHardLimit=5`, where -1 is "none".
fn parse_field(text: &str, name: &str) -> Option<i64> {
    let mut words = text.split([',', ';', '=']).map(str::trim).skip_while(|word| *word != name);
    words.nth(1)?.parse().ok().filter(|value| *value >= 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quota_is_full_only_if_the_write_exceeds_a_hard_limit() {
        let create = Growth { nodes: 1, bytes: 10 };
        let set = Growth { nodes: 0, bytes: 10 };
        let full = |limits| [&create, &set].map(|it| it.exceeds(limits, "count=5,bytes=100"));
        assert_eq!(full("count=1,bytes=1"), [false, false]);
        assert_eq!(full("count=-1,bytes=-1=;byteHardLimit=110;countHardLimit=6"), [false, false]);
        assert_eq!(full("count=-1,bytes=-1=;byteHardLimit=-1;countHardLimit=4"), [true, false]);
        assert_eq!(full("count=-1,bytes=-1=;byteHardLimit=109;countHardLimit=-1"), [true, true]);
        assert_eq!(full("countHardLimit"), [false, false]);
    }
}
