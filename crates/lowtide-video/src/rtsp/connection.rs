//! The TCP connection to a camera, which carries RTSP requests and responses and may carry the packets too.
//!
//! The socket is non-blocking, and every wait goes through the feed's [`StopSignal`], so closing the feed interrupts
//! it.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use lowtide_error::{Error, Result, bail, ensure, error};
use socket2::{Domain, SockRef, Socket, Type};

use super::login::Login;
use super::message::{self, Message, Response};
use crate::address::Camera;
use crate::stop::StopSignal;

const READ_BYTES: usize = 32 << 10;

pub(super) struct Connection<'a> {
    pub socket: TcpStream,
    login: Login<'a>,
    stop: &'a StopSignal,
    timeout: Duration,
    received: Vec<u8>,
    /// The number of bytes at the front of `received` that have been parsed.
    parsed: usize,
    /// The `CSeq` number of the last request.
    sequence: u32,
    pub session: Option<String>,
}

pub(super) fn lost(cause: io::Error) -> Error {
    error!(Feed, "the connection was lost: {cause}")
}

impl<'a> Connection<'a> {
    pub fn open(camera: &Camera, login: Login<'a>, timeout: Duration, stop: &'a StopSignal) -> Result<Self> {
        let addresses = (&*camera.host, camera.port).to_socket_addrs();
        let addresses = addresses.map_err(|cause| error!(Feed, "cannot find the camera: {cause}. Check its name"))?;
        let mut cause = io::ErrorKind::AddrNotAvailable.into();
        for address in addresses {
            match connect(address, Instant::now() + timeout, stop) {
                Ok(socket) => {
                    return Ok(Self {
                        socket,
                        login,
                        stop,
                        timeout,
                        received: Vec::new(),
                        parsed: 0,
                        sequence: 0,
                        session: None,
                    });
                }
                Err(error) => cause = error,
            }
            stop.check()?;
        }
        bail!(Feed, "cannot connect: {cause}. Check the address and port, and that the camera is on")
    }

    /// Sends a request and waits for its response, and repeats it if the camera asks for authentication. Packets that
    /// arrive before the response are passed to `early`, with their channel.
    pub fn request(
        &mut self,
        method: &str,
        url: &str,
        headers: &str,
        early: &mut dyn FnMut(u8, &[u8]),
    ) -> Result<Response> {
        loop {
            let response = self.exchange(method, url, headers, early)?;
            if !self.is_challenged(&response)? {
                return Ok(response);
            }
        }
    }

    fn exchange(
        &mut self,
        method: &str,
        url: &str,
        headers: &str,
        early: &mut dyn FnMut(u8, &[u8]),
    ) -> Result<Response> {
        self.send(method, url, headers)?;
        let deadline = Instant::now() + self.timeout;
        loop {
            while let Some(message) = self.next_message()? {
                match message {
                    Message::Response(response) => return Ok(response),
                    Message::Packet { channel, bytes } => early(channel, &bytes),
                    Message::Ignored => {}
                }
            }
            let has_come = self.stop.readable(&[self.socket.as_fd()], deadline)?;
            ensure!(has_come, Feed, "the camera did not answer {method} within {:?}", self.timeout);
            self.receive()?;
        }
    }

    /// Whether the response asks for authentication, so that the request must be sent again. Fails if the camera has
    /// refused the password.
    pub fn is_challenged(&mut self, response: &Response) -> Result<bool> {
        self.login.is_challenged(response, self.sequence.wrapping_add(1))
    }

    /// Sends a request without blocking. If the socket's buffer has no room for it, the camera stopped reading long
    /// ago.
    pub fn send(&mut self, method: &str, url: &str, headers: &str) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut text =
            format!("{method} {url} RTSP/1.0\r\nCSeq: {}\r\nUser-Agent: lowtide\r\n{headers}", self.sequence);
        if let Some(answer) = self.login.authorization(method, url)? {
            text.extend(["Authorization: ", &answer, "\r\n"]);
        }
        text.extend(self.session.iter().flat_map(|session| ["Session: ", session, "\r\n"]));
        text.push_str("\r\n");
        // Without this flag, writing to a closed connection would raise SIGPIPE in the host program.
        let sent = SockRef::from(&self.socket).send_with_flags(text.as_bytes(), libc::MSG_NOSIGNAL).map_err(lost)?;
        ensure!(sent == text.len(), Feed, "the camera has stopped reading requests");
        Ok(())
    }

    /// Reads the bytes that have arrived, without blocking. The caller must first have parsed every complete message,
    /// which is what bounds the buffer.
    pub fn receive(&mut self) -> Result<()> {
        self.received.drain(..std::mem::take(&mut self.parsed));
        let mut bytes = [0; READ_BYTES];
        match self.socket.read(&mut bytes) {
            Ok(0) => bail!(Feed, "the camera closed the connection"),
            Ok(len) => self.received.extend_from_slice(&bytes[..len]),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            Err(cause) => return Err(lost(cause)),
        }
        Ok(())
    }

    pub fn next_message(&mut self) -> Result<Option<Message>> {
        let Some((message, len)) = message::parse(&self.received[self.parsed..])? else { return Ok(None) };
        self.parsed += len;
        Ok(Some(message))
    }
}

fn connect(address: SocketAddr, deadline: Instant, stop: &StopSignal) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&address.into()) {
        Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => return Err(cause),
        _ if !stop.writable(socket.as_fd(), deadline).unwrap_or(false) => return Err(io::ErrorKind::TimedOut.into()),
        _ => {}
    }
    socket.take_error()?.map_or_else(|| Ok(socket.into()), Err)
}
