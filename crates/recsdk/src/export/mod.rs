//! From a store to RecSDK's folder, which appears whole or not at all.

mod slices;
mod ssd;
mod step;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_checkpoint::{Checkpoints, Kind, Retention, Version, VersionRecord};
use weightplane_storage::{Entry, EntryKind, Location, Output};

use self::step::Step;
use crate::layout::{ATTRIBUTE, DATA, DELTA_TIME, INDEX, SSD_PREFIX, Save};
use crate::{RecsdkError, StepSummary};

/// Options of [`export`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ExportOptions {
    /// The last step to write. The default is the latest.
    pub step: Option<u64>,
    /// The first, which becomes a base. The default is as far back as deltas reach.
    pub since: Option<u64>,
    /// RecSDK's names for columns, such as `embedding` and `Adagrad_accumulator`, by the store's.
    pub columns: BTreeMap<String, String>,
    /// Leave out, and report, the tables and columns that RecSDK cannot hold.
    pub skip_unsupported: bool,
    /// Put rows in the SSD tier.
    pub ssd: Option<SsdOptions>,
    /// Replace earlier output.
    pub force: bool,
    /// Progress and stopping.
    #[serde(skip)]
    pub control: Control,
}

/// What goes to the SSD tier.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct SsdOptions {
    /// The number of ranks that will read it. RecSDK does not share it out again.
    pub ranks: NonZeroU16,
    /// Only the keys from this one up. The default is all.
    pub from_key: Option<i64>,
}

/// What [`export`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Exported {
    /// The folder.
    pub output: String,
    /// The saves in it.
    pub steps: Vec<StepSummary>,
    /// What those steps have beside what was written.
    pub left_out: Vec<String>,
    /// What RecSDK will do wrong with it.
    pub warning: Option<String>,
}

fn is_earlier_output(entry: &Entry) -> bool {
    let (top, name) =
        (entry.name.split('/').next().unwrap_or_default(), entry.name.rsplit('/').next().unwrap_or_default());
    let is_folder = entry.kind == EntryKind::Folder;
    [INDEX, DELTA_TIME].contains(&&*entry.name)
        || (Save::parse(top).is_some() && (is_folder || [DATA, ATTRIBUTE].contains(&name)))
        || (top.starts_with(SSD_PREFIX) && (is_folder || name.contains(".meta.") || name.contains(".data.")))
}

/// Writes a step of the store at `store`, and those that it builds on, as the folder `output`.
pub fn export(store: &Location, output: &Location, options: &ExportOptions) -> Result<Exported> {
    let control = &options.control;
    let target = Output {
        location: &output.clone().privately(),
        kind: EntryKind::Folder,
        force: options.force,
        inputs: std::slice::from_ref(store),
        is_earlier_output: &is_earlier_output,
    };
    target.check()?;
    store.existing_kind()?;
    let steps = choose_steps(&Checkpoints::new(store.clone(), Retention::default()), options)?;

    let stage = target.stage()?;
    steps.iter().try_for_each(|step| step.write(&*stage, options.ssd, control))?;
    let delta = steps.iter().rfind(|step| step.save().kind == Kind::Delta).map(|step| &step.version.record);
    let time = BTreeMap::from_iter(delta.map(|it| (format!("delta_{}", it.step), it.duration_ms)));
    stage.put(DELTA_TIME, &index_text(&time))?;
    let entries: Vec<_> =
        steps.iter().map(|step| IndexEntry::new(step.save(), &step.version.record)).collect();
    stage.put(INDEX, &index_text(&entries))?;
    stage.commit()?;

    let left_out: BTreeSet<_> = steps.iter().flat_map(|step| step.contents.left_out.clone()).collect();
    let warning = steps.iter().any(Step::has_negative_keys).then(|| {
        "Some keys are negative. On more than 2 ranks, RecSDK restores those where training does not look for them".into()
    });
    let steps = steps.iter().map(Step::summary).collect();
    Ok(Exported { output: output.to_string(), steps, left_out: left_out.into_iter().collect(), warning })
}

/// The steps to write, in order. Each is a delta where one can say how it follows the step before.
fn choose_steps(store: &Checkpoints, options: &ExportOptions) -> Result<Vec<Step>> {
    let control = &options.control;
    let last = store.version(options.step, control)?;
    let step = last.record.step;
    tables::check_renames(&last, options)?;
    if let Some(since) = options.since {
        if since > step {
            return Err(RecsdkError::Backwards { since, step }.into());
        }
        store.version(Some(since), control)?;
    }
    let mut earlier: Vec<_> = store.list(control)?.into_iter().map(|record| record.step).collect();
    earlier.retain(|&other| other < step && Some(other) >= options.since);
    let (mut steps, mut next): (_, Option<Version>) = (Vec::new(), Some(last));
    while let Some(version) = next {
        let before = earlier.pop().map(|step| store.version(Some(step), control)).transpose()?;
        let step = Step::new(version, before.as_ref(), options)?;
        next = before.filter(|_| step.save().kind == Kind::Delta || options.since.is_some());
        steps.push(step);
    }
    steps.reverse();
    Ok(steps)
}

#[derive(Serialize)]
struct IndexEntry {
    timestamp: String,
    export_tag: &'static str,
    #[serde(rename = "type")]
    kind: Kind,
    global_step: u64,
    cost_ms: u64,
}

impl IndexEntry {
    fn new(Save { step, kind }: Save, record: &VersionRecord) -> Self {
        let export_tag = if kind == Kind::Base { "DueTime" } else { "Seconds" };
        Self {
            timestamp: record.time.to_string(),
            export_tag,
            kind,
            global_step: step,
            cost_ms: record.duration_ms,
        }
    }
}

/// `value` as RecSDK indents it.
fn index_text(value: &impl Serialize) -> Vec<u8> {
    let (mut text, formatter) = (Vec::new(), serde_json::ser::PrettyFormatter::with_indent(b"    "));
    // Only a map whose keys are not text can fail.
    let _ = value.serialize(&mut serde_json::Serializer::with_formatter(&mut text, formatter));
    text
}
