//! The command line.

use nvml_sim::model::Workload;
use std::path::PathBuf;

pub const USAGE: &str = "usage: gpu-load [OPTION VALUE]...
  --kind KIND          training, matmul, hpc, decode, copy, compute, memory or no-dram
  --seconds S          run for S seconds
  --work S             do the work that takes S seconds at stock settings
  --phases KIND:S,...  cycle through these kinds, each for S seconds of work
  --busy SHARE         wait for input, so that the GPU is busy for SHARE of the time at stock settings
  --serve SHARE        serve requests at a fixed rate that takes SHARE of the time at stock settings
  --sync PATH          keep pace with the step's other tasks, through a new file that they all see
  --shares A,B,...     the relative amount of work of task 0, 1, ..., repeated as needed
  --minors A,B,...     the GPUs; by default those that Slurm assigned";

pub enum Length {
    Seconds(f64),
    /// In seconds at stock settings.
    Work(f64),
}

/// What limits the rate of work, apart from the GPUs.
#[derive(Clone, Copy)]
pub enum Pacing {
    /// The host's time adds to the GPU's.
    Input { busy_share: f64 },
    /// Requests arrive at a fixed rate.
    Requests { busy_share: f64 },
}

pub struct Options {
    /// Each workload, and its length in seconds of work.
    pub phases: Vec<(Workload, f64)>,
    pub length: Length,
    pub pacing: Pacing,
    pub sync_path: Option<PathBuf>,
    pub shares: Vec<f64>,
    pub minors: Option<Vec<u32>>,
}

impl Options {
    pub fn parse(mut args: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self {
            phases: vec![(Workload::TRAINING, f64::INFINITY)],
            length: Length::Seconds(1.0),
            pacing: Pacing::Input { busy_share: 1.0 },
            sync_path: None,
            shares: vec![1.0],
            minors: None,
        };
        while let Some(flag) = args.next() {
            let value = args.next().unwrap_or_default();
            let result = options.set_option(&flag, &value);
            result.ok_or_else(|| format!("invalid option {flag} {value:?}\n{USAGE}"))?;
        }
        Ok(options)
    }

    fn set_option(&mut self, flag: &str, value: &str) -> Option<()> {
        match flag {
            "--kind" => self.phases = vec![(Workload::from_name(value)?, f64::INFINITY)],
            "--phases" => self.phases = parse_list(value, parse_phase)?,
            "--seconds" => self.length = Length::Seconds(parse_positive(value)?),
            "--work" => self.length = Length::Work(parse_positive(value)?),
            "--busy" => {
                self.pacing = Pacing::Input {
                    busy_share: parse_share(value)?,
                }
            }
            "--serve" => {
                self.pacing = Pacing::Requests {
                    busy_share: parse_share(value)?,
                }
            }
            "--sync" => self.sync_path = Some(value.into()),
            "--shares" => self.shares = parse_list(value, parse_share)?,
            "--minors" => self.minors = Some(parse_list(value, |item| item.parse().ok())?),
            _ => return None,
        }
        Some(())
    }

    /// The workload after `work_done` seconds of work.
    pub fn workload_at(&self, work_done: f64) -> Workload {
        let mut offset = work_done % self.phases.iter().map(|phase| phase.1).sum::<f64>();
        let phase = self.phases.iter().find(|phase| {
            offset -= phase.1;
            offset < 0.0
        });
        phase.unwrap_or(&self.phases[0]).0
    }
}

pub fn parse_list<T>(list: &str, parse_item: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    list.split(',').map(parse_item).collect()
}

fn parse_phase(text: &str) -> Option<(Workload, f64)> {
    let (kind, seconds) = text.split_once(':')?;
    Workload::from_name(kind).zip(parse_positive(seconds))
}

fn parse_positive(text: &str) -> Option<f64> {
    text.parse().ok().filter(|&number| number > 0.0)
}

fn parse_share(text: &str) -> Option<f64> {
    parse_positive(text).filter(|&share| share <= 1.0)
}
