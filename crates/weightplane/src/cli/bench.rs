//! `weightplane bench`.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use weightplane_base::map_parallel;

use super::report::{Report, count, table};
use crate::collective::bench::{self, Collective, Timing};
use crate::collective::{Algorithm, Launch, Transport};
use crate::{Control, Dtype, FloatType, Group, GroupOptions, Result, Size};

#[derive(Args)]
pub(super) struct BenchArgs {
    /// The call to time
    collective: Collective,
    /// Run N ranks here, as threads [default: join the job of torchrun, mpirun or srun]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    ranks: Option<u16>,
    /// The smallest buffer. Each next one is four times as large
    #[arg(long, value_name = "SIZE", default_value = "4")]
    min_size: Size,
    /// The largest buffer
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    max_size: Size,
    /// A type of floats
    #[arg(long, default_value = "f32")]
    dtype: FloatType,
    /// auto, direct, ring or tree [default: WEIGHTPLANE_ALGORITHM, or auto]
    #[arg(long)]
    algorithm: Option<Algorithm>,
    /// auto or tcp [default: WEIGHTPLANE_TRANSPORT, or auto]
    #[arg(long)]
    transport: Option<Transport>,
}

#[derive(Serialize)]
pub(super) struct Timings {
    collective: Collective,
    dtype: Dtype,
    ranks: usize,
    hosts: usize,
    algorithm: Algorithm,
    transport: Transport,
    sizes: Vec<Timing>,
}

/// Only rank 0 has something to print.
pub(super) fn run(args: &BenchArgs, control: &Control) -> Result<Option<Timings>> {
    let (own, stopper) = (GroupOptions::from_env()?, control.clone());
    let options = GroupOptions {
        algorithm: args.algorithm.unwrap_or(own.algorithm),
        transport: args.transport.unwrap_or(own.transport),
        interrupt: Arc::new(move || stopper.check()),
        ..own
    };
    let launches = match args.ranks {
        Some(ranks) => Launch::here(ranks.into())?,
        None => vec![Launch::from_env()?],
    };
    let each = map_parallel(&launches, launches.len(), control, |launch| measure(args, launch, &options))?;
    Ok(each.into_iter().next().filter(|_| launches[0].rank == 0))
}

fn measure(args: &BenchArgs, launch: &Launch, options: &GroupOptions) -> Result<Timings> {
    let (group, dtype) = (Group::join(launch, options.clone())?, args.dtype.0);
    let last = if args.collective == Collective::Barrier { 0 } else { args.max_size.0 };
    let next = |bytes: &u64| (*bytes < last).then(|| bytes.saturating_mul(4).min(last));
    let time = |bytes: u64| {
        (options.interrupt)().and_then(|()| bench::time(&group, args.collective, dtype, bytes as usize))
    };
    Ok(Timings {
        collective: args.collective,
        dtype,
        ranks: group.size(),
        hosts: group.hosts().len(),
        algorithm: options.algorithm,
        transport: options.transport,
        sizes: std::iter::successors(Some(args.min_size.0.min(args.max_size.0)), next)
            .map(time)
            .collect::<Result<_>>()?,
    })
}

impl Report for Timings {
    fn text(&self, _took: Duration) -> String {
        let row = |timing: &Timing| {
            let (algorithm, bus) = (timing.algorithm_bandwidth / 1e9, timing.bus_bandwidth / 1e9);
            let count = timing.bytes as u64 * 8 / self.dtype.bits();
            let time = format!("{:.2}", timing.seconds * 1e6);
            vec![
                timing.bytes.to_string(),
                count.to_string(),
                time,
                format!("{algorithm:.2}"),
                format!("{bus:.2}"),
            ]
        };
        let header = ["Bytes", "Count", "Time (us)", "Algorithm (GB/s)", "Bus (GB/s)"];
        let (ranks, hosts) = (count(self.ranks, "rank"), count(self.hosts, "host"));
        table(&header, &[0, 1, 2, 3, 4], self.sizes.iter().map(row))
            + &format!("{} on {ranks} and {hosts}; all results were right\n", self.dtype)
    }
}
