use std::sync::{PoisonError, RwLock};

use indicatif::{ProgressBar, ProgressStyle};

use super::report::printable;
use crate::Progress;

const TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes} / {decimal_total_bytes}  {decimal_bytes_per_sec}  {eta} left";

/// Draws the current phase on stderr, and clears it when it ends.
#[derive(Default)]
pub(super) struct Bars(RwLock<Option<ProgressBar>>);

impl Progress for Bars {
    fn begin(&self, label: &str, total: u64) {
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total).with_style(style).with_message(printable(label));
        bar.tick();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Some(bar);
    }

    fn advance(&self, bytes: u64) {
        if let Some(bar) = &*self.0.read().unwrap_or_else(PoisonError::into_inner) {
            bar.inc(bytes);
        }
    }

    fn end(&self) {
        if let Some(bar) = self.0.write().unwrap_or_else(PoisonError::into_inner).take() {
            bar.finish_and_clear();
        }
    }
}
