//! Decodes an audio file with symphonia, a packet at a time, into 16 kHz mono.

use std::{
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    panic::{AssertUnwindSafe, catch_unwind},
};

use minnow_engine::{Error, Result, bail, ensure, error};
use symphonia::core::{
    codecs::audio::{
        AudioDecoder,
        well_known::{CODEC_ID_MP3, CODEC_ID_OPUS},
    },
    errors::Error as DecodingError,
    formats::{FormatReader, TrackType, probe::Hint},
    io::{MediaSource, MediaSourceStream},
    units::Duration,
};

use crate::Resampler;

const FORMATS: &str = "it must be a WAV, MP3, FLAC, Ogg Vorbis or AAC (M4A) file";

/// A damaged packet is passed over, as a player would. This many in a row are an error.
const MAX_DAMAGED_PACKETS: usize = 50;

/// Channels have cancelled if their mean has less than this part of the first one's energy.
const CANCELLED_ENERGY: f32 = 0.01;

struct Source<R> {
    reader: R,
    bytes: u64,
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer)
    }
}

impl<R: Seek> Seek for Source<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.reader.seek(to)
    }
}

impl<R: Read + Seek + Send + Sync> MediaSource for Source<R> {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.bytes)
    }
}

pub struct Decoder {
    format: Box<dyn FormatReader>,
    track: u32,
    codec: Box<dyn AudioDecoder>,
    duration: Option<f64>,
    /// Absent until a packet has been decoded, which gives the rate.
    resampler: Option<Resampler>,
    is_damaged: bool,
    has_ended: bool,
}

impl Decoder {
    /// `bytes` is the length of the file.
    pub fn new(reader: impl Read + Seek + Send + Sync + 'static, bytes: u64) -> Result<Self> {
        ensure!(bytes > 0, InvalidArgument, "the audio file is empty");
        let stream = MediaSourceStream::new(Box::new(Source { reader, bytes }), Default::default());
        catching_panics(|| {
            let format = symphonia::default::get_probe()
                .probe(&Hint::new(), stream, Default::default(), Default::default())
                .map_err(undecodable)?;
            let (track, codec, duration) = open_track(&*format)?;
            // A WAV file that was written to a pipe has a made-up length.
            let is_made_up = format.format_info().short_name == "wave"
                && format.tracks().iter().any(|track| track.num_frames > Some(bytes));
            let duration = duration.filter(|_| !is_made_up);
            Ok(Self { format, track, codec, duration, resampler: None, is_damaged: false, has_ended: false })
        })
    }

    /// In seconds, if the file says. It may be an estimate.
    pub fn duration(&self) -> Option<f64> {
        self.duration
    }

    /// Whether packets were passed over, or the file ended before its header said that it would.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// Appends the next few milliseconds to `out`. Returns false once the file has ended.
    pub fn read(&mut self, out: &mut Vec<f32>) -> Result<bool> {
        if self.has_ended {
            return Ok(false);
        }
        let decoded = catching_panics(|| self.next_packet())?;
        // The rate can change where files were joined.
        let rate = decoded.as_ref().map(|&(rate, _)| rate);
        if let Some(mut ended) = self.resampler.take_if(|resampler| Some(resampler.rate()) != rate) {
            ended.finish(out)?;
        }
        let Some((rate, samples)) = decoded else {
            self.has_ended = true;
            return Ok(false);
        };
        let resampler = self.resampler.take().map_or_else(|| Resampler::new(rate), Ok)?;
        self.resampler.insert(resampler).push(&samples, out).map(|()| true)
    }

