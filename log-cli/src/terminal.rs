//! What people see: messages and progress bars.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tidelog::local::Options;
use tidelog::{Error, ErrorKind, Result};

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Tells the user something that is not data.
pub fn say(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

pub fn print(data: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{data}").map_err(output_error)
}

/// A number with its noun: "1 topic", "2 topics".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Lines whose columns are aligned.
pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn output_error(error: io::Error) -> Error {
    Error::io("write", "standard output".as_ref(), &error)
}

/// A broken connection to a node has a kind of its own, so this is only ever the output.
pub fn is_closed_pipe(error: &Error) -> bool {
    let cause = error.os_error().map(io::Error::from_raw_os_error);
    error.kind() == ErrorKind::Io && cause.is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
}

/// A bar on standard error, if that is a terminal. It goes away when it is dropped.
pub fn progress_bar(total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left");
    let bar = ProgressBar::new(total_bytes).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Runs `work` with options that show its progress.
pub fn with_progress<T>(options: Options, work: impl FnOnce(Options) -> T) -> T {
    let bar = progress_bar(0);
    let shown = bar.clone();
    let outcome = work(options.progress(move |done, total| {
        shown.set_length(total);
        shown.set_position(done);
    }));
    bar.finish_and_clear();
    outcome
}
