//! `weightplane patch`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

use super::args::{LayoutArgs, MODEL_HELP, OpenArgs, OutputArgs};
use super::report::{Report, count, listed, paragraph, size};
use crate::patch::{self, ApplyFileOptions, MakeOptions, PatchReport, Summary};
use crate::{Control, LayoutOptions, Result};

#[derive(Subcommand)]
pub(super) enum PatchCommand {
    /// Write the patch that turns one model into another, bit for bit
    #[command(after_help = "Examples:\n  \
        weightplane patch make step29 step30 -o 30.patch\n  \
        weightplane patch make runs/a@29 runs/a@30 -o s3://bucket/30.patch --tp 4 --also-for pp=2,ep=8")]
    Make {
        #[arg(help = MODEL_HELP)]
        old: PathBuf,
        /// The model that it became
        new: PathBuf,
        /// The file for the patch
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Replace earlier output
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        receivers: ReceiverArgs,
        #[command(flatten)]
        open: OpenArgs,
    },
    /// Write the model that a patch makes of the one that it was made from
    Apply {
        #[arg(help = MODEL_HELP)]
        old: PathBuf,
        /// The patch: a path or a URL
        #[arg(value_name = "FILE")]
        patch: PathBuf,
        #[command(flatten)]
        output: OutputArgs,
        #[command(flatten)]
        open: OpenArgs,
    },
}

/// The layouts that patches are cut for.
#[derive(Args)]
pub(super) struct ReceiverArgs {
    #[command(flatten)]
    layout: LayoutArgs,
    /// Cut the patch for receivers with this layout too, such as tp=4,pp=2; may be repeated
    #[arg(long, value_name = "LAYOUT", value_parser = parse_layout, help_heading = "Layout")]
    also_for: Vec<LayoutOptions>,
}

impl ReceiverArgs {
    pub(super) fn resolve(self) -> Vec<LayoutOptions> {
        let first = self.layout.resolve();
        let others = self
            .also_for
            .into_iter()
            .map(|other| LayoutOptions { families: first.families.clone(), ..other });
        [first.clone()].into_iter().chain(others).collect()
    }
}

fn parse_layout(text: &str) -> Result<LayoutOptions, &'static str> {
    const HINT: &str = "write it as tp=N,pp=N,ep=N, with any of the three, or as workers=N";
    let mut layout = LayoutOptions::default();
    for part in text.split(',') {
        let (name, number) = part.trim().split_once('=').ok_or(HINT)?;
        *match name {
            "tp" => &mut layout.tp,
            "pp" => &mut layout.pp,
            "ep" => &mut layout.ep,
            "workers" => &mut layout.workers,
            _ => return Err(HINT),
        } = Some(number.parse().map_err(|_| HINT)?);
    }
    Ok(layout)
}

pub(super) fn run(command: PatchCommand, control: Control) -> Result<Box<dyn Report>> {
    Ok(match command {
        PatchCommand::Make { old, new, output, force, receivers, open } => {
            let options = MakeOptions { open: open.resolve(control), layouts: receivers.resolve(), force };
            Box::new(patch::make_file(old, new, output, &options)?)
        }
        PatchCommand::Apply { old, patch, output: OutputArgs { output, max_shard_size, force }, open } => {
            let options = ApplyFileOptions { open: open.resolve(control), max_shard_size, force };
            Box::new(patch::apply_file(old, patch, output, &options)?)
        }
    })
}

impl Report for PatchReport {
    fn text(&self, took: Duration) -> String {
        let Summary { bytes, model_bytes, tensors, changed, added, replaced, removed } = &self.summary;
        let share = 100.0 * *bytes as f64 / (*model_bytes).max(1) as f64;
        let mut lines = vec![
            format!(
                "Wrote {}: {} in {:.2} s, {share:.3}% of the new model's {}",
                self.output,
                size(*bytes),
                took.as_secs_f64(),
                size(*model_bytes)
            ),
            format!("Changed: {changed} of {}", count(*tensors, "tensor")),
        ];
        let named = [("Added", added), ("Of another dtype or shape", replaced), ("Removed", removed)];
        lines.extend(named.into_iter().filter_map(|(label, names)| listed(label, names)));
        paragraph(lines)
    }
}
