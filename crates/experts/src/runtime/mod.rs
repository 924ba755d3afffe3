//! The balancer of a running model: setting it up, and what it tells between iterations.

mod error;
mod gpu;
mod iteration;
mod options;
mod overlap;
mod steering;
mod updater;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use weightplane_base::{Control, Result, cores};
use weightplane_cuda::Stream;
use weightplane_tensor::{Device, StreamId, Tensor};

pub use self::error::BalancerError;
use self::error::in_range;
use self::gpu::Gpu;
use self::iteration::Iteration;
pub use self::options::{BalancerOptions, SumOverRanks, Switches};
pub use self::steering::Policy;
pub(crate) use self::steering::Steering;
use self::updater::{Layer, Owner, Updater};
pub use self::weights::Holder;
use self::weights::{Weights, check_apart, device_of};
use crate::error::require;
use crate::{Imbalance, Loads, Placement, Table};

/// One rank's part in keeping the experts of a running model balanced.
///
/// [`register`](Self::register) the weights and [`start`](Self::start). Then, for each iteration,
/// [`begin`](Self::begin) it, [`enter`](Self::enter), [`route`](Self::route) and [`leave`](Self::leave)
/// each layer, and [`end`](Self::end) it. Slots may be read only between `enter` and `leave`.
///
/// A layer whose turn it is gets replanned and rewritten in the background from when it is left, and
/// its next `enter` waits for that. Every rank plans from the same sums, so all switch to the same
/// table in the same iteration.
///
/// With slots on a GPU, `enter` and `leave` order the pass's [stream](Self::use_stream) and the copies on
/// the device. A CUDA graph may capture them and [`route_into`](Self::route_into); an iteration is then
/// `begin`, a replay, and `end`. The balancer must outlive the graph's replays.
pub struct Balancer {
    /// It is dropped first, so that the weights outlive the thread that copies them.
    updater: Option<Updater>,
    layers: Vec<Owner>,
    gpu: Option<Gpu>,
    options: BalancerOptions,
    steering: Steering,
    phase: Phase,
    next_iteration: u64,
    /// The layers that were refreshed since the ranks last met.
    refreshed: BTreeSet<usize>,
}

enum Phase {
    Registering,
    Between,
    Running(Iteration),
    Closed,
}

impl Balancer {
    /// A balancer with no weights yet.
    pub fn new(mut options: BalancerOptions) -> Result<Self> {
        let BalancerOptions { layers, experts, ref cluster, timeout, .. } = options;
        require(layers > 0, "layers", "at least 1", layers)?;
        require(experts > 0, "experts", "at least 1", experts)?;
        require(timeout > 0.0, "timeout", "a positive number of seconds", timeout)?;
        let shape = [layers as u64, experts as u64];
        let idle = Loads::new(&shape, vec![0.0; Loads::check_shape("the model", &shape)?.0])?;
        let (steering, placement) = Steering::new(&idle, cluster, &options.policy, options.initial.as_ref())?;
        in_range("rank", options.rank, cluster.gpus)?;
        let layer = |(layer, row): (usize, &[i32])| {
            let weights = Weights::new(layer, cluster.per_gpu(), experts);
            Owner::Pass(Box::new(Layer {
                mirror: None,
                row: row.into(),
                table: Table::of(row, experts),
                weights,
                copied: (0, 0),
            }))
        };
        let layers = placement.rows().enumerate().map(layer).collect();
        options.initial = Some(placement);
        let (phase, refreshed) = (Phase::Registering, BTreeSet::new());
        Ok(Self { updater: None, layers, gpu: None, options, steering, phase, next_iteration: 0, refreshed })
    }

    /// Gives the weight `name` of one slot or expert. It may have any strides. All names of a layer
    /// move together.
    pub fn register(&mut self, layer: usize, name: &str, holder: Holder, tensor: Tensor) -> Result<()> {
        self.allow("register weights", |phase| matches!(phase, Phase::Registering))?;
        self.layer(layer, &Control::default())?.weights.register(name, holder, tensor)
    }

