//! The `tidelog` command.

fn main() -> std::process::ExitCode {
    log_cli::run(std::env::args_os()).into()
}
