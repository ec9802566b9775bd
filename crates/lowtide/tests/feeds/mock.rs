//! A mock RTSP camera on the loopback interface, which produces faults on request.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::support::{Pictures, md5, pictures};

pub const PASSWORD: &str = "hunter2";
const PAYLOAD_BYTES: usize = 300;

/// A function that changes the packets of a frame, given the frame's number in its connection.
pub type Fault = fn(usize, &mut Vec<Vec<u8>>);

/// The camera's behaviour on each new connection.
#[derive(Clone)]
pub struct Script {
    /// The name of a raw stream that has a delimiter before each picture. It is played in a loop.
    pub video: &'static str,
    /// SDP lines to send in place of those that describe the video.
    pub description: Option<&'static str>,
    pub interval: Duration,
    /// After this many frames the camera stops sending, and then hangs up or stays silent.
    pub frames: usize,
    pub hangs_up: bool,
    pub answers: bool,
    pub wants_password: bool,
    /// This many requests with the right password are told that their nonce is stale.
    pub stale_nonces: usize,
    /// Changes the stream before it is split into packets, so that the sequence numbers show no gap.
    pub edit: fn(&mut Pictures),
    pub fault: Fault,
}

impl Default for Script {
    fn default() -> Self {
        Self {
            video: "camera.h264",
            description: None,
            interval: Duration::from_millis(2),
            frames: usize::MAX,
            hangs_up: false,
            answers: true,
            wants_password: false,
            stale_nonces: 0,
            edit: |_| {},
            fault: |_, _| {},
        }
    }
}

#[derive(Default)]
pub struct Shared {
    pub script: Mutex<Script>,
    pub connections: AtomicUsize,
    pub keep_alives: AtomicUsize,
    pub teardowns: AtomicUsize,
    /// The number of requests that had credentials and were refused for any reason.
    pub failed_logins: AtomicUsize,
    /// Once this is set, the camera refuses every password.
    pub has_new_password: AtomicBool,
    is_ending: AtomicBool,
}

/// A running camera. It serves one connection at a time, on one thread.
pub struct Camera {
    pub shared: Arc<Shared>,
    port: u16,
    thread: Option<JoinHandle<()>>,
}

impl Camera {
    pub fn start(script: Script) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared { script: Mutex::new(script), ..Shared::default() });
        let (port, served) = (listener.local_addr().unwrap().port(), shared.clone());
        let thread = std::thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !served.is_ending.load(SeqCst)) {
                let script = served.script.lock().unwrap().clone();
                served.connections.fetch_add(1, SeqCst);
                Connection { shared: &served, script, socket: BufReader::new(socket), udp: None, nonce: 0 }
                    .serve()
                    .ok();
            }
        });
        Self { shared, port, thread: Some(thread) }
    }

    pub fn url(&self) -> String {
        self.url_with(PASSWORD)
    }

    pub fn url_with(&self, password: &str) -> String {
        format!("rtsp://ann:{password}@127.0.0.1:{}/door", self.port)
    }
}

impl Drop for Camera {
    fn drop(&mut self) {
        self.shared.is_ending.store(true, SeqCst);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
        self.thread.take().unwrap().join().unwrap();
    }
}

struct Connection<'a> {
    shared: &'a Shared,
    script: Script,
    socket: BufReader<TcpStream>,
    udp: Option<UdpSocket>,
    /// The digest nonce, which changes with each keep-alive request.
    nonce: usize,
}

