//! Standard output, and progress on standard error.

use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};
use minnow_engine::{Result, error};
use minnow_toolkit::files::abandon_outputs_and_exit;

pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        // The reader has all it wants, as `head` does.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => abandon_outputs_and_exit(0),
        other => other.map_err(|cause| error!(InvalidArgument, "cannot write to standard output: {cause}")),
    }
}

/// A bar at a terminal. A log gets a line for each quarter.
#[derive(Default)]
pub struct ProgressBars {
    label: String,
    bar: Option<ProgressBar>,
    quarter: Option<u64>,
}

impl ProgressBars {
    pub fn update(&mut self, label: &str, done: u64, total: u64) {
        if label != self.label {
            let template = if total == 0 {
                "{msg} {spinner} {decimal_bytes}"
            } else {
                "{msg} {wide_bar} {percent:>3}% {eta:>4}"
            };
            let bar = ProgressStyle::with_template(template).ok().filter(|_| io::stderr().is_terminal());
            let bar =
                bar.map(|style| ProgressBar::new(total).with_style(style).with_message(label.to_owned()));
            *self = Self { label: label.to_owned(), bar, quarter: None };
        }
        let quarter = (4 * done).checked_div(total).unwrap_or(0);
        match &self.bar {
            Some(bar) => bar.set_position(done),
            None if self.quarter.replace(quarter) != Some(quarter) => eprintln!("{label}: {}%", 25 * quarter),
            None => {}
        }
    }
}
