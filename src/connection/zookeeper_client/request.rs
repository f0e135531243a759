//! Converts requests, replies and errors to and from the types of the `zookeeper-client` crate.

use zookeeper_client as zk;

use super::watches::{ObservedZxid, Watch};
use crate::Acl;
use crate::connection::{CreateMode, ErrorCode, Reply, Response, ServerRequest, Stat};

const ANY_VERSION: i32 = -1;

pub(super) async fn send_request(
    client: &zk::Client,
    acl: &[zk::Acl],
    request: &ServerRequest,
) -> Result<(Response, Option<Watch>), zk::Error> {
    Ok(match request {
        ServerRequest::Create { path, data, mode } => {
            let (stat, sequence) = client.create(path, data, &create_options(*mode, acl)).await?;
            let path = match mode {
                CreateMode::EphemeralSequential => format!("{path}{sequence}"),
                _ => path.clone(),
            };
            (to_created_response(path, stat), None)
        }
        ServerRequest::Delete { path, version } => {
            client.delete(path, *version).await?;
            (Response::Deleted, None)
        }
        ServerRequest::Set { path, data, version } => {
            let stat = client.set_data(path, data, *version).await?;
            (Response::Set(translate_stat(stat)), None)
        }
        ServerRequest::Get { path, watch: false } => {
            let (data, stat) = client.get_data(path).await?;
            (Response::Data(data, translate_stat(stat)), None)
        }
        ServerRequest::Get { path, watch: true } => {
            let (data, stat, watcher) = client.get_and_watch_data(path).await?;
            let watch = Watch {
                path: path.clone(),
                observed_zxid: ObservedZxid::Data(stat.mzxid),
                watcher,
            };
            (Response::Data(data, translate_stat(stat)), Some(watch))
        }
        ServerRequest::List { path, watch: false } => {
            (Response::Children(client.list_children(path).await?), None)
        }
        ServerRequest::List { path, watch: true } => {
            let (children, stat, watcher) = client.get_and_watch_children(path).await?;
            let watch = Watch {
                path: path.clone(),
                observed_zxid: ObservedZxid::Children(stat.pzxid),
                watcher,
            };
            (Response::Children(children), Some(watch))
        }
        ServerRequest::Exists { path } => {
            let stat = client.check_stat(path).await?.ok_or(zk::Error::NoNode)?;
            (Response::Stat(translate_stat(stat)), None)
        }
        ServerRequest::WatchExists { path } => {
            let (stat, watcher) = client.check_and_watch_stat(path).await?;
            let observed_zxid = ObservedZxid::Existence(stat.map(|stat| stat.mzxid));
            let response =
                stat.map_or(Response::Missing, |stat| Response::Stat(translate_stat(stat)));
            (response, Some(Watch { path: path.clone(), observed_zxid, watcher }))
        }
        ServerRequest::Check { .. } => {
            return Err(zk::Error::BadArguments(&"a check outside a multi"));
        }
        ServerRequest::Multi(parts) => (write_all(client, acl, parts).await?, None),
        ServerRequest::MultiRead(parts) => (read_all(client, parts).await?, None),
    })
}

async fn write_all(
    client: &zk::Client,
    acl: &[zk::Acl],
    parts: &[ServerRequest],
) -> Result<Response, zk::Error> {
    let mut writer = client.new_multi_writer();
    for part in parts {
        match part {
            ServerRequest::Create { path, data, mode } => {
                writer.add_create(path, data, &create_options(*mode, acl))?;
            }
            ServerRequest::Delete { path, version } => writer.add_delete(path, *version)?,
            ServerRequest::Set { path, data, version } => {
                writer.add_set_data(path, data, *version)?
            }
            ServerRequest::Check { path } => writer.add_check_version(path, ANY_VERSION)?,
            _ => return Err(zk::Error::BadArguments(&"not a part of a multi")),
        }
    }
    let results = writer.commit().await?.into_iter().map(|result| match result {
        zk::MultiWriteResult::Create { path, stat } => Ok(Ok(to_created_response(path, stat))),
        zk::MultiWriteResult::Check => Ok(Ok(Response::Checked)),
        zk::MultiWriteResult::Delete => Ok(Ok(Response::Deleted)),
        zk::MultiWriteResult::SetData { stat } => Ok(Ok(Response::Set(translate_stat(stat)))),
        _ => Err(mismatch_error()),
    });
    collect_replies(results, parts)
}

