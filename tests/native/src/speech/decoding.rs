//! Prompts, timestamps, seeking and temperature fallback, on a decoder that follows a script.

use std::{cell::RefCell, rc::Rc};

use minnow_engine::{
    ErrorCode::{CorruptModel, DeviceLost, InvalidArgument, UnsupportedModel},
    Result,
    speech::{SAMPLE_RATE, Window},
};
use minnow_runtime::{
    Event, Model,
    speech::{Segment, SubtitleFormat, TranscribeOptions, TranscriptState, WindowResult},
};
use serde_json::{Value, json};

use super::scripted::{Script, scripted_model, special, tokens};
use crate::support::{assert_refused, generate, load, tiny_file};

/// Logits that make text certain, and unlikely.
const SURE: f32 = 30.0;
const UNSURE: f32 = 3.0;

fn window(seconds: f64) -> Window {
    Window {
        samples: (seconds * SAMPLE_RATE as f64) as usize,
        ends_in_pause: seconds < 30.0,
        mel: vec![0.0; 3000 * 80],
    }
}

struct Listener {
    model: Model,
    script: Rc<RefCell<Script>>,
    options: Value,
    state: TranscriptState,
}

impl Listener {
    fn new() -> Self {
        let (model, script) = scripted_model();
        Self { model, script, options: json!({}), state: TranscriptState::default() }
    }

    fn attempts(&mut self, seconds: f64, attempts: &[(&[u8], f32)]) -> Result<WindowResult> {
        self.script.borrow_mut().attempts =
            attempts.iter().map(|&(text, logit)| (tokens(text), logit)).collect();
        self.script.borrow_mut().prompts.clear();
        let options = TranscribeOptions::from_json(&self.options)?;
        self.model.transcribe_window(0, &options, self.state.clone(), window(seconds))
    }

    /// The segments, and the seconds to advance.
    fn hear(&mut self, seconds: f64, text: impl AsRef<[u8]>) -> String {
        let result = self.attempts(seconds, &[(text.as_ref(), SURE)]).unwrap();
        let segments = result.segments.iter().map(|it| format!("{}-{} {}, ", it.start, it.end, it.text));
        format!("{}+{}", segments.collect::<String>(), result.advance as f64 / SAMPLE_RATE as f64)
    }

    fn prompts(&self) -> Vec<Vec<u32>> {
        self.script.borrow().prompts.clone()
    }
}

#[test]
fn timestamps_cut_the_segments_and_say_where_the_next_window_starts() {
    let mut listener = Listener::new();
    for (seconds, script, expected) in [
        (30.0, "|0| One.|4||5| Two.|9|", "0-4 One., 5-9 Two., +30"),
        // What is unfinished, or may have been cut, is left for the next window.
        (30.0, "|0| One.|24||25| Tw", "0-24 One., +24"),
        (30.0, "|0| One.|24||24|", "0-24 One., +24"),
        (30.0, "|0| One.|24||24| Tw.|30|", "0-24 One., +24"),
        // That must not stall, nor cost a window for a moment of audio.
        (30.0, "|0| One, two", "0-30 One, two, +30"),
        (30.0, "|0| A|0.02||0.02| b", "0-0.02 A, 0.02-30 b, +30"),
        (5.0, "|0| One.|4.5||4.5| Two", "0-4.5 One., 4.5-5 Two, +5"),
        (3.0005, "|0| One.|7||7| Thank you.|9|", "0-3 One., +3.0005"),
        (5.0, "|0| .|2||2| Two.|4|", "2-4 Two., +5"),
    ] {
        assert_eq!(listener.hear(seconds, script), expected, "{script}");
    }
    assert_eq!(listener.hear(5.0, b"|0|\xe4\xbd\xa0\xe5|2||2|\xa5\xbd\xe5|4|"), "0-2 你, 2-4 好, +5");
    listener.state.offset = 3600 * SAMPLE_RATE as u64;
    assert_eq!(listener.hear(5.0, "|0.5| Late.|2|"), "3600.5-3602 Late., +5");
}

