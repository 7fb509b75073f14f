//! The remote context: slurmstepd, once for each step on each node.

use std::sync::{Mutex, MutexGuard, PoisonError};

use gpupower_base::process::ProcessIdentity;
use gpupower_config::{Decision, JobLookup, Mode};
use gpupower_protocol::{
    HookError, JobNotice, Outcome, Request, SCRIPT_VARIABLE, STEP_REPORT_VARIABLE, StepStart,
    get_announcement_marker, get_gpu_freq_marker,
};
use gpupower_slurm::{NodeConf, Slurm, node_name, parse_gpu_ids};

use crate::client::{GPU_FREQ_VARIABLE, OWN_JOB_VARIABLE};
use crate::ffi::{self, Spank};
use crate::host::Host;
use crate::late_prolog::query_prolog_variables;

const EXTERN_STEP: u32 = 0xffff_fffc;
const BATCH_STEP: u32 = 0xffff_fffb;
const LAST_ORDINARY_STEP: u32 = 0xffff_ffef;

/// The batch step sets it to its job's ID, so that the script's sruns do not repeat its line.
const ANNOUNCED_VARIABLE: &str = "GPUPOWER_ANNOUNCED";

struct Step {
    host: Host,
    job: u32,
    id: u32,
    option: Option<String>,
    notice: Option<JobNotice>,
    /// Held until the step's output is connected.
    lines: Vec<String>,
    is_refused: bool,
    /// It has a profile of its own, until its last task ends.
    has_own_profile: bool,
    reports_usage: bool,
    /// Slurm's `--gpu-freq` code runs for it, before its tasks start and after they end.
    replaces_clock_locks: bool,
    has_forked: bool,
    running_task_count: u32,
    prints_summary: bool,
}

static STEP: Mutex<Option<Step>> = Mutex::new(None);

fn lock_step() -> MutexGuard<'static, Option<Step>> {
    STEP.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_step(body: impl FnOnce(&mut Step)) {
    if let Some(step) = &mut *lock_step() {
        body(step);
    }
}

/// As root, before the option's callback and before any plugin changes the root directory.
pub fn init_step(spank: &Spank) {
    let (Some(job), Some(id)) = (
        spank.job_id(),
        spank.step_id().filter(|&id| id != EXTERN_STEP),
    ) else {
        return;
    };
    let Ok(host) = Host::open().inspect_err(|error| ffi::log_error(&error.to_string())) else {
        return;
    };
    *lock_step() = Some(Step {
        notice: host.load_notice(job),
        host,
        job,
        id,
        option: None,
        lines: Vec::new(),
        is_refused: false,
        has_own_profile: false,
        reports_usage: false,
        replaces_clock_locks: false,
        has_forked: false,
        running_task_count: 0,
        prints_summary: false,
    });
}

pub fn store_option(value: String) {
    with_step(|step| step.option = Some(value));
}

/// As root, before the step has tasks or output.
pub fn start_step(spank: &Spank) {
    with_step(|step| {
        step.reports_usage = spank.take_variable(STEP_REPORT_VARIABLE).is_some();
        step.running_task_count = spank.local_tasks().unwrap_or(0);
        let is_ordinary = step.id <= LAST_ORDINARY_STEP;
        // Otherwise the option is the job's, which the prolog has applied.
        let is_inside_allocation = spank.take_variable(OWN_JOB_VARIABLE).is_none() && is_ordinary;
        let gpus = spank.get_variable(if is_ordinary {
            "SLURM_STEP_GPUS"
        } else {
            "SLURM_JOB_GPUS"
        });
        if step.notice.is_none() && gpus.is_some() {
            step.run_late_prolog(spank, is_inside_allocation);
        }
        match step.notice.take() {
            Some(notice) => {
                step.option.take_if(|_| !is_inside_allocation);
                step.start_with_notice(spank, notice, gpus, is_inside_allocation);
            }
            None if gpus.is_some() => step.start_without_notice(spank, is_inside_allocation),
            None => {}
        }
    });
}

impl Step {
    fn build_lookup(&self, spank: &Spank, slurm: &Slurm) -> JobLookup {
        let (uid, gid) = spank.job_owner().unwrap_or((u32::MAX, u32::MAX));
        JobLookup::from_ids(&self.host.config, slurm, self.job, uid, gid)
    }

    fn get_slurm(&self) -> Slurm {
        Slurm::from_daemon(self.host.config.slurm_bin_dir.as_deref())
    }

