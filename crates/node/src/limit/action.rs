//! What an admin requests of a node's limits.

use std::time::Duration;

use gpupower_profiles::Power;
use gpupower_protocol::Service;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::report::LimitReport;
use crate::cluster::NodeQuery;
use crate::site::LimitName;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitEnd {
    At(Timestamp),
    /// From when the node gets the request, so that the hosts' clocks need not agree.
    After(Duration),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitRequest {
    /// The limit replaces the one of this name.
    pub name: LimitName,
    pub value: Power,
    /// `value` is for all of the node's GPUs together.
    pub is_total: bool,
    /// `None` is at once.
    pub start: Option<Timestamp>,
    pub end: Option<LimitEnd>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitAction {
    Set {
        request: LimitRequest,
        is_dry_run: bool,
    },
    Clear {
        /// `None` is every limit, active or coming.
        name: Option<LimitName>,
        skips_ramp: bool,
        is_dry_run: bool,
    },
    Show,
}

impl LimitEnd {
    pub fn to_timestamp(self, now: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::After(duration) => now.checked_add(duration).unwrap_or(Timestamp::MAX),
        }
    }
}

impl LimitAction {
    pub fn get_name(&self) -> &'static str {
        match self {
            Self::Set { .. } => "set",
            Self::Clear { .. } => "clear",
            Self::Show => "show",
        }
    }

    pub fn is_dry_run(&self) -> bool {
        match self {
            Self::Set { is_dry_run, .. } | Self::Clear { is_dry_run, .. } => *is_dry_run,
            Self::Show => false,
        }
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Show) || self.is_dry_run()
    }

    /// Whether `earlier` has no effect from `time` on. A limit holds until its replacement begins.
    pub(super) fn supersedes(&self, earlier: &Self, time: Timestamp) -> bool {
        let name = self.get_limit_name();
        (name.is_none() || name == earlier.get_limit_name())
            && (self.get_start() <= Some(time) || self.get_start() <= earlier.get_start())
    }

    /// `None` is at once, and sorts first.
    fn get_start(&self) -> Option<Timestamp> {
        match self {
            Self::Set { request, .. } => request.start,
            Self::Clear { .. } | Self::Show => None,
        }
    }

    /// The one limit that the action is about.
    fn get_limit_name(&self) -> Option<&LimitName> {
        match self {
            Self::Set { request, .. } => Some(&request.name),
            Self::Clear { name, .. } => name.as_ref(),
            Self::Show => None,
        }
    }
}

impl NodeQuery for LimitAction {
    type Reply = LimitReport;
    const SERVICE: Service = Service::Limit;

    fn to_arguments(&self) -> Vec<String> {
        let mut arguments = vec!["limit".to_owned(), self.get_name().to_owned()];
        match self {
            Self::Set { request, .. } => {
                arguments.push(request.value.to_string());
                arguments.extend(request.start.map(|start| format!("--at={start}")));
                arguments.extend(request.end.map(|end| match end {
                    LimitEnd::At(time) => format!("--until={time}"),
                    LimitEnd::After(duration) => format!("--for={}ms", duration.as_millis()),
                }));
                arguments.extend(request.is_total.then(|| "--total".to_owned()));
            }
            Self::Clear { skips_ramp, .. } => {
                arguments.extend(skips_ramp.then(|| "--now".to_owned()))
            }
            Self::Show => {}
        }
        arguments.extend(self.get_limit_name().map(|name| format!("--name={name}")));
        arguments.extend(self.is_dry_run().then(|| "--dry-run".to_owned()));
        arguments
    }
}
