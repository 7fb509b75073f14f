//! From the budget, the boards and the profiles to the license count and each job's demand. Pure.

use std::collections::BTreeMap;

use gpupower_base::instinct::count_board_dies;
use gpupower_base::text::fold_name;
use gpupower_base::{Capabilities, Milliwatts, PowerRange};
use gpupower_config::{Admission, Config};
use gpupower_profiles::{Attribute, JobAttributes, LookupError, Profile, Values, resolve_profile};
use gpupower_slurm::GpuNode;
use jiff::Timestamp;
use serde::Serialize;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("Slurm lists no node with GPUs")]
    NoGpuNodes,
    #[error(
        "the GPU model of node {0} is unknown; run this on a GPU node, or add its partition to \
         models in [admission]"
    )]
    UnknownBoard(String),
    #[error("the power limit of {0} cannot be set")]
    FixedLimit(String),
    #[error(
        "the budget of {budget} is not above the {minimum_w} W that the minimum limits of \
         {gpu_count} GPUs add up to"
    )]
    BudgetTooLow {
        budget: Milliwatts,
        minimum_w: u64,
        gpu_count: u64,
    },
}

/// The field names are JSON keys.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct AdmissionPlan {
    pub license: String,
    pub budget_w: u64,
    pub gpu_count: u64,
    /// The sum of all GPUs' minimum limits, which needs no license.
    pub minimum_w: u64,
    pub license_count: u64,
    pub partitions: BTreeMap<String, PartitionPlan>,
}

/// Where a partition's nodes differ, each value is the one that gives a job the most watts.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct PartitionPlan {
    pub gpus_per_node: u64,
    /// Slurm's GPUs on one board. The limits are those of a board.
    pub gpus_per_board: u64,
    pub minimum_limit_w: u64,
    /// The board's default limit, to which a percentage refers.
    pub board_limit_w: u64,
    /// A key of `profile_limits_w`.
    pub default_profile: String,
    /// By folded profile name.
    pub profile_limits_w: BTreeMap<String, u64>,
}

/// A job of which only the partition is known, so that no rule for a user or an account matches.
struct PartitionJob<'a>(&'a str);

impl JobAttributes for PartitionJob<'_> {
    fn get_name(&self, attribute: Attribute) -> Result<Option<String>, LookupError> {
        Ok((attribute == Attribute::Partition).then(|| self.0.to_owned()))
    }

    fn get_parent_accounts(&self) -> Result<Vec<String>, LookupError> {
        Ok(Vec::new())
    }

    fn is_in_group(&self, _: &str) -> bool {
        false
    }
}

fn round_up_to_watts(power: Milliwatts) -> u64 {
    power.0.div_ceil(1000)
}

fn get_power_range(board: &Capabilities) -> Result<PowerRange, PlanError> {
    (board.power_range).ok_or_else(|| PlanError::FixedLimit(board.name.clone()))
}

impl PartitionPlan {
    fn new(config: &Config, partition: &str) -> Self {
        // A window's default profile depends on the job's start time, which is unknown at submission.
        let mut config = config.clone();
        config.windows.clear();
        let decision = config.select_for_job(&PartitionJob(partition), None, Timestamp::UNIX_EPOCH);
        let default_profile = decision.selection.map(|selection| selection.profile.name);
        Self {
            gpus_per_node: 0,
            gpus_per_board: u64::MAX,
            minimum_limit_w: u64::MAX,
            board_limit_w: 0,
            default_profile: fold_name(default_profile.as_deref().unwrap_or(Profile::NONE))
                .collect(),
            profile_limits_w: BTreeMap::new(),
        }
    }

    fn add_board(&mut self, config: &Config, board: &Capabilities) -> Result<(), PlanError> {
        let range = get_power_range(board)?;
        let resolve = |profile| resolve_profile(profile, &Values::default(), board).target;
        let declared = config
            .baseline()
            .and_then(|site| resolve(site).settings.limit);
        let baseline = declared.unwrap_or(range.default);
        let limits = config.catalog().profiles().map(|profile| {
            let target = resolve(profile);
            let limit =
                (target.settings.limit).filter(|&limit| target.may_raise || limit < baseline);
            (profile.name.as_str(), limit.unwrap_or(baseline))
        });
        for (name, limit) in limits.chain([(Profile::NONE, baseline)]) {
            let entry = self.profile_limits_w.entry(fold_name(name).collect());
            let highest = entry.or_default();
            *highest = round_up_to_watts(limit).max(*highest);
        }
        self.gpus_per_board = self.gpus_per_board.min(count_board_dies(&board.name));
        self.minimum_limit_w = self.minimum_limit_w.min(range.min.0 / 1000);
        self.board_limit_w = self.board_limit_w.max(round_up_to_watts(range.default));
        Ok(())
    }
}

