//! Selects the profile of a job or a step from the option's value and the site's rules.
//!
//! Nodes validate the option again, because a user can bypass the validation at submission.

use gpupower_base::text::is_same_name;
use gpupower_profiles::{
    Attribute, Catalog, CatalogError, ConfigError, FilterMatch, JobAttributes, LookupError,
    Profile, ProfileSelection, Request, RequestError, Slowdown, Values,
};
use jiff::Timestamp;

use crate::config::{Config, Mode};
use crate::rule_matching::SiteDefault;

/// Why a requested profile is not applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    InvalidRequest(#[from] RequestError),
    #[error(transparent)]
    UnavailableProfile(#[from] CatalogError),
    #[error("this site allows profile names only, without KEY=VALUE")]
    ValuesNotAllowed,
    #[error(
        "profile {profile} is not allowed for this job: it is for {} [{}] only",
        .attribute.key(),
        .allowed.join(", ")
    )]
    NotAllowed {
        profile: String,
        attribute: Attribute,
        allowed: Vec<String>,
    },
    #[error("the site fixes this job's profile to {0}")]
    FixedProfile(String),
    #[error("the site fixes this job's max_slowdown to at least {0}")]
    FixedSlowdown(Slowdown),
    #[error(transparent)]
    LookupFailed(#[from] LookupError),
    #[error(transparent)]
    InvalidConfig(Box<ConfigError>),
    #[error("this node only measures")]
    MeasureMode,
    #[error("gpupower is off on this node")]
    OffMode,
}

#[derive(Clone, Debug, Default)]
pub struct Decision {
    /// What to apply. After a refusal, it is the site's default for a job and `None` for a step.
    pub selection: Option<ProfileSelection>,
    /// The name for the record of what was requested, by the user or else by the site.
    pub requested: Option<String>,
    pub refusal: Option<Refusal>,
    /// The job or step must fail unless `selection` is applied in full.
    pub required: bool,
    /// It must fail in any case, because a required profile was refused.
    pub rejected: bool,
}

impl Decision {
    /// `is_applied` says whether `selection` is in effect on every GPU.
    pub fn must_fail(&self, is_applied: bool) -> bool {
        self.rejected || self.required && !is_applied
    }

    fn accept(selection: ProfileSelection) -> Self {
        Self {
            requested: (!selection.changes_nothing()).then(|| selection.label().to_owned()),
            required: selection.profile.required,
            selection: Some(selection),
            ..Self::default()
        }
    }

    fn refuse(requested: &str, refusal: Refusal, rejected: bool) -> Self {
        Self {
            requested: Some(requested.to_owned()),
            refusal: Some(refusal),
            rejected,
            ..Self::default()
        }
    }
}

fn is_required_and_invalid(refusal: &Refusal) -> bool {
    matches!(
        refusal,
        Refusal::UnavailableProfile(CatalogError::InvalidProfile { required: true, .. })
    )
}

/// An unknown `name` may be a misspelling of any profile in `catalog`.
pub(crate) fn may_be_required(catalog: &Catalog, name: &str) -> bool {
    match catalog.get(name) {
        Ok(profile) => profile.required,
        Err(CatalogError::InvalidProfile { required, .. }) => required,
        Err(CatalogError::UnknownProfile { .. }) => {
            let mut invalid_names = catalog.invalid_profiles().map(|(name, _)| name);
            catalog.profiles().any(|profile| profile.required)
                || invalid_names.any(|name| may_be_required(catalog, name))
        }
    }
}

/// Evaluates the allow lists of `profile` whose attribute satisfies `is_included`.
pub(crate) fn check_allow_lists(
    profile: &Profile,
    job: &dyn JobAttributes,
    is_included: impl Fn(Attribute) -> bool,
) -> Result<(), Refusal> {
    let mut lists = profile.allow_lists();
    lists.0.retain(|&(attribute, _)| is_included(attribute));
    match lists.match_job(job) {
        FilterMatch::Matched { .. } => Ok(()),
        FilterMatch::Unknown(error) => Err(error.into()),
        FilterMatch::Excluded(attribute, allowed) => Err(Refusal::NotAllowed {
            profile: profile.name.clone(),
            attribute,
            allowed: allowed.to_vec(),
        }),
    }
}

/// Under a `fixed` rule a user may only save more power, so `max_slowdown` may only grow.
fn check_fixed_rule(selection: &ProfileSelection, rule: SiteDefault) -> Result<(), Refusal> {
    let is_fixed_profile = is_same_name(rule.profile_name, &selection.profile.name);
    match (rule.lookup_error, selection.profile.find_largest_slowdown()) {
        (Some(error), _) if !is_fixed_profile || rule.is_ambiguous => Err(error.into()),
        _ if !is_fixed_profile => Err(Refusal::FixedProfile(rule.profile_name.to_owned())),
        (_, Some(site))
            if (selection.user_values.max_slowdown).is_some_and(|user| user.0.0 < site.0.0) =>
        {
            Err(Refusal::FixedSlowdown(site))
        }
        _ => Ok(()),
    }
}

impl Config {
    /// Validates everything in `option` that does not depend on the job.
    pub fn parse_option(&self, option: &str) -> Result<ProfileSelection, Refusal> {
        self.look_up_request(&self.parse_request(option)?)
    }

