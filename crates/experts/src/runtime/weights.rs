//! One layer's weights: this rank's slots, and the host copy of every expert.

use std::collections::BTreeMap;
use std::fmt;

use weightplane_base::{Control, Result, for_each_parallel};
use weightplane_cuda::Stream;
use weightplane_tensor::{Device, Shape, Step, StridedCopy, Tensor, packed_strides};

use super::error::{BalancerError, in_range};
use crate::EMPTY;
use crate::error::same;

/// Less than this is not worth another thread.
const BYTES_PER_THREAD: u64 = 1 << 20;

/// What a weight belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// One of this rank's slots, numbered from 0. The balancer writes it.
    Slot(usize),
    /// The host copy of an expert. The balancer only reads it.
    Expert(usize),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot(slot) => write!(f, "slot {slot}"),
            Self::Expert(expert) => write!(f, "expert {expert}"),
        }
    }
}

/// One name's tensors.
struct Weight {
    slots: Vec<Option<Tensor>>,
    experts: Vec<Option<Tensor>>,
}

pub(super) struct Weights {
    layer: usize,
    slots: usize,
    experts: usize,
    named: BTreeMap<String, Weight>,
}

/// A tensor of the balancer, for the check that no two share memory.
pub(super) struct Place<'a> {
    layer: usize,
    name: &'a str,
    holder: Holder,
    tensor: &'a Tensor,
}

impl Weights {
    pub(super) fn new(layer: usize, slots: usize, experts: usize) -> Self {
        Self { layer, slots, experts, named: BTreeMap::new() }
    }

    pub(super) fn slots(&self) -> usize {
        self.slots
    }

    pub(super) fn slot(&self, name: &str, slot: usize) -> Result<&Tensor> {
        let found = self.named.get(name).and_then(|weight| weight.slots.get(slot)?.as_ref());
        let (layer, holder) = (self.layer, Holder::Slot(slot));
        found.ok_or_else(|| BalancerError::NotRegistered { layer, name: name.into(), holder }.into())
    }

    pub(super) fn register(&mut self, name: &str, holder: Holder, tensor: Tensor) -> Result<()> {
        match holder {
            Holder::Slot(slot) => in_range("local slot", slot, self.slots)?,
            Holder::Expert(expert) => in_range("expert", expert, self.experts)?,
        }
        if matches!(holder, Holder::Expert(_)) {
            tensor.bytes()?;
        }
        let unset = |count: usize| (0..count).map(|_| None).collect();
        let weight = (self.named.entry(name.into()))
            .or_insert_with(|| Weight { slots: unset(self.slots), experts: unset(self.experts) });
        let entry = match holder {
            Holder::Slot(slot) => &mut weight.slots[slot],
            Holder::Expert(expert) => &mut weight.experts[expert],
        };
        if entry.is_some() {
            return Err(
                BalancerError::RegisteredTwice { layer: self.layer, name: name.into(), holder }.into()
            );
        }
        *entry = Some(tensor);
        Ok(())
    }

    /// Fails unless each name has a tensor of one dtype and shape for every slot and expert.
    pub(super) fn check(&self, may_be_empty: bool) -> Result<()> {
        if self.named.is_empty() && !may_be_empty {
            return Err(BalancerError::NoWeights { layer: self.layer }.into());
        }
        for (name, weight) in &self.named {
            for (holder, tensor) in weight.entries() {
                let missing =
                    || BalancerError::NotRegistered { layer: self.layer, name: name.clone(), holder };
                self.check_like_slots(name, holder, tensor.ok_or_else(missing)?)?;
            }
        }
        Ok(())
    }

    fn check_like_slots(&self, name: &str, holder: Holder, tensor: &Tensor) -> Result<()> {
        let describe = |tensor: &Tensor| format!("{} {:?}", tensor.dtype(), tensor.shape());
        let is_unlike = |slot: &&Tensor| (slot.dtype(), slot.shape()) != (tensor.dtype(), tensor.shape());
        let Some(slot) = self.named[name].slots[0].as_ref().filter(is_unlike) else { return Ok(()) };
        let (layer, expected, found) = (self.layer, describe(slot), describe(tensor));
        Err(BalancerError::Unlike { layer, name: name.into(), holder, expected, found }.into())
    }

