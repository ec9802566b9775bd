//! The pair of UDP sockets on which a camera's RTP and RTCP packets arrive.

use std::io;
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::time::Instant;

use socket2::SockRef;

use super::reorder::JitterBuffer;

/// The receive buffer must hold a whole key frame, which may arrive in a burst while the thread is decoding. The system
/// may grant less.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const ATTEMPTS: usize = 64;

pub(super) struct Ports {
    pub media: UdpSocket,
    control: UdpSocket,
    camera: IpAddr,
    /// The camera's RTP port, if it has stated one. Its RTCP port is the next.
    pub camera_port: Option<u16>,
    pub reorder: JitterBuffer,
    datagram: Vec<u8>,
}

impl Ports {
    /// Binds an even port and the one after it, as RTP requires, on the interface that leads to the camera.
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
            let (reorder, datagram) = (JitterBuffer::default(), vec![0; 1 << 16]);
            return Ok(Self { media, control, camera, camera_port: None, reorder, datagram });
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    /// Sends an empty packet from each socket. That opens the return path through a firewall or NAT, and tells the
    /// camera that the client is still listening.
    pub fn punch_hole(&self) {
        const EMPTY_PACKET: [u8; 12] = [0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        const EMPTY_REPORT: [u8; 8] = [0x80, 201, 0, 1, 0, 0, 0, 1];
        if let Some(port) = self.camera_port {
            // Errors are ignored. If these packets were needed, the session's timeout will report the silence.
            self.media.send_to(&EMPTY_PACKET, (self.camera, port)).ok();
            self.control.send_to(&EMPTY_REPORT, (self.camera, port | 1)).ok();
        }
    }

    /// Receives one datagram, and returns whether there was one. Datagrams from hosts other than the camera are
    /// discarded.
    pub fn receive(&mut self) -> bool {
        let Ok((len, sender)) = self.media.recv_from(&mut self.datagram) else { return false };
        if sender.ip() == self.camera {
            self.reorder.push(&self.datagram[..len], Instant::now());
        }
        true
    }
}
