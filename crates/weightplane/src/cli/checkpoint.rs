//! `weightplane checkpoint`.

use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use clap::{Args, Subcommand, ValueEnum};
use serde::Serialize;
use weightplane_base::abridged;

use super::args::{MODEL_HELP, OpenArgs, at_least_one, parse_rename};
use super::patch::ReceiverArgs;
use super::report::{Report, count, listed, moved, paragraph, size, table};
use crate::checkpoint::{
    self, ExportOptions, Exported, ImportOptions, Imported, Kind, Pruned, Retention, SaveOptions, Saved,
    SsdOptions, StepSummary, StoreOptions, VersionRecord,
};
use crate::{Control, Result, patch};

#[derive(Subcommand)]
pub(super) enum CheckpointCommand {
    /// Save a model as a new step. Tensors that the previous step has are not written again
    Save {
        /// A folder or URL, which is created if need be
        store: PathBuf,
        #[arg(help = MODEL_HELP)]
        model: PathBuf,
        /// The step, above the store's latest
        #[arg(long, value_name = "N")]
        step: u64,
        /// Write changed tensors as patches of the previous step's, cut for followers with the layout given
        #[arg(long)]
        patches: bool,
        #[command(flatten)]
        retention: RetentionArgs,
        #[command(flatten)]
        receivers: Box<ReceiverArgs>,
        #[command(flatten)]
        open: OpenArgs,
    },
    /// List the kept steps
    List {
        /// The store: a folder or URL
        store: PathBuf,
    },
    /// Remove old steps, and whatever crashes and rollbacks left
    Prune {
        /// The store: a folder or URL
        store: PathBuf,
        #[command(flatten)]
        retention: RetentionArgs,
    },
    /// Rewrite a step as a base, which restores faster and needs no earlier step's files
    Compact {
        /// The store: a folder or URL
        store: PathBuf,
        /// The step [default: the latest]
        #[arg(long, value_name = "N")]
        step: Option<u64>,
    },
    /// Add the bases and deltas that RecSDK saved to a store, each as its step
    Import(ImportArgs),
    /// Write a step's tables as RecSDK's bases and deltas
    Export(ExportArgs),
}

#[derive(Args)]
pub(super) struct ImportArgs {
    /// The folder that holds `sparse-model.ckpt-STEP`
    #[arg(value_name = "RECSDK_DIR")]
    from: PathBuf,
    /// A folder or URL, which is created if need be
    store: PathBuf,
    /// Only this step, and those that it builds on [default: all]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// The name of the saves, such as `model.ckpt`, if the folder has several
    #[arg(long)]
    name: Option<String>,
    /// Go by the folders' steps, and not by model_index.json
    #[arg(long)]
    ignore_index: bool,
    /// A folder that holds `ssd_sparse_model_rank_N`; may be repeated [default: RECSDK_DIR, or else its parent]
    #[arg(long, value_name = "DIR")]
    ssd_path: Vec<PathBuf>,
    /// Leave out the SSD tier
    #[arg(long, conflicts_with = "ssd_path")]
    no_ssd: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum ExportFormat {
    Recsdk,
}

#[derive(Args)]
pub(super) struct ExportArgs {
    /// The store: a folder or URL
    store: PathBuf,
    /// The step [default: the latest]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// The format
    #[arg(long, value_name = "FORMAT")]
    to: ExportFormat,
    /// The folder to write
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Start with this step, as a base [default: as far back as deltas reach]
    #[arg(long, value_name = "N")]
    since: Option<u64>,
    /// Give a column RecSDK's name for it, as in `weight=embedding`; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = parse_rename)]
    column: Vec<(String, String)>,
    /// Leave out, and list, the tables and columns that RecSDK cannot hold
    #[arg(long)]
    skip_unsupported: bool,
    /// Put rows in the SSD tier
    #[arg(long, requires = "ranks")]
    ssd: bool,
    /// The number of ranks that will read the SSD tier
    #[arg(long, value_name = "N", requires = "ssd", value_parser = at_least_one::<NonZeroU16>)]
    ranks: Option<NonZeroU16>,
    /// Put only the keys from this one up in the SSD tier [default: all]
    #[arg(long, value_name = "KEY", requires = "ssd", allow_negative_numbers = true)]
    ssd_from_key: Option<i64>,
    /// Replace earlier output
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub(super) struct RetentionArgs {
    /// Keep only the last N steps [default: all]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>)]
    keep: Option<NonZeroU64>,
    /// Keep the steps that are multiples of K, beside the last ones
    #[arg(long, value_name = "K", value_parser = at_least_one::<NonZeroU64>)]
    keep_every: Option<NonZeroU64>,
}

impl RetentionArgs {
    fn resolve(self) -> Retention {
        Retention { keep: self.keep, keep_every: self.keep_every }
    }
}

pub(super) fn run(command: CheckpointCommand, control: Control) -> Result<Box<dyn Report>> {
    let options = StoreOptions { control: control.clone(), ..StoreOptions::default() };
    Ok(match command {
        CheckpointCommand::Save { store, model, step, patches, retention, receivers, open } => {
            let layouts = patch::receivers(&receivers.resolve(), &control)?;
            let saving =
                SaveOptions { patches: patches || !layouts.is_empty(), layouts, ..SaveOptions::default() };
            let store = checkpoint::open(store, &StoreOptions { retention: retention.resolve(), ..options })?;
            Box::new(checkpoint::save_model(&store, model, step, &open.resolve(control), &saving)?)
        }
        CheckpointCommand::List { store } => {
            Box::new(Listing { versions: checkpoint::open_existing(store, &options)?.list(&control)? })
        }
        CheckpointCommand::Prune { store, retention } => {
            Box::new(checkpoint::open_existing(store, &options)?.prune(retention.resolve(), &control)?)
        }
        CheckpointCommand::Compact { store, step } => Box::new(Listing {
            versions: vec![checkpoint::open_existing(store, &options)?.compact(step, &control)?],
        }),
        CheckpointCommand::Import(ImportArgs { from, store, step, name, ignore_index, ssd_path, no_ssd }) => {
            let options = ImportOptions { step, name, ignore_index, ssd_paths: ssd_path, no_ssd, control };
            Box::new(checkpoint::import_recsdk(from, store, &options)?)
        }
        CheckpointCommand::Export(args @ ExportArgs { to: ExportFormat::Recsdk, .. }) => {
            let options = ExportOptions {
                step: args.step,
                since: args.since,
                columns: args.column.into_iter().collect(),
                skip_unsupported: args.skip_unsupported,
                ssd: args.ranks.map(|ranks| SsdOptions { ranks, from_key: args.ssd_from_key }),
                force: args.force,
                control,
            };
            Box::new(checkpoint::export_recsdk(args.store, args.output, &options)?)
        }
    })
}

#[derive(Serialize)]
struct Listing {
    versions: Vec<VersionRecord>,
}

fn kind(kind: Kind) -> &'static str {
    match kind {
        Kind::Base => "base",
        Kind::Delta => "delta",
    }
}

impl Report for Listing {
    fn text(&self, _took: Duration) -> String {
        let row = |record: &VersionRecord| {
            vec![
                record.step.to_string(),
                kind(record.kind).into(),
                record.parent.map_or("-".into(), |step| step.to_string()),
                size(record.bytes),
                size(record.total_bytes),
                // The formatter stops at the year 9999.
                humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(record.time.min(1 << 37)))
                    .to_string(),
                format!("{:.2} s", record.duration_ms as f64 / 1000.0),
            ]
        };
        let header = ["Step", "Kind", "Parent", "Size", "With its chain", "Time", "Duration"];
        table(&header, &[0, 2, 3, 4, 6], self.versions.iter().map(row))
            + &paragraph(vec![count(self.versions.len(), "step")])
    }
}

