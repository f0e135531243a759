//! Loopback ports that stay reserved while nothing listens on them.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

/// A reserved TCP port.
///
/// The port is below the kernel's ephemeral range. Tests in any process skip it, because the UDP
/// port of the same number is bound.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    _udp_socket: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let try_reserve = |_| {
            let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(10_000..32_000)));
            let udp_socket = UdpSocket::bind(addr).ok()?;
            TcpListener::bind(addr).ok()?;
            Some(Self { addr, _udp_socket: udp_socket })
        };
        (0..1000).find_map(try_reserve).expect("no free port on loopback")
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn number(&self) -> u16 {
        self.addr.port()
    }
}