    /// Checks the weights, and that all ranks have the same settings, and fills the slots.
    pub fn start(&mut self, sum: SumOverRanks<'_>) -> Result<()> {
        self.allow("start", |phase| matches!(phase, Phase::Registering))?;
        let is_static = self.options.policy.updates_per_iteration == 0;
        let checked = self.settled(&Control::default()).and_then(|layers| {
            layers.iter().try_for_each(|layer| layer.weights.check(is_static))?;
            let places = || layers.iter().flat_map(|layer| layer.weights.places());
            check_apart(places()).and_then(|()| device_of(places()))
        });
        let checked = checked.and_then(|device| self.mirror_on(device));
        // A rank that fails still takes part, so that the others fail too and do not wait for it.
        let rows: Vec<_> = self.options.initial.iter().flat_map(Placement::rows).collect();
        let what = "their settings, the initial placement or whether their weights are complete";
        let agreed = self.sum_and_agree(Vec::new(), what, &(&self.options, rows, checked.is_ok()), sum);
        checked.and(agreed)?;
        self.fill(0..self.layers.len())?;
        if !is_static {
            self.updater = Some(Updater::start(self.options.rank, self.copy_threads())?);
        }
        self.phase = Phase::Between;
        Ok(())
    }

    /// Says which stream the pass is on from now on. At first it is that of the slots. The new one
    /// waits for what the last has queued.
    pub fn use_stream(&mut self, stream: StreamId) -> Result<()> {
        if let Some(gpu) = &mut self.gpu
            && let Device::Cuda { index, .. } = gpu.stream.device()
        {
            gpu.switch_to(Stream::of(Device::Cuda { index, stream })?.unwrap_or(gpu.stream))?;
        }
        Ok(())
    }

    /// Turns updates off for the next `iterations`.
    pub fn warm_up(&mut self, iterations: u64) {
        self.steering.warm_from = self.next_iteration.saturating_add(iterations);
    }

    /// Replaces the host weights of the layers in `new`, each with all its names, and rewrites their
    /// slots. With `None` it rewrites all slots from the host weights as they are now.
    pub fn refresh(&mut self, new: Option<BTreeMap<usize, BTreeMap<String, Vec<Tensor>>>>) -> Result<()> {
        self.allow("refresh", |phase| matches!(phase, Phase::Between))?;
        let (count, control) = (self.layers.len(), Control::default());
        let Some(new) = new else {
            self.refreshed.extend(0..count);
            return self.fill(0..count);
        };
        let layers = self.settled(&control)?;
        let mut places = Vec::new();
        for (&layer, named) in &new {
            in_range("layer", layer, count)?;
            places.extend(layers[layer].weights.check_new(named)?);
        }
        check_apart(layers.iter().flat_map(|layer| layer.weights.places()).chain(places))?;
        for (layer, named) in new {
            let own = self.layer(layer, &control)?;
            own.settle()?;
            own.weights.replace(named);
            self.refreshed.insert(layer);
            self.fill(layer..layer + 1)?;
        }
        Ok(())
    }

    /// Finishes the updates that have begun, stops the thread and lets go of the weights.
    pub fn close(&mut self) {
        (self.updater, self.phase) = (None, Phase::Closed);
        for (index, owner) in self.layers.iter_mut().enumerate() {
            // The mirror stays, as a graph may still refer to it.
            if let Ok(layer) = owner.wait(index, Duration::ZERO, &Control::default())
                && layer.settle().is_ok()
            {
                layer.weights = Weights::new(index, 0, 0);
            }
        }
    }

    /// The number that the next iteration must have.
    pub fn next_iteration(&self) -> u64 {
        self.next_iteration
    }

    /// The decayed picks of all ranks, as of the last iteration that has ended.
    pub fn loads(&self) -> Result<Loads> {
        Loads::new(&[self.layers.len() as u64, self.options.experts as u64], self.steering.loads.clone())
    }

    /// The table that `layer` is using or will use next. It waits for the layer's update.
    pub fn table(&mut self, layer: usize, control: &Control) -> Result<&Table> {
        Ok(&self.layer(layer, control)?.table)
    }

    /// The expert in each slot of that table.
    pub fn row(&mut self, layer: usize, control: &Control) -> Result<&[i32]> {
        Ok(&self.layer(layer, control)?.row)
    }

