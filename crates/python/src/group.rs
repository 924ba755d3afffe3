//! `weightplane._native.group`.

mod work;

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::Deserialize;
use weightplane::collective::{Algorithm, Call, Launch};
use weightplane::{ErrorKind, GroupOptions, Tensor};

use self::work::{Detached, Work};
use crate::errors::{exception, raise};
use crate::job::{self, Object};
use crate::{callback, tensors};

#[pyo3::pymodule(submodule)]
pub(crate) mod group {
    #[pymodule_export]
    use super::{Group, Work};
}

/// What overrides the environment.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    timeout: Option<f64>,
    silence: Option<f64>,
    algorithm: Option<String>,
    transport: Option<String>,
    secret: Option<String>,
    interface: Option<String>,
    hosts: Option<Vec<String>>,
}

fn seconds(py: Python<'_>, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(raise(py, ErrorKind::Usage, format!("{seconds} is not a number of seconds")))
}

fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(py: Python<'_>, text: &str) -> PyResult<T> {
    text.parse().map_err(|why| raise(py, ErrorKind::Usage, format!("bad argument {text:?}: {why}")))
}

fn options(given: &Object<'_>) -> PyResult<GroupOptions> {
    let (py, given) = (given.py(), job::options::<Settings>(given)?);
    let own = GroupOptions::from_env().map_err(|error| exception(py, error))?;
    Ok(GroupOptions {
        timeout: given.timeout.map_or(Ok(own.timeout), |given| seconds(py, given))?,
        silence: given.silence.map_or(Ok(own.silence), |given| seconds(py, given))?,
        algorithm: given.algorithm.map_or(Ok(own.algorithm), |given| parse(py, &given))?,
        transport: given.transport.map_or(Ok(own.transport), |given| parse(py, &given))?,
        secret: given.secret.or(own.secret),
        interface: given.interface.or(own.interface),
        hosts: given.hosts.unwrap_or(own.hosts),
        host: own.host,
        interrupt: Arc::new(|| {
            // Python handles signals only on its main thread.
            let is_main = rustix::thread::gettid() == rustix::process::getpid();
            if is_main { callback::attached(|py| py.check_signals()) } else { Ok(()) }
        }),
    })
}

fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> weightplane::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| exception(py, error))
}

/// A tensor, or for an array that DLPack cannot describe, a pair of it and the name of its true dtype.
fn import(name: &str, value: &Object<'_>, writable: bool, background: bool) -> PyResult<Tensor> {
    let tensor = match value.cast::<pyo3::types::PyTuple>() {
        Ok(pair) => {
            tensors::import_named(name, &pair.get_item(0)?, Some(&pair.get_item(1)?.extract()?), writable)
        }
        Err(_) => tensors::import_named(name, value, None, writable),
    }?;
    if background {
        weightplane::set_aside(tensor).map_err(|error| exception(value.py(), error))
    } else {
        Ok(tensor)
    }
}

#[pyclass(frozen, weakref)]
pub(crate) struct Group(Detached<weightplane::Group>);

impl Group {
    fn with_timeout(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<weightplane::Group> {
        Ok(self.0.with_timeout(timeout.map_or(Ok(self.0.timeout()), |timeout| seconds(py, timeout))?))
    }
}

#[pymethods]
impl Group {
    #[staticmethod]
    fn from_env(settings: &Object<'_>) -> PyResult<Self> {
        let options = options(settings)?;
        released(settings.py(), || Ok(Self(weightplane::Group::join(&Launch::from_env()?, options)?.into())))
    }

    #[staticmethod]
    fn through(board: Option<&Object<'_>>, master: Option<&str>, settings: &Object<'_>) -> PyResult<Self> {
        let (board, options) = (callback::ranks(board)?.coordinator, options(settings)?);
        let group = released(settings.py(), || match &board {
            Some(board) => weightplane::Group::through(&**board, master, options),
            None => weightplane::Group::join(&Launch::here(1)?[0], options),
        });
        Ok(Self(group?.into()))
    }

    fn place(&self) -> (usize, usize, Vec<Vec<usize>>, Vec<usize>) {
        (self.0.rank(), self.0.size(), self.0.hosts().to_vec(), self.0.parent_ranks().to_vec())
    }

    fn lost(&self) -> Vec<usize> {
        self.0.lost()
    }

    fn completed(&self) -> u64 {
        self.0.completed()
    }

