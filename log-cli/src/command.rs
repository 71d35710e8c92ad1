//! The list of commands, and how their outcomes become exit codes.

use std::ffi::OsString;
use std::io::Write;

use clap::{Parser, Subcommand};
use log_segment::{Error, ErrorKind};

use crate::{append, cat, group, maintain, stat, terminal};

/// What a shell reports for a process that a closed pipe has ended.
const CLOSED_PIPE: u8 = 141;

const AFTER_HELP: &str = "\
A TARGET is a directory, or a group as tidelog://HOST:PORT[,HOST:PORT...].
Sizes and times read as 64MiB, 7d or 500ms.

Exit codes: 0 done, 1 failed, 2 bad arguments or input, 3 gone, 4 damaged, 5 locked,
6 unavailable (not stored), 7 outcome unknown (perhaps stored).";

/// A commit log: durable on one disk, or replicated across a group
#[derive(Debug, Parser)]
#[command(name = "tidelog", bin_name = "tidelog", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Store each line of a file, or of standard input, as an entry
    Append(append::Append),
    /// Print entries
    Cat(cat::Cat),
    /// Show a log's offsets, segments and growth
    Stat(stat::Stat),
    #[command(flatten)]
    Maintain(maintain::Command),
    #[command(flatten)]
    Group(group::Command),
}

/// Runs the command line `arguments`, whose first is the program's name, and gives the exit code.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments.command,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    // A reader that has seen enough is no failure. Input that was not stored is.
    let after_closed_pipe = if matches!(command, Command::Append(_)) { CLOSED_PIPE } else { 0 };
    let outcome = match command {
        Command::Append(append) => append.run(),
        Command::Cat(cat) => cat.run(),
        Command::Stat(stat) => stat.run(),
        Command::Maintain(command) => command.run(),
        Command::Group(command) => group::run(command),
    };
    match outcome {
        Ok(()) => 0,
        Err(error) if terminal::is_closed_pipe(&error) => after_closed_pipe,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "tidelog: {error}");
            exit_code(&error)
        }
    }
}

fn exit_code(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::TooLarge | ErrorKind::NotALog => ErrorKind::InvalidInput.code(),
        kind if kind.code() <= ErrorKind::OutcomeUnknown.code() => kind.code(),
        _ => 1,
    }
}
