//! Limit actions in the order in which they were issued, without those that a later one overrides.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::action::{LimitAction, LimitEnd};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct IssuedAction {
    #[serde(flatten)]
    pub action: LimitAction,
    /// By the clock of the host that added it. An earlier version stored none, which sorts first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issued: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ActionSequence(pub Vec<IssuedAction>);

impl ActionSequence {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes the actions that `action` overrides at `time`.
    pub fn remove_superseded(&mut self, action: &LimitAction, time: Timestamp) {
        (self.0).retain(|earlier| !action.supersedes(&earlier.action, time));
    }

    fn push_action(&mut self, action: IssuedAction, time: Timestamp) {
        self.remove_superseded(&action.action, time);
        self.0.push(action);
    }

    /// A duration counts from `issued`, not from when the action is performed.
    pub fn add_action(&mut self, mut action: LimitAction, issued: Timestamp) {
        // A scheduled limit that has begun since it was added overrides more than it did then.
        for earlier in std::mem::take(&mut self.0) {
            self.push_action(earlier, issued);
        }
        if let LimitAction::Set { request, .. } = &mut action {
            request.end = (request.end).map(|end| LimitEnd::At(end.to_timestamp(issued)));
        }
        // Nothing remains of an unnamed limit that has ended, so the sequence stays short.
        self.0.retain(|earlier| match &earlier.action {
            LimitAction::Set { request, .. } if request.name.is_generated() => {
                (request.end).is_none_or(|end| end.to_timestamp(issued) > issued)
            }
            _ => true,
        });
        let action = IssuedAction {
            action,
            issued: Some(issued),
        };
        self.push_action(action, issued);
    }

    /// These actions, and between them by issue time those of `performed` that one of them precedes.
    pub fn merge_performed(&self, performed: Self, now: Timestamp) -> Self {
        let (mut merged, mut own) = (Self::default(), self.0.iter().cloned().peekable());
        for later in performed.0 {
            let earlier = std::iter::from_fn(|| own.next_if(|own| own.issued <= later.issued));
            merged.0.extend(earlier);
            if !merged.is_empty() {
                merged.push_action(later, now);
            }
        }
        merged.0.extend(own);
        merged
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::time::Duration;

    use super::super::action::LimitRequest;
    use super::*;

    pub fn build_set(name: &str, value: &str, duration_s: Option<u64>) -> LimitAction {
        LimitAction::Set {
            request: LimitRequest {
                name: name.parse().unwrap(),
                value: value.parse().unwrap(),
                is_total: false,
                start: None,
                end: duration_s.map(|seconds| LimitEnd::After(Duration::from_secs(seconds))),
            },
            is_dry_run: false,
        }
    }

    pub fn build_clear(name: Option<&str>) -> LimitAction {
        LimitAction::Clear {
            name: name.map(|name| name.parse().unwrap()),
            skips_ramp: false,
            is_dry_run: false,
        }
    }

    /// Issues one of `actions` each second, and returns the indexes of those that remain.
    fn list_remaining(actions: &[LimitAction]) -> Vec<i64> {
        let mut sequence = ActionSequence::default();
        for (second, action) in (0..).zip(actions) {
            sequence.add_action(action.clone(), Timestamp::from_second(second).unwrap());
        }
        let times = sequence.0.iter().filter_map(|action| action.issued);
        times.map(Timestamp::as_second).collect()
    }

    #[test]
    fn later_action_supersedes_earlier_ones() {
        let actions = [
            build_set("a", "50%", None),
            build_clear(None),
            build_set("b", "50%", None),
            build_set("timed-00000a", "50%", Some(1)),
            build_set("c", "50%", None),
            build_set("b", "60%", None),
            build_clear(Some("c")),
        ];
        assert_eq!(list_remaining(&actions), [1, 5, 6]);
    }

    #[test]
    fn scheduled_limit_supersedes_an_active_one_only_once_it_has_begun() {
        let build_scheduled = |start_s| {
            let mut action = build_set("grid", "300W", None);
            if let LimitAction::Set { request, .. } = &mut action {
                request.start = Timestamp::from_second(start_s).ok();
            }
            action
        };
        let actions = [
            build_set("grid", "450W", None),
            build_scheduled(9),
            build_scheduled(3),
            build_set("heat", "50%", None),
        ];
        assert_eq!(list_remaining(&actions[..2]), [0, 1]);
        assert_eq!(list_remaining(&actions[..3]), [0, 2]);
        assert_eq!(list_remaining(&actions), [2, 3]);
        assert_eq!(list_remaining(&[3, 9].map(build_scheduled)), [0, 1]);
    }
}
