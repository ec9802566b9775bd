//! A jitter buffer, which puts UDP packets back in the order of their sequence numbers.
//!
//! If a packet is missing, it waits briefly and then continues without it. Duplicates and late packets are discarded.

use std::time::{Duration, Instant};

use rtp_types::RtpPacket;

const MAX_WAITING: usize = 64;
const PATIENCE: Duration = Duration::from_millis(100);
/// A packet that is further behind than this is not late. It means that the camera has restarted its sequence numbers.
const MAX_LATENESS: u16 = 1024;

#[derive(Default)]
pub(crate) struct JitterBuffer {
    next: Option<u16>,
    /// The sequence number, arrival time and bytes of each buffered packet, in order of arrival.
    waiting: Vec<(u16, Instant, Vec<u8>)>,
}

impl JitterBuffer {
    pub fn push(&mut self, bytes: &[u8], now: Instant) {
        let Ok(sequence) = RtpPacket::parse(bytes).map(|packet| packet.sequence_number()) else { return };
        let is_late = (1..=MAX_LATENESS).contains(&self.next.get_or_insert(sequence).wrapping_sub(sequence));
        if !is_late && self.waiting.iter().all(|(other, ..)| *other != sequence) {
            self.waiting.push((sequence, now, bytes.to_vec()));
        }
    }

    /// Returns the moment at which the wait for a missing packet ends.
    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.first().map(|(_, arrival, _)| *arrival + PATIENCE)
    }

    /// Returns the next packet in sequence. It skips a gap only once the wait has ended or the buffer is full.
    pub fn pop(&mut self, now: Instant) -> Option<Vec<u8>> {
        let next = self.next?;
        let index = (0..self.waiting.len()).min_by_key(|&index| self.waiting[index].0.wrapping_sub(next))?;
        if self.waiting[index].0 != next && self.waiting.len() < MAX_WAITING && Some(now) < self.deadline() {
            return None;
        }
        let (sequence, _, bytes) = self.waiting.remove(index);
        self.next = Some(sequence.wrapping_add(1));
        Some(bytes)
    }
}
