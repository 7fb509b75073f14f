//! The options of `gpupower tune`.

use std::ffi::OsString;
use std::path::PathBuf;

use gpupower_base::text::quote_text;
use gpupower_profiles::{DurationValue, Request, Values};
use gpupower_tune::driver::Options;
use gpupower_tune::search::{Goal, Search};
use regex_lite::Regex;

/// Find the power profile that suits a program best
///
/// Runs COMMAND repeatedly as job steps on the same GPUs: under the site's profiles, then under
/// power limits and clock limits, with the baseline in between. Outside an allocation it creates
/// one. COMMAND must do the same work each time, for 30 s or more, and gets no input.
///
/// For a long job, `--power-profile auto` is easier: it tunes the job while it runs.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How much longer a run may take
    #[arg(long, default_value = "3%", value_name = "PERCENT", value_parser = parse_percent)]
    pub max_slowdown: f64,
    /// energy, edp (energy times run time) or perf-per-watt (counts the rest of the node too)
    #[arg(long, default_value = "energy", value_parser = parse_goal)]
    pub goal: Goal,
    /// Take the speed from the output: the last match's first group is work per second
    #[arg(long, value_name = "REGEX", value_parser = parse_throughput_regex)]
    pub throughput: Option<Regex>,
    /// What --throughput counts, such as token [default: unit]
    #[arg(long, requires = "throughput", value_name = "WORD")]
    pub unit: Option<String>,
    /// COMMAND always does the same work, so accept a run time that no setting changes
    #[arg(long, conflicts_with = "throughput")]
    pub fixed_work: bool,
    /// The time for all runs together; the allocation's end counts too
    #[arg(long, default_value = "1h", value_name = "DURATION")]
    pub budget: DurationValue,
    /// Run COMMAND at most this often
    #[arg(long, default_value_t = Search::DEFAULT_MAX_RUNS as u16, value_name = "N",
          value_parser = clap::value_parser!(u16).range(10..=1000))]
    pub max_runs: u16,
    /// Compare with this profile, and apply the limits on top of it [default: none]
    #[arg(long, value_name = "PROFILE", value_parser = parse_profile_name)]
    pub baseline: Option<String>,
    /// What one node draws apart from its GPUs [default: measured where the nodes can, or else the site's non_gpu_watts]
    #[arg(long, value_name = "WATTS", value_parser = parse_watts)]
    pub non_gpu_watts: Option<f64>,
    /// Write PREFIX.json, PREFIX.svg and, with COMMAND's output, PREFIX.log [default: gpupower-tune-JOBID]
    #[arg(long, short, value_name = "PREFIX")]
    pub output: Option<PathBuf>,
    /// An option for each srun, such as --srun=--ntasks-per-node=8; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = parse_slurm_option)]
    pub srun: Vec<String>,
    /// The program and its arguments, as for srun; or a batch script, which may call srun
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub allocation: AllocationArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Outside an allocation")]
pub struct AllocationArgs {
    /// As for salloc [default: one GPU on each node]
    #[arg(long, short = 'G', value_name = "[TYPE:]N")]
    pub gpus: Option<String>,
    /// As for salloc
    #[arg(long, short = 'N', value_name = "N")]
    pub nodes: Option<String>,
    /// As for salloc
    #[arg(long, short, value_name = "NAME")]
    pub partition: Option<String>,
    /// As for salloc
    #[arg(long, short = 'A', value_name = "NAME")]
    pub account: Option<String>,
    /// Any other option of salloc, such as --salloc=--mem=64G; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = parse_slurm_option)]
    pub salloc: Vec<String>,
}

const EXAMPLES: &str = "Examples:
  gpupower tune --gpus 8 --partition h100 -- python train.py --steps 200
  gpupower tune --max-slowdown 5% --goal edp --budget 30m -- ./solver case.in
  gpupower tune --throughput 'tokens/s: ([0-9.]+)' --unit token -- ./bench.sh
  gpupower tune -- ./train.slurm

Exit status: 0 a recommendation, or no measurable gain; 1 a failure, or no conclusion
(the results so far are kept); 2 wrong usage.";

impl Args {
    /// `baseline` is `--baseline` in the catalog's spelling.
    pub fn to_options(&self, baseline: Option<String>, site_non_gpu_watts: Option<f64>) -> Options {
        Options {
            command: self.command.clone(),
            goal: self.goal,
            max_slowdown: self.max_slowdown,
            throughput: self.throughput.clone(),
            unit: self.unit.clone(),
            has_fixed_work: self.fixed_work,
            baseline,
            non_gpu_watts: self.non_gpu_watts,
            site_non_gpu_watts,
            budget: self.budget.0,
            max_runs: self.max_runs.into(),
            srun_options: self.srun.clone(),
            salloc_options: self.allocation.to_salloc_options(),
        }
    }
}

impl AllocationArgs {
    fn to_salloc_options(&self) -> Vec<String> {
        let named_options = [
            ("gpus", &self.gpus),
            ("nodes", &self.nodes),
            ("partition", &self.partition),
            ("account", &self.account),
        ];
        (named_options.into_iter())
            .filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)))
            .chain(self.salloc.iter().cloned())
            .collect()
    }
}

fn parse_percent(text: &str) -> Result<f64, String> {
    let number = text.trim().strip_suffix('%').map(|n| n.trim().parse());
    match number {
        Some(Ok(number)) if (0.1..=1000.0).contains(&number) => Ok(number / 100.0),
        _ => Err("write a percentage from 0.1% to 1000% with its sign, like 3%".to_owned()),
    }
}

const GOALS: [(&str, Goal); 3] = [
    ("energy", Goal::Energy),
    ("edp", Goal::Edp),
    ("perf-per-watt", Goal::PerfPerWatt),
];

fn parse_goal(text: &str) -> Result<Goal, &'static str> {
    let entry = GOALS
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    (entry.map(|&(_, goal)| goal)).ok_or("the goals are energy, edp and perf-per-watt")
}

fn parse_throughput_regex(text: &str) -> Result<Regex, String> {
    let regex = Regex::new(text).map_err(|error| error.to_string())?;
    if regex.captures_len() < 2 {
        return Err("put the number in a capture group, like 'tokens/s: ([0-9.]+)'".to_owned());
    }
    Ok(regex)
}

fn parse_profile_name(text: &str) -> Result<String, String> {
    let request = text.parse::<Request>().map_err(|error| error.to_string())?;
    if request.values != Values::default() {
        return Err("the baseline is a profile's name, without KEY=VALUE".to_owned());
    }
    Ok(request.name)
}

fn parse_watts(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches(['W', 'w']).trim().parse().ok();
    (number.filter(|watts| (0.0..=1e6).contains(watts))).ok_or("write it in watts, like 2500")
}

/// srun and salloc would run a positional argument as the program.
fn parse_slurm_option(text: &str) -> Result<String, String> {
    if !text.starts_with('-') || text == "--" {
        return Err(format!(
            "{} is not an option; write each as one word, like --mem=64G",
            quote_text(text)
        ));
    }
    if text.starts_with("--power-profile") {
        return Err("tune sets --power-profile itself; see --baseline".to_owned());
    }
    Ok(text.to_owned())
}
