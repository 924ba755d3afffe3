//! The `weightplane` command, which the Python package also installs.

mod args;
mod average;
mod bench;
mod checkpoint;
mod experts;
mod patch;
mod process;
mod progress;
mod report;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::time::Instant;

use clap::{CommandFactory, Parser};
use weightplane_checkpoint::CheckpointError;
use weightplane_plan::PlanError;

use self::args::{Cli, Command, OutputArgs};
use self::report::{Report, printable};
use crate::{Control, ConvertOptions, Error, ErrorKind, MergeOptions, Result, SplitOptions, VerifyOptions};

/// Runs the command with `args`, of which the first is the program's name, and returns its exit
/// status. It takes over the process's signals.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(usage) => {
            // If help cannot be printed, there is nowhere left to say so.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let mut control = Control { threads: cli.threads, ..Control::default() };
    if io::stderr().is_terminal() {
        control.progress = Some(Arc::new(progress::Bars::default()));
    }
    process::prepare(&control.stop);

    let (json, is_verify) = (cli.json, matches!(cli.command, Command::Verify { .. }));
    let (text, status) = match dispatch(cli, control) {
        Ok(text) => (text, 0),
        Err(error) => {
            complain(&error.to_string());
            let status = match error.kind() {
                ErrorKind::Usage => 2,
                ErrorKind::Interrupted => 130,
                _ => 1,
            };
            // A fault is what `verify` is asked about, so it is a result as well as an error.
            (if json && is_verify { fault_as_json(&error) } else { Vec::new() }, status)
        }
    };
    let mut stdout = io::stdout().lock();
    match stdout.write_all(&text).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            complain(&format!("cannot print the result: {error}"));
            1
        }
        _ => status,
    }
}

/// Does the work, and returns what to print.
fn dispatch(cli: Cli, control: Control) -> Result<Vec<u8>> {
    let started = Instant::now();
    let render = |report: &dyn Report| {
        if cli.json { report.json() } else { report.text(started.elapsed()).into_bytes() }
    };
    Ok(match cli.command {
        Command::Inspect { model, open } => render(&crate::inspect(model, &open.resolve(control))?),
        Command::Split(args) => {
            let options = SplitOptions {
                open: args.open.resolve(control),
                layout: args.layout.resolve(),
                worker: args.worker,
                dry_run: args.dry_run,
                force: args.force,
            };
            let model = args.model.or(args.model_path).unwrap_or_default();
            render(&crate::split(model, args.output.unwrap_or_default(), &options)?)
        }
        Command::Merge { bundles, output } => {
            let options =
                MergeOptions { max_shard_size: output.max_shard_size, force: output.force, control };
            render(&crate::merge(&bundles, output.output, &options)?)
        }
        Command::Verify { model, against, against_key, open } => render(&crate::verify(
            model,
            &VerifyOptions { open: open.resolve(control), against, against_key },
        )?),
        Command::Convert {
            model,
            output: OutputArgs { output, max_shard_size, force },
            dtype,
            only,
            rename,
            open,
        } => {
            let options =
                ConvertOptions { open: open.resolve(control), dtype, only, rename, max_shard_size, force };
            render(&crate::convert(model, output, &options)?)
        }
        Command::Average(command) => render(&average::run(command, control)?),
        Command::Checkpoint(command) => render(&*checkpoint::run(command, control)?),
        Command::Experts(command) => render(&*experts::run(command, control)?),
        Command::Patch(command) => render(&*patch::run(command, control)?),
        Command::Bench(args) => bench::run(&args, &control)?.map_or_else(Vec::new, |table| render(&table)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "weightplane", &mut script);
            script
        }
    })
}

fn complain(message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    // With stderr closed, the exit status is all that is left.
    let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
}

fn fault_as_json(error: &Error) -> Vec<u8> {
    let differences: Vec<_> = match error.downcast_ref() {
        Some(PlanError::Mismatch { mismatches, .. }) => mismatches.iter().map(ToString::to_string).collect(),
        _ => Vec::new(),
    };
    let steps = if let Some(CheckpointError::Damaged { steps, .. }) = error.downcast_ref() {
        Some(steps)
    } else {
        None
    };
    weightplane_formats::json::pretty(
        &serde_json::json!({ "error": error.to_string(), "differences": differences, "steps": steps }),
    )
}
