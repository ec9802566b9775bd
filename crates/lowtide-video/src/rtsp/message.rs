//! Parses what a camera sends on its RTSP connection (RFC 2326): responses, and the packets interleaved with them.
//!
//! rtsp-types is not used because it refuses some responses that FFmpeg accepts: those with bare line feeds, with no
//! reason phrase, or with a header that is not UTF-8. Cleaning up a response for it would take as much code as this.

use lowtide_error::{Result, bail, ensure};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_BODY_BYTES: usize = 64 << 10;

pub(crate) enum Message {
    Response(Response),
    Packet {
        channel: u8,
        bytes: Vec<u8>,
    },
    /// A request from the camera, or a stray line ending.
    Ignored,
}

/// An RTSP response. The camera's text may repeat a password, so none of it may be put in an error message.
pub(crate) struct Response {
    pub status: u16,
    head: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn headers<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let fields = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        fields.filter(move |(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub fn header<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.headers(name).next()
    }
}

/// Returns the value of `name` in a list such as `a=1;b=2`.
pub(crate) fn parameter<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = list.split(';').filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

/// Parses the first message in `bytes`, and returns it with its length. Returns `None` if it is not complete yet.
pub(crate) fn parse(bytes: &[u8]) -> Result<Option<(Message, usize)>> {
    match bytes {
        [b'$', channel, high, low, rest @ ..] => {
            let packet = rest.get(..usize::from(u16::from_be_bytes([*high, *low])));
            Ok(packet.map(|packet| (Message::Packet { channel: *channel, bytes: packet.to_vec() }, 4 + packet.len())))
        }
        [] | [b'$', ..] => Ok(None),
        [b'\r' | b'\n', ..] => Ok(Some((Message::Ignored, 1))),
        [b'A'..=b'Z', ..] => parse_text(bytes),
        _ => bail!(Feed, "what it sends is not RTSP. Check the port"),
    }
}

fn parse_text(bytes: &[u8]) -> Result<Option<(Message, usize)>> {
    let searched = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
    let ends_head = |&end: &usize| searched[..end].ends_with(b"\n\r\n") || searched[..end].ends_with(b"\n\n");
    let Some(head_len) = (2..=searched.len()).find(ends_head) else {
        ensure!(searched.len() < MAX_HEAD_BYTES, Feed, "what it sends is not RTSP. Check the port");
        return Ok(None);
    };
    let head = String::from_utf8_lossy(&bytes[..head_len]).into_owned();
    let words: Vec<&str> = head.lines().next().unwrap_or_default().split_whitespace().take(3).collect();
    let status = match words[..] {
        [version, status, ..] if version.starts_with("RTSP/") => status.parse().ok(),
        [_, _, version] if version.starts_with("RTSP/") => None,
        _ => bail!(Feed, "what it sends is not RTSP. Check the port"),
    };
    let mut response = Response { status: status.unwrap_or(0), head, body: Vec::new() };
    let Ok(body_len @ ..=MAX_BODY_BYTES) = response.header("Content-Length").map_or(Ok(0), str::parse) else {
        bail!(Feed, "the camera sent a response that is damaged or too long")
    };
    let Some(body) = bytes[head_len..].get(..body_len) else { return Ok(None) };
    response.body = body.to_vec();
    Ok(Some((if status.is_some() { Message::Response(response) } else { Message::Ignored }, head_len + body_len)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn careless_responses_are_taken() {
        for bytes in [&b"RTSP/1.0 200 OK\nCSeq: 7\n\n"[..], b"RTSP/1.0 200\r\ncseq : 7\r\nServer: cam\xe9ra\r\n\r\n"] {
            let Ok(Some((Message::Response(response), len))) = parse(bytes) else { panic!("{}", bytes.escape_ascii()) };
            assert_eq!((response.status, response.header("CSeq"), len), (200, Some("7"), bytes.len()));
        }
    }
}