    fn algorithm(&self) -> &'static str {
        self.0.algorithm().name()
    }

    fn set_algorithm(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        let algorithm: Algorithm = parse(py, name)?;
        released(py, || self.0.set_algorithm(algorithm))
    }

    /// `detail` is the root, or the rows of an all-to-all.
    #[allow(clippy::too_many_arguments, reason = "a dict of options would double the cost of a small call")]
    fn call(
        &self,
        name: &str,
        inputs: Vec<Object<'_>>,
        outputs: Vec<Object<'_>>,
        op: &str,
        detail: &Object<'_>,
        timeout: Option<f64>,
        background: bool,
    ) -> PyResult<Option<Work>> {
        let py = detail.py();
        let root = || job::options(detail);
        let op = || op.parse().map_err(|why| raise(py, ErrorKind::Usage, why));
        let convert = || {
            let call = match name {
                "all_reduce" => Call::AllReduce { op: op()? },
                "reduce" => Call::Reduce { root: root()?, op: op()? },
                "broadcast" => Call::Broadcast { root: root()? },
                "all_gather" => Call::AllGather,
                "reduce_scatter" => Call::ReduceScatter { op: op()? },
                "gather" => Call::Gather { root: root()? },
                "scatter" => Call::Scatter { root: root()? },
                "all_to_all" => {
                    let (input_rows, output_rows) = job::options(detail)?;
                    Call::AllToAll { input_rows, output_rows }
                }
                _ => Call::Barrier,
            };
            let inputs = inputs
                .iter()
                .map(|each| import("input", each, false, background))
                .collect::<PyResult<Vec<_>>>()?;
            let outputs = outputs
                .iter()
                .map(|each| import("output", each, true, background))
                .collect::<PyResult<Vec<_>>>()?;
            PyResult::Ok((call, inputs, outputs, self.with_timeout(py, timeout)?))
        };
        let (call, inputs, mut outputs, group) = convert().inspect_err(|_| self.skip(py))?;
        if !background {
            return released(py, || group.call(&call, &inputs, &mut outputs)).map(|()| None);
        }
        // Freeing a tensor takes the GIL, so they go back to whoever waits.
        let job = move |group: &weightplane::Group| {
            group.call(&call, &inputs, &mut outputs).map(|()| [inputs, outputs])
        };
        Ok(Some(Work::of_call(released(py, || group.start(job))?)))
    }

    /// Returns the work, or if not in the background, the other rank.
    fn message<'py>(
        &self,
        is_send: bool,
        tensor: &Object<'py>,
        route: &Object<'py>,
        timeout: Option<f64>,
        background: bool,
    ) -> PyResult<(Option<Work>, usize)> {
        let (py, (peer, tag)) = (tensor.py(), job::options::<(Option<usize>, i64)>(route)?);
        let (tensor, group) =
            (import("message", tensor, !is_send, background)?, self.with_timeout(py, timeout)?);
        let to = || peer.ok_or_else(|| raise(py, ErrorKind::Usage, "say which rank to send to"));
        let to = if is_send { Some(to()?) } else { None };
        if background {
            let transfer = released(py, || match to {
                Some(to) => group.isend(tensor, to, tag),
                None => group.irecv(tensor, peer, tag),
            });
            return Ok((Some(Work::of_message(transfer?)), 0));
        }
        let delivered = released(py, || match to {
            Some(to) => group.send_tensor(tensor, to, tag),
            None => group.recv_tensor(tensor, peer, tag),
        });
        Ok((None, delivered?.peer))
    }

    fn broadcast_bytes<'py>(&self, bytes: &[u8], root: &Object<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let py = root.py();
        let root = job::options(root).inspect_err(|_| self.skip(py))?;
        Ok(PyBytes::new(py, &released(py, || self.0.broadcast_bytes(bytes.into(), root))?))
    }

    fn subgroup(&self, ranks: &Object<'_>) -> PyResult<Option<Self>> {
        let list: Vec<usize> = job::options(ranks).inspect_err(|_| self.skip(ranks.py()))?;
        Ok(released(ranks.py(), || self.0.subgroup(&list))?.map(|group| Self(group.into())))
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self(released(py, || self.0.shrink())?.into()))
    }

    fn skip(&self, py: Python<'_>) {
        py.detach(|| self.0.skip());
    }

    fn abort(&self) {
        self.0.abort();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.close())
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.abandon())
    }
}
