//! Tests the client against MediaMTX, an independent RTSP server. `scripts/publish_video.py` sends it the videos, which
//! needs a `python` with PyAV on the `PATH`.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use lowtide::{ErrorKind, Feed, Transport};

use crate::setup::{Setup, assert_fails};
use crate::support::*;

scenarios!(on_cpu, "needs libavcodec and mediamtx": basic, digest, restart);

const VIDEOS: [&str; 2] = ["h264.mp4", "h265.mp4"];

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

struct Server {
    port: u16,
    _processes: [Process; 2],
    _settings: tempfile::NamedTempFile,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Server {
    fn start(port: u16, authentication: &str) -> Self {
        let is_free = |port: u16| UdpSocket::bind(("127.0.0.1", port)).is_ok();
        let rtp = std::iter::repeat_with(|| free_port() & !1).find(|&port| is_free(port) && is_free(port + 1)).unwrap();
        let settings = format!(
            "logLevel: error\nrtmp: false\nhls: false\nwebrtc: false\nsrt: false\nrtspTransports: [tcp, udp]\n\
             rtspAddress: 127.0.0.1:{port}\nrtpAddress: 127.0.0.1:{rtp}\nrtcpAddress: 127.0.0.1:{}\n\
             rtspAuthMethods: [{authentication}]\npaths:\n  all_others:\nauthInternalUsers:\n\
             - {{user: ann, pass: 'hunter2@#', permissions: [{{action: read}}]}}\n\
             - {{user: any, permissions: [{{action: publish}}]}}\n",
            rtp + 1
        );
        let settings = scratch(settings.as_bytes());
        let spawn = |command: &mut Command| Process(command.stdout(Stdio::from(std::io::stderr())).spawn().unwrap());
        let server = spawn(Command::new("mediamtx").arg(settings.path()));
        wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/publish_video.py");
        let publisher =
            spawn(Command::new("python").arg(script).arg(format!("rtsp://127.0.0.1:{port}")).args(VIDEOS.map(video)));
        Self { port, _processes: [publisher, server], _settings: settings }
    }

    fn url(&self, password: &str, name: &str) -> String {
        format!("rtsp://ann:{password}@127.0.0.1:{}/{name}", self.port)
    }
}

/// Checks that twenty consecutive frames arrive in display order, although the stream has B-frames.
fn assert_plays(feed: &Feed, name: &str) {
    let frames: Vec<_> =
        (0..20).map(|_| next(feed)).map(|frame| (identify(name, frame.tensor()).expect(name), frame.time())).collect();
    for pair in frames.windows(2) {
        assert_eq!((pair[1].0, (pair[1].1 - pair[0].1).as_millis()), ((pair[0].0 + 1) % 24, 40), "{name}: {frames:?}");
    }
    assert_eq!(feed.stats().damaged, 0);
}

fn serves_with(setup: &Setup, authentication: &str) {
    let (runtime, server) = (runtime(setup), Server::start(free_port(), authentication));
    std::thread::scope(|scope| {
        for (name, transport) in VIDEOS.iter().flat_map(|name| [(name, Transport::Tcp), (name, Transport::Udp)]) {
            let options = options(|options| (options.transport, options.frames) = (transport, 256));
            let feed = runtime.start_feed(server.url("hunter2@%23", name), &options).unwrap();
            scope.spawn(move || assert_plays(&feed, name));
        }
        let open = |password, name| runtime.open_feed(server.url(password, name), &options(|_| {}));
        assert_fails(open("hunter3", VIDEOS[0]), ErrorKind::Feed, &["ann:***@", "refused the user name or password"]);
        assert_fails(open("hunter2@#", "absent"), ErrorKind::Feed, &["no such stream"]);
    });
}

fn basic(setup: &Setup) {
    serves_with(setup, "basic");
}

fn digest(setup: &Setup) {
    serves_with(setup, "digest");
}

fn restart(setup: &Setup) {
    let server = Server::start(free_port(), "digest");
    let (port, url) = (server.port, server.url("hunter2@#", VIDEOS[0]));
    let feed = runtime(setup).start_feed(url, &options(|options| options.frames = 256)).unwrap();
    assert_plays(&feed, VIDEOS[0]);
    drop(server);
    wait_until(|| feed.stats().last_error.is_some_and(|error| error.message().contains("Connection refused")));
    while feed.read(Some(std::time::Duration::ZERO)).is_ok() {}
    let _server = Server::start(port, "digest");
    assert!(identify(VIDEOS[0], next(&feed).tensor()).is_some());
    assert_eq!(feed.stats().reconnects, 1);
}
