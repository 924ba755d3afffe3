//! A replay as one HTML page that loads nothing.

use std::path::PathBuf;

use weightplane_base::abridged;

use super::chart::Chart;
use super::{Replay, ReplayStep};
use crate::placement::top;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = r#"const choice = document.querySelector("select");
choice.onchange = () => document.querySelectorAll(".layer").forEach((each, at) => each.hidden = at != choice.selectedIndex);
addEventListener("pageshow", choice.onchange);"#;

impl Replay {
    /// The report on the trace that was read from `files`. It names them, but not their folders.
    pub fn page(&self, files: &[PathBuf]) -> String {
        let names: Vec<_> =
            files.iter().map(|file| file.file_name().unwrap_or(file.as_os_str()).display()).collect();
        let name = abridged(&names).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let Self { static_imbalance, imbalance, copies, .. } = self;
        let (setting, bytes) = (self.setting(), size(self.bytes as f64));
        let (imbalances, traffic, layers) = (self.imbalances(), self.traffic(), self.layers());
        format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Expert balance {name}</title>
<style>{STYLE}</style>
<h1>Expert balance</h1>
<p>{name}</p>
<p>{setting}</p>
<dl>
<div><dt>Imbalance, never moved</dt><dd class="before">{static_imbalance:.3}</dd></div>
<div><dt>Imbalance, balanced</dt><dd class="after">{imbalance:.3}</dd></div>
<div><dt>Experts copied</dt><dd>{copies}</dd></div>
<div><dt>Bytes moved</dt><dd>{bytes}</dd></div>
</dl>
<h2>Over time</h2>
<p>Imbalance is the top GPU load over the mean, averaged over the layers; 1 is even. Each step is measured
on a placement that was planned before it.</p>
<div class="pair">
<figure><figcaption>Imbalance: <span class="before">never moved</span> and <span class="after">balanced</span></figcaption>
{imbalances}</figure>
<figure><figcaption>Bytes moved so far</figcaption>
{traffic}</figure>
</div>
<h2>GPU load</h2>
{layers}
<script>{SCRIPT}</script>
</html>
"#
        )
    }

    fn setting(&self) -> String {
        let Self { cluster, policy, experts, .. } = self;
        let (steps, layers, each) = (self.steps.len(), self.layer_ids.len(), size(self.expert_bytes as f64));
        let nodes = cluster.nodes.map_or_else(String::new, |nodes| format!(" Nodes: {nodes}."));
        let groups = cluster.groups.map_or_else(String::new, |groups| format!(" Groups: {groups}."));
        let dead =
            if cluster.dead.is_empty() { String::new() } else { format!(" Dead GPUs: {:?}.", cluster.dead) };
        format!(
            "Steps: {steps}. Layers: {layers}. Experts: {experts} of {each} in a layer. Slots: {}. GPUs: {}.\
             {nodes}{groups}{dead} Decay: {}. Layers updated in a step: {}.",
            cluster.slots,
            cluster.gpus,
            policy.decay,
            policy.updates_per_iteration.min(layers),
        )
    }

    fn imbalances(&self) -> String {
        let series = |of: fn(&ReplayStep) -> f64| self.steps.iter().map(of).collect::<Vec<_>>();
        let (before, after) = (series(|step| step.static_imbalance), series(|step| step.imbalance));
        Chart::new(before.len(), 1.0, top(&before).max(top(&after)))
            .line("before", &before)
            .line("after", &after)
            .svg("Imbalance in each step", "step", number)
    }

    fn traffic(&self) -> String {
        let so_far = self.steps.iter().scan(0.0, |sum, step| {
            *sum += step.copies as f64 * self.expert_bytes as f64;
            Some(*sum)
        });
        let so_far: Vec<_> = so_far.collect();
        Chart::new(so_far.len(), 0.0, top(&so_far).max(5.0)).line("after", &so_far).svg(
            "Bytes moved so far",
            "step",
            size,
        )
    }

    /// A pair of charts for each layer, of which the one that started worst is shown.
    fn layers(&self) -> String {
        let tops: Vec<_> =
            self.before.iter().zip(&self.after).map(|(before, after)| (top(before), top(after))).collect();
        let worst = (0..tops.len()).max_by(|&a, &b| tops[a].0.total_cmp(&tops[b].0));
        let (mut options, mut pairs) = (String::new(), String::new());
        for (row, (id, &(before, after))) in self.layer_ids.iter().zip(&tops).enumerate() {
            let (selected, hidden) = if Some(row) == worst { (" selected", "") } else { ("", " hidden") };
            let figure = |class: &str, title: &str, loads: &[f64]| {
                let chart =
                    Chart::new(loads.len(), 0.0, before.max(after).max(1.0)).bars(class, loads).level(1.0);
                let (svg, top) = (chart.svg(title, "GPU", number), top(loads));
                format!(
                    r#"<figure><figcaption class="{class}">{title}: top {top:.3}</figcaption>{svg}</figure>"#
                )
            };
            let figures =
                figure("before", "Before", &self.before[row]) + &figure("after", "After", &self.after[row]);
            options += &format!("<option{selected}>{id}: {before:.2} to {after:.2}</option>");
            pairs += &format!("<div class=\"pair layer\"{hidden}>{figures}</div>\n");
        }
        format!(
            "<p>The decayed load at the end of the trace, on the first placement and on the last. The dashed line \
             is the mean.</p>\n<p><label>Layer <select>{options}</select></label></p>\n{pairs}"
        )
    }
}

fn number(value: f64) -> String {
    ((value * 1000.0).round() / 1000.0).to_string()
}

fn size(bytes: f64) -> String {
    bytesize::ByteSize(bytes as u64).display().si().to_string()
}
