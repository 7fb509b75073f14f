//! The sums that a report keeps for each group.

use std::ops::AddAssign;

use gpupower_profiles::Profile;
use serde::{Deserialize, Serialize};

use super::node_totals::NodeTotals;
use crate::rates::{Charge, Rate, add_known};
use crate::run::{PowerSample, Run};
use crate::savings::Savings;

/// The profile of a run without a record. No profile can have this name.
pub(super) const NO_RECORD: &str = "(no record)";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub job_count: u64,
    /// Jobs without a record, or without a valid reading in it.
    pub unmeasured_count: u64,
    /// Jobs whose energy lacks a node or a GPU.
    pub undercounted_count: u64,
    pub energy_j: Option<u64>,
    pub charge: Charge,
    pub gpu_seconds: f64,
    pub idle_gpu_seconds: Option<f64>,
    pub power: PowerSample,
    /// The energy drawn under no profile, apart from jobs whose GPUs were all idle.
    pub unprofiled_j: u64,
    /// `None` without a self-tuning job.
    pub savings: Option<Savings>,
    pub nodes: NodeTotals,
}

impl AddAssign<&Self> for Totals {
    fn add_assign(&mut self, other: &Self) {
        self.job_count += other.job_count;
        self.unmeasured_count += other.unmeasured_count;
        self.undercounted_count += other.undercounted_count;
        if let Some(joules) = other.energy_j {
            self.energy_j = Some(joules.saturating_add(self.energy_j.unwrap_or(0)));
        }
        self.charge += other.charge;
        self.gpu_seconds += other.gpu_seconds;
        self.idle_gpu_seconds = add_known(self.idle_gpu_seconds, other.idle_gpu_seconds);
        self.power.add_share(other.power, 1.0);
        self.unprofiled_j = self.unprofiled_j.saturating_add(other.unprofiled_j);
        self.nodes += other.nodes;
        if let Some(savings) = other.savings {
            *self.savings.get_or_insert_default() += savings;
        }
    }
}