    fn parse_request(&self, option: &str) -> Result<Request, RequestError> {
        Request::parse(option, |name| self.catalog.contains(name))
    }

    fn look_up_request(&self, request: &Request) -> Result<ProfileSelection, Refusal> {
        let profile = self.catalog.get(&request.name)?;
        if request.values != Values::default() && !self.allow_user_values {
            return Err(Refusal::ValuesNotAllowed);
        }
        let user_values = request.values;
        Ok(ProfileSelection {
            profile,
            user_values,
        })
    }

    fn check_mode(&self, mode: Mode) -> Result<(), Refusal> {
        match (mode, self.enforcement_error()) {
            (Mode::Enforce, _) => Ok(()),
            (_, Some(error)) => Err(Refusal::InvalidConfig(Box::new(error.clone()))),
            (Mode::Measure, None) => Err(Refusal::MeasureMode),
            (Mode::Off, None) => Err(Refusal::OffMode),
        }
    }

    /// Measure mode is for evaluating gpupower, so it fails no job unless an error caused it.
    fn honors_required(&self, mode: Mode) -> bool {
        mode == Mode::Enforce || self.enforcement_error().is_some()
    }

    fn authorize(
        &self,
        selection: &ProfileSelection,
        job: &dyn JobAttributes,
    ) -> Result<(), Refusal> {
        if let Some(error) = &self.load_state.rules_error {
            return Err(Refusal::InvalidConfig(Box::new(error.clone())));
        }
        match self.find_overriding_rule(job) {
            Some(rule) if rule.is_fixed => check_fixed_rule(selection, rule),
            _ => check_allow_lists(&selection.profile, job, |_| true),
        }
    }

    fn select_option(&self, job: &dyn JobAttributes, option: &str, mode: Mode) -> Decision {
        let look_up = |mut request: Request| {
            // Values alone lower the fixed profile, since they could not replace it.
            if !request.has_name
                && let Some(rule) = self.find_overriding_rule(job).filter(|rule| rule.is_fixed)
            {
                request.name = rule.profile_name.to_owned();
            }
            self.look_up_request(&request)
        };
        let request = self.parse_request(option).map_err(Refusal::from);
        let selection = match request.and_then(look_up) {
            Ok(selection) => selection,
            Err(refusal) => {
                let rejected = self.honors_required(mode) && is_required_and_invalid(&refusal);
                let label = Request::get_label(option).unwrap_or(Profile::NONE.to_owned());
                return Decision::refuse(&label, refusal, rejected);
            }
        };
        if selection.changes_nothing() && !self.honors_required(mode) {
            return Decision::accept(selection);
        }
        match (self.check_mode(mode)).and_then(|()| self.authorize(&selection, job)) {
            Ok(()) => Decision::accept(selection),
            Err(refusal) => {
                let rejected = self.honors_required(mode) && selection.profile.required;
                Decision::refuse(selection.label(), refusal, rejected)
            }
        }
    }

    /// Allow lists do not apply to the site's own default.
    fn select_default(&self, job: &dyn JobAttributes, time: Timestamp) -> Decision {
        let default = self
            .honors_required(self.mode)
            .then(|| self.find_default(job, time));
        let Some(default) = default.flatten() else {
            return Decision::default();
        };
        let name = default.profile_name;
        let profile = match self.catalog.get(name).map_err(Refusal::from) {
            Ok(profile) => profile,
            Err(refusal) => {
                let rejected = default.is_fixed || may_be_required(&self.catalog, name);
                return Decision::refuse(name, refusal, rejected);
            }
        };
        if let Some(error) = &default.lookup_error {
            log::warn!("{error}; assuming that the rule for profile {name} applies");
        }
        let user_values = Values::default();
        let selection = ProfileSelection {
            profile,
            user_values,
        };
        match (self.check_mode(self.mode), default.lookup_error) {
            _ if selection.changes_nothing() => Decision::default(),
            (Err(refusal), _) => Decision::refuse(name, refusal, selection.profile.required),
            (_, Some(error)) if default.is_ambiguous => Decision::refuse(name, error.into(), true),
            _ => Decision::accept(selection),
        }
    }

    /// A job without an option, or whose option is refused, gets the site's default. Pass the
    /// job's start time as `time`, so that all of its nodes see the same window.
    pub fn select_for_job(
        &self,
        job: &dyn JobAttributes,
        option: Option<&str>,
        time: Timestamp,
    ) -> Decision {
        let Some(option) = option else {
            return self.select_default(job, time);
        };
        let own = self.select_option(job, option, self.mode);
        if own.refusal.is_none() {
            return own;
        }
        let default = self.select_default(job, time);
        Decision {
            selection: default.selection,
            required: default.required,
            rejected: own.rejected || default.rejected,
            ..own
        }
    }

    /// For a step, an update of a running job, or a submission: a refusal selects nothing. With
    /// `is_enforcing` false, the job started in measure mode and stays in it.
    pub fn select_for_step(
        &self,
        job: &dyn JobAttributes,
        option: &str,
        is_enforcing: bool,
    ) -> Decision {
        let mode = match self.mode {
            _ if is_enforcing => Mode::Enforce,
            Mode::Enforce => Mode::Measure,
            mode => mode,
        };
        self.select_option(job, option, mode)
    }
}
