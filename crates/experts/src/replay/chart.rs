//! Line and bar charts as SVG. Their colours come from the page's style sheet.

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 240.0;
const LEFT: f64 = 68.0;
const RIGHT: f64 = WIDTH - 14.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 40.0;

/// Values for the positions `0..count`, on a vertical axis with round ticks.
pub(super) struct Chart {
    count: usize,
    low: f64,
    tick: f64,
    ticks: usize,
    marks: String,
}

/// The least of 1, 2 and 5 times a power of ten that is at least `value`.
fn round_up(value: f64) -> f64 {
    let steps = (-3..30).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    steps.into_iter().find(|&step| step >= value).unwrap_or(value)
}

impl Chart {
    pub(super) fn new(count: usize, low: f64, high: f64) -> Self {
        let tick = round_up((high - low) / 5.0);
        Self { count, low, tick, ticks: (((high - low) / tick).ceil() as usize).max(1), marks: String::new() }
    }

    fn x(&self, position: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * (position + 0.5) / self.count as f64
    }

    fn y(&self, value: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.tick * self.ticks as f64)
    }

    /// Of more values than there are pixels, each run's highest is drawn.
    fn peaks(&self, values: &[f64]) -> (f64, Vec<(f64, f64)>) {
        let run = values.len().div_ceil(2 * WIDTH as usize).max(1);
        let peak = |(nth, values): (usize, &[f64])| {
            (
                self.x((nth * run) as f64 + (values.len() - 1) as f64 / 2.0),
                self.y(crate::placement::top(values)),
            )
        };
        (self.x(run as f64) - self.x(0.0), values.chunks(run).enumerate().map(peak).collect())
    }

    pub(super) fn line(mut self, class: &str, values: &[f64]) -> Self {
        let points: String = self.peaks(values).1.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        self.marks += &format!(r#"<polyline class="line {class}" points="{points}"/>"#);
        self
    }

    pub(super) fn bars(mut self, class: &str, values: &[f64]) -> Self {
        let (pitch, peaks) = self.peaks(values);
        let path: String = peaks.iter().map(|(x, y)| format!("M{x:.1} {BOTTOM}V{y:.1}")).collect();
        self.marks += &format!(r#"<path class="{class}" stroke-width="{:.2}" d="{path}"/>"#, pitch * 0.8);
        self
    }

    /// A dashed level across the chart.
    pub(super) fn level(mut self, value: f64) -> Self {
        self.marks += &format!(r#"<path class="level" d="M{LEFT} {:.1}H{RIGHT}"/>"#, self.y(value));
        self
    }

    /// `title` is for screen readers, and `across` names the horizontal axis.
    pub(super) fn svg(self, title: &str, across: &str, label: impl Fn(f64) -> String) -> String {
        let mut svg = format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#);
        for value in (0..=self.ticks).map(|nth| self.low + self.tick * nth as f64) {
            let (x, y, text) = (LEFT - 6.0, self.y(value), label(value));
            svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
            svg += &format!(r#"<text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{text}</text>"#);
        }
        let mut centred = |x: f64, y: f64, text: &str| {
            svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#);
        };
        for position in (0..self.count).step_by(round_up((self.count as f64 / 8.0).max(1.0)) as usize) {
            centred(self.x(position as f64), BOTTOM + 16.0, &position.to_string());
        }
        centred(LEFT.midpoint(RIGHT), HEIGHT - 6.0, across);
        svg + &self.marks + "</svg>"
    }
}
