//! Results as people read them.

use std::collections::BTreeMap;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use weightplane_base::abridged;
use weightplane_formats::json;

use crate::{BundleSummary, ConvertReport, Inspection, Split, TensorSummary, Verified, Written};

/// `--json` gives the rest of a longer value.
const VALUE_WIDTH: usize = 200;

pub(super) trait Report: Json {
    fn text(&self, took: Duration) -> String;
}

pub(super) trait Json {
    fn json(&self) -> Vec<u8>;
}

impl<T: serde::Serialize> Json for T {
    fn json(&self) -> Vec<u8> {
        json::pretty(self)
    }
}

impl Report for Inspection {
    fn text(&self, _took: Duration) -> String {
        let row = |tensor: &TensorSummary| {
            vec![
                tensor.name.clone(),
                tensor.dtype.to_string(),
                format!("{:?}", tensor.shape),
                size(tensor.bytes),
                piece(tensor),
            ]
        };
        let of = if self.tensors.iter().any(|tensor| tensor.global_shape.is_some()) { "Piece" } else { "" };
        let mut lines = vec![format!(
            "{}: {}, {} parameters, {}",
            self.model,
            count(self.tensors.len(), "tensor"),
            self.parameters,
            size(self.bytes)
        )];
        lines.extend(self.set.iter().map(|set| {
            let which = self.worker.as_ref().map_or("All".into(), |worker| format!("{worker}, one of"));
            let id = set.id.as_ref().or(set.origin.as_ref()).map_or("", String::as_str);
            format!("{which} {} of set {id}, split by {}", count(set.workers.len(), "bundle"), set.scheme)
        }));
        let pairs: Vec<_> = self.metadata.iter().map(|(key, value)| format!("{key}={value:.80}")).collect();
        lines.extend(listed("Metadata", &pairs));
        lines.extend(listed("Side files", &self.side_files));
        lines.extend(listed("Left out", &self.left_out));
        lines.extend(values(&self.values));
        table(&["Tensor", "Dtype", "Shape", "Size", of], &[3], self.tensors.iter().map(row))
            + &paragraph(lines)
    }
}

impl Report for Split {
    fn text(&self, took: Duration) -> String {
        let row = |bundle: &BundleSummary| {
            let mut others: Vec<_> = bundle
                .other_tensors
                .iter()
                .map(|name| name.rsplit_once('.').map_or(&**name, |parts| parts.0))
                .collect();
            others.dedup();
            vec![
                bundle.folder.clone(),
                abridged(&bundle.layers),
                bundle.tensors.to_string(),
                size(bundle.bytes),
                abridged(&others),
            ]
        };
        let bytes = self.bundles.iter().map(|bundle| bundle.bytes).fold(0, u64::saturating_add);
        let bundles = count(self.bundles.len(), "bundle");
        let mut lines = vec![if self.dry_run {
            format!("Would write {bundles} by {}, {} in all. Nothing was written.", self.scheme, size(bytes))
        } else {
            format!("Wrote {bundles} to {}: {}", self.output, moved(bytes, took))
        }];
        lines.extend(listed("Left out", &self.left_out));
        lines.extend(values(&self.values));
        table(&["Bundle", "Layers", "Tensors", "Size", "Also holds"], &[2, 3], self.bundles.iter().map(row))
            + &paragraph(lines)
    }
}

impl Report for Written {
    fn text(&self, took: Duration) -> String {
        let mut lines = vec![format!(
            "Wrote {} to {}: {}",
            count(self.tensors, "tensor"),
            self.output,
            moved(self.bytes, took)
        )];
        lines.extend(listed("Files", &self.files));
        lines.extend(listed("Left out", &self.left_out));
        lines.extend(values(&self.values));
        paragraph(lines)
    }
}

impl Report for ConvertReport {
    fn text(&self, took: Duration) -> String {
        let cast = (self.cast > 0).then(|| format!("Cast {}", count(self.cast, "tensor")));
        let kept = listed("Not cast, being quantised weights or scales", &self.kept_quantised);
        self.written.text(took) + &paragraph(cast.into_iter().chain(kept).collect())
    }
}

impl Report for Verified {
    fn text(&self, took: Duration) -> String {
        let mut lines = vec![format!(
            "OK: {}: {}, {}",
            self.model,
            count(self.tensors, "tensor"),
            moved(self.bytes, took)
        )];
        lines.extend(
            self.steps
                .iter()
                .map(|steps| format!("{} whole: {}", count(steps.len(), "step"), abridged(steps))),
        );
        lines.extend(self.checksummed.then(|| "Every checksum matches.".into()));
        lines.extend(
            self.against.iter().map(|other| format!("Every tensor equals that of {other}, bit for bit.")),
        );
        if lines.len() == 1 {
            lines.push("Its structure is sound. To rule out changed values, compare it with a copy: --against MODEL.".into());
        }
        paragraph(lines)
    }
}

/// Escapes control characters, so that a name from a file cannot drive the terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars().fold(String::new(), |mut out, c| {
        if c.is_control() {
            out.extend(c.escape_default())
        } else {
            out.push(c)
        }
        out
    })
}

pub(super) fn paragraph(lines: Vec<String>) -> String {
    lines.iter().map(|line| printable(line) + "\n").collect()
}

pub(super) fn table(
    header: &[&str],
    right_aligned: &[usize],
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if right_aligned.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n\n"
}

/// Such as `[:, 0:192] of [576, 576]`.
fn piece(tensor: &TensorSummary) -> String {
    let Some(shape) = &tensor.global_shape else { return String::new() };
    let mut axes = vec![":".to_owned(); shape.len()];
    for cut in tensor.piece.cuts() {
        let ranges: Vec<_> = cut.ranges.iter().map(|(start, end)| format!("{start}:{end}")).collect();
        axes[cut.axis] = ranges.join("+");
    }
    format!("[{}] of {shape:?}", axes.join(", "))
}

/// The plain values that were saved beside the weights, a line each.
fn values(values: &BTreeMap<String, serde_json::Value>) -> impl Iterator<Item = String> {
    values.iter().map(|(name, value)| match value.to_string() {
        text if text.chars().count() > VALUE_WIDTH => format!("  {name} = {text:.VALUE_WIDTH$}..."),
        text => format!("  {name} = {text}"),
    })
}

pub(super) fn listed(label: &str, items: &[String]) -> Option<String> {
    (!items.is_empty()).then(|| format!("{label}: {}", abridged(items)))
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

pub(super) fn moved(bytes: u64, took: Duration) -> String {
    format!("{} in {:.2} s", size(bytes), took.as_secs_f64())
}