async fn read_all(client: &zk::Client, parts: &[ServerRequest]) -> Result<Response, zk::Error> {
    let mut reader = client.new_multi_reader();
    for part in parts {
        match part {
            ServerRequest::Get { path, watch: false } => reader.add_get_data(path)?,
            ServerRequest::List { path, watch: false } => reader.add_get_children(path)?,
            _ => return Err(zk::Error::BadArguments(&"not a part of a multi")),
        }
    }
    let results = reader.commit().await?.into_iter().map(|result| match result {
        zk::MultiReadResult::Data { data, stat } => {
            Ok(Ok(Response::Data(data, translate_stat(stat))))
        }
        zk::MultiReadResult::Children { children } => Ok(Ok(Response::Children(children))),
        zk::MultiReadResult::Error { err } => to_error_code(&err).map(Err).ok_or(err),
        _ => Err(mismatch_error()),
    });
    collect_replies(results, parts)
}

fn collect_replies(
    results: impl Iterator<Item = Result<Reply, zk::Error>>,
    parts: &[ServerRequest],
) -> Result<Response, zk::Error> {
    let replies: Vec<_> = results.collect::<Result<_, _>>()?;
    if replies.len() == parts.len() { Ok(Response::Many(replies)) } else { Err(mismatch_error()) }
}

fn mismatch_error() -> zk::Error {
    zk::Error::UnexpectedError("the answer does not match the multi".to_owned())
}

fn to_created_response(path: String, stat: zk::Stat) -> Response {
    Response::Created(path, (!stat.is_invalid()).then_some(stat.czxid))
}

/// Returns the code for a definite failure, or `None` if the request may have taken effect.
pub(super) fn to_error_code(error: &zk::Error) -> Option<ErrorCode> {
    Some(match error {
        zk::Error::NoNode => ErrorCode::NoNode,
        zk::Error::NodeExists => ErrorCode::NodeExists,
        zk::Error::BadVersion => ErrorCode::BadVersion,
        zk::Error::NotEmpty => ErrorCode::NotEmpty,
        zk::Error::NoAuth | zk::Error::InvalidAcl => ErrorCode::NoAuth,
        zk::Error::Throttled => ErrorCode::Throttled,
        zk::Error::BadArguments(_)
        | zk::Error::NoChildrenForEphemerals
        | zk::Error::QuotaExceeded
        | zk::Error::MarshallingError
        | zk::Error::Unimplemented
        // Codes from -100 down are about the request; those above are about the system.
        | zk::Error::UnexpectedErrorCode(..=-100) => ErrorCode::Other(error.to_string()),
        _ => return None,
    })
}

pub(super) fn translate_acl(acl: &Acl) -> zk::Acl {
    use zk::Permission as P;
    let flags = [P::READ, P::WRITE, P::CREATE, P::DELETE, P::ADMIN];
    zk::Acl::new(acl.permissions.translate(P::NONE, flags), zk::AuthId::new(&acl.scheme, &acl.id))
}

fn create_options(mode: CreateMode, acl: &[zk::Acl]) -> zk::CreateOptions<'_> {
    let is_restricted = *acl != *zk::Acls::anyone_all();
    let acls = match mode {
        CreateMode::EphemeralReusedName if is_restricted => zk::Acls::anyone_read(),
        _ => zk::Acls::new(acl),
    };
    let mode = match mode {
        CreateMode::Persistent | CreateMode::NewDirectory => zk::CreateMode::Persistent,
        CreateMode::Ephemeral | CreateMode::EphemeralReusedName => zk::CreateMode::Ephemeral,
        CreateMode::EphemeralSequential => zk::CreateMode::EphemeralSequential,
    };
    mode.with_acls(acls)
}

fn translate_stat(stat: zk::Stat) -> Stat {
    let zk::Stat {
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