impl AdmissionPlan {
    /// A node has the boards that `admission.models` gives its partitions, or else `local_boards`.
    pub fn compute(
        config: &Config,
        admission: &Admission,
        nodes: &BTreeMap<String, GpuNode>,
        local_boards: &[Capabilities],
    ) -> Result<Self, PlanError> {
        let models = admission.models.iter();
        let models: BTreeMap<_, _> = models
            .map(|(partition, board)| (partition, board.get_capabilities()))
            .collect();
        let (mut gpu_count, mut minimum_w) = (0, 0);
        let mut partition_nodes = BTreeMap::<_, (u64, Vec<&Capabilities>)>::new();
        for (name, node) in nodes {
            let declared = node.partitions.iter().filter_map(|name| models.get(name));
            let mut boards: Vec<_> = declared.collect();
            if boards.is_empty() {
                boards.extend(local_boards);
            }
            let mut node_minimum_w = None;
            for board in &boards {
                let board_count = node.gpu_count.div_ceil(count_board_dies(&board.name));
                let watts = board_count * round_up_to_watts(get_power_range(board)?.min);
                node_minimum_w = node_minimum_w.max(Some(watts));
            }
            minimum_w += node_minimum_w.ok_or_else(|| PlanError::UnknownBoard(name.clone()))?;
            gpu_count += node.gpu_count;
            for partition in &node.partitions {
                let (gpus_per_node, distinct_boards) =
                    partition_nodes.entry(partition).or_default();
                *gpus_per_node = node.gpu_count.max(*gpus_per_node);
                for board in &boards {
                    if !distinct_boards.contains(board) {
                        distinct_boards.push(board);
                    }
                }
            }
        }
        let mut partitions = BTreeMap::new();
        for (name, (gpus_per_node, boards)) in partition_nodes {
            let mut partition = PartitionPlan {
                gpus_per_node,
                ..PartitionPlan::new(config, name)
            };
            for board in boards {
                partition.add_board(config, board)?;
            }
            partitions.insert(name.clone(), partition);
        }
        let budget_w = admission.budget.0 / 1000;
        match budget_w.saturating_sub(minimum_w) {
            _ if gpu_count == 0 => Err(PlanError::NoGpuNodes),
            0 => Err(PlanError::BudgetTooLow {
                budget: admission.budget,
                minimum_w,
                gpu_count,
            }),
            license_count => Ok(Self {
                license: admission.license.clone(),
                budget_w,
                gpu_count,
                minimum_w,
                license_count,
                partitions,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use gpupower_profiles::{Catalog, KnownBoard};

    use super::*;

    /// Node `a1` has 4 GPUs and `h1` has 8. Partition `all` has both.
    fn compute_plan(settings: &str, local_model: Option<&str>) -> Result<AdmissionPlan, PlanError> {
        let config = Config::from_text(settings).unwrap();
        let config = config.with_catalog(Catalog::from_text("").unwrap());
        let nodes =
            [("a1", 4, "ampere"), ("h1", 8, "hopper")].map(|(name, gpu_count, partition)| {
                let partitions = vec![partition.to_owned(), "all".to_owned()];
                (
                    name.to_owned(),
                    GpuNode {
                        gpu_count,
                        partitions,
                        ..GpuNode::default()
                    },
                )
            });
        let board = local_model.map(|model| KnownBoard::find(model).unwrap().get_capabilities());
        let admission = config.admission.as_ref().unwrap();
        AdmissionPlan::compute(&config, admission, &nodes.into(), board.as_slice())
    }

    #[test]
    fn license_count_is_the_budget_above_every_boards_minimum() {
        let settings = "[admission]\nbudget = '5kW'\nmodels = { ampere = 'A100' }
            [[defaults]]\nprofile = 'MAX-Q-Training'\npartitions = ['hopper']
            [[defaults]]\nprofile = 'MAX-Q-HPC'\nusers = ['alice']";
        let plan = compute_plan(settings, Some("H100")).unwrap();
        assert_eq!((plan.minimum_w, plan.license_count), (2000, 3000));
        let summarize = |name: &str| {
            let partition = &plan.partitions[name];
            let default_limit_w = partition.profile_limits_w[&partition.default_profile];
            (
                partition.gpus_per_node,
                partition.minimum_limit_w,
                default_limit_w,
            )
        };
        assert_eq!(
            ["ampere", "hopper", "all"].map(summarize),
            [(4, 100, 400), (8, 200, 595), (8, 100, 700)]
        );
    }

    #[test]
    fn board_with_two_dies_has_one_minimum_limit() {
        let plan = compute_plan("[admission]\nbudget = '5kW'", Some("MI250X")).unwrap();
        let partition = &plan.partitions["all"];
        assert_eq!((plan.gpu_count, partition.gpus_per_board), (12, 2));
        assert_eq!(plan.minimum_w, 6 * partition.minimum_limit_w);
    }

    #[test]
    fn declared_baseline_bounds_every_profile() {
        let settings = "[admission]\nbudget = '5kW'\n[baseline]\npower_limit = '500W'";
        let plan = compute_plan(settings, Some("H100")).unwrap();
        let limits = &plan.partitions["hopper"].profile_limits_w;
        assert_eq!(limits.values().max(), Some(&500));
        assert_eq!(limits["max-q-hpc-memory"], 490);
    }

    #[test]
    fn low_budget_and_unknown_board_are_errors() {
        let settings = "[admission]\nbudget = '2400W'";
        assert_eq!(
            compute_plan(settings, Some("H100"))
                .unwrap_err()
                .to_string(),
            "the budget of 2400 W is not above the 2400 W that the minimum limits of 12 GPUs add up to"
        );
        let unknown_board = PlanError::UnknownBoard("a1".to_owned());
        assert_eq!(compute_plan(settings, None), Err(unknown_board));
    }
}
