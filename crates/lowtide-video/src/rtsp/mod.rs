//! An RTSP client for one video stream. It runs on its feed's thread, and starts no other.
//!
//! A [`Session`] sends OPTIONS, DESCRIBE, SETUP and PLAY, and then receives packets and sends keep-alive requests:
//!
//! ```text
//! connection (TCP) ---------+--RTP packets--> rtp --NAL units--> units --access units--> the pipeline
//! udp --> reorder ----------+
//! ```
//!
//! [`message`] parses the responses, [`sdp`] reads the stream's description, and [`login`] answers challenges.

mod connection;
mod login;
pub(crate) mod message;
pub(crate) mod reorder;
pub(crate) mod rtp;
pub(crate) mod sdp;
mod udp;
mod units;

use std::cell::Cell;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use lowtide_error::{Error, ErrorKind, Result, bail, error};

use self::connection::{Connection, lost};
use self::login::Login;
use self::message::{Message, Response, parameter};
use self::rtp::Assembler;
use self::udp::Ports;
use crate::address::{Camera, escape};
use crate::options::{FeedOptions, Transport};
use crate::source::{Event, Source, Track};
use crate::stop::StopSignal;
use crate::thread_memory::ThreadMemory;

const DEFAULT_SESSION_SECONDS: u64 = 60;
/// The most events that are queued while the response to PLAY is awaited. Later packets are discarded.
const MAX_EARLY_EVENTS: usize = 16;
/// After this long without a packet, a picture that seems complete is delivered without waiting for the next to begin.
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Session<'a> {
    connection: Connection<'a>,
    stop: &'a StopSignal,
    thread_memory: &'a ThreadMemory<'a>,
    timeout: Duration,
    track: Track,
    url: String,
    assembler: Assembler,
    /// The UDP sockets, if the packets come by UDP.
    ports: Option<Ports>,
    /// The interleaved channel of the video packets, if they come over TCP.
    channel: u8,
    keep_alive: KeepAlive,
    /// When the current wait for an access unit began. The timeout counts from here.
    last_heard: Instant,
    /// When the silence since the last packet will have lasted for [`PAUSE`].
    pause_ends: Option<Instant>,
    /// The error that ended the session. It is returned only after the last queued picture.
    failure: Option<Error>,
}

struct KeepAlive {
    method: &'static str,
    interval: Duration,
    due: Instant,
}

impl<'a> Session<'a> {
    /// Connects to the camera and starts its stream. `is_refused` is set if the camera refuses the password, whether
    /// now or later in the session.
    pub fn open(
        camera: &'a Camera,
        is_refused: &'a Cell<bool>,
        options: &FeedOptions,
        stop: &'a StopSignal,
        thread_memory: &'a ThreadMemory<'a>,
    ) -> Result<Self> {
        let mut connection = Connection::open(camera, Login::new(camera, is_refused), options.timeout, stop)?;
        let offer = connection.request("OPTIONS", &camera.url, "", &mut |_, _| {})?;
        let has_get_parameter = offer.header("Public").is_some_and(|methods| methods.contains("GET_PARAMETER"));
        let description = connection.request("DESCRIBE", &camera.url, "Accept: application/sdp\r\n", &mut |_, _| {})?;
        check("DESCRIBE", &description)?;
        let base = description.header("Content-Base").or(description.header("Content-Location"));
        let base = base.filter(|base| base.contains("://")).unwrap_or(&camera.url);
        let stream = sdp::parse(&String::from_utf8_lossy(&description.body), base)?;
        let mut session = Self {
            connection,
            stop,
            thread_memory,
            timeout: options.timeout,
            track: Track { frame_rate: stream.frame_rate, ..Track::bare(stream.codec) },
            assembler: Assembler::new(&stream),
            url: stream.session_url,
            ports: None,
            channel: 0,
            keep_alive: KeepAlive {
                method: if has_get_parameter { "GET_PARAMETER" } else { "OPTIONS" },
                interval: Duration::ZERO,
                due: Instant::now(),
            },
            last_heard: Instant::now(),
            pause_ends: None,
            failure: None,
        };
        session.set_up(&stream.stream_url, options.transport)?;
        session.play()?;
        Ok(session)
    }

    fn set_up(&mut self, url: &str, transport: Transport) -> Result<()> {
        let mut wanted = "RTP/AVP/TCP;unicast;interleaved=0-1".to_owned();
        if transport == Transport::Udp {
            let ports =
                Ports::bind(&self.connection.socket).map_err(|cause| error!(Feed, "cannot open UDP ports: {cause}"))?;
            let port = self.ports.insert(ports).media.local_addr().map_err(lost)?.port();
            wanted = format!("RTP/AVP;unicast;client_port={port}-{}", port + 1);
        }
        let response = self.connection.request("SETUP", url, &format!("Transport: {wanted}\r\n"), &mut |_, _| {})?;
        check("SETUP", &response)?;
        let granted = response.header("Transport").unwrap_or_default();
        let first_of = |name| parameter(granted, name)?.split('-').next();
        self.channel = first_of("interleaved").and_then(|channel| channel.parse().ok()).unwrap_or(0);
        if let Some(ports) = &mut self.ports {
            ports.camera_port = first_of("server_port").and_then(|port| port.parse().ok());
            ports.punch_hole();
        }
        let session = response.header("Session");
        self.connection.session = session.and_then(|session| session.split(';').next()).map(|id| escape(id.trim()));
        let seconds =
            session.and_then(|session| parameter(session, "timeout")?.parse().ok()).filter(|&seconds| seconds > 0);
        self.keep_alive.interval = Duration::from_secs(seconds.unwrap_or(u64::MAX).min(DEFAULT_SESSION_SECONDS)) / 3;
        Ok(())
    }