impl Connection<'_> {
    fn serve(&mut self) -> io::Result<()> {
        self.socket.get_ref().set_nodelay(true)?;
        self.socket.get_ref().set_read_timeout(Some(Duration::from_millis(20)))?;
        while !self.answer()? {}
        let is_h264 = self.script.video.ends_with("h264");
        let mut pictures = pictures(self.script.video);
        (self.script.edit)(&mut pictures);
        // Both counters start near their limits, so that every test sees them wrap.
        let (mut sequence, first_stamp) = (65500u16, u32::MAX - 10_000);
        for (number, picture) in pictures.iter().cycle().take(self.script.frames).enumerate() {
            let payloads: Vec<_> = picture.iter().flat_map(|nal| payloads(nal, is_h264)).collect();
            let mut packets = Vec::new();
            for (index, payload) in payloads.iter().enumerate() {
                let kind = 96 | u8::from(index + 1 == payloads.len()) << 7;
                let stamp = first_stamp.wrapping_add((number as u32).wrapping_mul(3600));
                packets.push(
                    [&[0x80, kind][..], &sequence.to_be_bytes(), &stamp.to_be_bytes(), &[1; 4], payload].concat(),
                );
                sequence = sequence.wrapping_add(1);
            }
            (self.script.fault)(number, &mut packets);
            packets.iter().try_for_each(|packet| self.send(packet))?;
            std::thread::sleep(self.script.interval);
            self.socket.get_ref().set_nonblocking(true)?;
            let has_request = self.socket.fill_buf().is_ok();
            self.socket.get_ref().set_nonblocking(false)?;
            if has_request || self.shared.is_ending.load(SeqCst) {
                self.answer()?;
            }
        }
        if self.script.hangs_up {
            return Ok(());
        }
        loop {
            self.answer()?;
        }
    }

    fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        match &self.udp {
            Some(udp) => udp.send(packet).map(drop),
            None => {
                self.socket.get_mut().write_all(&[&b"$\0"[..], &(packet.len() as u16).to_be_bytes(), packet].concat())
            }
        }
    }

    fn read_request(&mut self) -> io::Result<String> {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            match self.socket.read_line(&mut request) {
                Ok(1..) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.shared.is_ending.load(SeqCst) => {}
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
        Ok(request)
    }

    /// Answers one request, and returns whether it started the stream.
    fn answer(&mut self) -> io::Result<bool> {
        let request = self.read_request()?;
        let after = |start: &str| request.split_once(start).and_then(|(_, rest)| rest.split(['\r', '-', ' ']).next());
        let (method, url) = (after("").unwrap(), after(" ").unwrap());
        let secret = md5(format!("ann:door:{PASSWORD}"));
        let proof = md5(format!("{secret}:{}:{}", self.nonce, md5(format!("{method}:{url}"))));
        let is_proved = request.contains(&proof) && !self.shared.has_new_password.load(SeqCst);
        let is_stale = is_proved && self.script.stale_nonces > 0;
        if is_stale {
            (self.script.stale_nonces, self.nonce) = (self.script.stale_nonces - 1, self.nonce + 1000);
        }
        let is_allowed = !self.script.wants_password || (is_proved && !is_stale);
        self.shared.failed_logins.fetch_add((!is_allowed && request.contains("Authorization")).into(), SeqCst);
        let (mut status, mut headers, mut body) = ("200 OK", String::new(), String::new());
        match method {
            _ if !self.script.answers => return Ok(false),
            "TEARDOWN" => _ = self.shared.teardowns.fetch_add(1, SeqCst),
            _ if !is_allowed => {
                status = "401 Unauthorized";
                headers =
                    format!("WWW-Authenticate: Digest realm=\"door\", nonce=\"{}\", stale={is_stale}\r\n", self.nonce);
            }
            "OPTIONS" => headers = "Public: DESCRIBE, SETUP, PLAY, GET_PARAMETER\r\n".into(),
            "DESCRIBE" if !url.ends_with("/door") => status = "404 Not Found",
            "DESCRIBE" => {
                let codec = if self.script.video.ends_with("h264") { "H264" } else { "H265" };
                let usual = format!("m=audio 0 RTP/AVP 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 {codec}/90000\r\n");
                body = format!("v=0\r\n{}a=control:video\r\n", self.script.description.unwrap_or(&usual));
            }
            "SETUP" => {
                headers = "Session: 7;timeout=1\r\n".into();
                if let Some(port) = after("client_port=") {
                    self.udp.insert(UdpSocket::bind("127.0.0.1:0")?).connect(format!("127.0.0.1:{port}"))?;
                }
            }
            "GET_PARAMETER" => self.nonce = self.shared.keep_alives.fetch_add(1, SeqCst) + 1,
            _ => {}
        }
        let (sequence, len) = (after("CSeq: ").unwrap(), body.len());
        let response = format!("RTSP/1.0 {status}\r\nCSeq: {sequence}\r\n{headers}Content-Length: {len}\r\n\r\n{body}");
        self.socket.get_mut().write_all(response.as_bytes())?;
        Ok(method == "PLAY" && is_allowed)
    }
}

/// Returns the RTP payloads of a NAL unit, which is fragmented if it is too long for one packet.
fn payloads(nal: &[u8], is_h264: bool) -> Vec<Vec<u8>> {
    if nal.len() <= PAYLOAD_BYTES {
        return vec![nal.to_vec()];
    }
    let (header, kind) =
        if is_h264 { (vec![nal[0] & 0xe0 | 28], nal[0] & 0x1f) } else { (vec![49 << 1, nal[1]], nal[0] >> 1) };
    let parts = nal[header.len()..].chunks(PAYLOAD_BYTES - 2);
    let last = parts.len() - 1;
    let flags = |index| u8::from(index == 0) << 7 | u8::from(index == last) << 6 | kind;
    parts.enumerate().map(|(index, part)| [&header[..], &[flags(index)], part].concat()).collect()
}
