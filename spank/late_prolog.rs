//! The prolog of a job whose first step finds that it has had none.
//!
//! Between its restart and a node's next registration, slurmctld starts jobs there whose prolog
//! has no `SLURM_JOB_GPUS`. Their steps do have GPUs. A step's environment is the user's, so the
//! prolog's variables come from the controller.

use gpupower_base::process::CommandError;
use gpupower_slurm::{GpuAllocation, Slurm};

/// A later start would leave a part of the job's work out of its record.
const MAX_RUN_MINUTES: u32 = 5;

/// squeue's fields after the job's ID and its run time, with the variable for each.
const FIELDS: [(&str, &str); 10] = [
    ("UserID", "SLURM_JOB_UID"),
    ("GroupID", "SLURM_JOB_GID"),
    ("UserName", "SLURM_JOB_USER"),
    ("Partition", "SLURM_JOB_PARTITION"),
    ("NumNodes", "SLURM_JOB_NUM_NODES"),
    ("NodeList", "SLURM_JOB_NODELIST"),
    ("RestartCnt", "SLURM_JOB_RESTART_COUNT"),
    ("StartTime", "SLURM_JOB_START_TIME"),
    ("Account", "SLURM_JOB_ACCOUNT"),
    // Last, since it can contain the separator.
    ("Licenses", "SLURM_JOB_LICENSES"),
];

pub type Variables = Vec<(String, String)>;

/// `run_time` is `[DAYS-][HOURS:]MINUTES:SECONDS`.
fn has_just_started(run_time: &str) -> bool {
    let minutes = run_time.rsplit_once(':').map(|parts| parts.0.parse());
    matches!(minutes, Some(Ok(0..MAX_RUN_MINUTES)))
}

/// `None` if the job has no whole GPU on `node`, or has run for too long.
pub fn query_prolog_variables(
    slurm: &Slurm,
    job: u32,
    node: &str,
) -> Result<Option<Variables>, CommandError> {
    let (id, fields) = (job.to_string(), FIELDS.map(|field| field.0).join(":|,"));
    let format = format!("--Format=JobID:|,TimeUsed:|,{fields}:");
    let rows = slurm.run_command("squeue", &["--noheader", "--all", "--jobs", &id, &format])?;
    let row = rows.lines().find_map(|row| {
        let (run_time, values) = row.strip_prefix(&id)?.strip_prefix('|')?.split_once('|')?;
        has_just_started(run_time).then_some(values)
    });
    let Some(row) = row else { return Ok(None) };
    let GpuAllocation::Whole(gpus) = slurm.query_gpu_allocation(job, node)? else {
        return Ok(None);
    };
    let gpus = Vec::from_iter(gpus.iter().map(u32::to_string)).join(",");
    let values = FIELDS.iter().zip(row.splitn(FIELDS.len(), '|'));
    let variables = values
        .map(|(field, value)| (field.1, value.trim()))
        .filter(|(_, value)| *value != "(null)")
        .chain([("SLURM_JOB_ID", &*id), ("SLURM_JOB_GPUS", &gpus)]);
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
    Ok(Some(variables.collect()))
}
