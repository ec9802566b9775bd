//! Hides the passwords in a camera's address, wherever a user's text goes into a message or a report.

use std::ops::Range;

const HIDDEN: &str = "***";
/// Cameras also take passwords in their paths and queries, under names that hold one of these.
const SECRET_NAMES: [&str; 8] = ["pass", "pwd", "psw", "secret", "token", "auth", "key", "sig"];

/// Puts `***` in the place of all that may be a password in an address, even a mistyped one. Other text is unchanged.
pub fn redact(text: &str) -> String {
    let start = text.find("://").map_or(0, |at| at + 3);
    let (scheme, rest) = text.split_at(start);
    let authority_end = rest.find('/').unwrap_or(rest.len());
    let is_port =
        |port: &str| port.contains(']') || port.bytes().take_while(|&b| b != b'?').all(|b| b.is_ascii_digit());
    let password = match (rest.find(':'), rest.rfind('@')) {
        (Some(colon), Some(at)) if colon < at => Some(colon + 1..at),
        // The host has been forgotten.
        (Some(colon), None) if start > 0 && colon < authority_end && !is_port(&rest[colon + 1..authority_end]) => {
            Some(colon + 1..authority_end)
        }
        _ => None,
    };
    // A path that has been tidied keeps one slash of the two.
    let is_address = start > 0 || text.to_ascii_lowercase().contains("rtsp:/");
    // Each kind is looked for in the whole text, since hiding one may cut the other in two.
    let mut secrets: Vec<_> = password.into_iter().chain(named_secrets(rest).filter(|_| is_address)).collect();
    secrets.sort_by_key(|secret| secret.start);
    let (mut shown, mut end) = (scheme.to_owned(), 0);
    for secret in secrets {
        if secret.start > end {
            shown.extend([&rest[end..secret.start], HIDDEN]);
        }
        end = end.max(secret.end);
    }
    shown + &rest[end..]
}

fn named_secrets(text: &str) -> impl Iterator<Item = Range<usize>> {
    text.match_indices('=').filter_map(|(at, _)| {
        let name = text[..at].rsplit(['/', '?', '&', ';', '=']).next().unwrap_or_default().to_ascii_lowercase();
        let is_secret = SECRET_NAMES.iter().any(|secret| name.contains(secret));
        is_secret.then(|| at + 1..text[at..].find('&').map_or(text.len(), |len| at + len))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_wherever_they_stand() {
        for (text, shown) in [
            ("rtsp://ann:hunter2@cam:8554/a", "rtsp://ann:***@cam:8554/a"),
            ("rtsp://ann:hu@nt/er 2@cam/a", "rtsp://ann:***@cam/a"),
            ("rtsp:/ann:hunter2@cam", "rtsp:***@cam"),
            ("ann:hunter2@cam/a", "ann:***@cam/a"),
            ("rtsp://ann:hunter2/a", "rtsp://ann:***/a"),
            ("rtsp://cam/user=ann&Password=hunter2&channel=1", "rtsp://cam/user=ann&Password=***&channel=1"),
            ("rtsp://cam/user=ann_password=hunter2_channel=1", "rtsp://cam/user=ann_password=***"),
            ("rtsp://h:554/user=admin&password=Admin@hunter2&channel=1", "rtsp://h:***&channel=1"),
            ("rtsp://ann:a&pwd=b&c@cam/a?key=d&e", "rtsp://ann:***@cam/a?key=***&e"),
            ("rtsp:/cam/a?password=hunter2", "rtsp:/cam/a?password=***"),
            ("rtsp://[::1]:554/a?b=c", "rtsp://[::1]:554/a?b=c"),
            ("clips/key=1.mp4", "clips/key=1.mp4"),
        ] {
            assert_eq!(redact(text), shown);
        }
    }
}
