//! Runs the real checkpoint and group code on many simulated ranks, and prints what it cost them as JSON.
//! `benches/scale.py` makes tables of that.

mod checkpoints;
mod collectives;
mod meter;

use std::path::Path;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let report = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["checkpoints", folder, ranks, tensors] => {
            serde_json::to_string(&checkpoints::run(Path::new(folder), ranks.parse()?, tensors.parse()?)?)
        }
        ["host", folder, ranks, host] => {
            serde_json::to_string(&collectives::run_host(Path::new(folder), ranks.parse()?, host.parse()?)?)
        }
        _ => {
            return Err(
                "usage: checkpoints FOLDER RANKS TENSORS | host FOLDER RANKS HOST; or run scripts/bench"
                    .into(),
            );
        }
    };
    println!("{}", report?);
    // Other hosts may still need this one.
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