    /// The weight `name` of one of this rank's slots, for a caller that has kept no pointer to it. It
    /// waits for the layer's update.
    pub fn slot(&mut self, layer: usize, name: &str, slot: usize, control: &Control) -> Result<&Tensor> {
        let layer = self.layer(layer, control)?;
        layer.settle()?;
        layer.weights.slot(name, slot)
    }

    /// What the slots of all ranks hold. It waits for all updates.
    pub fn placement(&mut self, control: &Control) -> Result<Placement> {
        let ids = self.options.initial.as_ref().and_then(Placement::layer_ids).map(Vec::from);
        let rows: Vec<_> = self.settled(control)?.iter().map(|layer| &layer.row).collect();
        Ok(Placement::new(&rows)?.with_layer_ids(ids)?.with_gpus(Some(self.options.cluster.gpus)))
    }

    /// That of the [`placement`](Self::placement) under the [`loads`](Self::loads).
    pub fn imbalance(&mut self, control: &Control) -> Result<Imbalance> {
        self.placement(control)?.imbalance(&self.loads()?, &self.options.cluster)
    }

    /// The experts that updates have copied to any rank, and the bytes that they have written on this
    /// one. It waits for all updates.
    pub fn copied(&mut self, control: &Control) -> Result<(u64, u64)> {
        Ok(self
            .settled(control)?
            .iter()
            .fold((0, 0), |sum, layer| (sum.0 + layer.copied.0, sum.1 + layer.copied.1)))
    }

    fn layer(&mut self, layer: usize, control: &Control) -> Result<&mut Layer> {
        in_range("layer", layer, self.layers.len())?;
        let timeout = self.timeout();
        self.layers[layer].wait(layer, timeout, control)
    }

    fn settled(&mut self, control: &Control) -> Result<Vec<&Layer>> {
        let timeout = self.timeout();
        self.layers
            .iter_mut()
            .enumerate()
            .map(|(index, owner)| Ok(&*owner.wait(index, timeout, control)?))
            .collect()
    }

    fn fill(&mut self, mut layers: std::ops::Range<usize>) -> Result<()> {
        let (rank, threads) = (self.options.rank, self.copy_threads());
        layers.try_for_each(|layer| {
            self.release(layer)?;
            self.layer(layer, &Control::default())?.fill(rank, threads)
        })
    }

    fn mirror_on(&mut self, device: Device) -> Result<()> {
        self.gpu = Gpu::new(device, self.layers.len(), self.options.experts)?;
        for index in 0..self.layers.len() {
            let mirror =
                self.gpu.as_ref().map(|gpu| gpu.mirror(index, self.options.cluster.slots)).transpose()?;
            self.layer(index, &Control::default())?.mirror = mirror;
        }
        Ok(())
    }

    /// Lets copies into the slots of `layer` start once a GPU has done what the pass has queued so far.
    fn release(&mut self, layer: usize) -> Result<()> {
        let Some(stream) = self.gpu.as_ref().map(|gpu| gpu.stream) else { return Ok(()) };
        self.layer(layer, &Control::default())?
            .mirror
            .as_ref()
            .map_or(Ok(()), |mirror| stream.record(&mirror.left))
    }

    fn timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.options.timeout).unwrap_or(Duration::MAX)
    }

    fn copy_threads(&self) -> usize {
        self.options.copy_threads.map_or((cores() / 4).clamp(1, 8), |threads| threads.clamp(1, 256))
    }

    fn allow(&self, action: impl ToString, is_allowed: impl Fn(&Phase) -> bool) -> Result<()> {
        if is_allowed(&self.phase) { Ok(()) } else { Err(self.out_of_turn(action).into()) }
    }

    fn out_of_turn(&self, action: impl ToString) -> BalancerError {
        let state = match &self.phase {
            Phase::Registering => "the balancer has not been started".into(),
            Phase::Between => {
                format!("the balancer has been started, and iteration {} is next", self.next_iteration)
            }
            Phase::Running(iteration) => format!("iteration {} has not ended", iteration.number),
            Phase::Closed => "the balancer is closed".into(),
        };
        BalancerError::OutOfTurn { action: action.to_string(), state }
    }
}