    fn play(&mut self) -> Result<()> {
        let mut room = Ok(());
        let response = self.connection.request("PLAY", &self.url, "Range: npt=0.000-\r\n", &mut |channel, bytes| {
            if channel == self.channel && self.assembler.units.events.len() < MAX_EARLY_EVENTS && room.is_ok() {
                self.assembler.accept(bytes);
                room = self.thread_memory.charge_unit(self.assembler.held_bytes());
            }
        });
        let response = room.and(response)?;
        (self.last_heard, self.keep_alive.due) = (Instant::now(), Instant::now() + self.keep_alive.interval);
        check("PLAY", &response)
    }

    /// Handles one packet or response that has already arrived. Returns `false` if there was none.
    fn step(&mut self) -> Result<bool> {
        if let Some(packet) = self.ports.as_mut().and_then(|ports| ports.reorder.pop(Instant::now())) {
            self.accept(&packet);
            return Ok(true);
        }
        match self.connection.next_message()? {
            Some(Message::Packet { channel, bytes }) if channel == self.channel => self.accept(&bytes),
            Some(Message::Response(response)) => self.handle_keep_alive(&response)?,
            Some(_) => {}
            None => return Ok(self.ports.as_mut().is_some_and(Ports::receive)),
        }
        Ok(true)
    }

    fn accept(&mut self, packet: &[u8]) {
        self.assembler.accept(packet);
        self.pause_ends = Some(Instant::now() + PAUSE);
    }

    /// Handles the response to a keep-alive request. The request is sent again after a challenge, or as OPTIONS if the
    /// camera does not support GET_PARAMETER.
    fn handle_keep_alive(&mut self, response: &Response) -> Result<()> {
        let is_challenged = self.connection.is_challenged(response)?;
        match response.status {
            _ if is_challenged => {}
            405 | 501 | 551 if self.keep_alive.method != "OPTIONS" => self.keep_alive.method = "OPTIONS",
            454 => bail!(Feed, "the camera has ended the session (454)"),
            _ => return Ok(()),
        }
        self.connection.send(self.keep_alive.method, &self.url, "")
    }

    /// Receives packets until the assembler has an event.
    fn await_event(&mut self) -> Result<()> {
        // The timeout restarts here, because the time spent on decoding is not the camera's silence.
        self.last_heard = Instant::now();
        self.pause_ends = Some(self.last_heard + PAUSE);
        while self.assembler.units.events.is_empty() {
            self.stop.check()?;
            self.run_timers()?;
            // Charge for what has been assembled. The next packet is covered by the fixed allowance for the thread's
            // buffers.
            self.thread_memory.charge_unit(self.assembler.held_bytes())?;
            if !self.step()? {
                self.wait()?;
            }
        }
        Ok(())
    }

    /// Blocks until a socket is readable or the earliest timer is due.
    fn wait(&mut self) -> Result<()> {
        let deadline = self.keep_alive.due.min(self.last_heard + self.timeout);
        let (deadline, connection) =
            (deadline.min(self.pause_ends.unwrap_or(deadline)), self.connection.socket.as_fd());
        let has_come = match &self.ports {
            Some(ports) => {
                let deadline = ports.reorder.deadline().map_or(deadline, |gap| gap.min(deadline));
                self.stop.readable(&[connection, ports.media.as_fd()], deadline)?
            }
            None => self.stop.readable(&[connection], deadline)?,
        };
        if !has_come && self.pause_ends.take_if(|end| *end <= Instant::now()).is_some() {
            self.assembler.flush();
        }
        self.connection.receive()
    }

    /// Fails if the camera has timed out, and sends a keep-alive request if one is due.
    fn run_timers(&mut self) -> Result<()> {
        let now = Instant::now();
        if now >= self.last_heard + self.timeout {
            let remedy = if self.ports.is_some() { ". If a firewall stops UDP, use TCP" } else { "" };
            bail!(Feed, "the camera sent no video for {:?}{remedy}", self.timeout);
        }
        if now >= self.keep_alive.due {
            self.keep_alive.due = now + self.keep_alive.interval;
            self.ports.iter().for_each(Ports::punch_hole);
            self.connection.send(self.keep_alive.method, &self.url, "")?;
        }
        Ok(())
    }
}

impl Source for Session<'_> {
    fn track(&self) -> Track {
        self.track
    }

    fn next(&mut self) -> Result<Option<Event>> {
        if self.failure.is_none() {
            self.failure = self.await_event().err();
            if self.failure.as_ref().is_some_and(|error| error.kind() == ErrorKind::Feed) {
                self.assembler.flush();
            }
        }
        match self.assembler.units.events.pop_front() {
            None => self.failure.clone().map_or(Ok(None), Err),
            event => Ok(event),
        }
    }
}

impl Drop for Session<'_> {
    /// Sends TEARDOWN, because cameras allow few sessions and would otherwise keep this one until it timed out.
    fn drop(&mut self) {
        if self.connection.session.is_some() {
            self.connection.send("TEARDOWN", &self.url, "").ok();
        }
    }
}

fn check(method: &str, response: &Response) -> Result<()> {
    let meaning = match response.status {
        200..=299 => return Ok(()),
        300..=399 => "it redirects to another address, which lowtide does not follow. Give that address",
        403 => "this user may not watch this stream",
        404 => "it has no such stream. Check the path",
        453 | 503 => "it is busy, or has too many viewers",
        461 => "it does not offer this transport. Try the other of TCP and UDP",
        _ => "check the address, and the camera's settings",
    };
    bail!(Feed, "the camera refused {method} ({}): {meaning}", response.status)
}
