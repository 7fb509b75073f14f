//! Runs steps with srun, with their output appended to one log file.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, PipeWriter, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use gpupower_protocol::STEP_REPORT_VARIABLE;
use gpupower_slurm::Slurm;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::allocation::{is_own_allocation, query_remaining_time, watch_outer_process};
use super::error::TuneError;
use super::interrupt::InterruptFlag;
use super::options::Options;
use super::runner::StepRunner;
use super::script::{LaunchMode, STOP_REQUEST, build_task_command};
use super::step::{StepOutcome, StopReason};
use super::step_log::StepLog;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The time between a request to end a step and SIGKILL for its srun.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(15);
const SCONTROL_TIMEOUT: Duration = Duration::from_secs(5);
/// The interval between queries for pending steps doubles from the first value to the second.
const MIN_QUERY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_QUERY_INTERVAL: Duration = Duration::from_secs(30);

pub struct SrunRunner<'a> {
    slurm: &'a Slurm,
    options: &'a Options,
    job_id: u32,
    log: File,
    log_path: PathBuf,
    interrupt: InterruptFlag,
    deadline: Instant,
    launch_mode: LaunchMode,
}

struct RunningStep {
    srun: Child,
    /// srun's standard input, in `LaunchMode::Script`.
    control_pipe: Option<PipeWriter>,
    /// Where the step's output starts in the log.
    log_offset: u64,
}

impl<'a> SrunRunner<'a> {
    /// Truncates the log, installs the signal handlers and starts the budget.
    pub fn new(
        slurm: &'a Slurm,
        options: &'a Options,
        job_id: u32,
        log_path: &Path,
    ) -> Result<Self, TuneError> {
        let log = File::create(log_path).and_then(|_| File::options().append(true).open(log_path));
        let log = log.map_err(|source| TuneError::Write {
            path: log_path.to_owned(),
            source,
        })?;
        let interrupt = InterruptFlag::register_handlers()?;
        if is_own_allocation() {
            watch_outer_process(interrupt.clone()).map_err(TuneError::SignalHandler)?;
        }
        let budget = query_remaining_time(slurm, job_id).unwrap_or(options.budget);
        Ok(Self {
            slurm,
            options,
            job_id,
            log,
            log_path: log_path.to_owned(),
            interrupt,
            deadline: Instant::now() + budget.min(options.budget),
            launch_mode: LaunchMode::for_command(&options.command),
        })
    }

    fn get_stop_reason(&self) -> Option<StopReason> {
        if self.interrupt.is_set() {
            return Some(StopReason::Interrupted);
        }
        (Instant::now() > self.deadline).then_some(StopReason::OutOfTime)
    }

    fn start_step(
        &self,
        label: &str,
        power_profile: &str,
        command: &[OsString],
        launch_mode: LaunchMode,
    ) -> Result<RunningStep, TuneError> {
        let metadata = writeln!(&self.log, "=== {label}: --power-profile {power_profile}")
            .and_then(|()| self.log.metadata())
            .map_err(|source| TuneError::Write {
                path: self.log_path.clone(),
                source,
            })?;
        let spawned = self.spawn_srun(power_profile, command, launch_mode);
        let (srun, control_pipe) = spawned.map_err(to_srun_error)?;
        Ok(RunningStep {
            srun,
            control_pipe,
            log_offset: metadata.len(),
        })
    }

    fn spawn_srun(
        &self,
        power_profile: &str,
        command: &[OsString],
        launch_mode: LaunchMode,
    ) -> io::Result<(Child, Option<PipeWriter>)> {
        let mut srun = Command::new(self.slurm.program("srun"));
        // One failed rank must not leave the others waiting for it.
        srun.arg("--kill-on-bad-exit=1")
            .args(&self.options.srun_options)
            .arg(format!("--power-profile={power_profile}"))
            .env(STEP_REPORT_VARIABLE, "1")
            .stderr(self.log.try_clone()?)
            // srun responds to a terminal's first Ctrl-C with a status line, and continues.
            .process_group(0);
        let control_pipe = match launch_mode {
            LaunchMode::Tasks => {
                srun.arg("--").args(command);
                srun.stdin(Stdio::null()).stdout(self.log.try_clone()?);
                None
            }
            LaunchMode::Script => {
                // With --overlap the job's resources stay available to the script's own steps.
                srun.args(["--overlap", "--mpi=none", "--cpu-bind=none", "--"]);
                srun.args(build_task_command(command));
                let (reader, writer) = io::pipe()?;
                srun.stdin(reader).stdout(writer.try_clone()?);
                Some(writer)
            }
        };
        Ok((srun.spawn()?, control_pipe))
    }

