//! Times one call of the Rust API and prints its seconds. `benches/run.py` sets it beside the peers.

use std::time::Instant;

use weightplane::{LayoutOptions, LoadOptions, SplitOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let tp = |degree: &str| degree.parse().map(|tp| LayoutOptions { tp: Some(tp), ..Default::default() });
    let started = Instant::now();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["split", model, degree, output] => {
            weightplane::split(model, output, &SplitOptions { layout: tp(degree)?, ..Default::default() })?;
        }
        ["load", model, degree] => {
            let options = LoadOptions { layout: tp(degree)?, rank: Some(0), ..Default::default() };
            // Freeing the tensors is not part of loading them.
            std::mem::forget(weightplane::load(model, &options)?);
        }
        _ => return Err("usage: split MODEL TP OUTPUT | load MODEL TP; or run scripts/bench".into()),
    }
    println!("{}", started.elapsed().as_secs_f64());
    Ok(())
}
