//! The allocator and local contexts: sbatch, salloc and srun, as the user.

mod host_options;
mod list;

use std::env;
use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpupower_config::{Config, Refusal, SubmissionLookup};
use gpupower_protocol::{OPTION_VARIABLE, SCRIPT_VARIABLE};
use gpupower_slurm::{Slurm, get_current_user};

use self::host_options::HostOptions;
use crate::arguments;
use crate::ffi::{self, Context, Spank};

/// srun tells its slurmstepds that the option is for the job it creates, not for a step in one.
pub const OWN_JOB_VARIABLE: &str = "SLURM_GPUPOWER_OWN_JOB";

/// srun tells its slurmstepds that Slurm will set clocks for this step.
pub const GPU_FREQ_VARIABLE: &str = "SLURM_GPUPOWER_GPU_FREQ";

/// Each of these can allocate GPUs, as can `--gres` and `--tres-per-task`.
const GPU_OPTIONS: [&CStr; 6] = [
    c"gpus",
    c"gpus-per-node",
    c"gpus-per-socket",
    c"gpus-per-task",
    c"ntasks-per-gpu",
    c"exclusive",
];

struct ClientState {
    /// The last value that passed validation.
    option: Option<String>,
    /// Loaded for `option`, and taken when its warnings are printed. Slurm carries the value into
    /// the later components of a heterogeneous job, which need no warning of their own.
    config: Option<Config>,
    /// Set from the first component.
    creates_job: Option<bool>,
}

static STATE: Mutex<ClientState> = Mutex::new(ClientState {
    option: None,
    config: None,
    creates_job: None,
});

fn lock_state() -> MutexGuard<'static, ClientState> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn create_lookup(config: &Config) -> SubmissionLookup {
    SubmissionLookup::new(&Slurm::from_shell(config.slurm_bin_dir.as_deref()))
}

fn print_list() {
    let error = list::print_and_exit(&Config::load_or_fall_back(&arguments::get_config_path()).0);
    ffi::log_error(&format!("--power-profile: {error}"));
    std::process::exit(1)
}

/// Inside a job, Slurm would pass the job's option to every srun and nested sbatch as if it had
/// been typed. A step inherits it on the node instead, and a new job does not inherit it.
pub fn init() {
    let is_allocator = ffi::get_context() == Context::Allocator;
    if env::var_os("SLURM_JOB_ID").is_some() {
        ffi::set_own_variable(OPTION_VARIABLE, None);
        ffi::set_own_variable(&format!("SLURM_SPANK_{OPTION_VARIABLE}"), None);
        if is_allocator {
            ffi::set_own_variable(&format!("SLURM_SPANK_{SCRIPT_VARIABLE}"), None);
        }
    }
    if list::is_requested_from_sbatch() {
        print_list();
    }
}

/// The option's callback. Returning false ends the command without a job.
pub fn handle_option(value: String) -> bool {
    if list::is_list(&value) {
        print_list();
    }
    let mut state = lock_state();
    if state.option.as_ref() == Some(&value) {
        return true;
    }
    let config = Config::load_for_option(&arguments::get_config_path(), &value);
    if let Err(refusal) = validate_option(&config, &value) {
        ffi::log_error(&format!("--power-profile: {refusal}"));
        return false;
    }
    (state.option, state.config) = (Some(value), Some(config));
    true
}

/// Refuses only what no job_submit plugin can change: the value, the user and their groups.
fn validate_option(config: &Config, value: &str) -> Result<(), Refusal> {
    let selection = config.parse_option(value)?;
    if let Some(error) = config.enforcement_error() {
        return Err(Refusal::InvalidConfig(Box::new(error.clone())));
    }
    // With `--uid`, which Slurm may not have parsed yet, root submits for another user.
    let is_uid_option =
        |argument: std::ffi::OsString| argument.as_encoded_bytes().starts_with(b"--uid");
    if !selection.profile.is_restricted()
        || get_current_user().1 == 0 && env::args_os().any(is_uid_option)
    {
        return Ok(());
    }
    create_lookup(config).check_user(&selection.profile)
}

fn requests_gpus(options: &HostOptions) -> bool {
    let names_gpus = |name| {
        options
            .get_value(name)
            .is_some_and(|value| value.contains("gpu"))
    };
    GPU_OPTIONS.iter().any(|name| options.is_set(name))
        || names_gpus(c"gres")
        || names_gpus(c"tres-per-task")
}

/// Predicts the nodes' decision. It is only a warning, since slurmctld may still change the job.
fn find_warning(config: &Config, value: &str, options: &HostOptions) -> Option<String> {
    let mut job = create_lookup(config);
    job.partition = options.get_value(c"partition");
    job.account = options.get_value(c"account");
    job.qos = options.get_value(c"qos");
    // The defaults would be those of another user or another cluster.
    if options.is_set(c"uid") || options.is_set(c"clusters") {
        return None;
    }
    let decision = config.select_for_step(&job, value, true);
    match decision.refusal {
        None | Some(Refusal::LookupFailed(_)) => {
            let name = decision.requested.filter(|_| !requests_gpus(options))?;
            Some(format!(
                "this job requests no GPU, and profile {name} applies only to GPUs that it holds whole"
            ))
        }
        Some(refusal) if decision.rejected => {
            Some(format!("the job is expected to fail: {refusal}"))
        }
        Some(refusal) => Some(format!("--power-profile will not be applied: {refusal}")),
    }
}

/// Runs once for each component of a heterogeneous job.
pub fn finish_options(spank: &Spank) {
    let (mut state, options) = (lock_state(), HostOptions::find());
    let is_set = |name| options.as_ref().is_some_and(|options| options.is_set(name));
    let is_srun = ffi::get_context() == Context::Local;
    let is_step = is_srun && (env::var_os("SLURM_JOB_ID").is_some() || is_set(c"jobid"));
    let creates_job = *state.creates_job.get_or_insert(!is_step);
    if is_srun && creates_job {
        ffi::set_own_variable(OWN_JOB_VARIABLE, Some("1"));
    }
    if is_srun && is_set(c"gpu-freq") {
        ffi::set_own_variable(GPU_FREQ_VARIABLE, Some("1"));
    }
    // Without PrologFlags=Alloc a step starts the prolog, and must pass on the job's value.
    let value = if creates_job {
        state.option.clone()
    } else {
        env::var(format!("SLURM_SPANK_{SCRIPT_VARIABLE}")).ok()
    };
    let Some(value) = value else { return };
    spank.set_for_scripts(SCRIPT_VARIABLE, &value);
    if let (true, Some(config), Some(options)) = (creates_job, state.config.take(), &options)
        && let Some(warning) = find_warning(&config, &value, options)
    {
        ffi::log_to_user(&format!("warning: {warning}"));
    }
}
