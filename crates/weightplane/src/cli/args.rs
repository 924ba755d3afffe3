//! The command line's grammar. Help and completions are made from it.

use std::num::{IntErrorKind, NonZeroUsize, ParseIntError};
use std::path::PathBuf;
use std::str::FromStr;

use clap::{ArgGroup, Args, Parser, Subcommand};

use super::average::AverageCommand;
use super::bench::BenchArgs;
use super::checkpoint::CheckpointCommand;
use super::experts::ExpertsCommand;
use super::patch::PatchCommand;
use crate::{Control, FloatType, LayoutOptions, OpenOptions, Size};

pub(super) const MODEL_HELP: &str = "A weights file, a model's folder, one bundle, a folder of bundles, or STORE@STEP: \
                          a path, or a URL \
                          (hf://org/name[@revision], s3://, hdfs://)";

/// Split, checkpoint, all-reduce, balance and average model weights across workers.
#[derive(Parser)]
#[command(name = "weightplane", bin_name = "weightplane", version, max_term_width = 110)]
#[command(after_help = "Exit status: 0 done, 1 failed or found a fault, 2 wrong usage.")]
pub(super) struct Cli {
    #[command(subcommand)]
    pub(super) command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "General")]
    pub(super) json: bool,
    /// Worker threads [default: chosen from the cores and the storage]
    #[arg(long, global = true, value_name = "N", value_parser = at_least_one::<NonZeroUsize>, help_heading = "General")]
    pub(super) threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// List a model's tensors, reading only its headers
    Inspect {
        #[arg(help = MODEL_HELP)]
        model: PathBuf,
        #[command(flatten)]
        open: OpenArgs,
    },
    /// Divide a model into one bundle for each worker
    #[command(after_help = "Examples:\n  \
        weightplane split hf://HuggingFaceTB/SmolLM2-135M-Instruct --workers 3 -o bundles\n  \
        weightplane split model --memory 8GB,24GB --dry-run\n  \
        weightplane split tp4 --tp 2 --pp 2 -o tp2pp2")]
    Split(SplitArgs),
    /// Join a set of bundles into the model that they were split from
    Merge {
        /// Bundles, or folders of them
        #[arg(required = true)]
        bundles: Vec<PathBuf>,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Read all of a model, or every step of a store, and check its structure and checksums
    Verify {
        #[arg(help = MODEL_HELP)]
        model: PathBuf,
        /// Also require the same tensors as this model has, bit for bit
        #[arg(long, value_name = "MODEL")]
        against: Option<PathBuf>,
        /// As --key, for the model given with --against
        #[arg(long, value_name = "KEY", requires = "against")]
        against_key: Option<String>,
        #[command(flatten)]
        open: OpenArgs,
    },
    /// Write a model in another format, with its tensors cast, picked or renamed
    #[command(after_help = "Examples:\n  \
        weightplane convert pytorch_model.bin -o model.safetensors --dtype bf16\n  \
        weightplane convert FL_global_model.pt -o model.ckpt\n  \
        weightplane convert run.ckpt -o encoder --only 'module.encoder.*' --rename module.=")]
    Convert {
        #[arg(help = MODEL_HELP)]
        model: PathBuf,
        #[command(flatten)]
        output: OutputArgs,
        /// Cast floats to this type, such as bf16, f16, f32 or f8_e4m3. Quantised weights and their scales
        /// keep theirs
        #[arg(long)]
        dtype: Option<FloatType>,
        /// Keep only the tensors whose names match; may be repeated
        #[arg(long, value_name = "GLOB")]
        only: Vec<String>,
        /// Replace whole dotted parts of the names; may be repeated
        #[arg(long, value_name = "OLD=NEW", value_parser = parse_rename)]
        rename: Vec<(String, String)>,
        #[command(flatten)]
        open: OpenArgs,
    },
    #[command(flatten)]
    Average(AverageCommand),
    /// Save, list, prune and compact the steps in a store of checkpoints
    #[command(subcommand)]
    Checkpoint(CheckpointCommand),
    /// Balance the experts of a mixture-of-experts model over GPUs
    #[command(subcommand)]
    Experts(ExpertsCommand),
    /// Make and apply exact patches between two versions of a model
    #[command(subcommand)]
    Patch(PatchCommand),
    /// Time a collective at several sizes, and check its results
    #[command(after_help = "Examples:\n  \
        weightplane bench all-reduce --ranks 2\n  \
        srun weightplane bench all-gather --dtype bf16 --max-size 1GiB")]
    Bench(BenchArgs),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(weightplane completions bash)")]
    Completions { shell: clap_complete::Shell },
}

