//! What torchrun, mpirun and Slurm tell a process about its job.

use weightplane_base::Result;

use crate::error::{cannot, usage};
use crate::net::random;
use crate::options::{parsed, variable};

/// The variables for the rank, the size and the ranks on this host. Launchers nest, so the innermost
/// comes first.
const LAUNCHERS: [[&str; 3]; 5] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"],
];

/// Variables that are the same on all ranks of a job, and tell it from others.
const JOB: [&str; 8] = [
    "WEIGHTPLANE_JOB",
    "WEIGHTPLANE_PORT",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];

/// A process's place in its job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    /// This rank, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Tells this job from others.
    pub job: String,
    /// Whether all ranks are on one host, if that is known.
    pub is_local: Option<bool>,
    /// The host of rank 0.
    pub master: Option<String>,
    /// The first port that rank 0 tries to listen on. By default, one that follows from `job`.
    pub port: Option<u16>,
}

impl Launch {
    /// Reads the variables of torchrun, mpirun or Slurm.
    pub fn from_env() -> Result<Self> {
        Self::read(&variable)
    }

    /// The places in a new job of `size` ranks on this host, for threads or processes of one's own.
    pub fn here(size: usize) -> Result<Vec<Self>> {
        let job = u128::from_le_bytes(random().map_err(cannot("name a job"))?).to_string();
        let launch = Self { size, job, is_local: Some(true), ..Self::default() };
        Ok((0..size).map(|rank| Self { rank, ..launch.clone() }).collect())
    }

    fn read(variable: &impl Fn(&str) -> Option<String>) -> Result<Self> {
        for [rank_name, size_name, local_name] in LAUNCHERS {
            let (Some(rank), Some(size)) = (parsed(variable, rank_name)?, parsed(variable, size_name)?)
            else {
                continue;
            };
            // torchrun's own store is on MASTER_PORT.
            let beside_torch = parsed::<u16>(variable, "MASTER_PORT")?.map(|port| port.saturating_add(1));
            // Each host of a Slurm job may start its torchrun in a step of its own.
            let own = if rank_name == "RANK" && beside_torch.is_some() { &JOB[..4] } else { &JOB };
            let job: Vec<_> = own.iter().filter_map(|name| variable(name)).collect();
            if job.is_empty() && size > 1 {
                return Err(usage("nothing tells this job from others; set MASTER_PORT or WEIGHTPLANE_JOB"));
            }
            let nodes = || variable("SLURM_STEP_NODELIST").or_else(|| variable("SLURM_JOB_NODELIST"));
            return Ok(Self {
                rank,
                size,
                job: job.join("/"),
                is_local: variable(local_name).map(|local| local.parse() == Ok(size)),
                master: variable("MASTER_ADDR").or_else(|| nodes().as_deref().map(first_node)),
                port: parsed(variable, "WEIGHTPLANE_PORT")?.or(beside_torch),
            });
        }
        Err(usage(
            "this process was not started by torchrun, mpirun or srun; use one, or set RANK, WORLD_SIZE \
             and MASTER_PORT",
        ))
    }
}

/// The first host of a list such as `rack[1-2]n[07,09-12],login`.
fn first_node(list: &str) -> String {
    let (mut name, mut in_brackets, mut skipping) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' => in_brackets = true,
            ']' => (in_brackets, skipping) = (false, false),
            ',' | '-' if in_brackets => skipping = true,
            ',' => break,
            _ if !skipping => name.push(letter),
            _ => {}
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Launch> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Launch::read(&|name: &str| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned()))
    }

    const SLURM: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=2(x2),1 \
                         SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu-a[1-2]n[07,09-12],login";

    #[test]
    fn slurm_meets_on_its_first_node() {
        let (job, master) = ("77/0".into(), Some("gpu-a1n07".into()));
        let expected = Launch { rank: 3, size: 5, job, is_local: Some(false), master, port: None };
        assert_eq!(read(SLURM).unwrap(), expected);
    }

    #[test]
    fn torchrun_inside_slurm_wins() {
        let launch =
            read(&format!("{SLURM} RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=29500")).unwrap();
        assert_eq!((launch.rank, launch.size, launch.is_local), (1, 2, Some(true)));
        assert_eq!((launch.job.as_str(), launch.port), ("29500", Some(29501)));
    }

    #[test]
    fn bad_variables_are_named() {
        assert!(read("RANK=x WORLD_SIZE=2").unwrap_err().to_string().starts_with("RANK is \"x\""));
        assert!(read("RANK=0 WORLD_SIZE=2").unwrap_err().to_string().contains("MASTER_PORT"));
        assert!(read("").unwrap_err().to_string().contains("torchrun"));
    }
}
