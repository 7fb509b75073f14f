//! One schedule: rounds of concurrent operations, and what happens to the node between them.

use std::time::Duration;

use fastrand::Rng;
use nvml_sim::{DriverModel, NodeSpec, Sim};

use super::environment::{self, ConfigError};
use super::injection::generate_fault;
use super::operation::{Action, Job, Operation};
use super::oracle::Oracle;
use super::processes::KillTarget;
use super::{AMD_INTERVAL, GPU_COUNT, Summary};

const ROUND_COUNT: usize = 12;
const PROFILE_OPTIONS: [Option<&str>; 8] = [
    None,
    None,
    Some("none"),
    Some("MAX-Q-Training"),
    Some("MAX-Q-Inference"),
    Some("MAX-Q-HPC"),
    Some("MAX-P-Training,power_limit=300W"),
    Some("none,power_limit=320W,max_gpu_clock=1200MHz,memory_clock=90%"),
];

pub struct Schedule<'a> {
    pub log: Vec<String>,
    rng: Rng,
    pub sim: Sim,
    pub oracle: Oracle,
    pub running_jobs: Vec<Job>,
    /// Their epilog can still arrive, late or a second time.
    ended_jobs: Vec<Job>,
    /// As under `PrologFlags=RunInJob`: a job's hooks see only its GPUs.
    confines_hooks: bool,
    has_site_prolog: bool,
    /// A reboot would now lose the only intact copy of a state file.
    has_corrupt_state: bool,
    pub summary: &'a mut Summary,
}

impl<'a> Schedule<'a> {
    pub fn new(seed: u64, summary: &'a mut Summary) -> Self {
        let mut rng = Rng::with_seed(seed);
        let has_site_prolog = rng.bool();
        environment::reset_node(has_site_prolog);
        let mut minors: Vec<u32> = (0..GPU_COUNT).collect();
        rng.shuffle(&mut minors);
        let boards = if seed.is_multiple_of(AMD_INTERVAL) {
            summary.amd_schedules += 1;
            ["MI300X", "MI300A", "MI300X", "MI300A"]
        } else {
            ["H100", "B200", "A100", "B200"]
        };
        let spec = NodeSpec::mixed(&boards)
            .minors(&minors)
            .driver(if rng.bool() { "570.86.16" } else { "590.48" })
            .driver_model(DriverModel {
                cold_init_ms: 0,
                ..DriverModel::REALISTIC
            })
            .persistence(rng.u8(..5) > 0);
        let sim = environment::create_gpus(&spec);
        Self {
            log: vec![format!(
                "{boards:?}, minors {minors:?}, persistence {}",
                spec.persistence
            )],
            oracle: Oracle::new(&sim),
            running_jobs: Vec::new(),
            ended_jobs: Vec::new(),
            confines_hooks: rng.u8(..3) == 0,
            has_site_prolog,
            has_corrupt_state: false,
            rng,
            sim,
            summary,
        }
    }

    pub fn run(&mut self) -> Result<(), String> {
        (0..self.rng.u8(..4)).for_each(|_| self.change_baseline());
        self.run_alone(Action::StartSlurmd)?;
        for _ in 0..ROUND_COUNT {
            self.disturb_node()?;
            if self.rng.bool() {
                let (minor, fault) = (self.rng.u32(..GPU_COUNT), generate_fault(&mut self.rng));
                self.log.push(format!("GPU {minor}: {fault:?}"));
                self.sim.inject_fault(minor, fault);
            }
            let operations: Vec<_> = (0..self.rng.u8(1..3))
                .filter_map(|_| self.generate_operation())
                .collect();
            let targets = [KillTarget::Process, KillTarget::Hooks, KillTarget::Agent];
            let kill = (self.rng.choice(targets).filter(|_| self.rng.u8(..4) == 0))
                .map(|target| (target, Duration::from_micros(self.rng.u64(..8000))));
            self.run_round(&operations, kill)?;
            for operation in &operations {
                if let (Action::Prolog { .. }, Some(job)) = (&operation.action, &operation.job)
                    && self.has_site_prolog
                    && self.rng.bool()
                {
                    self.run_site_prolog(job);
                }
            }
        }
        self.finish()
    }