    /// Waits for the step, or terminates it on an interruption or at the deadline.
    fn finish_step(&self, mut step: RunningStep) -> Result<StepOutcome, TuneError> {
        let exit_status = loop {
            if let Some(reason) = self.get_stop_reason() {
                step.terminate()?;
                return Ok(StepOutcome::Stopped(reason));
            }
            if let Some(status) = step.wait_with_timeout(POLL_INTERVAL)? {
                break status;
            }
        };
        let log = File::open(&self.log_path).and_then(|mut file| {
            file.seek(SeekFrom::Start(step.log_offset))?;
            StepLog::parse(BufReader::new(file), self.options.throughput.as_ref())
        });
        let log = log.map_err(|source| TuneError::Read {
            path: self.log_path.clone(),
            source,
        })?;
        Ok(StepOutcome::Finished(log.into_measurement(exit_status)))
    }

    /// Whether the command called srun, which waits forever for the resources that `step` holds.
    /// Returns false once `step` has exited or must be stopped.
    fn detect_deadlock(
        &self,
        step: &mut RunningStep,
        initial_count: usize,
    ) -> Result<bool, TuneError> {
        let mut interval = MIN_QUERY_INTERVAL;
        let mut next_query = Instant::now() + interval;
        while self.get_stop_reason().is_none() && step.wait_with_timeout(POLL_INTERVAL)?.is_none() {
            if Instant::now() >= next_query {
                if self.count_pending_steps() > initial_count {
                    return Ok(true);
                }
                interval = (2 * interval).min(MAX_QUERY_INTERVAL);
                next_query = Instant::now() + interval;
            }
        }
        Ok(false)
    }

    /// The job's steps that wait for resources; 0 if scontrol fails.
    fn count_pending_steps(&self) -> usize {
        let arguments = ["--oneliner", "show", "step", &self.job_id.to_string()];
        let output =
            (self.slurm.with_timeout(SCONTROL_TIMEOUT)).run_command("scontrol", &arguments);
        output.map_or(0, |steps| steps.matches(" State=PENDING ").count())
    }
}

impl StepRunner for SrunRunner<'_> {
    fn run_probe(&mut self, power_profile: &str) -> Result<StepOutcome, TuneError> {
        if let Some(reason) = self.get_stop_reason() {
            return Ok(StepOutcome::Stopped(reason));
        }
        let command = ["true".into()];
        self.finish_step(self.start_step("probe", power_profile, &command, LaunchMode::Tasks)?)
    }

    fn run_command(
        &mut self,
        run_number: usize,
        power_profile: &str,
    ) -> Result<StepOutcome, TuneError> {
        if let Some(reason) = self.get_stop_reason() {
            return Ok(StepOutcome::Stopped(reason));
        }
        let may_deadlock = run_number == 1 && self.launch_mode == LaunchMode::Tasks;
        let pending_count = may_deadlock.then(|| self.count_pending_steps());
        let (label, command) = (format!("run {run_number}"), &self.options.command);
        let mut step = self.start_step(&label, power_profile, command, self.launch_mode)?;
        if let Some(pending_count) = pending_count
            && self.detect_deadlock(&mut step, pending_count)?
        {
            step.terminate()?;
            self.launch_mode = LaunchMode::Script;
            return self.run_command(run_number, power_profile);
        }
        self.finish_step(step)
    }

    fn remaining_time(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn launch_mode(&self) -> LaunchMode {
        self.launch_mode
    }
}

impl RunningStep {
    fn wait_with_timeout(&mut self, timeout: Duration) -> Result<Option<ExitStatus>, TuneError> {
        let deadline = Instant::now() + timeout;
        loop {
            let status = self.srun.try_wait().map_err(to_srun_error)?;
            if status.is_some() || Instant::now() >= deadline {
                return Ok(status);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn terminate(&mut self) -> Result<(), TuneError> {
        // Once srun is reaped, its process ID may belong to another process.
        if self.wait_with_timeout(Duration::ZERO)?.is_some() {
            return Ok(());
        }
        // Both requests fail only if srun has exited meanwhile.
        if let Some(pipe) = &mut self.control_pipe {
            let _ = pipe.write_all(STOP_REQUEST);
        } else {
            let _ = kill(Pid::from_raw(self.srun.id() as i32), Signal::SIGTERM);
        }
        if self.wait_with_timeout(TERMINATION_TIMEOUT)?.is_none() {
            (self.srun.kill().and_then(|()| self.srun.wait())).map_err(to_srun_error)?;
        }
        Ok(())
    }
}

fn to_srun_error(source: io::Error) -> TuneError {
    TuneError::Subprocess {
        program: "srun",
        source,
    }
}
