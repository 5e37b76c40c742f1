//! A file's audio track: its codec, and the length that the file states for it.

use minnow_engine::{Result, bail, error};
use symphonia::core::{
    codecs::audio::{
        AudioCodecParameters, AudioDecoder,
        well_known::{CODEC_ID_MP3, CODEC_ID_OPUS},
    },
    errors::{self, Error as DecodingError},
    formats::{self, FormatReader, TrackType},
    packet::Packet,
    units::{Duration, TimeBase},
};

use super::{FORMATS, opus::OpusDecoder, undecodable};

/// A program that writes WAV to a pipe cannot know its size, and states about 2 or 4 GiB.
const MADE_UP_WAV_BYTES: u64 = 0x7fff_0000;

/// One packet's samples.
pub struct Frames {
    pub rate: u32,
    pub channels: usize,
    pub interleaved: Vec<f32>,
}

#[derive(Clone, Copy)]
pub struct StatedLength {
    pub seconds: f64,
    /// Whether a file that has less audio than this must be damaged.
    pub is_exact: bool,
}

enum Codec {
    Symphonia(Box<dyn AudioDecoder>),
    Opus(OpusDecoder),
}

pub struct Track {
    pub id: u32,
    pub length: Option<StatedLength>,
    time_base: Option<TimeBase>,
    codec: Codec,
}

impl Track {
    pub fn open(format: &dyn FormatReader) -> Result<Self> {
        let track = format.default_track(TrackType::Audio);
        let Some((track, parameters)) =
            track.and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)))
        else {
            bail!(InvalidArgument, "cannot decode the audio: the file has no audio track; {FORMATS}");
        };
        let codec = if parameters.codec == CODEC_ID_OPUS {
            OpusDecoder::new(parameters.extra_data.as_deref().unwrap_or_default()).map(Codec::Opus)
        } else {
            let codecs = symphonia::default::get_codecs();
            codecs.make_audio_decoder(parameters, &Default::default()).map(Codec::Symphonia)
        };
        let codec = codec.map_err(|cause| match cause {
            DecodingError::Unsupported(what) => error!(
                InvalidArgument,
                "cannot decode the audio: its codec must be PCM, MP3, FLAC, Opus, Vorbis or AAC-LC ({what})"
            ),
            other => undecodable(other),
        })?;
        let length = stated_length(format, track, parameters);
        Ok(Self { id: track.id, length, time_base: track.time_base, codec })
    }

    /// Also returns the seconds of the track that the packet covers. In MP4, they include any gap after it.
    pub fn decode(&mut self, mut packet: Packet) -> errors::Result<(Frames, f64)> {
        let frames = match &mut self.codec {
            Codec::Opus(decoder) => decoder.decode(&packet)?,
            Codec::Symphonia(decoder) => {
                // Symphonia takes all that follows an MP3 file's length for padding. But that length may be an
                // estimate, or only that of the first of several files that were joined.
                if decoder.codec_params().codec == CODEC_ID_MP3 {
                    packet.trim_end = Duration::ZERO;
                }
                let audio = decoder.decode(&packet)?;
                let mut interleaved = vec![0.0f32; audio.samples_interleaved()];
                audio.copy_to_slice_interleaved(&mut interleaved);
                let channels = audio.spec().channels().count().max(1);
                Frames { rate: audio.spec().rate(), channels, interleaved }
            }
        };
        let decoded = (frames.interleaved.len() / frames.channels) as f64 / f64::from(frames.rate);
        Ok((frames, seconds(self.time_base, Some(packet.dur)).unwrap_or(0.0).max(decoded)))
    }
}

fn seconds(time_base: Option<TimeBase>, duration: Option<Duration>) -> Option<f64> {
    Some(time_base?.calc_duration(duration?)?.as_secs_f64()).filter(|&seconds| seconds > 0.0)
}

fn stated_length(
    format: &dyn FormatReader,
    track: &formats::Track,
    parameters: &AudioCodecParameters,
) -> Option<StatedLength> {
    let of_track = seconds(track.time_base, track.duration);
    let (seconds, is_exact) = match format.format_info().short_name {
        "wave" => {
            let channels = parameters.channels.as_ref()?.count() as u64;
            let frame_bytes = channels * u64::from(parameters.bits_per_coded_sample?) / 8;
            (of_track.filter(|_| track.num_frames.unwrap_or(0) * frame_bytes < MADE_UP_WAV_BYTES), true)
        }
        // Without LAME's tag, which also has the delay, the length is estimated from the bit rate.
        "mp3" => (of_track, track.delay.is_some()),
        "aac" => (of_track, false),
        // The length is that of the longest track, and may include gaps.
        "matroska" => (seconds(format.media_info().time_base, format.media_info().duration), false),
        // A recording of a call has gaps where nobody spoke.
        "ogg" => (of_track, parameters.codec != CODEC_ID_OPUS),
        _ => (of_track, true),
    };
    Some(StatedLength { seconds: seconds?, is_exact })
}
