//! The list of commands, and how their outcomes become exit codes.

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tidelog::{Error, ErrorKind};

use crate::{append, cat, cluster, cursor, maintain, stat, terminal};

/// What a shell reports for a process that a closed pipe has ended.
const CLOSED_PIPE: u8 = 141;

/// Shown with every command that takes a size or a time.
const UNITS_HELP: &str = "\
A SIZE is bytes, as in 4096, 64MiB or 1.5GB. KiB, MiB, GiB and TiB count in 1024s; kB, MB, GB
and TB, or K, M, G and T, in 1000s. A span of TIME is 500ms, 10s, 1h30m, 7d, 2w, 6M or 1y:
m is minutes, and M is months.";

const AFTER_HELP: &str = "\
A TARGET is a directory, or a cluster as tidelog://HOST:PORT[,HOST:PORT...]. After that, /TOPIC
names a topic for append and cat, and /TOPIC/N one of its partitions for any command on a log.
A bucket can be read as s3://BUCKET/PREFIX or file:///PATH, with /TOPIC/N after that for a cluster's.

Exit codes: 0 done, 1 failed, 2 bad arguments or input, 3 gone, 4 damaged, 5 locked,
6 unavailable (not stored), 7 outcome unknown (perhaps stored).";

/// A commit log: durable on one disk, or replicated across a cluster
#[derive(Debug, Parser)]
#[command(name = "tidelog", bin_name = "tidelog", version)]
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
    /// List, move and delete consumers' cursors
    #[command(subcommand)]
    Cursor(cursor::Command),
    #[command(flatten)]
    Maintain(maintain::Command),
    #[command(flatten)]
    Cluster(cluster::Command),
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

fn print_completions(shell: clap_complete::Shell) -> tidelog::Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "tidelog", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

fn explain_units(command: clap::Command) -> clap::Command {
    let mut values = command.get_arguments().filter_map(clap::Arg::get_value_names).flatten();
    let has_units = values.any(|name| name == "SIZE" || name == "TIME");
    drop(values);
    let command = command.mut_subcommands(explain_units);
    if has_units { command.after_help(UNITS_HELP) } else { command }
}

/// Runs the command line `arguments`, whose first is the program's name, and gives the exit code.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let parser = explain_units(Arguments::command());
    let matches =
        parser.after_help(format!("{UNITS_HELP}\n{AFTER_HELP}")).try_get_matches_from(arguments);
    let command = match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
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
        Command::Cursor(command) => command.run(),
        Command::Maintain(command) => command.run(),
        Command::Cluster(command) => cluster::run(command),
        Command::Completions { shell } => print_completions(shell),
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
