//! Writes results to standard output, and progress bars to standard error.

use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};
use minnow_engine::{Result, error};
use minnow_native::files::remove_partial_files_and_exit;

pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        // The reader closed the pipe, as `head` does. That is not an error.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => remove_partial_files_and_exit(0),
        other => other.map_err(|cause| error!(InvalidArgument, "cannot write to standard output: {cause}")),
    }
}

/// Shows a bar if standard error is a terminal. Otherwise it prints a line every 25%, or every 5% if the label has
/// details.
#[derive(Default)]
pub struct ProgressBars {
    label: String,
    bar: Option<ProgressBar>,
    percent: Option<u64>,
}

impl ProgressBars {
    pub fn update(&mut self, label: &str, done: u64, total: u64) {
        let (label, detail) = label.split_once('\t').unwrap_or((label, ""));
        if label != self.label {
            let template = if total == 0 {
                "{msg} {spinner} {decimal_bytes}"
            } else {
                "{msg} {wide_bar} {percent:>3}% {eta:>4} {prefix}"
            };
            let bar = ProgressStyle::with_template(template).ok().filter(|_| io::stderr().is_terminal());
            let bar =
                bar.map(|style| ProgressBar::new(total).with_style(style).with_message(label.to_owned()));
            *self = Self { label: label.to_owned(), bar, percent: None };
        }
        let (parts, gap) = if detail.is_empty() { (4, "") } else { (20, ", ") };
        let percent = (parts * done).checked_div(total).unwrap_or(0) * 100 / parts;
        match &self.bar {
            Some(bar) => {
                bar.set_position(done);
                if !detail.is_empty() {
                    bar.set_prefix(detail.to_owned());
                }
            }
            None if self.percent.replace(percent) != Some(percent) => {
                eprintln!("{label}: {percent}%{gap}{detail}")
            }
            None => {}
        }
    }
}
