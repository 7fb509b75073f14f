//! `gpupower tune`: finds the GPU setting under which a program uses least energy within a bound on
//! its slowdown. [`search`] is the algorithm, and [`driver`] runs its trials as Slurm job steps.
#![forbid(unsafe_code)]

pub mod driver;
pub mod format;
pub mod search;