#[test]
fn tokens_that_break_the_rules_are_never_sampled() {
    let mut listener = Listener::new();
    listener.options = json!({ "fallback": false });
    let mut sampled = |script: &str| {
        let segments = listener.attempts(30.0, &[(script.as_bytes(), SURE)]).unwrap().segments;
        Vec::from_iter(segments.into_iter().flat_map(|segment| segment.tokens))
    };
    // Where the wanted token is banned, the lowest of the others wins.
    assert_eq!(sampled("|2|a|4|"), tokens("|0|a|4|"));
    assert_eq!(sampled("aa|4|"), tokens("|0|a|4|"));
    assert_eq!(sampled("|0||1|a|4|"), tokens("|0|\0a|4|"));
    assert_eq!(sampled("|1|a|1||4|"), tokens("|1|a\0|4|"));
    assert_eq!(sampled("|0|a|4||3|b|5|"), tokens("|0|a|4||4|b|5|"));
    assert_eq!(sampled("|0|a|4|cb|5|"), tokens("|0|a|4||4|b|5|"));
    assert_eq!(sampled("|0|a[|4|"), tokens("|0|a\0|4|"));
}

#[test]
fn the_prompt_has_the_language_the_task_and_earlier_text() {
    let mut listener = Listener::new();
    let [previous, start] = ["startofprev", "startoftranscript"].map(special);
    let first = listener.attempts(30.0, &[(b"|0| Eins.|4|", SURE)]).unwrap();
    assert_eq!(first.state.language.as_deref(), Some("de"));
    assert_eq!(listener.prompts(), [[start, special("de"), special("transcribe")]]);

    listener.state = TranscriptState::from_json(&first.to_json()["state"]).unwrap();
    assert_eq!(listener.state, first.state);
    listener.options = json!({ "language": "en-GB", "translate": true, "prompt": "<|endoftext|>" });
    listener.hear(5.0, "|0| Two.|4|");
    let text = "<|endoftext|>".bytes().map(u32::from).collect();
    let task = vec![start, special("en"), special("translate")];
    assert_eq!(
        listener.prompts(),
        [[vec![previous], tokens(" "), text, tokens("|0| Eins.|4|"), task].concat()]
    );

    // A long prompt and a long reply fill the context exactly.
    listener.options = json!({ "prompt": "é".repeat(100_000) + "z" });
    let endless = String::from_iter((0..100).map(|number| format!(" {number}")));
    let result = listener.attempts(30.0, &[(format!("|0|{endless}").as_bytes(), SURE)]).unwrap();
    assert_eq!(listener.prompts()[0][223..225], [b'z'.into(), start]);
    assert_eq!(result.segments[0].tokens.len(), 448 - 227);

    for (language, cause) in [("klingon", "a language that Whisper knows"), ("fr", "\"fr\" (french)")] {
        listener.options = json!({ "language": language });
        assert_refused(listener.attempts(5.0, &[]), InvalidArgument, cause);
    }
}

#[test]
fn a_poor_attempt_is_decoded_again_without_encoding_again() {
    let mut listener = Listener::new();
    listener.state.previous = tokens("|0| Before.|1|");
    let good: (&[u8], f32) = (b"|0| Good.|4|", SURE);
    let looping = format!("|0| Well{}", ", no".repeat(50));
    let chorus = String::from_iter((0..8).map(|at| format!("|{at}| Thank you.|{}|", at + 1)));
    for poor in [(looping.as_bytes(), SURE), (chorus.as_bytes(), SURE), (b"|0| Mumble.|4|", UNSURE)] {
        let result = listener.attempts(10.0, &[poor, good]).unwrap();
        assert_eq!((&result.text[..], result.segments[0].temperature), (" Good.", 0.2));
        let had_earlier_text =
            listener.prompts().into_iter().map(|prompt| prompt[0] == special("startofprev"));
        assert_eq!(Vec::from_iter(had_earlier_text), [true, false]);
    }
    assert_eq!(listener.model.loaded.audio_encoder.as_ref().unwrap().encoded_windows, 3);

    let mut outcome = |attempts: &[(&[u8], f32)]| {
        (listener.attempts(10.0, attempts).unwrap().text, listener.prompts().len())
    };
    assert_eq!(outcome(&[(looping.as_bytes(), SURE)]), (" Well, no".into(), 6));
    assert_eq!(outcome(&[(chorus.as_bytes(), SURE)]), (" Thank you.".repeat(8), 3));
    // Here the tokens of the last attempt are left to chance.
    let mut by_chance = vec![(looping.as_bytes(), SURE); 5];
    by_chance.push((b"|0| Mumble.|4|", UNSURE));
    let (text, _) = outcome(&by_chance);
    assert!(!text.contains("Well") && text != " Mumble." && text == outcome(&by_chance).0);
}