impl Report for Saved {
    fn text(&self, took: Duration) -> String {
        let phases: Vec<_> =
            self.phases.iter().map(|(phase, seconds)| format!("{phase} {seconds:.2} s")).collect();
        let saved = format!(
            "Saved step {} as a {}: {}",
            self.record.step,
            kind(self.record.kind),
            moved(self.record.bytes, took)
        );
        paragraph(
            [Some(saved), listed("Phases", &phases), self.warning.clone()].into_iter().flatten().collect(),
        )
    }
}

impl Report for Pruned {
    fn text(&self, _took: Duration) -> String {
        let mut lines = vec![format!(
            "Kept {}, and removed {}",
            count(self.kept.len(), "step"),
            count(self.paths_removed, "path")
        )];
        lines.extend(
            (!self.removed.is_empty()).then(|| format!("Removed steps: {}", abridged(&self.removed))),
        );
        lines.extend(
            (self.in_progress > 0)
                .then(|| format!("Left alone: {} in progress", count(self.in_progress, "save"))),
        );
        paragraph(lines)
    }
}

fn steps_table(steps: &[StepSummary]) -> String {
    let row = |step: &StepSummary| {
        vec![step.step.to_string(), kind(step.kind).into(), step.rows.to_string(), step.ssd_rows.to_string()]
    };
    table(&["Step", "Kind", "Rows", "Of them on SSD"], &[0, 2, 3], steps.iter().map(row))
}

impl Report for Imported {
    fn text(&self, _took: Duration) -> String {
        let mut lines = vec![format!("Imported {}", count(self.steps.len(), "step"))];
        lines.extend(listed("SSD tier", &self.ssd_paths));
        lines.extend(self.skipped.iter().map(|save| format!("Skipped {save}")));
        lines.extend(listed("Left out", &self.left_out));
        steps_table(&self.steps) + &paragraph(lines)
    }
}

impl Report for Exported {
    fn text(&self, _took: Duration) -> String {
        let mut lines = vec![format!("Wrote {} to {}", count(self.steps.len(), "step"), self.output)];
        lines.extend(listed("Left out", &self.left_out));
        lines.extend(self.warning.clone());
        steps_table(&self.steps) + &paragraph(lines)
    }
}
