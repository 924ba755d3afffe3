//! The runtime.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};
use weightplane::experts::{self, BalancerOptions, Holder, Switches};
use weightplane::{Control, Result, StreamId};

use super::arrays::{self, GivenPlacement, Lent, lift};
use crate::callback::attached;
use crate::job::{self, Object};
use crate::tensors::import_named;

/// Python lends it to one call at a time. The mutex only makes it `Sync`, and is never locked.
#[pyclass]
pub(crate) struct Balancer(Mutex<experts::Balancer>);

impl Balancer {
    fn inner(&mut self) -> &mut experts::Balancer {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on this thread, which a process group may insist on, without the GIL.
    fn run<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut experts::Balancer) -> Result<T> + Send,
    ) -> PyResult<T> {
        let inner = self.inner();
        lift(py, py.detach(|| work(inner)))
    }

    /// Runs `work`, which may wait for an update, while Ctrl-C works.
    fn wait<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut experts::Balancer, &Control) -> Result<T> + Send,
    ) -> PyResult<T> {
        let inner = self.inner();
        job::run_with(py, |control| work(inner, control))
    }
}

/// `sum` adds up a bytearray of 64-bit integers over the ranks, in place.
fn summing(sum: &Py<PyAny>) -> impl FnMut(&mut [i64]) -> Result<()> {
    |values| {
        attached(|py| {
            let bytes: Vec<_> = values.iter().map(|value| value.to_ne_bytes()).collect();
            let array = PyByteArray::new(py, bytes.as_flattened());
            sum.call1(py, (&array,))?;
            values
                .iter_mut()
                .zip(array.to_vec().as_chunks().0)
                .for_each(|(value, &sum)| *value = i64::from_ne_bytes(sum));
            Ok(())
        })
    }
}

#[pymethods]
impl Balancer {
    #[new]
    fn new(options: &Object<'_>, initial: Option<GivenPlacement>) -> PyResult<Self> {
        let (py, options) = (options.py(), job::options::<BalancerOptions>(options)?);
        job::run_with(py, |control| {
            let initial = initial.map(|initial| initial.read(control)).transpose()?;
            Ok(Self(Mutex::new(experts::Balancer::new(BalancerOptions { initial, ..options })?)))
        })
    }

    fn register(
        &mut self,
        layer: usize,
        name: &str,
        are_slots: bool,
        indices: Vec<usize>,
        lent: &Object<'_>,
    ) -> PyResult<()> {
        let holder = if are_slots { Holder::Slot } else { Holder::Expert };
        let mut tensors = indices.into_iter().map(holder).zip(arrays::import(lent, are_slots)?);
        lift(
            lent.py(),
            tensors.try_for_each(|(holder, tensor)| self.inner().register(layer, name, holder, tensor)),
        )
    }

    fn start(&mut self, py: Python<'_>, sum: Py<PyAny>) -> PyResult<()> {
        self.run(py, |inner| inner.start(&mut summing(&sum)))
    }

    fn warm_up(&mut self, iterations: u64) {
        self.inner().warm_up(iterations);
    }

    fn refresh(
        &mut self,
        py: Python<'_>,
        new: Option<BTreeMap<usize, BTreeMap<String, Object<'_>>>>,
    ) -> PyResult<()> {
        let of_layer = |named: BTreeMap<String, Object<'_>>| -> PyResult<_> {
            named.into_iter().map(|(name, lent)| Ok((name, arrays::import(&lent, false)?))).collect()
        };
        let of_all = |new: BTreeMap<_, _>| -> PyResult<_> {
            new.into_iter().map(|(layer, named)| Ok((layer, of_layer(named)?))).collect()
        };
        let new = new.map(of_all).transpose()?;
        self.run(py, |inner| inner.refresh(new))
    }

    fn close(&mut self, py: Python<'_>) {
        let inner = self.inner();
        py.detach(|| inner.close());
    }

    fn next_iteration(&mut self) -> u64 {
        self.inner().next_iteration()
    }

    fn is_running(&mut self) -> bool {
        self.inner().is_running()
    }

    fn begin(&mut self, py: Python<'_>, number: u64, statistics: bool, updates: bool) -> PyResult<()> {
        lift(py, self.inner().begin(number, Switches { statistics, updates }))
    }

    fn enter(&mut self, py: Python<'_>, layer: usize) -> PyResult<()> {
        match self.inner().is_ready(layer) {
            true => lift(py, self.inner().enter(layer, &Control::default())),
            false => self.wait(py, |inner, control| inner.enter(layer, control)),
        }
    }

    fn route<'py>(
        &mut self,
        py: Python<'py>,
        layer: usize,
        picks: Lent,
        like: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let slots = self.run(py, |inner| inner.route(layer, &picks.0))?;
        arrays::export(py, Ok(slots), like)
    }

    /// The tensors come as they are, since lending them would take longer than the kernel does.
    fn route_into(&mut self, layer: usize, picks: &Object<'_>, routed: &Object<'_>) -> PyResult<()> {
        let (py, picks) = (picks.py(), import_named("picks", picks, None, false)?);
        let mut routed = import_named("slots", routed, None, true)?;
        self.run(py, |inner| inner.route_into(layer, &picks, &mut routed))
    }

    fn use_stream(&mut self, py: Python<'_>, handle: usize) -> PyResult<()> {
        // SAFETY: it is torch's current stream on the GPU of the slots, and torch never destroys one.
        lift(py, self.inner().use_stream(unsafe { StreamId::new(handle) }))
    }

    fn leave(&mut self, py: Python<'_>, layer: usize) -> PyResult<()> {
        lift(py, self.inner().leave(layer))
    }

    fn end(&mut self, py: Python<'_>, number: u64, sum: Py<PyAny>) -> PyResult<()> {
        self.run(py, |inner| inner.end(number, &mut summing(&sum), &Control::default()))
    }

    fn row(&mut self, py: Python<'_>, layer: usize) -> PyResult<Vec<i32>> {
        self.wait(py, |inner, control| inner.row(layer, control).map(Vec::from))
    }

    fn loads<'py>(&mut self, py: Python<'py>, like: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        arrays::loads(py, &lift(py, self.inner().loads())?, like)
    }

    fn placement<'py>(
        &mut self,
        py: Python<'py>,
        like: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (placement, imbalance) =
            self.wait(py, |inner, control| Ok((inner.placement(control)?, inner.imbalance(control)?)))?;
        let fields = arrays::placement(py, &placement, like)?;
        fields.set_item("imbalance", imbalance.mean)?;
        fields.set_item("layer_imbalance", imbalance.layers)?;
        Ok(fields)
    }

    fn copied(&mut self, py: Python<'_>) -> PyResult<(u64, u64)> {
        self.wait(py, experts::Balancer::copied)
    }
}
