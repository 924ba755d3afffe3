//! Saves that go on while training does.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use weightplane_base::{Control, Result};
use weightplane_cuda::HostMemory;
use weightplane_delta::Rows;
use weightplane_plan::{Content, MemorySource, Plan, Source, Stream, Target, Wanted, execute};
use weightplane_tensor::{Buffer, Device, Tensor};

use crate::save::{Contents, dense_tensors};
use crate::state::name_of;
use crate::{CheckpointError, Checkpoints, Entry, Leaf, Ranks, SaveOptions, Saved, Shard, State};

#[derive(Default)]
pub(crate) struct Background {
    running: Option<(u64, Receiver<Result<Saved>>)>,
    /// The memory of the last snapshot, for the next one to use again.
    buffers: Vec<Arc<HostMemory>>,
}

impl Checkpoints {
    fn background(&self) -> MutexGuard<'_, Background> {
        self.background.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Copies `state` and returns, while the copy is saved as by [`save`](Self::save). It first waits for
    /// the previous background save, and fails if that did.
    pub fn save_async(
        &self,
        step: u64,
        state: &State,
        options: &SaveOptions,
        ranks: &Ranks,
        control: &Control,
    ) -> Result<()> {
        let waited = self.wait(control);
        let mut background = self.background();
        let copied =
            waited.and_then(|_| Snapshot { buffers: &mut background.buffers, used: 0, control }.take(state));
        let state = copied.inspect_err(|error| ranks.fail(&error.to_string(), control))?;
        let (store, options, ranks) = (self.store.clone(), options.clone(), ranks.clone());
        let (control, (sender, receiver)) =
            (Control { threads: control.threads, ..Control::default() }, mpsc::channel());
        let save = move || {
            let result = store.save(step, Contents::of_state(&state), &options, &ranks, &control);
            // By the time that anyone hears of the end, the buffers are free and the ranks are let go.
            drop((state, ranks));
            let _ = sender.send(result);
        };
        let started = thread::Builder::new().name("weightplane-save".into()).spawn(save);
        started
            .map_err(|cause| CheckpointError::System { what: "start a thread", cause: cause.to_string() })?;
        background.running = Some((step, receiver));
        Ok(())
    }

    /// Waits for the background save, if there is one, and gives its outcome once. A stop ends the
    /// wait, not the save.
    pub fn wait(&self, control: &Control) -> Result<Option<Saved>> {
        let mut background = self.background();
        let Some((step, receiver)) = &background.running else { return Ok(None) };
        let result = loop {
            match receiver.recv_timeout(Duration::from_millis(25)) {
                Ok(result) => break result,
                Err(RecvTimeoutError::Timeout) => control.check()?,
                Err(gone) => {
                    break Err(CheckpointError::System { what: "finish", cause: gone.to_string() }.into());
                }
            }
        };
        let step = *step;
        background.running = None;
        result.map(Some).map_err(|cause| CheckpointError::Background { step, cause }.into())
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait(&Control::default()) {
            eprintln!("weightplane: {error}");
        }
    }
}

/// Copies a state into buffers that are kept from one save to the next.
struct Snapshot<'a> {
    buffers: &'a mut Vec<Arc<HostMemory>>,
    used: usize,
    control: &'a Control,
}

impl Snapshot<'_> {
    fn take(mut self, state: &State) -> Result<State> {
        let dense = MemorySource::in_order(dense_tensors(state))?;
        let mut tensors = self.copy(&dense)?.into_iter();
        let mut leaves = Vec::with_capacity(state.leaves.len());
        for Leaf { path, rank, entry } in &state.leaves {
            let name = name_of(path);
            let entry = match entry {
                Entry::Value(value) => Entry::Value(value.clone()),
                Entry::Tensor { dtype, shape, shards } => {
                    let shards = shards
                        .iter()
                        .zip(&mut tensors)
                        .map(|(shard, tensor)| Shard { offsets: shard.offsets.clone(), tensor });
                    Entry::Tensor { dtype: *dtype, shape: shape.clone(), shards: shards.collect() }
                }
                Entry::Table { rows, len } => {
                    Entry::from(self.copy_rows(rows, *len, None).map_err(CheckpointError::in_table(&name))?.0)
                }
                Entry::TableUpdate { rows, removed } => {
                    let (rows, removed) = self
                        .copy_rows(rows, None, removed.as_ref())
                        .map_err(CheckpointError::in_table(&name))?;
                    Entry::TableUpdate { rows, removed: Some(removed) }
                }
                Entry::TableBatches(_) => {
                    return Err(CheckpointError::Unsuitable {
                        what: "a table in batches cannot be copied for the background; use save",
                    }
                    .into());
                }
            };
            leaves.push(Leaf { path: path.clone(), rank: *rank, entry });
        }
        self.buffers.truncate(self.used);
        Ok(State { leaves, files: state.files.clone(), numpy: state.numpy.clone() })
    }

    fn copy_rows(
        &mut self,
        rows: &Rows,
        len: Option<u64>,
        removed: Option<&Tensor>,
    ) -> Result<(Rows, Tensor)> {
        let mut tensors = self.copy(&rows.as_given(len, removed)?)?;
        let columns = rows.columns.keys().cloned().zip(tensors.drain(2..)).collect();
        let (removed, keys) = (tensors.swap_remove(1), tensors.swap_remove(0));
        Ok((Rows { keys, columns, slots: None }, removed))
    }

    fn copy(&mut self, source: &dyn Source) -> Result<Vec<Tensor>> {
        let (catalog, mut stream) = (source.catalog(), Stream::default());
        for wanted in Wanted::everything(catalog) {
            stream.push(Content::Piece(wanted), 64);
        }
        let (plan, len) = (Plan::new(vec![stream]), self.used);
        let size = plan.size() as usize;
        // A GPU copies straight into pinned memory.
        let gpu = (0..catalog.tensors.len()).find_map(|tensor| source.on_gpu(tensor)).map(Tensor::device);
        let is_reusable = |pages: &mut Arc<HostMemory>| {
            Arc::get_mut(pages)
                .is_some_and(|pages| pages.len() >= size && (gpu.is_none() || pages.is_pinned()))
        };
        if !self.buffers.get_mut(len).is_some_and(is_reusable) {
            // Room for a table to grow costs nothing until it is written, unless it is pinned.
            let spare = if gpu.is_some() { 0 } else { plan.size() / 4 };
            let pages =
                Arc::new(HostMemory::zeroed(plan.size().saturating_add(spare), gpu.unwrap_or_default())?);
            self.buffers.splice(len..self.buffers.len().min(len + 1), [pages]);
        }
        self.used += 1;
        let memory = Arc::get_mut(&mut self.buffers[len]).map_or(&mut [][..], |pages| &mut pages[..size]);
        execute(source, &plan, vec![Target::Memory(memory)], "copying", self.control)?;
        let start = memory.as_mut_ptr();
        let tensor = |(offset, wanted): (u64, &Wanted)| {
            // SAFETY: the pieces lie apart inside these pages, which are not written again until every
            // tensor has let go of them.
            let buffer = unsafe {
                Buffer::from_raw(
                    start.add(offset as usize),
                    wanted.bytes as usize,
                    Device::Cpu,
                    self.buffers[len].clone(),
                )
            };
            let info = &catalog.tensors[wanted.tensor];
            Tensor::new(info.dtype, &info.shape, buffer)
        };
        plan.streams[0].pieces().map(tensor).collect()
    }
}
