//! Finds the video stream in a camera's session description (SDP, RFC 8866), which sdp-types parses.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use lowtide_error::{Result, ensure, error};
use sdp_types::{Fmtp, Media, RtpMap, Session};

use crate::address::escape;
use crate::bitstream::append_nal;
use crate::format::Codec;
use crate::source::unsupported_codec;

/// A Base64 decoder that accepts wrong padding, which cameras often send.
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
    /// The parameter sets that the description lists, in Annex B form.
    pub parameter_sets: Vec<u8>,
    /// The URL that SETUP uses.
    pub stream_url: String,
    /// The URL that PLAY and later requests use.
    pub session_url: String,
}

/// Reduces a description to the attributes of the session and of its video. sdp-types refuses a whole description for a
/// fault in any line, and cameras often get their origin, times and other streams wrong.
fn relevant_lines(description: &str) -> String {
    let (mut text, mut is_relevant) = (String::from("v=0\n"), true);
    for line in description.split(['\r', '\n', '\0']).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
    {
        if line.starts_with("m=") {
            is_relevant = line.starts_with("m=video ");
        }
        if is_relevant && (line.starts_with("m=") || line.starts_with("a=")) {
            text.extend([&line.replacen(": ", ":", 1), "\n"]);
        }
    }
    text
}

/// Returns the first video stream whose codec lowtide decodes. Relative URLs are resolved against `base`.
pub(crate) fn parse(description: &str, base: &str) -> Result<Stream> {
    const JPEG: u8 = 26;
    // The parser's own error is discarded, because it could quote a password.
    let session = Session::parse(relevant_lines(description).as_bytes())
        .map_err(|_| error!(Feed, "the camera's description of its video is damaged"))?;
    let mut refusal = None;
    for media in &session.medias {
        for payload_type in media.fmt.split(' ').take(32).filter_map(|number| number.parse().ok()) {
            let map = media.attributes_typed::<RtpMap>().flatten().find(|map| map.payload_type == payload_type);
            let fixed = if payload_type == JPEG { "JPEG" } else { "unknown" };
            let (name, rate) = map.as_ref().map_or((fixed, 0), |map| (&map.encoding_name, map.clock_rate));
            let codec = match &*name.to_ascii_uppercase() {
                "H264" => Codec::H264,
                "H265" | "HEVC" => Codec::H265,
                _ => {
                    refusal = refusal.or_else(|| Some(unsupported_codec(name.as_bytes())));
                    continue;
                }
            };
            let frame_rate = media.get_attribute_values("framerate").find_map(|rate| rate?.parse().ok());
            return Ok(Stream {
                codec,
                payload_type,
                clock_rate: if rate > 0 { rate.into() } else { 90_000 },
                frame_rate: frame_rate.filter(|rate| (0.01..=1000.0).contains(rate)),
                parameter_sets: parameter_sets(media, payload_type)?,
                stream_url: resolve(base, media.get_first_attribute_value("control").flatten()),
                session_url: resolve(base, session.get_first_attribute_value("control").flatten()),
            });
        }
    }
    Err(refusal.unwrap_or_else(|| error!(Feed, "the camera offers no video at this address")))
}

fn parameter_sets(media: &Media, payload_type: u8) -> Result<Vec<u8>> {
    let format = media.attributes_typed::<Fmtp>().flatten().find(|format| format.fmt == payload_type);
    let parameter = |name: &str| {
        let mut parameters = format.as_ref()?.format_specific_params.iter();
        Some(parameters.find(|found| found.param.trim().eq_ignore_ascii_case(name))?.val.as_ref()?.trim())
    };
    ensure!(
        parameter("packetization-mode") != Some("2") && parameter("sprop-max-don-diff").is_none_or(|diff| diff == "0"),
        Feed,
        "the camera interleaves its packets, which lowtide does not follow. Turn that off in its settings"
    );
    let lists = ["sprop-parameter-sets", "sprop-vps", "sprop-sps", "sprop-pps"].map(parameter);
    let mut sets = Vec::new();
    // A parameter set that cannot be decoded is ignored, because the stream usually repeats it.
    for nal in lists.iter().flatten().flat_map(|list| list.split(',')).filter_map(|text| BASE64.decode(text).ok()) {
        append_nal(&mut sets, &nal);
    }
    Ok(sets)
}

/// Resolves a `control` attribute. Cameras expect a relative one to be appended to the base, even after a query. The
/// result is only written into requests on the open connection, so it cannot send the client to another host.
fn resolve(base: &str, control: Option<&str>) -> String {
    escape(&match control {
        None | Some("" | "*") => base.to_owned(),
        Some(absolute) if absolute.contains("://") => absolute.to_owned(),
        Some(relative) => format!("{}/{}", base.trim_end_matches('/'), relative.trim_start_matches('/')),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_outside_the_video_do_not_matter() {
        let description = "o=- x\ns=a\ns=b\nnonsense\nm=application 0\na=control:events\nm=video 0  RTP/AVP 97 96 \r\nb=AS:\r\n\
                           a=rtpmap:96 h264/90000 \r\na=fmtp:96 x=1; sprop-parameter-sets=Zw,aA==\r\na=control: one\r\n\0";
        let stream = parse(description, "rtsp://camera/live/").unwrap();
        assert_eq!(
            (stream.codec, stream.payload_type, &*stream.stream_url),
            (Codec::H264, 96, "rtsp://camera/live/one")
        );
        assert_eq!(stream.parameter_sets, [0, 0, 0, 1, 0x67, 0, 0, 0, 1, 0x68]);
    }
}
