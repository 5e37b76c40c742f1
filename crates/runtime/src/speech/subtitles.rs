//! Writes segments as SubRip or WebVTT subtitles.

use super::Segment;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SubtitleFormat {
    Srt,
    Vtt,
}

impl SubtitleFormat {
    /// What goes before the first cue.
    pub fn header(self) -> &'static str {
        match self {
            Self::Srt => "",
            Self::Vtt => "WEBVTT\n\n",
        }
    }

    /// `index` counts from 0.
    pub fn cue(self, index: usize, segment: &Segment) -> String {
        let [start, end] = [segment.start, segment.end].map(|seconds| self.time(seconds));
        let number = if self == Self::Srt { format!("{}\n", index + 1) } else { String::new() };
        format!("{number}{start} --> {end}\n{}\n\n", self.escape(&segment.text))
    }

    pub fn write(self, segments: &[Segment]) -> String {
        let cues = segments.iter().enumerate().map(|(index, segment)| self.cue(index, segment));
        cues.fold(self.header().into(), |file: String, cue| file + &cue)
    }

    fn time(self, seconds: f64) -> String {
        let ms = (seconds * 1000.0 + 0.5) as u64;
        let point = if self == Self::Srt { ',' } else { '.' };
        format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
    }

    /// Keeps text from ending its cue, or from being read as times or markup. SubRip has no escapes, so there a
    /// character that would start markup gives way to one that looks like it.
    fn escape(self, text: &str) -> String {
        let mut line = String::new();
        for character in text.chars() {
            match (self, character) {
                (_, ..=' ') if line.ends_with(' ') => {}
                (_, ..=' ') => line.push(' '),
                (Self::Vtt, '&') => line += "&amp;",
                (Self::Vtt, '<') => line += "&lt;",
                (Self::Vtt, '>') => line += "&gt;",
                (Self::Srt, '<') => line.push('‹'),
                (Self::Srt, '>') => line.push('›'),
                (Self::Srt, '{') => line.push('｛'),
                (Self::Srt, '}') => line.push('｝'),
                _ => line.push(character),
            }
        }
        line
    }
}
