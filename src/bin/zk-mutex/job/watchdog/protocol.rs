//! The messages on the socket between `zk-mutex` and its watchdog.
//!
//! `zk-mutex` sends one [`StartRequest`] and then deadlines. The watchdog sends [`JobEvent`]s.

use std::ffi::OsString;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::unistd::Pid;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde_json::{Value, json};

use crate::job::deadline::Deadline;
use crate::job::processes::JobScope;
use crate::lock_node::LockNodeLocator;

const CONTROL_BUFFER_SIZE: usize = rustix::cmsg_space!(ScmRights(3));

/// Contains the credentials, so it must not be passed in arguments or in the environment.
pub struct StartRequest {
    pub command: Vec<OsString>,
    pub token: i64,
    pub scope: JobScope,
    pub locator: LockNodeLocator,
    pub kill_deadline: Deadline,
}

impl StartRequest {
    /// Sends the standard streams of this process, and then the request.
    pub fn send(&self, mut socket: &UnixStream) -> io::Result<()> {
        send_standard_streams(socket)?;
        let is_group_scope = self.scope == JobScope::ProcessGroup;
        let locator = self.locator.to_json();
        let body = json!([self.command, self.token, is_group_scope, locator, self.kill_deadline.0]);
        let body = body.to_string();
        socket.write_all(&body.len().to_ne_bytes())?;
        socket.write_all(body.as_bytes())
    }

    /// Returns the request and the sender's standard streams.
    pub fn receive(mut socket: &UnixStream) -> io::Result<(Self, [OwnedFd; 3])> {
        let streams = receive_standard_streams(socket)?;
        let mut length = [0; size_of::<usize>()];
        socket.read_exact(&mut length)?;
        let mut body = vec![0; usize::from_ne_bytes(length)];
        socket.read_exact(&mut body)?;
        let (command, token, is_group_scope, locator, kill_deadline): (_, _, bool, Value, _) =
            serde_json::from_slice(&body)?;
        let request = Self {
            command,
            token,
            scope: if is_group_scope { JobScope::ProcessGroup } else { JobScope::Descendants },
            locator: LockNodeLocator::from_json(locator).ok_or(ErrorKind::InvalidData)?,
            kill_deadline: Deadline(kill_deadline),
        };
        Ok((request, streams))
    }
}

pub fn send_deadline(mut socket: &UnixStream, deadline: Deadline) -> io::Result<()> {
    socket.write_all(&deadline.0.to_ne_bytes())
}

pub fn receive_deadline(mut socket: &UnixStream) -> io::Result<Deadline> {
    let mut bytes = [0; size_of::<u64>()];
    socket.read_exact(&mut bytes)?;
    Ok(Deadline(u64::from_ne_bytes(bytes)))
}

#[derive(Clone, Copy)]
pub enum JobEvent {
    /// The launcher with this pid is waiting for SIGCONT.
    Started(Pid),
    StartFailed {
        errno: i32,
    },
    /// The command, or an orphan that the watchdog has adopted, was stopped.
    Stopped {
        pid: Pid,
        signal: i32,
    },
    CommandExited {
        status: i32,
    },
    CommandKilled {
        signal: i32,
    },
    /// The watchdog has no child left.
    AllReaped,
}

impl JobEvent {
    pub fn send(self, mut socket: &UnixStream) -> io::Result<()> {
        let fields: [i32; 3] = match self {
            Self::Started(pid) => [0, pid.as_raw(), 0],
            Self::StartFailed { errno } => [1, errno, 0],
            Self::Stopped { pid, signal } => [2, pid.as_raw(), signal],
            Self::CommandExited { status } => [3, status, 0],
            Self::CommandKilled { signal } => [4, signal, 0],
            Self::AllReaped => [5, 0, 0],
        };
        socket.write_all(fields.map(i32::to_ne_bytes).as_flattened())
    }

    pub fn receive(mut socket: &UnixStream) -> io::Result<Self> {
        let mut fields = [[0; size_of::<i32>()]; 3];
        socket.read_exact(fields.as_flattened_mut())?;
        match fields.map(i32::from_ne_bytes) {
            [0, pid, _] => Ok(Self::Started(Pid::from_raw(pid))),
            [1, errno, _] => Ok(Self::StartFailed { errno }),
            [2, pid, signal] => Ok(Self::Stopped { pid: Pid::from_raw(pid), signal }),
            [3, status, _] => Ok(Self::CommandExited { status }),
            [4, signal, _] => Ok(Self::CommandKilled { signal }),
            [5, ..] => Ok(Self::AllReaped),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}

/// The watchdog's standard input is the socket, so it cannot inherit the streams for the job.
fn send_standard_streams(socket: &UnixStream) -> io::Result<()> {
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
    let mut buffer = [MaybeUninit::uninit(); CONTROL_BUFFER_SIZE];
    let mut control = SendAncillaryBuffer::new(&mut buffer);
    control.push(SendAncillaryMessage::ScmRights(&streams));
    // A control message needs at least one byte of data.
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

fn receive_standard_streams(socket: &UnixStream) -> io::Result<[OwnedFd; 3]> {
    let mut buffer = [MaybeUninit::uninit(); CONTROL_BUFFER_SIZE];
    let mut control = RecvAncillaryBuffer::new(&mut buffer);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let streams: Vec<_> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(streams)) => streams.collect(),
        _ => Vec::new(),
    };
    for stream in &streams {
        fcntl_setfd(stream, FdFlags::CLOEXEC)?;
    }
    streams.try_into().map_err(|_| ErrorKind::UnexpectedEof.into())
}
