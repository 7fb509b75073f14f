//! The SPANK plugin. It lives inside every sbatch and slurmstepd, so it loads neither NVML nor
//! libslurm and starts no thread: work on GPUs is done by the hook executable.

mod arguments;
mod client;
mod entry;
mod ffi;
mod host;
mod job_script;
mod late_prolog;
mod remote;
mod slurmd;
