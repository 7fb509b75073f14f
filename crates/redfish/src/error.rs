//! No message contains a credential or free text from a BMC. None names the node or the GPU either,
//! so that equal failures can be listed together.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gpupower_base::text::quote_text;
use gpupower_config::Mode;
use gpupower_node::limit::LimitError;
use gpupower_profiles::ConfigError;

/// Why no BMC can be used.
#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error("gpupower.toml has no [bmc] table; see gpupower.toml(5)")]
    NotConfigured,
    #[error(transparent)]
    InvalidConfig(Box<ConfigError>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Why one BMC, or one of its GPUs, is not confirmed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BmcError {
    #[error("the node's name must have only letters, digits and ._-")]
    InvalidNodeName,
    #[error("setting a limit needs mode = \"enforce\", and this host's mode is \"{0}\"")]
    NotEnforcing(Mode),
    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("saved state: {0}")]
    State(#[from] io::Error),

    #[error("cannot reach the BMC: {0}")]
    Unreachable(io::Error),
    #[error("the BMC's certificate is not trusted: {0}")]
    Certificate(rustls::CertificateError),
    #[error("the BMC's certificate is not in pinned_certificate")]
    NotPinned,
    #[error("the BMC did not answer in time")]
    Timeout,
    #[error("the requests to the BMC took longer than timeout = {0:?}")]
    Deadline(Duration),
    #[error("the BMC rejected the user or password in credentials_file (HTTP 401)")]
    Unauthorized,
    #[error("the BMC's account lacks the ConfigureComponents privilege (HTTP 403)")]
    Forbidden,
    #[error("the BMC answered with a redirect (HTTP {0}), which is never followed")]
    Redirect(u16),
    #[error("the GPU is busy")]
    GpuBusy,
    #[error("the BMC timed out waiting for the GPU")]
    GpuTimeout,
    /// `message_id` is the last word of the first MessageId, and has letters only.
    #[error("the BMC answered HTTP {status} {message_id}")]
    Status { status: u16, message_id: String },
    #[error("the BMC's response is over the limit of {0} bytes")]
    ResponseTooLarge(u64),
    #[error("the BMC's response is not valid: {0}")]
    InvalidResponse(&'static str),

    #[error("the BMC lists no GPU under Systems/HGX_Baseboard_0")]
    NoGpus,
    #[error("the BMC no longer lists this GPU, so its earlier request is not restored")]
    GpuMissing,
    #[error("the BMC reports no power limit")]
    NoPowerLimit,
    #[error("a total needs every GPU, and the BMC reports no power limit for one")]
    TotalNeedsEveryGpu,
    #[error(transparent)]
    InvalidLimit(#[from] LimitError),
    #[error(
        "it is held at {0} W, and this firmware does not report whether that is the BMC's own \
         limit; if no other client sets limits, add exclusive = true to [bmc]"
    )]
    UnknownRequest(u32),
    #[error("the BMC accepted the write, but does not report it as in effect")]
    NotApplied,
    #[error("the write could not be read back: {0}")]
    NotReadBack(Box<BmcError>),
    #[error("the setting is not in effect: another client or a GPU reset may have changed it")]
    NotInEffect,
    #[error("the earlier request is not restored yet")]
    NotRestored,
    #[error("the BMC offers no workload profiles")]
    NoWorkloadProfiles,
    #[error("the BMC has no workload profile {} (choices: {choices})", quote_text(.name))]
    UnknownWorkloadProfile { name: String, choices: String },
    #[error("workload profile {0} is requested, but a conflicting one is enforced in its place")]
    WorkloadProfileConflict(String),
    #[error("another node's address leads to the same GPUs")]
    DuplicateBmc,
}

impl BmcError {
    /// Whether a write that failed this way may have taken effect, or still may.
    pub fn may_have_written(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Timeout | Self::GpuTimeout | Self::NotApplied => true,
            Self::NotReadBack(_) | Self::ResponseTooLarge(_) | Self::InvalidResponse(_) => true,
            // A BMC that forwards to the GPU tray reports its own timeout as 504.
            Self::Status { status, .. } => *status == 504,
            _ => false,
        }
    }

    /// Whether a later attempt may succeed without anyone's help.
    pub fn is_retryable(&self) -> bool {
        !matches!(
            self,
            Self::NotInEffect
                | Self::WorkloadProfileConflict(_)
                | Self::UnknownWorkloadProfile { .. }
                | Self::NoWorkloadProfiles
        )
    }
}