#[test]
fn no_speech_gives_no_text_and_no_language_unless_the_text_is_likely() {
    let mut listener = Listener::new();
    listener.script.borrow_mut().no_speech_logit = 10.0;
    let result = listener.attempts(10.0, &[(b"|0| Mumble.|4|", UNSURE)]).unwrap();
    assert_eq!((result.segments.len(), result.state.language, listener.prompts().len()), (0, None, 1));
    assert_eq!(listener.hear(10.0, "|0| Good.|4|"), "0-4 Good., +10");
    assert_refused(listener.attempts(10.0, &[(b"|0| Bad.", f32::NAN)]), CorruptModel, "not finite");
}

#[test]
fn windows_take_turns_and_can_be_cancelled_at_any_step() {
    let Listener { mut model, script, .. } = Listener::new();
    script.borrow_mut().attempts = vec![(tokens("|0| A|1|"), SURE)];
    let options = TranscribeOptions::from_json(&Value::Null).unwrap();
    for steps in [0, 2, 7] {
        let silent = Window { mel: Vec::new(), ..window(5.0) };
        for (id, window) in (1..).zip([window(5.0), window(5.0), silent]) {
            model.start_window(id, &options, TranscriptState::default(), window).unwrap();
        }
        let mut events = Vec::from_iter((0..steps).flat_map(|_| model.step()));
        model.cancel(1);
        while !model.is_idle() {
            events.extend(model.step());
        }
        let text = |event| {
            if let Event::Transcribed(id, result) = event { (id, result.text) } else { panic!("{event:?}") }
        };
        assert_eq!(Vec::from_iter(events.into_iter().map(text)), [(3, String::new()), (2, " A".into())]);
        assert_eq!(model.stats()["cachePages"]["used"], 0);
    }
}

#[test]
fn each_kind_of_model_refuses_the_calls_of_the_other() {
    let refusal = generate(&mut scripted_model().0, json!({ "prompt": "Hi" }), json!({}));
    assert_refused(refusal, UnsupportedModel, "use transcribe");
    let options = TranscribeOptions::from_json(&Value::Null).unwrap();
    let mut text_model = load(&[&tiny_file()], json!({})).unwrap();
    let refusal = text_model.start_window(0, &options, TranscriptState::default(), window(1.0));
    assert_refused(refusal, UnsupportedModel, "needs a speech model");
}

#[test]
fn text_cannot_break_out_of_its_cue() {
    let text = "<b>R&D\r\n\r\n2\n0:01 --> 0:02 {\\an8}".into();
    let segments = [Segment { start: 59.98, end: 3723.007, text, ..Segment::default() }];
    assert_eq!(
        SubtitleFormat::Srt.write(&segments),
        "1\n00:00:59,980 --> 01:02:03,007\n‹b›R&D 2 0:01 --› 0:02 ｛\\an8｝\n\n"
    );
    assert_eq!(
        SubtitleFormat::Vtt.write(&segments),
        "WEBVTT\n\n00:00:59.980 --> 01:02:03.007\n&lt;b&gt;R&amp;D 2 0:01 --&gt; 0:02 {\\an8}\n\n"
    );
}

#[test]
fn speech_after_a_lost_device_is_an_error_until_the_model_resumes_and_never_silence() {
    let mut listener = Listener::new();
    listener.script.borrow_mut().is_device_lost = true;
    for _ in 0..2 {
        assert_eq!(listener.attempts(2.0, &[(b"|0|Hi.|2|", SURE)]).unwrap_err().code, DeviceLost);
        // With no bins a spectrogram would be empty, which stands for silence.
        assert_eq!(listener.model.mel_bins().unwrap(), 80);
    }

    let mut model = listener.model;
    let options = TranscribeOptions::from_json(&json!({})).unwrap();
    model.start_window(0, &options, TranscriptState::default(), window(2.0)).unwrap();
    assert!(matches!(model.step()[..], [Event::DeviceLost(_)]));
    let (again, script) = scripted_model();
    script.borrow_mut().attempts = vec![(tokens("|0|Hi.|2|"), SURE)];
    model.resume(again.loaded).unwrap();
    let mut texts = Vec::new();
    while !model.is_idle() {
        for event in model.step() {
            let Event::Transcribed(_, result) = event else { panic!("the window failed") };
            texts.push(result.text);
        }
    }
    assert_eq!(texts, ["Hi."]);
}