pub(super) fn parse_rename(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(old, new)| (old.into(), new.into())).ok_or("write it as OLD=NEW")
}

#[derive(Args)]
#[command(next_help_heading = "Reading")]
pub(super) struct OpenArgs {
    /// Where the weights are inside a nested file, such as `model` or `state.ema`
    #[arg(long)]
    key: Option<String>,
    /// The model's config.json, if it has none
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl OpenArgs {
    pub(super) fn resolve(self, control: Control) -> OpenOptions {
        OpenOptions { key: self.key, config: self.config, control }
    }
}

#[derive(Args)]
pub(super) struct OutputArgs {
    /// A folder that transformers loads, or one file if the name ends in .safetensors, .pt or .ckpt
    #[arg(short, long, value_name = "OUT")]
    pub(super) output: PathBuf,
    /// The most tensor bytes in one file of the folder [default: 50GB]
    #[arg(long, value_name = "SIZE")]
    pub(super) max_shard_size: Option<Size>,
    /// Replace earlier output
    #[arg(long)]
    pub(super) force: bool,
}

#[derive(Args)]
#[command(
    override_usage = "weightplane split MODEL -o DIR (--workers N | --memory SIZES | --topology FILE | \
                            --tp N --pp N --ep N) [OPTIONS]"
)]
pub(super) struct SplitArgs {
    #[arg(help = MODEL_HELP, required_unless_present = "model_path")]
    pub(super) model: Option<PathBuf>,
    /// The model, as cake names it
    #[arg(long, value_name = "MODEL", conflicts_with = "model")]
    pub(super) model_path: Option<PathBuf>,
    /// The folder for the bundles
    #[arg(short, long, value_name = "DIR", required_unless_present = "dry_run")]
    pub(super) output: Option<PathBuf>,
    /// Write only this worker's bundle, beside any that are there
    #[arg(long, value_name = "NAME")]
    pub(super) worker: Option<String>,
    /// Show who gets what, and write nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Replace earlier output
    #[arg(long)]
    pub(super) force: bool,
    #[command(flatten)]
    pub(super) layout: LayoutArgs,
    #[command(flatten)]
    pub(super) open: OpenArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Layout")]
#[command(group(ArgGroup::new("by_layers").args(["workers", "memory", "topology"]).conflicts_with("parallel")))]
#[command(group(ArgGroup::new("parallel").args(["tp", "pp", "ep"]).multiple(true)))]
pub(super) struct LayoutArgs {
    /// Runs of layers for N workers, even in bytes
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// Runs of layers that fit workers of these sizes, such as 8GB,24GB
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    memory: Option<Vec<Size>>,
    /// The layers that cake's topology file gives each worker
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Tensor parallelism: cut each weight among N ranks
    #[arg(long, value_name = "N")]
    tp: Option<usize>,
    /// Pipeline parallelism: N stages with even numbers of layers
    #[arg(long, value_name = "N")]
    pp: Option<usize>,
    /// Expert parallelism: share out the experts among N groups of a stage's ranks
    #[arg(long, value_name = "N")]
    ep: Option<usize>,
    /// A YAML file that says how to cut more model families
    #[arg(long, value_name = "FILE")]
    families: Option<PathBuf>,
}

impl LayoutArgs {
    pub(super) fn resolve(self) -> LayoutOptions {
        let Self { workers, memory, topology, tp, pp, ep, families } = self;
        LayoutOptions { workers, memory, topology, tp, pp, ep, families }
    }
}

pub(super) fn at_least_one<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, &'static str> {
    text.parse().map_err(|error: ParseIntError| match error.kind() {
        IntErrorKind::PosOverflow => "give a smaller number",
        _ => "give a whole number, at least 1",
    })
}
