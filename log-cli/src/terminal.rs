//! What people type and see: sizes, times, messages and progress bars.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use log_segment::{Error, ErrorKind, Options, Result};

pub fn size(text: &str) -> Result<u64, String> {
    text.parse()
        .map(|ByteSize(bytes)| bytes)
        .map_err(|_| "write a size such as 4096 or 64MiB".into())
}

/// A moment in Unix milliseconds: given as such, as a time before now, or as a date in UTC.
pub fn moment(text: &str) -> Result<i64, &'static str> {
    let ago = |span| SystemTime::now().checked_sub(span).unwrap_or(UNIX_EPOCH);
    let time = humantime::parse_duration(text).map(ago).ok();
    let time = time.or_else(|| humantime::parse_rfc3339_weak(text).ok());
    let time = time.or_else(|| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")).ok());
    let millis =
        time.map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64);
    let way_out =
        "write how long ago (7d), a UTC time (2026-01-31T08:00:00Z), or Unix milliseconds";
    text.parse().ok().or(millis).ok_or(way_out)
}

pub fn show_moment(millis: i64) -> String {
    /// The year 10000, which has no such form.
    const END: i64 = 253_402_300_800_000;
    let time = UNIX_EPOCH + Duration::from_millis(millis.clamp(0, END - 1) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}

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
