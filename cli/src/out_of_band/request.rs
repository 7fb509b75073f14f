//! From the arguments of `gpupower limit` to an action on the BMCs.

use gpupower_base::time::get_current_time;
use gpupower_node::limit::{LimitAction, LimitPeriod, LimitRequest};
use gpupower_node::site::LimitName;
use gpupower_profiles::Power;
use gpupower_redfish::{Action, Limit, Origin, Selector};

pub struct Request {
    pub action: Action,
    pub is_dry_run: bool,
}

pub fn build_limit(
    name: &LimitName,
    period: LimitPeriod,
    value: Option<Power>,
    is_total: bool,
) -> Limit {
    Limit {
        name: name.to_string(),
        value,
        is_total,
        start: period.start,
        end: period.end.map(|end| end.to_timestamp(get_current_time())),
        ..Limit::default()
    }
}

impl Request {
    pub fn for_limit(limit: Limit, workload_profiles: Vec<String>, is_dry_run: bool) -> Self {
        let action = Action::Set(Limit {
            workload_profiles,
            ..limit
        });
        Self { action, is_dry_run }
    }
}

impl From<&LimitAction> for Request {
    fn from(in_band: &LimitAction) -> Self {
        let action = match in_band {
            LimitAction::Set { request, .. } => {
                let LimitRequest {
                    start,
                    end,
                    value,
                    is_total,
                    ..
                } = *request;
                let period = LimitPeriod { start, end };
                Action::Set(build_limit(&request.name, period, Some(value), is_total))
            }
            LimitAction::Clear { name, .. } => Action::Clear(Selector {
                name: name.as_ref().map(LimitName::to_string),
                origins: &[Origin::Command, Origin::Fallback],
            }),
            LimitAction::Show => Action::Show,
        };
        let is_dry_run = in_band.is_dry_run();
        Self { action, is_dry_run }
    }
}
