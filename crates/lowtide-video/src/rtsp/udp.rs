//! The pair of ports on which a camera's packets come by UDP.

use std::io;
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::time::Instant;

use socket2::SockRef;

use super::reorder::Reorder;

/// A key frame comes all at once, while the thread is decoding. The system may grant less.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const ATTEMPTS: usize = 64;

pub(super) struct Ports {
    pub media: UdpSocket,
    control: UdpSocket,
    camera: IpAddr,
    /// The camera's own pair, if it tells.
    pub camera_port: Option<u16>,
    pub reorder: Reorder,
    datagram: Vec<u8>,
}

impl Ports {
    /// An even port and the next, on the interface that leads to the camera.
    pub fn bind(connection: &TcpStream) -> io::Result<Self> {
        let (mut local, camera) = (connection.local_addr()?, connection.peer_addr()?.ip());
        for _ in 0..ATTEMPTS {
            local.set_port(0);
            let first = UdpSocket::bind(local)?;
            let port = first.local_addr()?.port();
            local.set_port(port ^ 1);
            let Ok(second) = UdpSocket::bind(local) else { continue };
            let (media, control) = if port % 2 == 0 { (first, second) } else { (second, first) };
            media.set_nonblocking(true)?;
            control.set_nonblocking(true)?;
            SockRef::from(&media).set_recv_buffer_size(SOCKET_BUFFER_BYTES).ok();
            let (reorder, datagram) = (Reorder::default(), vec![0; 1 << 16]);
            return Ok(Self { media, control, camera, camera_port: None, reorder, datagram });
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    /// Opens the way back through a firewall, and tells the camera that someone is listening.
    pub fn greet(&self) {
        const EMPTY_PACKET: [u8; 12] = [0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        const EMPTY_REPORT: [u8; 8] = [0x80, 201, 0, 1, 0, 0, 0, 1];
        if let Some(port) = self.camera_port {
            // If they are lost, the camera's silence will tell.
            self.media.send_to(&EMPTY_PACKET, (self.camera, port)).ok();
            self.control.send_to(&EMPTY_REPORT, (self.camera, port | 1)).ok();
        }
    }

    /// Takes one datagram, if there is one. Those of other senders are ignored.
    pub fn receive(&mut self) -> bool {
        let Ok((len, sender)) = self.media.recv_from(&mut self.datagram) else { return false };
        if sender.ip() == self.camera {
            self.reorder.push(&self.datagram[..len], Instant::now());
        }
        true
    }
}
