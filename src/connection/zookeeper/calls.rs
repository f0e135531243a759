//! Converts requests and replies to and from the types of the `zookeeper` crate.

use zookeeper::{Permission, ZkError, ZooKeeper};

use super::quota::Write;
use crate::Acl;
use crate::connection::{CreateMode, ErrorCode, Reply, Response, ServerRequest, Stat};

/// Sends `request` and blocks until the reply. `None` means that the connection has ended.
pub(super) fn send_request(
    client: &ZooKeeper,
    request: ServerRequest,
    acl: &[zookeeper::Acl],
) -> Option<Reply> {
    let write = Write::from_request(&request);
    let result = match request {
        ServerRequest::Create { path, data, mode } => {
            let is_restricted = acl != zookeeper::Acl::open_unsafe().as_slice();
            let acl = match mode {
                CreateMode::EphemeralReusedName if is_restricted => zookeeper::Acl::read_unsafe(),
                _ => acl,
            };
            let mode = match mode {
                CreateMode::Persistent | CreateMode::NewDirectory => {
                    zookeeper::CreateMode::Persistent
                }
                CreateMode::Ephemeral | CreateMode::EphemeralReusedName => {
                    zookeeper::CreateMode::Ephemeral
                }
                CreateMode::EphemeralSequential => zookeeper::CreateMode::EphemeralSequential,
            };
            client.create(&path, data, acl.to_vec(), mode).map(|path| Response::Created(path, None))
        }
        ServerRequest::Delete { path, version } => {
            client.delete(&path, version).map(|()| Response::Deleted)
        }
        ServerRequest::Set { path, data, version } => {
            client.set_data(&path, data, version).map(|found| Response::Set(translate_stat(&found)))
        }
        ServerRequest::Get { path, watch } => client
            .get_data(&path, watch)
            .map(|(data, found)| Response::Data(data, translate_stat(&found))),
        ServerRequest::List { path, watch } => {
            client.get_children(&path, watch).map(Response::Children)
        }
        ServerRequest::Exists { path } => client
            .exists(&path, false)
            .and_then(|found| Ok(Response::Stat(translate_stat(&found.ok_or(ZkError::NoNode)?)))),
        ServerRequest::WatchExists { path } => client.exists(&path, true).map(|found| {
            found.map_or(Response::Missing, |found| Response::Stat(translate_stat(&found)))
        }),
        ServerRequest::Check { .. } | ServerRequest::Multi(_) | ServerRequest::MultiRead(_) => {
            Err(ZkError::BadArguments)
        }
    };
    match (result, write) {
        (Ok(response), _) => Some(Ok(response)),
        (Err(ZkError::Unimplemented), Some(write)) => write.explain_refusal(client).ok().map(Err),
        (Err(error), _) => to_error_code(error).map(Err),
    }
}

pub(super) fn translate_acl(entry: &Acl) -> zookeeper::Acl {
    use Permission as P;
    let flags = [P::READ, P::WRITE, P::CREATE, P::DELETE, P::ADMIN];
    zookeeper::Acl::new(entry.permissions.translate(P::NONE, flags), &entry.scheme, &entry.id)
}

/// Returns `None` if the request may have taken effect, or the session has ended.
fn to_error_code(error: ZkError) -> Option<ErrorCode> {
    Some(match error {
        ZkError::NoNode => ErrorCode::NoNode,
        ZkError::NodeExists => ErrorCode::NodeExists,
        ZkError::BadVersion => ErrorCode::BadVersion,
        ZkError::NotEmpty => ErrorCode::NotEmpty,
        ZkError::NoAuth | ZkError::InvalidACL => ErrorCode::NoAuth,
        ZkError::NoChildrenForEphemerals => {
            ErrorCode::Other("the parent is an ephemeral node".into())
        }
        // The crate returns this error for the codes that it does not know: throttling and a full
        // quota.
        ZkError::Unimplemented => ErrorCode::Throttled,
        ZkError::BadArguments | ZkError::EphemeralOnLocalSession => {
            ErrorCode::Other(format!("{error:?}"))
        }
        _ => return None,
    })
}

fn translate_stat(stat: &zookeeper::Stat) -> Stat {
    let &zookeeper::Stat {
        czxid,
        mzxid,
        pzxid,
        ctime,
        mtime,
        version,
        cversion,
        aversion,
        ephemeral_owner,
        num_children,
        ..
    } = stat;
    Stat {
        czxid,
        mzxid,
        pzxid,
        ctime,
        mtime,
        version,
        cversion,
        aversion,
        ephemeral_owner,
        num_children,
    }
}