    /// Has the hook apply the step's profile and correct the job's. Returns the lines to print.
    fn request_step_start(
        &mut self,
        spank: &Spank,
        notice: &mut JobNotice,
        gpus: &str,
    ) -> Vec<String> {
        let option = self.option.clone().filter(|_| self.has_own_profile);
        let (job, step, owner) = (
            self.job,
            self.id,
            ProcessIdentity::from_pid(std::process::id()),
        );
        match self.host.run_hook(&Request::StepStart(StepStart {
            job,
            step,
            option: option.clone(),
            gpus: parse_gpu_ids(gpus),
            owner,
        })) {
            Ok(response) => {
                self.is_refused = response.outcome == Outcome::Refused;
                *notice = response.notice.unwrap_or(notice.clone());
                let is_speaking = self.is_refused || spank.node_id() == Some(0);
                response
                    .messages
                    .into_iter()
                    .filter(|message| is_speaking || message.is_failure)
                    .map(|message| message.text)
                    .collect()
            }
            Err(error) => {
                let select = |option: String| {
                    self.host.config.select_for_step(
                        &self.build_lookup(spank, &self.get_slurm()),
                        &option,
                        true,
                    )
                };
                let must_fail = option
                    .map(select)
                    .is_some_and(|decision| decision.must_fail(false))
                    && self.host.config.mode == Mode::Enforce;
                self.is_refused = must_fail || notice.is_required;
                vec![format!("step {step}: its profile was not applied: {error}")]
            }
        }
    }

    fn start_with_notice(
        &mut self,
        spank: &Spank,
        mut notice: JobNotice,
        gpus: Option<String>,
        is_inside_allocation: bool,
    ) {
        self.has_own_profile = self.option.is_some() && gpus.is_some() && !notice.is_refused;
        let has_dead_step = !notice.step_owners.iter().all(|owner| owner.is_alive());
        let mut step_lines = Vec::new();
        if self.has_own_profile || notice.awaits_site_prolog || has_dead_step {
            step_lines = self.request_step_start(spank, &mut notice, &gpus.unwrap_or_default());
        }
        self.is_refused |= notice.is_refused;
        let (is_ordinary, is_first_node) =
            (self.id <= LAST_ORDINARY_STEP, spank.node_id() == Some(0));
        // An srun outside any allocation is a whole job, like a batch script.
        let is_whole_job =
            self.id == BATCH_STEP || is_ordinary && !is_inside_allocation && is_first_node;
        self.prints_summary = is_whole_job && self.host.config.job_summary && !self.is_refused;

        // One node prints the notice. The others do only when something went wrong there.
        let job = self.job.to_string();
        let is_unannounced = is_first_node
            && notice.has_profile
            && spank.get_variable(ANNOUNCED_VARIABLE).as_ref() != Some(&job);
        let should_announce = self.id == BATCH_STEP || is_unannounced || notice.has_failures;
        if should_announce && self.host.create_marker(&get_announcement_marker(self.job))
            || notice.is_refused
        {
            self.lines = notice.lines;
        }
        if !is_ordinary {
            spank.set_variable(ANNOUNCED_VARIABLE, &job);
        }
        self.lines.extend(step_lines);

        let requests_clocks = spank
            .take_variable(GPU_FREQ_VARIABLE)
            .or_else(|| spank.get_variable("SLURM_GPU_FREQ"))
            .is_some();
        if requests_clocks || notice.gpu_freq_def {
            self.host.create_marker(&get_gpu_freq_marker(self.job));
        }
        self.replaces_clock_locks =
            notice.locks_clocks && (requests_clocks || notice.gpu_freq_def) && is_ordinary;
        if self.replaces_clock_locks && requests_clocks && is_first_node {
            self.lines
                .push("the profile's clock locks take precedence over --gpu-freq".to_owned());
        }
    }

    fn get_job_option(&self, spank: &Spank, is_inside_allocation: bool) -> Option<String> {
        match is_inside_allocation {
            true => spank.get_variable(&format!("SLURM_SPANK_{SCRIPT_VARIABLE}")),
            false => self.option.clone(),
        }
    }