    pub(super) fn places(&self) -> impl Iterator<Item = Place<'_>> {
        let layer = self.layer;
        self.named.iter().flat_map(move |(name, weight)| {
            weight
                .entries()
                .filter_map(move |(holder, tensor)| Some(Place { layer, name, holder, tensor: tensor? }))
        })
    }

    /// Fails unless `new` can replace all the host weights. Gives where it lies.
    pub(super) fn check_new<'a>(&self, new: &'a BTreeMap<String, Vec<Tensor>>) -> Result<Vec<Place<'a>>> {
        if !self.named.keys().eq(new.keys()) {
            let (expected, found) = (self.named.keys().cloned().collect(), new.keys().cloned().collect());
            return Err(BalancerError::OtherNames { layer: self.layer, expected, found }.into());
        }
        let mut places = Vec::new();
        for (name, tensors) in new {
            same(&format!("{name:?} of layer {}", self.layer), "experts", self.experts, tensors.len())?;
            for (holder, tensor) in (0..).map(Holder::Expert).zip(tensors) {
                tensor.bytes()?;
                self.check_like_slots(name, holder, tensor)?;
                places.push(Place { layer: self.layer, name, holder, tensor });
            }
        }
        Ok(places)
    }

    /// Takes what has passed [`check_new`](Self::check_new).
    pub(super) fn replace(&mut self, new: BTreeMap<String, Vec<Tensor>>) {
        for (weight, tensors) in self.named.values_mut().zip(new.into_values()) {
            weight.experts = tensors.into_iter().map(Some).collect();
        }
    }

    /// Copies every weight of each `(slot, expert)`, and returns the number of bytes. This is the only
    /// place that writes a slot. For slots on a GPU, the copies are queued on `stream`.
    pub(super) fn fill(
        &mut self,
        arrivals: impl Iterator<Item = (usize, i32)>,
        threads: usize,
        stream: Option<Stream>,
    ) -> Result<u64> {
        let mut copies = Vec::new();
        for (slot, expert) in arrivals.filter(|&(_, expert)| expert != EMPTY) {
            let pairs =
                self.named.values().map(|weight| (&weight.experts[expert as usize], &weight.slots[slot]));
            copies.extend(pairs.filter_map(|(from, to)| from.as_ref().zip(to.as_ref())));
        }
        let bytes = copies.iter().filter_map(|(from, _)| from.dtype().byte_len(from.shape())).sum::<u64>();
        let threads = threads.min(bytes.div_ceil(BYTES_PER_THREAD) as usize);
        // Nothing may stop this halfway, so it gets a control of its own.
        for_each_parallel(copies.into_iter(), threads, &Control::default(), |(), (from, to)| {
            let Some(copy) = between(from, to) else { return Ok(()) };
            // SAFETY: `check_apart` has shown that the slot overlaps no host weight and no other slot.
            // `&mut self` keeps the layer from being run. On a GPU its events do, and the weights are let
            // go of only once its mirror has settled.
            unsafe {
                match stream {
                    Some(stream) => weightplane_cuda::queue_write(stream, from.bytes()?, &copy, to.buffer()),
                    None => weightplane_cuda::write(from.bytes()?, &copy, to.buffer()),
                }
            }
        })?;
        Ok(bytes)
    }
}

impl Weight {
    fn entries(&self) -> impl Iterator<Item = (Holder, Option<&Tensor>)> {
        let slots = (0..).map(Holder::Slot).zip(&self.slots);
        slots
            .chain((0..).map(Holder::Expert).zip(&self.experts))
            .map(|(holder, tensor)| (holder, tensor.as_ref()))
    }
}

/// The copy between tensors of one dtype and shape. Each packs in whole bytes, so there is one.
fn between(from: &Tensor, to: &Tensor) -> Option<StridedCopy> {
    let strides =
        |tensor: &Tensor| tensor.strides().map_or_else(|| packed_strides(tensor.shape()), Shape::from_slice);
    let axes = from.shape().iter().zip(strides(from)).zip(strides(to));
    let axes: Vec<_> = axes.map(|((&count, from), to)| Step { count, from, to }).collect();
    StridedCopy::of_elements(from.dtype().bits(), 0, 0, &axes)
}

/// The one device that the slots among `places` are on.
pub(super) fn device_of<'a>(places: impl Iterator<Item = Place<'a>>) -> Result<Device> {
    let slots = places.filter(|place| matches!(place.holder, Holder::Slot(_)));
    let mut devices = slots.map(|place| place.tensor.device());
    let first = devices.next().unwrap_or_default();
    match devices.find(|device| device.gpu() != first.gpu()) {
        Some(second) => Err(BalancerError::TwoDevices { first, second }.into()),
        None => Ok(first),
    }
}

/// Fails if a slot shares memory with itself, another slot or a host weight.
pub(super) fn check_apart<'a>(places: impl Iterator<Item = Place<'a>>) -> Result<()> {
    let span = |place: &Place<'_>| place.tensor.buffer().addresses();
    let is_slot = |place: &Place<'_>| matches!(place.holder, Holder::Slot(_));
    let refuse = |slot: &Place<'_>, other: String| {
        Err(BalancerError::SharedMemory {
            layer: slot.layer,
            name: slot.name.into(),
            holder: slot.holder,
            other,
        }
        .into())
    };
    let mut places: Vec<_> = places.filter(|place| !span(place).is_empty()).collect();
    places.sort_by_key(|place| span(place).start);
    for (at, place) in places.iter().enumerate() {
        if is_slot(place) && place.tensor.overlaps_itself() {
            return refuse(place, "itself, as an expanded tensor does".into());
        }
        for later in places[at + 1..].iter().take_while(|later| span(later).start < span(place).end) {
            let (slot, other) = if is_slot(place) { (place, later) } else { (later, place) };
            if is_slot(slot) && (!is_slot(other) || super::overlap::overlap(slot.tensor, other.tensor)) {
                return refuse(
                    slot,
                    format!("{:?} of {} in layer {}", other.name, other.holder, other.layer),
                );
            }
        }
    }
    Ok(())
}
