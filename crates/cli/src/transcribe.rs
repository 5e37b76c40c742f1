//! `minnow transcribe`: prints an audio file's segments as they come, or at the end as JSON.

use std::io::{self, IsTerminal};

use minnow_engine::{Result, speech::SAMPLE_RATE};
use minnow_native::audio::AudioFile;
use minnow_runtime::speech::{SubtitleFormat, TranscribeOptions, Transcript, TranscriptState};
use serde_json::json;

use crate::{
    args::{LoadArgs, Transcribe, TranscriptFormat},
    load::open_model,
    terminal::{ProgressBars, print},
};

pub fn run(args: Transcribe, json: bool) -> Result<()> {
    let format = if json { TranscriptFormat::Json } else { args.format.unwrap_or(TranscriptFormat::Text) };
    // The options and the file's header are checked before a download that may be long.
    let options = TranscribeOptions::from_json(&json!({
        "language": args.language,
        "translate": args.translate,
        "prompt": args.prompt,
        "temperature": args.temperature,
        "fallback": !args.no_fallback,
    }))?;
    let mut audio = AudioFile::open(&args.audio)?;
    let load =
        LoadArgs { chat_template: None, draft: None, projector: None, context: None, device: args.device };
    let mut bars = ProgressBars::default();
    let mut model = open_model(&args.model, &load, Some(1), &[], &mut |label, done, total| {
        bars.update(label, done, total)
    })?;
    bars = ProgressBars::default();
    let mel_bins = model.mel_bins()?;

    // In a terminal the text itself shows the progress, and a bar would break into it.
    let shows_progress = format == TranscriptFormat::Json || !io::stdout().is_terminal();
    let total = audio
        .decoder()
        .duration()
        .filter(|_| shows_progress)
        .map(|seconds| (seconds * SAMPLE_RATE as f64) as u64);
    let subtitles = match format {
        TranscriptFormat::Srt => Some(SubtitleFormat::Srt),
        TranscriptFormat::Vtt => Some(SubtitleFormat::Vtt),
        TranscriptFormat::Text | TranscriptFormat::Json => None,
    };
    let mut header = subtitles.map(SubtitleFormat::header);
    let (mut transcript, mut state) = (Transcript::default(), TranscriptState::default());
    loop {
        let result = model.transcribe_window(0, &options, state, audio.window(mel_bins)?)?;
        if format != TranscriptFormat::Json {
            print(header.take().unwrap_or_default())?;
            for (index, segment) in (transcript.segments.len()..).zip(&result.segments) {
                print(
                    &subtitles
                        .map_or_else(|| format!("{}\n", segment.text), |format| format.cue(index, segment)),
                )?;
            }
        }
        transcript.add(&result);
        if !audio.advance(result.advance) {
            break;
        }
        state = result.state;
        total.into_iter().for_each(|total| bars.update("Transcribing", state.offset.min(total), total));
    }
    drop(bars);
    if format == TranscriptFormat::Json {
        print(&format!("{}\n", transcript.to_json()))?;
    }
    audio.decoder().ensure_whole()
}
