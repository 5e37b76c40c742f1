//! Decodes the Opus packets that symphonia reads from an Ogg, WebM or MP4 file. Symphonia has no decoder for them.

use opus_pure::OpusMSDecoder;
use symphonia::core::{
    errors::{Error, Result},
    packet::Packet,
};

use super::track::Frames;

/// Opus counts time at this rate. The decoder offers 16 kHz too, but there its output differs from libopus's.
const RATE: u32 = 48_000;

/// A packet holds at most 120 ms.
const MAX_PACKET_FRAMES: usize = 120 * RATE as usize / 1000;

pub struct OpusDecoder {
    decoder: OpusMSDecoder,
    /// The frames of the encoder's delay that have yet to be dropped.
    pre_skip: usize,
}

impl OpusDecoder {
    /// `head` is the identification header, `OpusHead`: see RFC 7845, section 5.1.
    pub fn new(head: &[u8]) -> Result<Self> {
        let Some(&[version, channels, skip_0, skip_1, _, _, _, _, gain_0, gain_1, family]) = head.get(8..19)
        else {
            return Err(Error::DecodeError("opus: the header is missing"));
        };
        // MP4's form of the header has version 0, and is big-endian.
        let number = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        // The channels are averaged, so their order does not matter. How they are paired into streams does.
        let is_standard = |decoder: &OpusMSDecoder| {
            let layout = decoder.layout();
            family == 0
                || head.get(19..21) == Some(&[layout.nb_streams as u8, layout.nb_coupled_streams as u8])
        };
        let decoder =
            OpusMSDecoder::new(RATE.cast_signed(), channels.into(), family).ok().filter(is_standard);
        let mut decoder = decoder.ok_or(Error::Unsupported("opus: this layout of channels"))?;
        for stream in decoder.streams_mut() {
            stream.gain_q8 = number([gain_0, gain_1]).cast_signed().into();
        }
        Ok(Self { decoder, pre_skip: number([skip_0, skip_1]).into() })
    }

    pub fn decode(&mut self, packet: &Packet) -> Result<Frames> {
        // The decoder takes an empty packet for a lost one, and would make up 120 ms.
        if packet.data.is_empty() {
            return Err(Error::DecodeError("opus: a packet is empty"));
        }
        let channels = self.decoder.channels();
        let mut interleaved = vec![0.0; MAX_PACKET_FRAMES * channels];
        let decoded = self.decoder.decode(&packet.data, MAX_PACKET_FRAMES, &mut interleaved);
        let frames = decoded.map_err(|_| Error::DecodeError("opus: a packet is invalid"))?;
        let end = frames.saturating_sub(packet.trim_end.get() as usize);
        let start = self.pre_skip.min(end);
        self.pre_skip -= start;
        interleaved.truncate(end * channels);
        interleaved.drain(..start * channels);
        Ok(Frames { rate: RATE, channels, interleaved })
    }
}
