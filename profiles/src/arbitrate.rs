//! Resolves a profile to settings that one board accepts, with a note for each adjustment.

use std::fmt;

use gpupower_base::{
    Capabilities, ClockRange, Megahertz, Milliwatts, Target, WorkloadProfileInfo,
    WorkloadProfileSet, wpps,
};

use crate::profile::Profile;
use crate::quantity::{Clock, Power};
use crate::values::Values;
use crate::wpps::substitute_equivalents;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolution {
    pub target: Target,
    /// Where `target` differs from what the profile or the user stated.
    pub notes: Vec<String>,
    /// The board supports none of the profile's settings.
    pub is_unsupported: bool,
}

/// A limit or a clock in `user_values` never raises the profile's.
pub fn resolve_profile(
    profile: &Profile,
    user_values: &Values,
    board: &Capabilities,
) -> Resolution {
    let mut resolver = Resolver {
        board,
        notes: Vec::new(),
        has_unsupported_setting: false,
    };
    let values = resolver.select_values(profile);
    let mut target = Target::default();
    (target.settings.wpps, target.displaces) = resolver.resolve_workload_profiles(values.wpps);
    target.settings.limit = resolver.resolve_limit(values.power_limit, user_values.power_limit);
    target.settings.gpu_clock = resolver.resolve_gpu_clock(&values, user_values);
    target.settings.memory_clock =
        resolver.resolve_memory_clock(values.memory_clock, user_values.memory_clock);
    let max_slowdown = user_values.max_slowdown.or(values.max_slowdown);
    target.max_slowdown = max_slowdown.map(|slowdown| slowdown.0);
    // Only the site's own value may exceed the GPU's baseline.
    target.may_raise = profile.may_raise
        && (values.power_limit.is_some() || user_values.power_limit.is_none())
        && (values.max_gpu_clock.is_some() || user_values.max_gpu_clock.is_none())
        && (values.memory_clock.is_some() || user_values.memory_clock.is_none());
    Resolution {
        is_unsupported: resolver.has_unsupported_setting
            && target.is_empty()
            && max_slowdown.is_none(),
        target,
        notes: resolver.notes,
    }
}

fn get_offered_ids(board: &Capabilities) -> WorkloadProfileSet {
    board.workload_profiles.iter().map(|info| info.id).collect()
}

/// The workload profiles of `profile` for which `board` offers no equivalent.
pub fn find_missing_workload_profiles(
    profile: &Profile,
    board: &Capabilities,
) -> WorkloadProfileSet {
    let offered = get_offered_ids(board);
    substitute_equivalents(profile.get_values(&board.name).wpps, offered) - offered
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    Down,
    Up,
}

struct Resolver<'a> {
    board: &'a Capabilities,
    notes: Vec<String>,
    has_unsupported_setting: bool,
}

