//! Parses a feed's source, which is a file's path or an RTSP URL.
//!
//! Every name, message and report shows a source only after it has passed through [`redact`].

use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;

use lowtide_error::{Result, bail, ensure, error, redact};

const RTSP_PORT: u16 = 554;

/// The source of a feed. Its `Display` form has any password hidden.
#[derive(Clone)]
pub struct Address {
    pub(crate) place: Place,
    name: String,
}

/// The two kinds of source.
#[derive(Clone)]
pub(crate) enum Place {
    File(PathBuf),
    Camera(Camera),
}

/// The parts of an RTSP URL.
#[derive(Clone)]
pub(crate) struct Camera {
    pub host: String,
    pub port: u16,
    /// The URL that requests use, which has no user name or password.
    pub url: String,
    /// The user name and password, percent-decoded.
    pub credentials: Option<(String, String)>,
}

/// Whether `source` is an address such as `rtsp://camera/stream`, and so not a path.
pub fn is_camera(source: &OsStr) -> bool {
    source.to_string_lossy().trim_start().split_once("://").is_some_and(|(scheme, _)| {
        !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte))
    })
}

impl Address {
    /// Parses a path or an `rtsp://` URL. It neither opens the file nor looks up the host.
    pub fn parse(source: &OsStr) -> Result<Self> {
        let text = source.to_string_lossy();
        let name = redact(text.trim());
        if is_camera(source) {
            let camera = Camera::parse(text.trim()).map_err(|error| error.at(&name))?;
            return Ok(Self { place: Place::Camera(camera), name });
        }
        // A path that does not exist may be a mistyped URL, whose last component could be part of a password. So only
        // an existing file is named by its last component.
        let path = PathBuf::from(source);
        let file_name = path.file_name().filter(|_| path.exists()).map(|name| name.to_string_lossy().into_owned());
        Ok(Self { place: Place::File(path), name: file_name.unwrap_or(name) })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Camera {
    fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        ensure!(scheme.eq_ignore_ascii_case("rtsp"), Feed, "lowtide opens rtsp:// addresses and files, and no others");
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        // An `@` after the first `/` may mean that the password contains a slash. A wrong guess would send part of the
        // password to a name server, so such a URL is refused.
        let last_at = path.rfind('@').map(|at| authority.len() + at);
        ensure!(
            last_at.is_none_or(|at| !rest[..at].contains(':')),
            Input,
            "it is unclear where the password ends. Write / in a password as %2F, and @ in a path as %40"
        );
        let (user, server) = authority.rsplit_once('@').map_or((None, authority), |(user, rest)| (Some(user), rest));
        let (server, query) = server.split_at(server.find('?').unwrap_or(server.len()));
        let (host, port) = match server.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
            Some((host, "")) => (host, RTSP_PORT),
            Some((host, port)) => {
                (host, port.parse().map_err(|_| error!(Input, "its port is not a number from 0 to 65535"))?)
            }
            None => (server, RTSP_PORT),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(Input, "it names no camera. Write rtsp://user:password@host:port/path");
        }
        let credentials = user.map(|user| {
            let (name, password) = user.split_once(':').unwrap_or((user, ""));
            (unescape(name), unescape(password))
        });
        let url = format!("rtsp://{server}{}{}", escape(query), escape(path));
        Ok(Self { host: host.to_owned(), port, url, credentials })
    }
}

/// Percent-encodes spaces, control characters and non-ASCII bytes, so that `text` cannot break a request's lines.
pub(crate) fn escape(text: &str) -> String {
    let spell = |byte: u8| if byte.is_ascii_graphic() { char::from(byte).into() } else { format!("%{byte:02X}") };
    text.bytes().map(spell).collect()
}

/// Decodes percent escapes. A `%` that is not followed by two hexadecimal digits is kept as it is.
fn unescape(text: &str) -> String {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    while let [first, tail @ ..] = rest {
        let escaped = tail.first().and_then(digit).zip(tail.get(1).and_then(digit)).filter(|_| *first == b'%');
        bytes.push(escaped.map_or(*first, |(high, low)| (high * 16 + low) as u8));
        rest = &tail[if escaped.is_some() { 2 } else { 0 }..];
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_taken_apart() {
        let camera = Camera::parse("RTSP://a%20b:p@ss%2F#?%@[::1]:8554/x y?z").unwrap();
        assert_eq!((&*camera.host, camera.port, &*camera.url), ("::1", 8554, "rtsp://[::1]:8554/x%20y?z"));
        assert_eq!(camera.credentials, Some(("a b".into(), "p@ss/#?%".into())));
        assert_eq!(Camera::parse("rtsp://cam").unwrap().port, 554);
        for text in ["rtsp://ann:12/hunter2@cam/a", "rtsp://ann:hunter2", "http://ann:hunter2@cam", "rtsp:///a"] {
            let message = Address::parse(text.as_ref()).err().unwrap().to_string();
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}
