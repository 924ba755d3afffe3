//! `weightplane experts`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use serde::Serialize;

use super::report::{Report, count, paragraph, size};
use crate::experts::{
    self, Cluster, Format, Loads, Move, Placement, PlanOptions, Policy, Replay, ReplayOptions, Source,
};
use crate::{Control, Result, Size};

#[derive(Subcommand)]
pub(super) enum ExpertsCommand {
    /// Give every expert one or more slots, moving as few as possible from the current placement
    Plan(PlanArgs),
    /// Run a trace through the balancer, and write an HTML report
    Replay(ReplayArgs),
}

#[derive(Args)]
struct Problem {
    /// Picks per expert, as [layers, experts] or [steps, layers, experts]: JSON, .npy, a dump of SGLang's
    /// recorder, or a folder of TensorRT-LLM's statistics. Several are further steps
    #[arg(required = true)]
    loads: Vec<PathBuf>,
    /// The number of GPUs
    #[arg(long, value_name = "G")]
    gpus: usize,
    /// The slots of one layer, on all GPUs together
    #[arg(long, value_name = "N")]
    slots: usize,
    /// The number of machines
    #[arg(long, value_name = "K")]
    nodes: Option<usize>,
    /// Keep each of this many groups of experts on one node
    #[arg(long, value_name = "M", requires = "nodes")]
    groups: Option<usize>,
    /// GPUs to leave empty, such as 3,17
    #[arg(long, value_name = "GPUS", value_delimiter = ',')]
    dead: Vec<usize>,
    /// The placement to start from, in any of the formats
    #[arg(long, value_name = "FILE")]
    current: Option<PathBuf>,
    /// How far a layer's imbalance may be over that of a plan from scratch; 0.01 is 1% [default: 0.8% over
    /// the engines' planner]
    #[arg(long, value_name = "SHARE", allow_negative_numbers = true)]
    tolerance: Option<f64>,
    /// The variance of a load over that load; 0 takes the loads as exact [default: that of counts]
    #[arg(long, value_name = "RATIO", allow_negative_numbers = true)]
    noise: Option<f64>,
    /// The model's index for the first row of the loads, such as 3 for DeepSeek-V3
    #[arg(long, value_name = "N")]
    first_layer: Option<usize>,
    /// Replace earlier output
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub(super) struct PlanArgs {
    #[command(flatten)]
    problem: Problem,
    /// The most experts to copy, in all layers together
    #[arg(long, value_name = "COPIES", requires = "current")]
    budget: Option<usize>,
    /// The placement file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The output's format [default: tensorrt-llm for .yaml and .yml, and otherwise json]
    #[arg(long, visible_alias = "to")]
    format: Option<FormatArg>,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatArg {
    Json,
    #[value(alias = "trtllm")]
    TensorrtLlm,
    Sglang,
}

#[derive(Args)]
pub(super) struct ReplayArgs {
    #[command(flatten)]
    problem: Problem,
    /// The HTML page to write
    #[arg(long, value_name = "FILE")]
    report: PathBuf,
    /// In each step, load = decay * load + picks
    #[arg(long, default_value_t = Policy::default().decay, allow_negative_numbers = true)]
    decay: f64,
    /// The most layers to update in a step [default: all]
    #[arg(long, value_name = "U")]
    updates_per_iteration: Option<usize>,
    /// The first steps, in which nothing moves
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    warmup: u64,
    /// The size of one expert [default: 44MB, as DeepSeek-V3's in FP8]
    #[arg(long, value_name = "SIZE")]
    expert_size: Option<Size>,
}

impl Problem {
    fn inputs(&self) -> Vec<&PathBuf> {
        self.loads.iter().chain(&self.current).collect()
    }

    fn read(&self, control: &Control) -> Result<(Loads, Cluster, Option<Placement>)> {
        let mut loads = experts::read_loads(&self.loads, control)?;
        if let Some(first) = self.first_layer {
            loads = loads.starting_at(first)?;
        }
        let Self { gpus, slots, nodes, groups, .. } = *self;
        let current = self.current.as_ref().map(|path| experts::read_placement(path, control)).transpose()?;
        Ok((loads, Cluster { gpus, slots, nodes, groups, dead: self.dead.clone() }, current))
    }
}

pub(super) fn run(command: ExpertsCommand, control: Control) -> Result<Box<dyn Report>> {
    Ok(match command {
        ExpertsCommand::Plan(args) => {
            let Problem { force, .. } = args.problem;
            Box::new(experts::write_text(&args.output, &args.problem.inputs(), force, &control, || {
                plan(&args, &control)
            })?)
        }
        ExpertsCommand::Replay(args) => {
            let Problem { force, .. } = args.problem;
            Box::new(experts::write_text(&args.report, &args.problem.inputs(), force, &control, || {
                replay(&args, &control)
            })?)
        }
    })
}

#[derive(Serialize)]
struct Planned {
    output: String,
    layers: usize,
    experts: usize,
    #[serde(flatten)]
    cluster: Cluster,
    by_node: bool,
    imbalance: f64,
    layer_imbalance: Vec<f64>,
    previous_imbalance: Option<f64>,
    /// What ignoring the groups would give.
    global_imbalance: Option<f64>,
    /// The share of all slots; `None` with no current placement.
    copied: Option<f64>,
    moves: Vec<Move>,
}

fn plan(args: &PlanArgs, control: &Control) -> Result<(String, Planned)> {
    let (loads, cluster, current) = args.problem.read(control)?;
    let Problem { tolerance, noise, .. } = args.problem;
    let options =
        PlanOptions { cluster, current, tolerance, budget: args.budget, noise, control: control.clone() };
    let plan = experts::plan(&loads, &options)?;
    let ungrouped = Cluster { groups: None, ..options.cluster.clone() };
    let global = PlanOptions { cluster: ungrouped, control: control.clone(), ..PlanOptions::default() };
    let global = plan.by_node.then(|| experts::plan(&loads, &global)).transpose()?;
    let format = match args.format {
        Some(FormatArg::Json) => Format::Json,
        Some(FormatArg::TensorrtLlm) => Format::TensorrtLlm,
        Some(FormatArg::Sglang) => Format::Sglang,
        None => Format::of_path(&args.output),
    };
    let planned = Planned {
        output: args.output.display().to_string(),
        layers: loads.layers(),
        experts: loads.experts(),
        by_node: plan.by_node,
        imbalance: plan.imbalance.mean,
        layer_imbalance: plan.imbalance.layers,
        previous_imbalance: plan.previous_imbalance.map(|imbalance| imbalance.mean),
        global_imbalance: global.map(|global| global.imbalance.mean),
        copied: options
            .current
            .map(|_| plan.moves.len() as f64 / (loads.layers() * options.cluster.slots) as f64),
        cluster: options.cluster,
        moves: plan.moves,
    };
    Ok((plan.placement.to_text(format)?, planned))
}

impl Report for Planned {
    fn text(&self, _took: Duration) -> String {
        let Self { output, cluster, imbalance, .. } = self;
        let (layers, experts) = (count(self.layers, "layer"), count(self.experts, "expert"));
        let (slots, gpus) = (count(cluster.slots, "slot"), count(cluster.gpus, "GPU"));
        let before = self.previous_imbalance.map_or_else(String::new, |before| format!(", from {before:.3}"));
        let mut lines = vec![
            format!("{output}: {layers} of {experts}, in {slots} on {gpus}"),
            format!("Imbalance {imbalance:.3}{before}"),
        ];
        lines.extend(self.copied.map(|share| {
            let from = |source: Source| self.moves.iter().filter(|each| each.source == source).count();
            let (near, far, host) = (from(Source::SameNode), from(Source::OtherNode), from(Source::Host));
            let (copies, percent) = (count(self.moves.len(), "expert"), 100.0 * share);
            format!("{copies} to copy, {percent:.1}% of the slots: {near} within a node, {far} between nodes, {host} from host memory")
        }));
        if let Some(global) = self.global_imbalance {
            lines.push(format!(
                "Groups are kept on nodes; without --groups the imbalance would be {global:.3}"
            ));
        } else if cluster.groups.is_some() && cluster.nodes != Some(1) {
            lines.push(
                "Groups are not kept on nodes: they do not divide among them, or do not fit on the live GPUs"
                    .into(),
            );
        }
        paragraph(lines)
    }
}

#[derive(Serialize)]
struct Replayed {
    report: String,
    #[serde(flatten)]
    replay: Replay,
}

fn replay(args: &ReplayArgs, control: &Control) -> Result<(String, Replayed)> {
    let (trace, cluster, initial) = args.problem.read(control)?;
    let ReplayArgs { problem: Problem { tolerance, noise, .. }, decay, warmup, .. } = *args;
    let updates_per_iteration = args.updates_per_iteration.unwrap_or(trace.layers());
    let policy = Policy { decay, updates_per_iteration, warmup, tolerance, noise };
    let expert_bytes = args.expert_size.map(|size| size.0);
    let options = ReplayOptions { cluster, policy, initial, expert_bytes, control: control.clone() };
    let replay = experts::replay(&trace, &options)?;
    Ok((replay.page(&args.problem.loads), Replayed { report: args.report.display().to_string(), replay }))
}

impl Report for Replayed {
    fn text(&self, _took: Duration) -> String {
        let Replay { imbalance, static_imbalance, copies, bytes, .. } = self.replay;
        paragraph(vec![
            format!("{}: {}", self.report, count(self.replay.steps.len(), "step")),
            format!("Imbalance {imbalance:.3}, against {static_imbalance:.3} with nothing moved"),
            format!("{} copied, {}", count(copies as usize, "expert"), size(bytes)),
        ])
    }
}