    /// What can happen to the node between two rounds.
    fn disturb_node(&mut self) -> Result<(), String> {
        match self.rng.u8(..50) {
            0..=4 => self.change_baseline(),
            5..=10 => {
                let error = self.rng.choice(ConfigError::ALL);
                self.log.push(format!("configuration error: {error:?}"));
                environment::write_config(error);
                self.summary.config_errors += 1;
            }
            11..=16 => {
                self.log.push("the configuration is valid".into());
                environment::write_config(None);
            }
            17..=19 => {
                self.log.push("state files are corrupted".into());
                environment::corrupt_state_files();
                self.has_corrupt_state = true;
            }
            20 if !self.has_corrupt_state => {
                self.log.push("reboot".into());
                environment::reboot_node();
                self.sim.power_on();
                self.sim.edit_all(|gpu| {
                    gpu.persistence = self.oracle.gpus[gpu.minor as usize].baseline.persistence
                });
                self.oracle.reset_baselines(&self.sim);
                self.ended_jobs.append(&mut self.running_jobs);
                self.summary.reboots += 1;
                self.run_alone(Action::StartSlurmd)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Every limit that the product sets in this range is an even number of watts. These are
    /// distinct from them, and on NVIDIA they have a fraction, which AMD's driver drops.
    fn generate_external_limit_mw(&mut self) -> u32 {
        (self.rng.u32(250..390) | 1) * 1000 + if self.sim.is_amd() { 0 } else { 500 }
    }

    /// An admin's change, which must outlast the job or limit that holds the GPU.
    fn change_baseline(&mut self) {
        let (minor, limit_mw) = (self.rng.u32(..GPU_COUNT), self.generate_external_limit_mw());
        let expected = &mut self.oracle.gpus[minor as usize];
        if !expected.baseline.persistence {
            return;
        }
        // Until an interrupted write of an AMD clock is repaired, any mode counts as the product's.
        let is_clock_known = !std::mem::replace(&mut self.oracle.has_pending_repairs, true);
        self.sim.edit(minor, |gpu| {
            if let Some(amd) = gpu.amd.as_mut().filter(|_| is_clock_known) {
                amd.performance_level = ["manual", "perf_determinism"][self.rng.usize(..2)].into();
                gpu.gpu_lock = Some((500, self.rng.u32(200..400) * 5 + 1));
                expected.baseline.performance_level = Some(amd.performance_level.clone());
                expected.baseline.locks[0] = gpu.gpu_lock;
            } else if gpu.board == "B200" && !gpu.wpps.contains(&4) && self.rng.bool() {
                gpu.wpps.push(4);
                expected.baseline.workload_profiles = vec![4];
            } else {
                (gpu.limit_mw, expected.baseline.limit_mw) = (limit_mw, limit_mw);
                expected.site_prolog_limits_mw.clear();
                expected.awaits_repair = true;
            }
        });
        self.log.push(format!(
            "an admin sets GPU {minor} to {:?}",
            expected.baseline
        ));
    }

    fn run_site_prolog(&mut self, job: &Job) {
        let limit_mw = self.generate_external_limit_mw();
        for &minor in &job.gpus {
            self.sim.edit(minor, |gpu| gpu.limit_mw = limit_mw);
            let expected = &mut self.oracle.gpus[minor as usize];
            expected.site_prolog_limits_mw.push(limit_mw);
            expected.awaits_repair = true;
        }
        self.log.push(format!(
            "a site prolog sets {limit_mw} mW for job {}",
            job.id
        ));
        self.oracle.has_pending_repairs = true;
        self.summary.site_prologs += 1;
    }

    fn generate_operation(&mut self) -> Option<Operation> {
        let option = PROFILE_OPTIONS[self.rng.usize(..PROFILE_OPTIONS.len())];
        // Slurm starts no step and no epilog while the prolog runs.
        let started =
            (0..self.running_jobs.len()).filter(|&index| self.running_jobs[index].has_started);
        let job_index = self.rng.choice(started.collect::<Vec<_>>());
        let (action, job) = match self.rng.u8(..24) {
            0..=6 => (Action::Prolog { option }, Some(self.allocate_job()?)),
            7..=10 => {
                let job = self.running_jobs.remove(job_index?);
                self.ended_jobs.push(job.clone());
                self.log.push(format!("job {} ends", job.id));
                (self.rng.u8(..5) > 0).then_some((Action::Epilog, Some(job)))?
            }
            11 => (
                Action::Epilog,
                Some(self.rng.choice(&self.ended_jobs)?.clone()),
            ),
            12..=18 => {
                let job = &mut self.running_jobs[job_index?];
                let action = match job.steps.pop_if(|_| self.rng.bool()) {
                    Some(step) => Action::EndStep { step },
                    None => {
                        // A step's GPU list comes from its user, and may name any GPU.
                        let gpus = (0..GPU_COUNT).filter(|_| self.rng.bool()).collect();
                        let step = job.step_count;
                        job.steps.push(step);
                        job.step_count += 1;
                        Action::StartStep {
                            step,
                            follows_site_prolog: step == 0
                                && self.has_site_prolog
                                && job.is_tracked,
                            option,
                            gpus,
                        }
                    }
                };
                (action, Some(job.clone()))
            }
            19 | 20 => (
                Action::SetLimit {
                    watts: self.rng.u32(130..190) * 2,
                },
                None,
            ),
            21 => (Action::ClearLimit, None),
            _ => (Action::Restore, None),
        };
        let visible_gpus = match (&action, &job) {
            (_, Some(job)) if self.confines_hooks => Some(job.gpus.clone()),
            // Root's shell inside a job, as after a login through pam_slurm_adopt.
            (Action::Restore, _) if self.rng.u8(..4) == 0 => {
                job_index.map(|index| self.running_jobs[index].gpus.clone())
            }
            _ => None,
        };
        Some(Operation {
            action,
            job,
            visible_gpus,
        })
    }

    fn allocate_job(&mut self) -> Option<Job> {
        let is_free = |gpu: &u32| !self.running_jobs.iter().any(|job| job.gpus.contains(gpu));
        let gpus: Vec<u32> = (0..GPU_COUNT)
            .filter(is_free)
            .filter(|_| self.rng.bool())
            .collect();
        gpus.first()?;
        let id = (self.running_jobs.len() + self.ended_jobs.len()) as u32 + 1;
        let job = Job {
            id,
            gpus,
            is_capped: self.rng.bool(),
            ..Job::default()
        };
        self.running_jobs.push(job.clone());
        Some(job)
    }

    fn run_alone(&mut self, action: Action) -> Result<(), String> {
        self.run_round(
            &[Operation {
                action,
                job: None,
                visible_gpus: None,
            }],
            None,
        )
    }

    /// Ends every job, half of them without an epilog, and runs one repair.
    fn finish(&mut self) -> Result<(), String> {
        while let Some(job) = self.running_jobs.pop() {
            if self.rng.bool() {
                let visible_gpus = self.confines_hooks.then(|| job.gpus.clone());
                self.run_round(
                    &[Operation {
                        action: Action::Epilog,
                        job: Some(job),
                        visible_gpus,
                    }],
                    None,
                )?;
            }
        }
        environment::write_config(None);
        self.run_alone(Action::ClearLimit)?;
        self.run_alone(Action::Restore)?;
        self.oracle.check_restored(&self.sim)
    }
}