/// A run's totals under each profile that it ran under. They add up to the run's exactly. The
/// last item is the record's own profile, and has the job count, the savings and the nodes' energy.
pub(super) fn split_by_profile<'a>(run: &'a Run, rate: &Rate) -> Vec<(&'a str, Totals)> {
    let (record, power) = (run.record(), run.compute_power_sample().unwrap_or_default());
    let main_profile = record.map_or(NO_RECORD, |record| &record.profile);
    let is_idle = record.is_some_and(|record| record.idle_gpus >= record.gpus);
    let to_share = |profile: &'a str, energy_j: Option<u64>, time_share: f64| {
        let joules = energy_j.map(|joules| joules as f64);
        let is_unprofiled = profile.eq_ignore_ascii_case(Profile::NONE) && !is_idle;
        let totals = Totals {
            energy_j,
            charge: joules
                .map(|joules| rate.compute_charge(joules))
                .unwrap_or_default(),
            gpu_seconds: run.compute_gpu_seconds() * time_share,
            idle_gpu_seconds: run
                .compute_idle_gpu_seconds()
                .map(|seconds| seconds * time_share),
            power: PowerSample {
                joules: joules.filter(|_| power.gpu_seconds > 0.0).unwrap_or(0.0),
                gpu_seconds: power.gpu_seconds * time_share,
            },
            unprofiled_j: energy_j.filter(|_| is_unprofiled).unwrap_or(0),
            ..Totals::default()
        };
        (profile, totals)
    };

    let segments = record.map_or(&[][..], |record| &record.segments);
    let total_ms: f64 = segments.iter().map(|segment| segment.gpu_ms as f64).sum();
    let (mut remaining_j, mut remaining_share, mut shares) = (run.energy_j(), 1.0, Vec::new());
    for segment in segments
        .iter()
        .filter(|s| !s.profile.eq_ignore_ascii_case(main_profile))
    {
        let energy_j = segment
            .energy
            .map(|energy| energy.joules())
            .min(remaining_j);
        let time_share = segment.gpu_ms as f64 / total_ms.max(1.0);
        remaining_j = remaining_j.map(|joules| joules - energy_j.unwrap_or(0));
        remaining_share -= time_share;
        shares.push(to_share(&segment.profile, energy_j, time_share));
    }
    let (profile, main_share) = to_share(main_profile, remaining_j, remaining_share.max(0.0));
    let main_share = Totals {
        job_count: 1,
        unmeasured_count: remaining_j.is_none().into(),
        undercounted_count: (remaining_j.is_some() && run.is_undercounted()).into(),
        savings: record.and_then(|record| Savings::from_record(record, rate)),
        nodes: record
            .map(|record| NodeTotals::from_record(record, rate))
            .unwrap_or_default(),
        ..main_share
    };
    shares.push((profile, main_share));
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::run::tests::build_row;

    const RATE: Rate = Rate {
        from: None,
        price_per_kwh: Some(0.5),
        co2_kg_per_kwh: None,
        pue: Some(2.0),
    };

    #[test]
    fn each_profile_is_credited_with_its_own_segments() {
        let keys = "energy_j=3600000 avg_w=500 \
            segments=profile:low,gpu_ms:25,mj:360000000/profile:none,gpu_ms:75,mj:3240000000";
        let run = build_row(0, 3600, 2, keys).into();
        let [("low", low), ("none", none)] = split_by_profile(&run, &RATE)[..] else {
            panic!("expected two profiles");
        };
        assert_eq!(
            (low.energy_j, low.gpu_seconds, low.job_count),
            (Some(360_000), 1800.0, 0)
        );
        assert_eq!(
            (none.unprofiled_j, none.gpu_seconds, none.job_count),
            (3_240_000, 5400.0, 1)
        );
        assert_eq!(
            (low.charge.cost, low.power.compute_mean_watts()),
            (Some(0.1), Some(200))
        );
    }

    #[test]
    fn node_energy_counts_once_and_only_for_the_jobs_that_have_it() {
        let mut sum = Totals::default();
        for (keys, consumed_energy_j) in [
            (
                "node_energy_j=300 cpu_energy_j=40 segments=profile:a,gpu_ms:1,mj:9000",
                None,
            ),
            ("node_energy_source=slurm", Some(500)),
            ("cpu_energy_j=50", Some(7000)),
            ("node_energy_j=7000 nodes=1/2", None),
        ] {
            let mut row = build_row(0, 100, 2, &format!("energy_j=100 {keys}"));
            row.consumed_energy_j = consumed_energy_j;
            for (_, share) in split_by_profile(&row.into(), &RATE) {
                sum += &share;
            }
        }
        let NodeTotals {
            node,
            gpu_j,
            cpu,
            memory,
            ..
        } = sum.nodes;
        assert_eq!(
            (node.get_joules(), node.job_count, gpu_j),
            (Some(800), 2, 200)
        );
        assert_eq!((cpu.get_joules(), memory.get_joules()), (Some(90), None));
        assert_eq!((sum.energy_j, sum.job_count), (Some(400), 4));
    }

    proptest! {
        #[test]
        fn shares_add_up_to_the_run(
            energy_j in 0..1_000_000_u64,
            segments in prop::collection::vec(("none|a|b", 0..9999_u64, 0..900_000_000_u64), 1..6),
        ) {
            let to_text = |(name, ms, mj): &(String, u64, u64)| format!("profile:{name},gpu_ms:{ms},mj:{mj}");
            let segments: Vec<_> = segments.iter().map(to_text).collect();
            let keys = format!("energy_j={energy_j} segments={}", segments.join("/"));
            let (run, mut sum) = (build_row(0, 100, 2, &keys).into(), Totals::default());
            for (_, share) in split_by_profile(&run, &RATE) {
                sum += &share;
            }
            prop_assert_eq!((sum.energy_j, sum.job_count), (Some(energy_j), 1));
            prop_assert!((sum.gpu_seconds - 200.0).abs() < 1e-9);
        }
    }
}