impl Resolver<'_> {
    fn add_note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    fn skip_unsupported<T>(&mut self, note: impl Into<String>) -> Option<T> {
        self.add_note(note);
        self.has_unsupported_setting = true;
        None
    }

    /// Using `without_wpps` is the profile's intended behaviour, so it gets no note.
    fn select_values(&mut self, profile: &Profile) -> Values {
        let mut values = profile.get_values(&self.board.name);
        let missing = find_missing_workload_profiles(profile, self.board);
        if !missing.is_empty() {
            if let Some(fallback) = profile.get_fallback_values(&self.board.name) {
                values = fallback;
            } else {
                let names = wpps::format_names(missing);
                self.skip_unsupported::<()>(format!("the board does not offer WPPS {names}"));
            }
        }
        values.wpps = substitute_equivalents(values.wpps, get_offered_ids(self.board));
        values
    }

    fn select_lower<T: Ord + Copy + fmt::Display>(
        &mut self,
        key: &str,
        site: Option<T>,
        user: Option<T>,
    ) -> Option<T> {
        if let Some((site, user)) = site.zip(user).filter(|(site, user)| user > site) {
            self.add_note(format!("{key} {user} cannot raise the profile's {site}"));
        }
        site.into_iter().chain(user).min()
    }

    /// As the driver does: in order of priority, dropping what conflicts with an earlier one.
    /// Returns the workload profiles to set, and those that conflict with them.
    fn resolve_workload_profiles(
        &mut self,
        requested: WorkloadProfileSet,
    ) -> (WorkloadProfileSet, WorkloadProfileSet) {
        let conflict = |a: &WorkloadProfileInfo, b: &WorkloadProfileInfo| {
            a.id != b.id && (a.conflicts.contains(b.id) || b.conflicts.contains(a.id))
        };
        let mut infos = self.board.workload_profiles.clone();
        infos.sort_by_key(|info| info.priority);
        let mut selected: Vec<&WorkloadProfileInfo> = Vec::new();
        for info in infos.iter().filter(|info| requested.contains(info.id)) {
            match selected.iter().find(|earlier| conflict(earlier, info)) {
                Some(earlier) => self.add_note(format!(
                    "WPPS {} is dropped: it conflicts with {}, which has priority",
                    wpps::get_name(info.id),
                    wpps::get_name(earlier.id)
                )),
                None => selected.push(info),
            }
        }
        let displaced = (infos.iter()).filter(|info| selected.iter().any(|s| conflict(s, info)));
        (
            selected.iter().map(|info| info.id).collect(),
            displaced.map(|info| info.id).collect(),
        )
    }

    fn resolve_limit(&mut self, site: Option<Power>, user: Option<Power>) -> Option<Milliwatts> {
        site.or(user)?;
        let Some(range) = self.board.power_range else {
            return self.skip_unsupported("the board's power limit cannot be set");
        };
        let [site, user] = [site, user].map(|power| Some(power?.to_milliwatts(range.default)));
        let requested = self.select_lower("power_limit", site, user)?;
        let limit = requested.max(range.min).min(range.max);
        if limit != requested {
            let bound = if limit > requested {
                "below the board's minimum"
            } else {
                "above the board's maximum"
            };
            self.add_note(format!(
                "power_limit {requested} is {bound}, so {limit} is used"
            ));
        }
        Some(limit)
    }

    /// The lower of the two clocks, rounded to one of `steps`, which ascend. Only an absolute
    /// clock gets a note for that, since a percentage is not expected to hit a step.
    fn resolve_clock(
        &mut self,
        key: &str,
        clocks: [Option<Clock>; 2],
        (steps, max_clock): (&[Megahertz], Option<Megahertz>),
        rounding: Rounding,
    ) -> Option<Megahertz> {
        let [site, user] = clocks.map(|clock| clock?.to_megahertz(max_clock));
        let requested = self.select_lower(key, site, user)?;
        let step = match rounding {
            Rounding::Up => (steps.iter().find(|&&step| step >= requested)).or(steps.last()),
            Rounding::Down => (steps.iter().rfind(|&&step| step <= requested)).or(steps.first()),
        };
        let step = step.copied();
        let step = step.unwrap_or(requested.min(max_clock.unwrap_or(requested)));
        if step != requested && clocks.contains(&Some(Clock::Absolute(requested))) {
            self.add_note(format!(
                "{key} {requested} is not a step of this board, so {step} is used"
            ));
        }
        Some(step)
    }

    /// A board that lists no steps, such as a GB10, may still accept a lock.
    fn resolve_gpu_clock(&mut self, site: &Values, user: &Values) -> Option<ClockRange> {
        if user.min_gpu_clock.is_some() && site.min_gpu_clock.is_none() {
            self.add_note("min_gpu_clock is ignored: the profile has no floor to lower");
        }
        (site.min_gpu_clock.or(site.max_gpu_clock)).or(user.max_gpu_clock)?;
        let steps = &self.board.gpu_clocks[..];
        let max_clock = steps.last().copied().or(self.board.max_gpu_clock);
        let range = (steps, max_clock);
        let ceilings = [site.max_gpu_clock, user.max_gpu_clock];
        let ceiling = self.resolve_clock("max_gpu_clock", ceilings, range, Rounding::Down);
        let Some(max) = ceiling.or(max_clock) else {
            return self.skip_unsupported(
                "the clock cannot be locked: the board reports no highest clock",
            );
        };
        let floors = [
            site.min_gpu_clock,
            site.min_gpu_clock.and(user.min_gpu_clock),
        ];
        let floor = self.resolve_clock("min_gpu_clock", floors, range, Rounding::Up);
        let min = floor.or(steps.first().copied()).unwrap_or_default();
        if min > max {
            self.add_note(format!(
                "min_gpu_clock {min} is lowered to the ceiling of {max}"
            ));
        }
        let min = min.min(max);
        Some(ClockRange { min, max })
    }

    fn resolve_memory_clock(
        &mut self,
        site: Option<Clock>,
        user: Option<Clock>,
    ) -> Option<Megahertz> {
        site.or(user)?;
        let steps = &self.board.memory_clocks[..];
        let [_, .., max_clock] = *steps else {
            return self.skip_unsupported("the board has no choice of memory clocks");
        };
        let range = (steps, Some(max_clock));
        self.resolve_clock("memory_clock", [site, user], range, Rounding::Down)
    }
}
