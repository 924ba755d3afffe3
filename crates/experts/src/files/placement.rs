//! Placement files.

use std::collections::BTreeMap;

use serde::Deserialize;
use weightplane_base::Result;
use weightplane_formats::FormatError;
use weightplane_storage::Location;

use super::read_text;
use crate::error::{malformed, same};
use crate::{EMPTY, ExpertsError, Placement};

const VERSION: u64 = 1;

/// A kind of placement file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// Weightplane's own JSON.
    #[default]
    Json,
    /// The YAML that TensorRT-LLM's `moe_config.load_balancer` names.
    #[serde(alias = "trtllm")]
    TensorrtLlm,
    /// The JSON that SGLang's `--init-expert-location` names.
    Sglang,
}

impl Format {
    /// The format that a file's name suggests.
    pub fn of_path(path: &std::path::Path) -> Self {
        let is_yaml = path
            .extension()
            .is_some_and(|end| ["yaml", "yml"].iter().any(|yaml| end.eq_ignore_ascii_case(yaml)));
        if is_yaml { Self::TensorrtLlm } else { Self::Json }
    }
}

impl Placement {
    /// The text of a file in `format`, with one line for each layer.
    pub fn to_text(&self, format: Format) -> Result<String> {
        let has_gaps = self.rows().any(|row| row.contains(&EMPTY));
        let json_rows =
            |rows: Vec<&[i32]>| rows.iter().map(|row| format!("    {row:?}")).collect::<Vec<_>>().join(",\n");
        match format {
            Format::Json => {
                let gpus = self.gpus().map_or_else(String::new, |gpus| format!("  \"gpus\": {gpus},\n"));
                let ids =
                    self.layer_ids().map_or_else(String::new, |ids| format!("  \"layer_ids\": {ids:?},\n"));
                let rows = json_rows(self.rows().collect());
                Ok(format!(
                    "{{\n  \"weightplane_placement\": {VERSION},\n{gpus}{ids}  \"slots\": [\n{rows}\n  ]\n}}\n"
                ))
            }
            Format::TensorrtLlm if has_gaps => {
                Err(ExpertsError::EmptySlots { format: "TensorRT-LLM's YAML" }.into())
            }
            Format::TensorrtLlm => {
                let line = |(row, slots)| format!("  {}: {slots:?}\n", self.layer_id(row));
                let (width, rows) = (self.width(), self.rows().enumerate().map(line).collect::<String>());
                Ok(format!(
                    "num_slots: {width}\nlayer_updates_per_iter: 0\ninitial_global_assignments:\n{rows}"
                ))
            }
            Format::Sglang if has_gaps => Err(ExpertsError::EmptySlots { format: "SGLang's JSON" }.into()),
            Format::Sglang => {
                // SGLang wants a row for dense layers too.
                let experts = self.rows().flatten().max().map_or(1, |last| last.saturating_add(1));
                let in_order: Vec<_> = (0..self.width() as i32).map(|slot| slot % experts).collect();
                let mut rows = vec![&in_order[..]; self.layer_id(self.layers() - 1) + 1];
                self.rows().enumerate().for_each(|(row, slots)| rows[self.layer_id(row)] = slots);
                Ok(format!("{{\n  \"physical_to_logical_map\": [\n{}\n  ]\n}}\n", json_rows(rows)))
            }
        }
    }
}

/// The keys of all three formats.
#[derive(Default, Deserialize)]
#[serde(expecting = "a mapping with the key slots, physical_to_logical_map or initial_global_assignments")]
struct Fields {
    weightplane_placement: Option<u64>,
    gpus: Option<usize>,
    layer_ids: Option<Vec<usize>>,
    #[serde(alias = "physical_to_logical_map")]
    slots: Option<Vec<Vec<i32>>>,
    num_slots: Option<usize>,
    initial_global_assignments: Option<BTreeMap<usize, Vec<i32>>>,
}

/// Reads a placement in any [`Format`], or a bare JSON list of rows.
pub fn read_placement(location: &Location) -> Result<Placement> {
    parse(&read_text(location)?, &location.to_string())
}

fn parse(text: &str, name: &str) -> Result<Placement> {
    let refuse = |why: String| malformed(name, "a placement", why);
    let fields: Fields = if text.trim_start().starts_with('[') {
        let rows = serde_json::from_str(text).map_err(|cause| refuse(cause.to_string()))?;
        Fields { slots: Some(rows), ..Fields::default() }
    } else if text.trim_start().starts_with('{') && !text.contains("initial_global_assignments") {
        serde_json::from_str(text).map_err(|cause| refuse(cause.to_string()))?
    } else {
        // The default budget of nodes is too small for a large model.
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_nodes: 1 << 24, max_events: 1 << 24 },
            with_snippet: false,
        };
        serde_saphyr::from_str_with_options(text, options)
            .map_err(|cause| refuse(cause.render_with_formatter(&serde_saphyr::UserMessageFormatter)))?
    };
    if let Some(found) = fields.weightplane_placement.filter(|&found| found != VERSION) {
        return Err(FormatError::Version { path: name.into(), found, supported: VERSION }.into());
    }
    let (ids, rows) = match (fields.slots, fields.initial_global_assignments) {
        (Some(rows), _) => (fields.layer_ids, rows),
        (None, Some(layers)) => (Some(layers.keys().copied().collect()), layers.into_values().collect()),
        (None, None) => {
            let why = "it has none of the keys slots, physical_to_logical_map and initial_global_assignments";
            return Err(refuse(why.into()).into());
        }
    };
    let placement = Placement::new(&rows).and_then(|placement| placement.with_layer_ids(ids));
    let placement = placement.map_err(|cause| refuse(cause.to_string()))?;
    same(name, "slots in a layer", fields.num_slots.unwrap_or(placement.width()), placement.width())?;
    Ok(placement.with_gpus(fields.gpus))
}
