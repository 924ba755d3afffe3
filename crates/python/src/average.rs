//! `weightplane._native.average`.

#[pyo3::pymodule(submodule)]
pub(crate) mod average {
    use std::collections::HashMap;
    use std::path::PathBuf;
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use pyo3::prelude::*;
    use pyo3::types::PyDict;
    use serde::Deserialize;
    use weightplane::average::{
        self, AverageOptions, Derived, FillOptions, Form, Moments, OuterOptimizer, Weights,
    };
    use weightplane::{Control, MergeOptions, OpenOptions, Tensor};

    use crate::errors::exception;
    use crate::job::{self, Object};
    use crate::tensors;

    /// Tensors by name, and the true dtypes of those that come as integers.
    type Lent<'py> = (Bound<'py, PyDict>, HashMap<String, String>);
    type Dict<'py> = Bound<'py, PyDict>;

    fn import<All: FromIterator<(String, Tensor)>>(lent: &Lent<'_>, writable: bool) -> PyResult<All> {
        let (names, tensors) = tensors::import(&lent.0, &lent.1, writable)?;
        Ok(names.into_iter().zip(tensors).collect())
    }

    enum Given {
        Model(PathBuf),
        Tensors(Vec<(String, Tensor)>),
    }

    impl Given {
        fn of(given: &Object<'_>) -> PyResult<Self> {
            given.extract::<Lent<'_>>().map_or_else(
                |_| Ok(Self::Model(given.extract()?)),
                |lent| Ok(Self::Tensors(import(&lent, false)?)),
            )
        }

        fn weights(&self) -> Weights<'_> {
            match self {
                Self::Model(path) => Weights::Model(path.clone()),
                Self::Tensors(all) => {
                    Weights::Tensors(all.iter().map(|(name, tensor)| (name.clone(), tensor)).collect())
                }
            }
        }
    }

    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Options {
        open: OpenOptions,
        average: AverageOptions,
        fill: FillOptions,
        output: Option<PathBuf>,
        write: MergeOptions,
    }

    fn control(options: &mut Options) -> &mut Control {
        &mut options.open.control
    }

    fn form(is_diff: bool) -> Form {
        if is_diff { Form::Diff } else { Form::Weights }
    }

    /// Returns the tensors of the result, or the report of its output if the options name one.
    #[pyfunction]
    fn derive<'py>(
        name: &str,
        inputs: Vec<Object<'py>>,
        like: Option<&Object<'py>>,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let inputs = inputs.iter().map(Given::of).collect::<PyResult<Vec<_>>>()?;
        let derive = |all: &Options| -> weightplane::Result<Derived<'_>> {
            match (name, &inputs[..]) {
                ("diff", [a, b]) => average::diff(a.weights(), b.weights(), all.fill.strict, &all.open),
                ("add_diff", [a, b]) => {
                    average::add_diff(a.weights(), b.weights(), all.fill.strict, &all.open)
                }
                _ => average::average(inputs.iter().map(Given::weights), &all.average, &all.open),
            }
        };
        let outcome = job::run(options, control, |all| match (&all.output, all.open.control.clone()) {
            (Some(output), control) => {
                average::save(&derive(all)?, output, &MergeOptions { control, ..all.write.clone() }).map(Err)
            }
            (None, control) => derive(all)?.load(&control).map(Ok),
        });
        match outcome? {
            Ok(tensors) => Ok(tensors::export(options.py(), tensors, like)?.into_any()),
            Err(written) => Ok(pythonize::pythonize(options.py(), &written)?),
        }
    }

    #[pyfunction]
    fn load_into<'py>(
        targets: Lent<'py>,
        weights: &Object<'py>,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (mut targets, weights): (Vec<_>, _) = (import(&targets, true)?, Given::of(weights)?);
        let mut named: Vec<_> = targets.iter_mut().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        job::report(options, control, |all| {
            average::load_into(&mut named, weights.weights(), all.fill, &all.open)
        })
    }

    #[pyfunction]
    fn check_optimizer(optimizer: &Object<'_>) -> PyResult<()> {
        job::options::<OuterOptimizer>(optimizer)?.check().map_err(|error| exception(optimizer.py(), error))
    }

    /// Returns the new weights and the two new moments.
    #[pyfunction]
    fn step<'py>(
        optimizer: &Object<'py>,
        weights: &Object<'py>,
        mean: (Object<'py>, bool),
        moments: (u64, Lent<'py>, Lent<'py>),
        like: Option<&Object<'py>>,
    ) -> PyResult<(Dict<'py>, Dict<'py>, Dict<'py>)> {
        let (py, optimizer) = (optimizer.py(), job::options::<OuterOptimizer>(optimizer)?);
        let (weights, form, mean) = (Given::of(weights)?, form(mean.1), Given::of(&mean.0)?);
        let moments = Moments {
            round: moments.0,
            first: import(&moments.1, false)?,
            second: import(&moments.2, false)?,
        };
        let (stepped, moments) = job::run_with(py, |control| {
            let open = OpenOptions { control: control.clone(), ..OpenOptions::default() };
            let (weights, mean) = (
                weights.weights().open_to_average("the weights", &open)?,
                mean.weights().open("the average", &open)?,
            );
            optimizer.step(&*weights, (&*mean, form), &moments, control)
        })?;
        let export = |tensors| tensors::export(py, tensors, like);
        Ok((export(stepped)?, export(moments.first)?, export(moments.second)?))
    }

    #[pyclass(frozen)]
    struct Aggregator(Mutex<average::Aggregator>);

    impl Aggregator {
        /// Only without the GIL, as another thread may hold this for long.
        fn lock(&self) -> MutexGuard<'_, average::Aggregator> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }
    }

    #[pymethods]
    impl Aggregator {
        #[new]
        fn new(reference: Option<Lent<'_>>, options: &Object<'_>) -> PyResult<Self> {
            let reference = reference.map(|lent| import(&lent, false)).transpose()?;
            let aggregator = average::Aggregator::new(reference, job::options(options)?);
            Ok(Self(Mutex::new(aggregator.map_err(|error| exception(options.py(), error))?)))
        }

        fn add(
            &self,
            client: &Object<'_>,
            name: &str,
            is_diff: bool,
            weight: f64,
            options: &Object<'_>,
        ) -> PyResult<Option<f64>> {
            let client = Given::of(client)?;
            job::run(options, control, |all| {
                let client = client.weights().open_to_average(name, &all.open)?;
                self.lock().add(&*client, form(is_diff), weight, &all.open.control)
            })
        }

        fn result<'py>(
            &self,
            py: Python<'py>,
            is_diff: Option<bool>,
            like: Option<&Object<'py>>,
        ) -> PyResult<Dict<'py>> {
            tensors::export(
                py,
                job::run_with(py, |control| self.lock().result(is_diff.map(form), control))?,
                like,
            )
        }

        fn clients(&self, py: Python<'_>) -> usize {
            py.detach(|| self.lock().clients())
        }

        fn reset(&self, py: Python<'_>) {
            py.detach(|| self.lock().reset());
        }
    }
}
