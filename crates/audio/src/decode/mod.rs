//! Decodes an audio file with symphonia, a packet at a time, into 16 kHz mono.

mod opus;
mod source;
mod track;

use std::{
    io::{ErrorKind, Read, Seek},
    panic::{AssertUnwindSafe, catch_unwind},
};

use minnow_engine::{Error, Result, ensure, error};
use symphonia::core::{
    errors::Error as DecodingError,
    formats::{FormatReader, probe::Hint},
    io::MediaSourceStream,
};

use self::{
    source::Source,
    track::{Frames, StatedLength, Track},
};
use crate::Resampler;

const FORMATS: &str = "it must be a WAV, MP3, FLAC, Ogg, WebM or MP4 (M4A) file";

/// What symphonia says of an MP4 or WebM file that ends before its outermost box does.
const CUT_SHORT: [&str; 3] = ["missing moov", "no atom pending read", "missing segment"];

/// A damaged packet is passed over, as a player would. This many in a row end the decoding.
const MAX_DAMAGED_RUN: usize = 50;

/// A file that has lost more than this may have lost a word. Most codecs' packets are 20 to 26 ms long.
const MAX_LOST_SECONDS: f64 = 0.5;
const MAX_LOST_PACKETS: usize = 20;

/// Channels have cancelled if their mean has less than this part of the first one's energy.
const CANCELLED_ENERGY: f32 = 0.01;

pub struct Decoder {
    format: Box<dyn FormatReader>,
    track: Track,
    /// The first track's, since another Ogg stream may follow.
    length: Option<StatedLength>,
    /// Absent until a packet has been decoded, which gives the rate.
    resampler: Option<Resampler>,
    read_seconds: f64,
    lost_packets: usize,
    /// Whether the file ended inside a packet or a chunk.
    is_cut_short: bool,
    has_ended: bool,
}

impl Decoder {
    /// `bytes` is the length of the file.
    pub fn new(reader: impl Read + Seek + Send + Sync + 'static, bytes: u64) -> Result<Self> {
        ensure!(bytes > 0, InvalidArgument, "the audio file is empty");
        let source = Source::new(reader, bytes).map_err(|cause| undecodable(cause.into()))?;
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        catching_panics(|| {
            let format = symphonia::default::get_probe()
                .probe(&Hint::new(), stream, Default::default(), Default::default())
                .map_err(undecodable)?;
            let track = Track::open(&*format)?;
            Ok(Self {
                format,
                length: track.length,
                track,
                resampler: None,
                read_seconds: 0.0,
                lost_packets: 0,
                is_cut_short: false,
                has_ended: false,
            })
        })
    }

    /// In seconds, if the file says. It may be an estimate.
    pub fn duration(&self) -> Option<f64> {
        self.length.map(|length| length.seconds)
    }

    /// For a file that has ended: fails if words may be missing from it. This is apart from [`read`](Self::read), so
    /// that the host can first give the text of what is there.
    pub fn ensure_whole(&self) -> Result<()> {
        let Self { read_seconds, lost_packets, .. } = *self;
        if let Some(StatedLength { seconds, is_exact }) = self.length {
            ensure!(
                !(is_exact || self.is_cut_short) || seconds - read_seconds <= MAX_LOST_SECONDS,
                InvalidArgument,
                "the audio file is cut short or damaged: only {read_seconds:.1} of its {seconds:.1} seconds could be read"
            );
        }
        ensure!(
            lost_packets <= MAX_LOST_PACKETS,
            InvalidArgument,
            "the audio file is damaged: {lost_packets} of its packets could not be decoded"
        );
        Ok(())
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
        let mut damaged_run = 0;
        loop {
            let decoded = match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id == self.track.id => self.track.decode(packet),
                Ok(Some(_)) => continue,
                Ok(None) => break,
                Err(DecodingError::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                    self.is_cut_short = true;
                    break;
                }
                // Another Ogg stream follows.
                Err(DecodingError::ResetRequired) => {
                    self.track = Track::open(&*self.format)?;
                    continue;
                }
                Err(cause @ DecodingError::DecodeError(_)) => Err(cause),
                Err(cause) => return Err(undecodable(cause)),
            };
            match decoded {
                Ok((frames, seconds)) => {
                    self.read_seconds += seconds;
                    return Ok(Some((frames.rate, downmix(&frames))));
                }
                Err(cause) if damaged_run == MAX_DAMAGED_RUN => return Err(undecodable(cause)),
                Err(_) => {
                    self.lost_packets += 1;
                    damaged_run += 1;
                    // An MP3 decoder refuses any other rate or channels than those that it began with.
                    if damaged_run == 2 {
                        self.track = Track::open(&*self.format)?;
                    }
                }
            }
        }
        let is_damaged = self.lost_packets > 0 || (self.is_cut_short && self.length.is_some());
        ensure!(
            self.resampler.is_some() || !is_damaged,
            InvalidArgument,
            "cannot decode the audio: the file is damaged or cut short, and has no samples"
        );
        Ok(None)
    }
}

/// The mean of the channels. If they cancel, as when a microphone's are wired with opposite signs, it is the first.
fn downmix(audio: &Frames) -> Vec<f32> {
    let frames = || audio.interleaved.chunks(audio.channels);
    let mean = Vec::from_iter(frames().map(|frame| frame.iter().sum::<f32>() / audio.channels as f32));
    let first = Vec::from_iter(frames().map(|frame| frame[0]));
    let energy = |samples: &[f32]| samples.iter().map(|sample| sample * sample).sum::<f32>();
    if energy(&mean) < CANCELLED_ENERGY * energy(&first) { first } else { mean }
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
        // js/speech/recordings.ts knows this error by its first words.
        DecodingError::Unsupported(what) | DecodingError::DecodeError(what)
            if CUT_SHORT.iter().any(|words| what.contains(words)) =>
        {
            error!(InvalidArgument, "the audio file is cut short ({what})")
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
