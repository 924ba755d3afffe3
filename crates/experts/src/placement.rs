use weightplane_base::Result;
use weightplane_tensor::Tensor;

use crate::error::{at_most, malformed, same};
use crate::loads::{check_layer_ids, numbers};
use crate::{Cluster, ExpertsError, Loads, MAX_LAYERS, MAX_SLOTS};

/// What a slot holds when it holds no expert.
pub const EMPTY: i32 = -1;

/// The expert in each slot of each layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    width: usize,
    /// `[layers, width]`.
    slots: Vec<i32>,
    layer_ids: Option<Vec<usize>>,
    gpus: Option<usize>,
}

impl Placement {
    /// One row of expert ids for each layer. A negative id marks an empty slot.
    pub fn new(rows: &[impl AsRef<[i32]>]) -> Result<Self> {
        let width = rows.first().map_or(0, |row| row.as_ref().len());
        Self::check_size(rows.len(), width)?;
        let mut slots = Vec::with_capacity(rows.len() * width);
        for (layer, row) in rows.iter().map(AsRef::as_ref).enumerate() {
            same(&format!("row {layer} of the placement"), "slots", width, row.len())?;
            slots.extend(row.iter().map(|&expert| expert.max(EMPTY)));
        }
        Ok(Self { width, slots, layer_ids: None, gpus: None })
    }

    /// The whole numbers in `tensor`, which is `[layers, slots]` or `[slots]`.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let refuse = |why: String| Err(malformed("the array", "a placement", why).into());
        let (layers, width) = match *tensor.shape() {
            [width] => (1, width as usize),
            [layers, width] => (layers as usize, width as usize),
            ref shape => return refuse(format!("its shape is {shape:?}, not [layers, slots]")),
        };
        Self::check_size(layers, width)?;
        let values = numbers("the placement", tensor)?;
        if let Some(value) = values.iter().find(|&&value| f64::from(value as i32) != value) {
            return refuse(format!("{value} is not an expert's number"));
        }
        let slots = values.iter().map(|&value| (value as i32).max(EMPTY)).collect();
        Ok(Self { width, slots, layer_ids: None, gpus: None })
    }

    fn check_size(layers: usize, width: usize) -> Result<()> {
        if layers == 0 || width == 0 {
            return Err(malformed("the array", "a placement", "it is empty").into());
        }
        at_most(layers, "layers", MAX_LAYERS)?;
        Ok(at_most(width, "slots in a layer", MAX_SLOTS)?)
    }

    /// Where engines start: each GPU holds a run of experts that begins at its even share of them.
    pub(crate) fn in_order(layers: usize, experts: usize, cluster: &Cluster) -> Result<Self> {
        let (live, per_gpu) = (cluster.live().count(), cluster.per_gpu());
        let mut row = vec![EMPTY; cluster.slots];
        for (nth, gpu) in cluster.live().enumerate() {
            for slot in 0..per_gpu {
                row[gpu * per_gpu + slot] = ((nth * experts / live + slot) % experts) as i32;
            }
        }
        Ok(Self::new(&vec![row; layers])?.with_gpus(Some(cluster.gpus)))
    }

    /// Gives each row its index among the model's layers.
    pub fn with_layer_ids(self, ids: Option<Vec<usize>>) -> Result<Self> {
        ids.iter().try_for_each(|ids| check_layer_ids(ids, self.layers()))?;
        Ok(Self { layer_ids: ids, ..self })
    }

    /// Records the number of GPUs that it is meant for.
    #[must_use]
    pub fn with_gpus(self, gpus: Option<usize>) -> Self {
        Self { gpus, ..self }
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.slots.len() / self.width
    }

    /// The number of slots in a layer.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Each layer's slots.
    pub fn rows(&self) -> std::slice::ChunksExact<'_, i32> {
        self.slots.chunks_exact(self.width)
    }

    /// Each row's index among the model's layers, if that is known.
    pub fn layer_ids(&self) -> Option<&[usize]> {
        self.layer_ids.as_deref()
    }

    /// The number of GPUs that it is meant for, if that is known.
    pub fn gpus(&self) -> Option<usize> {
        self.gpus
    }

    pub(crate) fn layer_id(&self, row: usize) -> usize {
        self.layer_ids().map_or(row, |ids| ids[row])
    }

    /// The rows for the layers of `loads`, with the slots of dead GPUs emptied.
    pub(crate) fn fitted_to(&self, loads: &Loads, cluster: &Cluster) -> Result<Self> {
        same("the placement", "slots in a layer", cluster.slots, self.width)?;
        same("the placement", "GPUs", cluster.gpus, self.gpus.unwrap_or(cluster.gpus))?;
        let rows: Vec<_> = self.rows().collect();
        let (expected, found) = (loads.layers(), rows.len());
        let rows = match loads.layer_ids() {
            Some(ids) if self.layer_ids.is_some() || expected != found => {
                let find = |&layer: &usize| {
                    let row = (0..found).find(|&row| self.layer_id(row) == layer);
                    row.map(|row| rows[row]).ok_or(ExpertsError::NoSuchLayer { layer })
                };
                ids.iter().map(find).collect::<Result<_, _>>()?
            }
            _ if expected == found => rows,
            _ => return Err(ExpertsError::OtherLayers { expected, found }.into()),
        };
        let ids = loads.layer_ids().or(self.layer_ids()).map(Vec::from);
        let mut fitted = Self::new(&rows)?.with_layer_ids(ids)?.with_gpus(Some(cluster.gpus));
        if let Some(at) = fitted.slots.iter().position(|&expert| expert >= loads.experts() as i32) {
            let (layer, expert) = (fitted.layer_id(at / self.width), fitted.slots[at]);
            return Err(ExpertsError::NoSuchExpert { layer, expert, last: loads.experts() - 1 }.into());
        }
        for row in fitted.slots.chunks_exact_mut(self.width) {
            cluster
                .dead
                .iter()
                .for_each(|gpu| row[gpu * cluster.per_gpu()..][..cluster.per_gpu()].fill(EMPTY));
        }
        Ok(fitted)
    }

    /// Fails if one of `experts` has no slot in some layer.
    pub(crate) fn check_complete(&self, experts: usize) -> Result<()> {
        for (row, slots) in self.rows().enumerate() {
            if let Some(expert) = replica_counts(slots, experts).iter().position(|&count| count == 0) {
                return Err(ExpertsError::NoSlot { layer: self.layer_id(row), expert }.into());
            }
        }
        Ok(())
    }

    /// Each layer's top GPU load over the mean of the live GPUs; 1 for a layer with no load.
    pub fn imbalance(&self, loads: &Loads, cluster: &Cluster) -> Result<Imbalance> {
        cluster.check(loads.experts())?;
        let fitted = self.fitted_to(loads, cluster)?;
        fitted.check_complete(loads.experts())?;
        Ok(Imbalance::of(fitted.rows(), &loads.total(), loads.experts(), cluster))
    }
}

