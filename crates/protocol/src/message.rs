//! Requests and responses. A slurmstepd keeps its plugin across an upgrade, so the JSON of a
//! released request must stay valid.

use gpupower_base::process::ProcessIdentity;
use serde::{Deserialize, Serialize};

use crate::notice::JobNotice;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Prolog,
    Epilog,
    /// After an epilog that crashed twice: drain the node if the job's GPUs are still changed.
    Abandon,
    StepStart(StepStart),
    StepEnd {
        job: u32,
        step: u32,
        report: bool,
    },
    /// Lock the job's clocks again, after Slurm's `--gpu-freq` code has run.
    Relock {
        job: u32,
    },
    Summary {
        job: u32,
    },
    SlurmdStart,
    /// From the agent, for user `uid`. The response's message is the job's usage as JSON.
    Measure {
        job: u32,
        uid: u32,
    },
    /// From the agent, for user `uid`: replace the job's profile.
    Update {
        job: u32,
        option: String,
        uid: u32,
    },
    /// From the agent, which leaves calls to the driver to a child.
    Repair(RepairScope),
    /// From the agent: run the online controller until no claim needs it.
    Tune,
    /// From the agent, for root on another host. `body` and the response's message are JSON.
    Admin {
        service: Service,
        body: String,
    },
    /// Release 0.1.0 asked for background tasks under these names.
    #[serde(alias = "wake", alias = "deliver")]
    StartAgent,
}

/// What root on another host can request of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Service {
    Limit,
    /// Apply the limit actions that the node has missed.
    PendingLimits,
    Status,
    Check,
    /// From the budget's coordinator.
    Budget,
}

/// Sent before a step's tasks start. Without `option`, the step inherits the job's profile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepStart {
    pub job: u32,
    pub step: u32,
    pub option: Option<String>,
    /// Slurm's numbers, from the step's environment. Only the job's own count.
    pub gpus: Vec<u32>,
    /// The step's slurmstepd.
    pub owner: Option<ProcessIdentity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RepairScope {
    /// Jobs that have ended, and GPUs that no running job holds.
    #[serde(rename = "leftovers")]
    Stale,
    /// GPUs whose limit, ramp or tuning override has ended.
    Due,
    /// The GPUs of running jobs: what a site prolog has set, and undeclared clock locks.
    Started,
    /// All of those, drift and windows.
    Everything,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    #[default]
    Success,
    /// A required profile is not in effect, so the step must not run.
    Refused,
    /// A GPU is left changed and the node could not be drained.
    NeedsDrain,
    /// The request was not carried out; repeating it may succeed.
    Failed,
}

/// One line for the job's output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub text: String,
    /// Every node prints a failure; only the step's first node prints anything else.
    pub is_failure: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Response {
    pub outcome: Outcome,
    pub messages: Vec<Message>,
    /// The job's notice after a `StepStart`.
    pub notice: Option<JobNotice>,
}

impl Response {
    pub fn from_outcome(outcome: Outcome) -> Self {
        Self {
            outcome,
            ..Self::default()
        }
    }

    pub fn join_messages(&self) -> String {
        let texts = self.messages.iter().map(|message| message.text.as_str());
        Vec::from_iter(texts).join("; ")
    }

    pub fn with_message(mut self, text: impl ToString, is_failure: bool) -> Self {
        self.messages.push(Message {
            text: text.to_string(),
            is_failure,
        });
        self
    }
}
