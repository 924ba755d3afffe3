//! `weightplane._native.experts`.

mod arrays;
mod balancer;

#[pyo3::pymodule(submodule)]
pub(crate) mod experts {
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use pyo3::types::PyDict;
    use weightplane::experts::{self, Cluster, Format, PlanOptions, ReplayOptions, Table};

    use super::arrays::{self, GivenLoads, GivenPlacement, Lent, lift};
    #[pymodule_export]
    use super::balancer::Balancer;
    use crate::job::{self, Object};

    #[pyfunction]
    fn plan<'py>(
        loads: GivenLoads,
        current: Option<GivenPlacement>,
        options: &Object<'py>,
        like: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, options) = (options.py(), job::options::<PlanOptions>(options)?);
        let plan = job::run_with(py, |control| {
            let current = current.as_ref().map(|current| current.read(control)).transpose()?;
            experts::plan(
                &loads.read(control)?,
                &PlanOptions { current, control: control.clone(), ..options },
            )
        })?;
        let fields = arrays::placement(py, &plan.placement, like)?;
        let or_none = |index: Option<usize>| index.map_or(-1, |index| index as i64);
        let moves = plan.moves.iter().flat_map(|each| {
            let place = [each.layer, each.expert, each.slot, each.gpu].map(|index| index as i64);
            place.into_iter().chain([each.source as i64, or_none(each.source_slot), or_none(each.source_gpu)])
        });
        fields.set_item("packed_moves", moves.flat_map(i64::to_ne_bytes).collect::<Vec<u8>>())?;
        fields.set_item("imbalance", plan.imbalance.mean)?;
        fields.set_item("layer_imbalance", plan.imbalance.layers)?;
        fields.set_item("previous_imbalance", plan.previous_imbalance.map(|imbalance| imbalance.mean))?;
        fields.set_item("by_node", plan.by_node)?;
        Ok(fields)
    }

    #[pyfunction]
    fn imbalance(loads: GivenLoads, placement: GivenPlacement, cluster: &Object<'_>) -> PyResult<f64> {
        let (py, mut cluster) = (cluster.py(), job::options::<Cluster>(cluster)?);
        job::run_with(py, |control| {
            let placement = placement.read(control)?;
            cluster.slots = placement.width();
            Ok(placement.imbalance(&loads.read(control)?, &cluster)?.mean)
        })
    }

    #[pyfunction]
    fn replay<'py>(
        trace: GivenLoads,
        initial: Option<GivenPlacement>,
        options: &Object<'py>,
        expert_size: &Object<'py>,
        report: Option<PathBuf>,
        force: bool,
    ) -> PyResult<Object<'py>> {
        let (py, options) = (options.py(), job::options::<ReplayOptions>(options)?);
        let expert_bytes = job::options::<Option<weightplane::Size>>(expert_size)?.map(|size| size.0);
        job::report_with(py, |control| {
            let run = || {
                let initial = initial.as_ref().map(|initial| initial.read(control)).transpose()?;
                let options = ReplayOptions { initial, expert_bytes, control: control.clone(), ..options };
                experts::replay(&trace.read(control)?, &options)
            };
            let Some(report) = report else { return run() };
            let inputs: Vec<_> =
                trace.paths().iter().chain(initial.iter().filter_map(GivenPlacement::path)).collect();
            experts::write_text(report, &inputs, force, control, || {
                run().map(|replay| (replay.page(trace.paths()), replay))
            })
        })
    }

    #[pyfunction]
    fn read_loads<'py>(
        py: Python<'py>,
        loads: GivenLoads,
        like: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        arrays::loads(py, &job::run_with(py, |control| loads.read(control))?, like)
    }

    #[pyfunction]
    fn read_placement<'py>(
        py: Python<'py>,
        placement: GivenPlacement,
        like: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        arrays::placement(py, &job::run_with(py, |control| placement.read(control))?, like)
    }

    #[pyfunction]
    fn save(placement: GivenPlacement, output: PathBuf, format: &Object<'_>, force: bool) -> PyResult<()> {
        let (py, format) = (format.py(), job::options::<Option<Format>>(format)?);
        job::run_with(py, |control| {
            let text = placement.read(control)?.to_text(format.unwrap_or(Format::of_path(&output)))?;
            experts::write_text(&output, &[] as &[PathBuf], force, control, || Ok((text, ())))
        })
    }

    /// A routing table, from a row of a placement.
    #[pyclass(frozen, name = "Table")]
    struct NativeTable(Table);

    #[pymethods]
    impl NativeTable {
        #[new]
        fn new(py: Python<'_>, row: Vec<i32>, experts: usize) -> PyResult<Self> {
            lift(py, Table::new(&row, experts)).map(Self)
        }

        fn arrays<'py>(&self, py: Python<'py>, like: Option<&Object<'py>>) -> PyResult<Vec<Object<'py>>> {
            [self.0.counts(), self.0.starts(), self.0.slots()]
                .map(|each| arrays::int32(py, each, like))
                .into_iter()
                .collect()
        }

        fn route<'py>(
            &self,
            py: Python<'py>,
            picks: Lent,
            rank: usize,
            like: Option<&Object<'py>>,
        ) -> PyResult<Object<'py>> {
            arrays::export(py, py.detach(|| self.0.route(&picks.0, rank)), like)
        }
    }
}
