//! The `weightplane` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(weightplane::cli::run(std::env::args_os()))
}
