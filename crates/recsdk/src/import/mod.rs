//! From RecSDK's folder to a store. All that names and sizes can show is checked before the first commit.

mod history;
mod slices;
mod ssd;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_checkpoint::{Batches, Checkpoints, Entry, Kind, State};
use weightplane_storage::{EntryKind, Location};

use self::history::History;
use self::slices::Slices;
use self::ssd::{SsdRows, SsdTier};
use crate::layout::{SIDE_PREFIX, Save};
use crate::{RecsdkError, StepSummary};

/// Side data is held in memory whole. This is the history of some 700 million keys.
const SIDE_LIMIT: u64 = 16 << 30;

/// Options of [`import`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ImportOptions {
    /// Only this step, and those that it builds on.
    pub step: Option<u64>,
    /// The name of the saves, such as `model.ckpt`, if the folder has several.
    pub name: Option<String>,
    /// Go by the folders' steps, and not by `model_index.json`.
    pub ignore_index: bool,
    /// The folders that hold `ssd_sparse_model_rank_N`. By default RecSDK's folder, or else its parent.
    pub ssd_paths: Vec<PathBuf>,
    /// Leave out the SSD tier.
    pub no_ssd: bool,
    /// Progress and stopping.
    #[serde(skip)]
    pub control: Control,
}

/// What [`import`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Imported {
    /// The saves that are now steps of the store.
    pub steps: Vec<StepSummary>,
    /// The saves that are not, each with the reason.
    pub skipped: Vec<String>,
    /// Where an SSD tier was found.
    pub ssd_paths: Vec<String>,
    /// Other things in the folder, such as TensorFlow's dense checkpoint.
    pub left_out: Vec<String>,
}

/// One save, checked and ready to be read.
struct Checked {
    save: Save,
    tables: BTreeMap<String, (Slices, SsdRows)>,
}

/// Adds the saves in `from` to `store`, each as its step.
pub fn import(from: &Location, store: &Checkpoints, options: &ImportOptions) -> Result<Imported> {
    let control = &options.control;
    let History { name, saves, skipped, mut left_out } = History::read(from, options)?;
    let tier = SsdTier::find(from, options)?;
    let (mut checked, mut base) = (Vec::<Checked>::new(), 0);
    for save in saves {
        let folder = from.join(&save.folder(&name));
        let found = Checked::new(&folder, save, &tier, &mut left_out, control)?;
        match save.kind {
            Kind::Base => base = checked.len(),
            Kind::Delta => found.check_against(&checked[base], &folder)?,
        }
        checked.push(found);
    }
    let tables: BTreeSet<_> = checked.iter().flat_map(|save| save.tables.keys()).collect();
    left_out
        .extend(tier.tables().filter(|table| !tables.contains(table)).map(|it| format!("{it} (SSD tier)")));

    let (mut steps, mut state) = (Vec::<StepSummary>::new(), State::default());
    for save in checked {
        let summary = save.summary();
        let step = summary.step;
        let saved = save
            .advance(&mut state, control)
            .and_then(|()| store.save(step, &state, &Default::default(), &Default::default(), control));
        saved.map_err(|cause| RecsdkError::InStep {
            step,
            done: steps.iter().map(|it| it.step).collect(),
            cause,
        })?;
        steps.push(summary);
    }
    Ok(Imported { steps, skipped, ssd_paths: tier.paths, left_out: left_out.into_iter().collect() })
}

impl Checked {
    fn new(
        folder: &Location,
        save: Save,
        tier: &SsdTier,
        left_out: &mut BTreeSet<String>,
        control: &Control,
    ) -> Result<Self> {
        let mut tables = BTreeMap::new();
        for entry in folder.list()? {
            control.check()?;
            if entry.kind == EntryKind::File {
                left_out.insert(entry.name);
                continue;
            }
            let slices = Slices::check(&folder.join(&entry.name), left_out)?;
            let on_ssd = tier.check(&entry.name, save, &slices.shape, control)?;
            tables.insert(entry.name, (slices, on_ssd));
        }
        if tables.is_empty() && save.kind == Kind::Base {
            return Err(RecsdkError::damaged(folder, "it has no tables".into()));
        }
        Ok(Self { save, tables })
    }

    fn check_against(&self, base: &Self, folder: &Location) -> Result<()> {
        for (table, (own, _)) in &self.tables {
            let problem = match base.tables.get(table) {
                Some((earlier, _)) if earlier.shape == own.shape => continue,
                Some((earlier, _)) => {
                    format!("it has {}, and step {} has {}", own.shape, base.save.step, earlier.shape)
                }
                None => format!("step {} has no such table", base.save.step),
            };
            return Err(RecsdkError::UnlikeBase { path: folder.join(table).to_string(), problem }.into());
        }
        Ok(())
    }

    fn summary(&self) -> StepSummary {
        let ssd_rows = self.tables.values().map(|(_, on_ssd)| on_ssd.rows()).sum();
        let rows = self.tables.values().map(|(slices, _)| slices.rows).fold(ssd_rows, u64::saturating_add);
        StepSummary { step: self.save.step, kind: self.save.kind, rows, ssd_rows }
    }

    /// Turns the `state` of the save before into this one's. What a delta does not mention stays.
    fn advance(self, state: &mut State, control: &Control) -> Result<()> {
        let is_delta = self.save.kind == Kind::Delta;
        if !is_delta {
            *state = State::default();
        }
        for leaf in &mut state.leaves {
            leaf.entry = Entry::TableBatches(Batches::new(std::iter::empty()).into_update());
        }
        for (table, (slices, on_ssd)) in self.tables {
            for (name, file) in &slices.side_files {
                state
                    .files
                    .insert(format!("{SIDE_PREFIX}{table}/{name}"), file.open()?.read_all(SIDE_LIMIT)?);
            }
            let batches = Batches::new(slices.batches(control.clone()).chain(on_ssd.batches()));
            match state.leaves.iter_mut().find(|leaf| leaf.path[0].to_string() == table) {
                Some(leaf) => leaf.entry = Entry::TableBatches(batches.into_update()),
                None => state.insert(&[&table], Entry::TableBatches(batches)),
            }
        }
        Ok(())
    }
}
