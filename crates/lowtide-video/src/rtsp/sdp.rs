//! The video stream in a camera's description of itself (RFC 8866).

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use lowtide_ir::{Result, ensure, error};

use super::message::parameter;
use crate::Codec;
use crate::address::escape;
use crate::bitstream::append_nal;
use crate::file::unsupported_codec;

/// Cameras are careless with padding.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

pub(crate) struct Stream {
    pub codec: Codec,
    pub payload_type: u8,
    pub clock_rate: u64,
    pub frame_rate: Option<f64>,
    /// In Annex B form.
    pub parameter_sets: Vec<u8>,
    /// What SETUP names, and what PLAY does.
    pub stream_url: String,
    pub session_url: String,
}

fn attributes<'a>(section: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    section
        .lines()
        .filter_map(move |line| line.trim().strip_prefix("a=")?.strip_prefix(name)?.strip_prefix(':'))
        .map(str::trim)
}

/// The first video stream in a codec that lowtide has.
pub(crate) fn parse(description: &str, base: &str) -> Result<Stream> {
    let mut sections = description.split("\nm=");
    let (session, mut refusal) = (sections.next().unwrap_or_default(), None);
    for section in sections.filter(|section| section.starts_with("video")) {
        for payload_type in section.lines().next().unwrap_or_default().split_whitespace().skip(3).take(32) {
            let of_payload = |name| {
                let mut values = attributes(section, name).filter_map(|value| value.split_once(' '));
                values.find(|(of, _)| *of == payload_type).map(|(_, value)| value.trim())
            };
            let fixed = if payload_type == "26" { "JPEG" } else { "unknown" };
            let (name, rate) = of_payload("rtpmap").and_then(|map| map.split_once('/')).unwrap_or((fixed, ""));
            let (codec, payload_type) = match (&*name.to_ascii_uppercase(), payload_type.parse()) {
                ("H264", Ok(number)) => (Codec::H264, number),
                ("H265" | "HEVC", Ok(number)) => (Codec::H265, number),
                _ => {
                    refusal = refusal.or_else(|| Some(unsupported_codec(name.as_bytes())));
                    continue;
                }
            };
            return Ok(Stream {
                codec,
                payload_type,
                clock_rate: rate.parse().ok().filter(|&rate| rate > 0).unwrap_or(90_000),
                frame_rate: attributes(section, "framerate")
                    .find_map(|rate| rate.parse().ok())
                    .filter(|rate| (0.01..=1000.0).contains(rate)),
                parameter_sets: parameter_sets(of_payload("fmtp").unwrap_or_default())?,
                stream_url: resolve(base, attributes(section, "control").next()),
                session_url: resolve(base, attributes(session, "control").next()),
            });
        }
    }
    Err(refusal.unwrap_or_else(|| error!(Feed, "the camera offers no video at this address")))
}

fn parameter_sets(format: &str) -> Result<Vec<u8>> {
    ensure!(
        parameter(format, "packetization-mode") != Some("2")
            && parameter(format, "sprop-max-don-diff").is_none_or(|diff| diff == "0"),
        Feed,
        "the camera interleaves its packets, which lowtide does not follow. Turn that off in its settings"
    );
    let lists = ["sprop-parameter-sets", "sprop-vps", "sprop-sps", "sprop-pps"].map(|name| parameter(format, name));
    let mut sets = Vec::new();
    // The stream usually repeats them, so one that is damaged here is no loss.
    for nal in lists.iter().flatten().flat_map(|list| list.split(',')).filter_map(|text| BASE64.decode(text).ok()) {
        append_nal(&mut sets, &nal);
    }
    Ok(sets)
}

/// Cameras expect a relative name to be appended, even after a query. The result is only ever named in requests on the
/// connection that is open.
fn resolve(base: &str, control: Option<&str>) -> String {
    escape(&match control {
        None | Some("" | "*") => base.to_owned(),
        Some(absolute) if absolute.contains("://") => absolute.to_owned(),
        Some(relative) => format!("{}/{}", base.trim_end_matches('/'), relative.trim_start_matches('/')),
    })
}
