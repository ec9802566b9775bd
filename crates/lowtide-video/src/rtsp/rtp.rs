//! Extracts the NAL units of H.264 (RFC 6184) and H.265 (RFC 7798) from RTP packets (RFC 3550).
//!
//! A packet holds one NAL unit, an aggregate of several, or a fragment of one. A gap in the sequence numbers is
//! reported as damage.
//!
//! rtp-types parses the packet's header. lowtide parses the payloads itself, because the clients that can, such as
//! retina, need an async runtime.

use rtp_types::RtpPacket;

use super::sdp::Stream;
use super::units::Units;
use crate::bitstream::{Damaged, append_nal, prefixed};
use crate::format::Codec;
use crate::source::{Event, MAX_UNIT_BYTES, microseconds};

pub(crate) struct Assembler {
    codec: Codec,
    payload_type: u8,
    clock_rate: u64,
    next_sequence: Option<u16>,
    /// The last packet's 32-bit timestamp, and the ticks from the first packet to it, which do not wrap.
    stamp: Option<(u32, i64)>,
    /// The start code and the fragments so far of a NAL unit that is not complete yet.
    fragments: Vec<u8>,
    /// Whether the start of a NAL unit has arrived since the session began or since the last loss. Until then,
    /// fragments that have no start are expected and are ignored.
    is_synchronised: bool,
    pub units: Units,
}

impl Assembler {
    pub fn new(stream: &Stream) -> Self {
        Self {
            codec: stream.codec,
            payload_type: stream.payload_type,
            clock_rate: stream.clock_rate,
            next_sequence: None,
            stamp: None,
            fragments: Vec::new(),
            is_synchronised: false,
            units: Units::new(stream.codec, Event::Parameters(stream.parameter_sets.clone())),
        }
    }

    /// Handles the next packet. One that cannot be parsed is ignored, and shows as a gap when the next one arrives.
    pub fn accept(&mut self, bytes: &[u8]) {
        let Ok(packet) = RtpPacket::parse(bytes) else { return };
        let sequence = packet.sequence_number();
        if self.next_sequence.replace(sequence.wrapping_add(1)).is_some_and(|next| next != sequence) {
            self.lose();
        }
        if packet.payload_type() != self.payload_type || packet.payload().is_empty() {
            return;
        }
        let (last, ticks) = self.stamp.unwrap_or((packet.timestamp(), 0));
        if packet.timestamp() != last && !self.fragments.is_empty() {
            self.lose();
        }
        let ticks = ticks.saturating_add((packet.timestamp().wrapping_sub(last) as i32).into());
        self.stamp = Some((packet.timestamp(), ticks));
        self.units.set_time(microseconds(ticks.into(), self.clock_rate));
        if self.add(packet.payload()).is_err() || self.units.len() + self.fragments.len() > MAX_UNIT_BYTES {
            self.lose();
        } else if packet.marker_bit() && self.fragments.is_empty() {
            self.units.mark();
        }
    }

    /// Returns the bytes of the access unit that is being assembled and of those that are queued.
    pub fn held_bytes(&self) -> usize {
        let bytes = |event: &Event| if let Event::Unit { bytes, .. } = event { bytes.len() } else { 0 };
        self.fragments.len() + self.units.len() + self.units.events.iter().map(bytes).sum::<usize>()
    }

    fn add(&mut self, payload: &[u8]) -> Result<(), Damaged> {
        let (header, mut body) = payload.split_at_checked(self.codec.header_bytes()).ok_or(Damaged)?;
        let kind = if self.codec == Codec::H264 { header[0] & 0x1f } else { header[0] >> 1 & 0x3f };
        let mut whole = Vec::new();
        match (self.codec, kind) {
            // These are fragmentation units. Types 24 and 48 are aggregates, and the refused types are for interleaving
            // or PACI.
            (Codec::H264, 28) | (Codec::H265, 49) => return self.add_fragment(header, body),
            _ if !self.fragments.is_empty() => return Err(Damaged),
            (Codec::H264, 24) | (Codec::H265, 48) => {
                while !body.is_empty() {
                    append_nal(&mut whole, prefixed(&mut body, 2)?);
                }
            }
            (Codec::H264, 25..=29) | (Codec::H265, 50) => return Err(Damaged),
            _ => append_nal(&mut whole, payload),
        }
        self.units.add(&whole);
        self.is_synchronised = true;
        Ok(())
    }

    /// Appends a fragment. Its first byte has the start flag, the end flag and the type of the original NAL unit.
    fn add_fragment(&mut self, header: &[u8], body: &[u8]) -> Result<(), Damaged> {
        let (flags, data) = body.split_first().ok_or(Damaged)?;
        match (flags & 0x80 != 0, self.fragments.is_empty(), header) {
            (true, true, [first]) => append_nal(&mut self.fragments, &[first & 0xe0 | flags & 0x1f]),
            (true, true, [first, second]) => {
                append_nal(&mut self.fragments, &[first & 0x81 | (flags & 0x3f) << 1, *second])
            }
            (false, false, _) => {}
            (false, true, _) if !self.is_synchronised => return Ok(()),
            _ => return Err(Damaged),
        }
        self.fragments.extend_from_slice(data);
        self.is_synchronised = true;
        if flags & 0x40 != 0 {
            self.units.add(&std::mem::take(&mut self.fragments));
        }
        Ok(())
    }

    /// Emits the current access unit if it seems complete. It is called when no packet may follow for a long time.
    pub fn flush(&mut self) {
        if self.fragments.is_empty() {
            self.units.flush();
        }
    }

    fn lose(&mut self) {
        self.flush();
        (self.fragments, self.is_synchronised) = (Vec::new(), false);
        self.units.lose();
    }
}
