//! What Slurm or an admin does to the node, as commands.

use std::fmt;
use std::path::Path;
use std::process::{self, Command, Output};

use gpupower_base::process::ProcessIdentity;
use gpupower_base::store::Store;
use gpupower_protocol::{JobNotice, Outcome, Request, Response, StepStart};
use nvml_sim::build_confinement_prefix;

use super::environment::{CAPPED_PARTITION, SLURM_CONF, STATE_DIRECTORY};
use super::join_numbers;
use crate::{HOOK, build_hook_command};

const CLI: &str = "/usr/local/bin/gpupower";

#[derive(Debug, Clone, Default)]
pub struct Job {
    pub id: u32,
    pub gpus: Vec<u32>,
    /// Whether it is in the partition with a required profile.
    pub is_capped: bool,
    /// Its prolog has returned.
    pub has_started: bool,
    /// Its prolog ran free of faults. Otherwise the node may have no record of the job, and may
    /// restore an earlier job's settings on its GPUs.
    pub is_tracked: bool,
    /// One of its steps was allowed to start.
    pub is_admitted: bool,
    /// The running steps.
    pub steps: Vec<u32>,
    pub step_count: u32,
}

#[derive(Debug)]
pub enum Action {
    StartSlurmd,
    Prolog {
        option: Option<&'static str>,
    },
    Epilog,
    StartStep {
        step: u32,
        /// It is the first step of a tracked job on a node with a site prolog.
        follows_site_prolog: bool,
        option: Option<&'static str>,
        gpus: Vec<u32>,
    },
    EndStep {
        step: u32,
    },
    SetLimit {
        watts: u32,
    },
    ClearLimit,
    Restore,
}

pub struct Operation {
    pub action: Action,
    pub job: Option<Job>,
    /// The GPUs that a device filter lets it see; `None` without a filter.
    pub visible_gpus: Option<Vec<u32>>,
}

impl Operation {
    pub fn can_see(&self, minor: u32) -> bool {
        self.visible_gpus
            .as_ref()
            .is_none_or(|gpus| gpus.contains(&minor))
    }

    /// Whether it may write to this GPU while a running job holds it.
    pub fn may_write(&self, minor: u32) -> bool {
        match (&self.action, &self.job) {
            (Action::Epilog, _) => false,
            (_, Some(job)) => job.gpus.contains(&minor),
            (_, None) => true,
        }
    }

    /// What the plugin reads before a step starts.
    pub fn load_notice(&self) -> Option<JobNotice> {
        let store = Store::open_read_only(Path::new(STATE_DIRECTORY));
        JobNotice::load(&store, self.job.as_ref()?.id).ok()?
    }

    /// For a step, whether the plugin would let its tasks run.
    pub fn has_succeeded(&self, notice: Option<&JobNotice>, output: &Output) -> bool {
        let Action::StartStep { option, .. } = self.action else {
            return output.status.success();
        };
        notice.is_some_and(
            |notice| match serde_json::from_slice::<Response>(&output.stdout) {
                _ if !needs_step_hook(notice, option) => !notice.is_refused,
                Ok(response) if response.outcome != Outcome::Failed => {
                    response.outcome == Outcome::Success
                        && !response.notice.as_ref().unwrap_or(notice).is_refused
                }
                _ => !notice.is_required && !notice.is_refused,
            },
        )
    }

    pub fn build_command(&self, notice: Option<&JobNotice>) -> Command {
        let unconfined = self.build_unconfined_command(notice);
        let Some(visible_gpus) = &self.visible_gpus else {
            return unconfined;
        };
        let [program, filter] = build_confinement_prefix(visible_gpus);
        let mut command = Command::new(program);
        command
            .arg(filter)
            .arg(unconfined.get_program())
            .args(unconfined.get_args());
        command.envs(
            unconfined
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        command
    }

    fn build_unconfined_command(&self, notice: Option<&JobNotice>) -> Command {
        let job = self.job.clone().unwrap_or_default();
        let script = |name, option: Option<&str>| {
            let mut command =
                build_hook_command(HOOK, name, job.id, &join_numbers(job.gpus.clone(), ","));
            command.env(
                "SLURM_JOB_PARTITION",
                if job.is_capped {
                    CAPPED_PARTITION
                } else {
                    "open"
                },
            );
            command.envs(option.map(|option| ("SPANK_GPUPOWER_PROFILE", option)));
            command
        };
        let program = |path, args: &[&str]| {
            let mut command = Command::new(path);
            command.args(args).env("SLURMD_NODENAME", "n1");
            command
        };
        let request = |request: Request| {
            program(
                HOOK,
                &["--request", &serde_json::to_string(&request).expect("JSON")],
            )
        };
        let mut command = match &self.action {
            Action::StartSlurmd => request(Request::SlurmdStart),
            Action::Prolog { option } => script("prolog", *option),
            Action::Epilog => script("epilog", None),
            Action::StartStep {
                step, option, gpus, ..
            } => match notice.filter(|notice| needs_step_hook(notice, *option)) {
                Some(notice) => request(Request::StepStart(StepStart {
                    job: job.id,
                    step: *step,
                    option: option.filter(|_| !notice.is_refused).map(Into::into),
                    gpus: gpus.clone(),
                    owner: ProcessIdentity::from_pid(process::id()),
                })),
                None => Command::new("true"),
            },
            &Action::EndStep { step } => request(Request::StepEnd {
                job: job.id,
                step,
                report: false,
            }),
            Action::SetLimit { watts } => program(CLI, &["limit", "set", &format!("{watts}W")]),
            Action::ClearLimit => program(CLI, &["limit", "clear"]),
            Action::Restore => program(CLI, &["restore"]),
        };
        command.env("SLURM_CONF", SLURM_CONF);
        command
    }
}

/// The plugin's condition for running the hook at a step's start.
fn needs_step_hook(notice: &JobNotice, option: Option<&str>) -> bool {
    option.is_some() && !notice.is_refused || notice.awaits_site_prolog
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.action)?;
        if let Some(Job {
            id,
            gpus,
            is_capped,
            ..
        }) = &self.job
        {
            write!(f, ", job {id} on {gpus:?}, capped: {is_capped}")?;
        }
        self.visible_gpus
            .iter()
            .try_for_each(|gpus| write!(f, ", sees {gpus:?}"))
    }
}
