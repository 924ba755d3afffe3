//! `weightplane average`, `diff` and `add-diff`.

use std::path::PathBuf;

use clap::Subcommand;

use super::args::{MODEL_HELP, OpenArgs, OutputArgs};
use crate::average::{self, AverageOptions, Rule, Weights};
use crate::{Control, MergeOptions, Result, Written};

#[derive(Subcommand)]
pub(super) enum AverageCommand {
    /// Average models, tensor by tensor
    #[command(after_help = "Examples:\n  \
        weightplane average run1 run2 run3 -o soup\n  \
        weightplane average site1.pt site2.pt --weights 3,1 -o global.safetensors")]
    Average {
        #[arg(required = true, value_name = "MODEL", help = MODEL_HELP)]
        models: Vec<PathBuf>,
        #[command(flatten)]
        output: OutputArgs,
        /// A weight for each model, such as 3,1 [default: equal]
        #[arg(long, value_delimiter = ',', allow_hyphen_values = true)]
        weights: Option<Vec<f64>>,
        /// mean, median or trimmed. Integers and booleans always take their maximum
        #[arg(long, default_value = "mean")]
        rule: Rule,
        /// The share of the models that the trimmed mean drops at each end [default: 0.2]
        #[arg(long, value_name = "SHARE")]
        trim: Option<f64>,
        /// Let models lack tensors, and average each over those that have it
        #[arg(long)]
        partial: bool,
        #[command(flatten)]
        open: OpenArgs,
    },
    /// Subtract a reference from a model, over the reference's tensors
    Diff {
        #[arg(help = MODEL_HELP)]
        local: PathBuf,
        /// The model to subtract
        reference: PathBuf,
        #[command(flatten)]
        output: OutputArgs,
        /// Leave out the reference's tensors that the model lacks
        #[arg(long)]
        no_strict: bool,
        #[command(flatten)]
        open: OpenArgs,
    },
    /// Add a diff to a model
    AddDiff {
        #[arg(help = MODEL_HELP)]
        reference: PathBuf,
        /// What `diff` wrote, or an average of such
        diff: PathBuf,
        #[command(flatten)]
        output: OutputArgs,
        /// Keep the tensors that the diff lacks, and leave out those that only it has
        #[arg(long)]
        no_strict: bool,
        #[command(flatten)]
        open: OpenArgs,
    },
}

pub(super) fn run(command: AverageCommand, control: Control) -> Result<Written> {
    use Weights::Model;
    let (result, OutputArgs { output, max_shard_size, force }) = match command {
        AverageCommand::Average { models, output, weights, rule, trim, partial, open } => {
            let options = AverageOptions { weights, rule, trim, partial };
            (
                average::average(models.into_iter().map(Model), &options, &open.resolve(control.clone()))?,
                output,
            )
        }
        AverageCommand::Diff { local, reference, output, no_strict, open } => (
            average::diff(Model(local), Model(reference), !no_strict, &open.resolve(control.clone()))?,
            output,
        ),
        AverageCommand::AddDiff { reference, diff, output, no_strict, open } => (
            average::add_diff(Model(reference), Model(diff), !no_strict, &open.resolve(control.clone()))?,
            output,
        ),
    };
    average::save(&result, output, &MergeOptions { max_shard_size, force, control })
}