    /// The next packet's sample rate, and its samples in mono.
    fn next_packet(&mut self) -> Result<Option<(u32, Vec<f32>)>> {
        let mut damaged_packets = 0;
        loop {
            let decoded = match self.format.next_packet() {
                Ok(Some(mut packet)) if packet.track_id == self.track => {
                    // Symphonia takes all that follows an MP3 file's length for padding. But that length may be
                    // an estimate, or only that of the first of several files that were joined.
                    if self.codec.codec_params().codec == CODEC_ID_MP3 {
                        packet.trim_end = Duration::ZERO;
                    }
                    self.codec.decode(&packet)
                }
                Ok(Some(_)) => continue,
                Ok(None) => break,
                Err(DecodingError::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                    self.is_damaged |= self.duration.is_some();
                    break;
                }
                // Another Ogg stream follows.
                Err(DecodingError::ResetRequired) => {
                    (self.track, self.codec, _) = open_track(&*self.format)?;
                    continue;
                }
                Err(cause @ DecodingError::DecodeError(_)) => Err(cause),
                Err(cause) => return Err(undecodable(cause)),
            };
            match decoded {
                Ok(audio) => {
                    let mut interleaved = vec![0.0f32; audio.samples_interleaved()];
                    audio.copy_to_slice_interleaved(&mut interleaved);
                    let channels = audio.spec().channels().count().max(1);
                    return Ok(Some((audio.spec().rate(), downmix(&interleaved, channels))));
                }
                Err(cause) if damaged_packets == MAX_DAMAGED_PACKETS => return Err(undecodable(cause)),
                Err(_) => {
                    (self.is_damaged, damaged_packets) = (true, damaged_packets + 1);
                    // An MP3 decoder refuses any other rate or channels than those that it began with.
                    if damaged_packets == 2 {
                        (self.track, self.codec, _) = open_track(&*self.format)?;
                    }
                }
            }
        }
        ensure!(
            self.resampler.is_some() || !self.is_damaged,
            InvalidArgument,
            "cannot decode the audio: the file is damaged or cut short, and has no samples"
        );
        Ok(None)
    }
}

/// The mean of the channels. If they cancel, as when a microphone's are wired with opposite signs, it is the first.
fn downmix(interleaved: &[f32], channels: usize) -> Vec<f32> {
    let frames = || interleaved.chunks(channels);
    let mean = Vec::from_iter(frames().map(|frame| frame.iter().sum::<f32>() / channels as f32));
    let first = Vec::from_iter(frames().map(|frame| frame[0]));
    let energy = |samples: &[f32]| samples.iter().map(|sample| sample * sample).sum::<f32>();
    if energy(&mean) < CANCELLED_ENERGY * energy(&first) { first } else { mean }
}

/// The audio track's id, its decoder, and its seconds.
fn open_track(format: &dyn FormatReader) -> Result<(u32, Box<dyn AudioDecoder>, Option<f64>)> {
    let track = format.default_track(TrackType::Audio);
    let Some((track, parameters)) =
        track.and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)))
    else {
        bail!(InvalidArgument, "cannot decode the audio: the file has no audio track; {FORMATS}");
    };
    ensure!(
        parameters.codec != CODEC_ID_OPUS,
        InvalidArgument,
        "cannot decode the audio: it is Opus; {FORMATS}"
    );
    let codec = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
    let unsupported = |cause| match cause {
        DecodingError::Unsupported(what) => error!(
            InvalidArgument,
            "cannot decode the audio: its codec must be PCM, MP3, FLAC, Vorbis or AAC-LC ({what})"
        ),
        other => undecodable(other),
    };
    let frames =
        track.num_frames.zip(parameters.sample_rate).filter(|&(frames, rate)| frames > 0 && rate > 0);
    Ok((track.id, codec.map_err(unsupported)?, frames.map(|(frames, rate)| frames as f64 / f64::from(rate))))
}

fn undecodable(cause: DecodingError) -> Error {
    match cause {
        DecodingError::IoError(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
            error!(
                InvalidArgument,
                "cannot decode the audio: the file is cut short, or is not audio; {FORMATS}"
            )
        }
        DecodingError::IoError(cause) => error!(InvalidArgument, "cannot read the audio: {cause}"),
        DecodingError::Unsupported(what) if what.contains("missing moov") => {
            error!(
                InvalidArgument,
                "cannot decode the audio: the file is cut short, before its index ({what})"
            )
        }
        DecodingError::Unsupported(_) => {
            error!(InvalidArgument, "cannot decode the audio; {FORMATS} ({cause})")
        }
        _ => error!(InvalidArgument, "cannot decode the audio: the file is damaged ({cause})"),
    }
}

/// Symphonia asserts some things of a file that a damaged one breaks.
fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(error!(InvalidArgument, "cannot decode the audio: the file is damaged")))
}