/// The top GPU load over the mean, where an expert's load is split evenly over its replicas.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Imbalance {
    /// Averaged over the layers that have any load.
    pub mean: f64,
    /// Of each layer; 1 where there is no load.
    pub layers: Vec<f64>,
}

impl Imbalance {
    pub(crate) fn of<'a>(
        rows: impl Iterator<Item = &'a [i32]>,
        loads: &[f64],
        experts: usize,
        cluster: &Cluster,
    ) -> Self {
        let live = cluster.live().count() as f64;
        let of_layer = |(row, loads): (&[i32], &[f64])| {
            let total: f64 = loads.iter().sum();
            (total > 0.0).then(|| top(&gpu_loads(row, loads, cluster.per_gpu())) / total * live)
        };
        let layers: Vec<_> = rows.zip(loads.chunks_exact(experts)).map(of_layer).collect();
        let busy = layers.iter().flatten();
        let mean = match busy.clone().count() {
            0 => 1.0,
            count => busy.sum::<f64>() / count as f64,
        };
        Self { mean, layers: layers.iter().map(|each| each.unwrap_or(1.0)).collect() }
    }
}

pub(crate) fn replica_counts(slots: &[i32], experts: usize) -> Vec<u32> {
    let mut counts = vec![0; experts];
    slots.iter().filter(|&&expert| expert != EMPTY).for_each(|&expert| counts[expert as usize] += 1);
    counts
}

/// What each GPU has to do in one layer.
pub(crate) fn gpu_loads(slots: &[i32], loads: &[f64], per_gpu: usize) -> Vec<f64> {
    sum_by_gpu(slots, loads.len(), per_gpu, |expert, replicas| loads[expert] / replicas)
}

/// Adds up, on each GPU, a `term` of each of its experts and that expert's number of replicas.
pub(crate) fn sum_by_gpu(
    slots: &[i32],
    experts: usize,
    per_gpu: usize,
    term: impl Fn(usize, f64) -> f64,
) -> Vec<f64> {
    let counts = replica_counts(slots, experts);
    let of_gpu = |held: &[i32]| {
        let experts = held.iter().filter_map(|&expert| usize::try_from(expert).ok());
        experts.fold(0.0, |sum, expert| sum + term(expert, counts[expert].into()))
    };
    slots.chunks_exact(per_gpu).map(of_gpu).collect()
}

pub(crate) fn top(loads: &[f64]) -> f64 {
    loads.iter().fold(0.0, |top, &load| if load > top { load } else { top })
}