    fn run_late_prolog(&mut self, spank: &Spank, is_inside_allocation: bool) {
        if self.host.config.mode == Mode::Off || self.host.has_job_file(self.job) {
            return;
        }
        let job_option = self.get_job_option(spank, is_inside_allocation);
        let slurm = self
            .get_slurm()
            .with_timeout(self.host.config.deadline() / 4);
        let run_prolog = || -> Result<(), HookError> {
            if let Some(mut variables) = query_prolog_variables(&slurm, self.job, &node_name())? {
                variables
                    .extend(job_option.map(|value| (format!("SPANK_{SCRIPT_VARIABLE}"), value)));
                self.host.run_hook_with(&Request::Prolog, variables)?;
            }
            Ok(())
        };
        if let Err(error) = run_prolog() {
            ffi::log_error(&error.to_string());
        }
        self.notice = self.host.load_notice(self.job);
    }

    /// The step has GPUs, and the prolog has left no readable job file.
    fn start_without_notice(&mut self, spank: &Spank, is_inside_allocation: bool) {
        let (config, slurm) = (&self.host.config, self.get_slurm());
        let lookup = self.build_lookup(spank, &slurm);
        let job_option = self.get_job_option(spank, is_inside_allocation);
        let select =
            |option: Option<&str>| config.select_for_job(&lookup, option, jiff::Timestamp::now());
        let step_option = self.option.as_deref().filter(|_| is_inside_allocation);
        let decisions: Vec<Decision> = (step_option.map(Some).into_iter())
            .chain([job_option.as_deref()])
            .map(select)
            .collect();
        let Some(name) = decisions
            .iter()
            .find_map(|decision| decision.requested.as_deref())
        else {
            return;
        };
        if NodeConf::read(&slurm.find_conf_path(), &node_name())
            .is_ok_and(|conf| conf.gres.is_other_vendor())
            && self.option.is_none()
            && job_option.is_none()
        {
            return;
        }
        let reason = match config.mode {
            Mode::Off => "gpupower is off on this node",
            _ => {
                "its prolog did not run here or could not write its journal; see the node's syslog"
            }
        };
        self.lines.push(format!(
            "profile {} was not applied: {reason}",
            name.escape_debug()
        ));
        self.is_refused = decisions.iter().any(|decision| decision.must_fail(false));
    }

    /// Prints the response's messages, and returns whether the hook succeeded.
    fn run_and_print(&self, request: &Request) -> bool {
        let result = self
            .host
            .run_hook(request)
            .inspect_err(|error| ffi::log_error(&error.to_string()));
        result
            .iter()
            .flat_map(|response| &response.messages)
            .for_each(|message| ffi::log_to_user(&message.text));
        result.is_ok()
    }

    /// A failed call at the last task's exit is repeated at the step's.
    fn end_own_profile(&mut self) {
        if self.has_own_profile
            && self.run_and_print(&Request::StepEnd {
                job: self.job,
                step: self.id,
                report: self.reports_usage,
            })
        {
            self.has_own_profile = false;
        }
    }

    fn relock_clocks(&self) {
        if self.replaces_clock_locks {
            self.run_and_print(&Request::Relock { job: self.job });
        }
    }

    fn print_summary(&mut self) {
        if std::mem::take(&mut self.prints_summary) {
            self.run_and_print(&Request::Summary { job: self.job });
        }
    }
}

pub fn print_lines(_: &Spank) {
    with_step(|step| {
        step.lines.iter().for_each(|line| ffi::log_to_user(line));
        if step.is_refused {
            ffi::log_to_user("the site requires this profile, so nothing is run");
        }
    });
}

/// In the forked task. Under `optional` Slurm ignores a plugin's failure, so this exits itself,
/// which fails the job and leaves the node in service.
pub fn stop_refused_task(_: &Spank) {
    with_step(|step| {
        if step.is_refused {
            ffi::exit_task();
        }
    });
}

/// As root, while the tasks still wait to start.
pub fn handle_task_fork(_: &Spank) {
    with_step(|step| {
        if !std::mem::replace(&mut step.has_forked, true) {
            step.relock_clocks();
        }
    });
}

/// srun learns of a task's end only after this, so the next step finds the job's profile restored.
pub fn handle_task_exit(_: &Spank) {
    with_step(|step| {
        step.running_task_count = step.running_task_count.saturating_sub(1);
        if step.running_task_count == 0 {
            step.end_own_profile();
            // srun's output is closed before `slurm_spank_exit`.
            if step.id != BATCH_STEP {
                step.print_summary();
            }
        }
    });
}

pub fn finish_step(_: &Spank) {
    with_step(|step| {
        step.end_own_profile();
        step.relock_clocks();
        step.print_summary();
    });
}
