//! Finding a node record's run. Slurm reuses job IDs, and a requeued job keeps its ID.

use gpupower_slurm::{MAX_CLOCK_SKEW_SECONDS, Row, Run, hostlist, split_runs};

use crate::record::NodeRecord;
use crate::spool::RunIdentity;

/// Slurm's times are whole seconds, and a prolog starts slightly after its run.
const TOLERANCE_SECONDS: i64 = 2;

pub(super) struct RunMatch<'a> {
    pub run: Run<'a>,
    /// If false, a better match may still be on its way from the controller to the database.
    pub is_certain: bool,
}

struct Candidate<'a> {
    run: Run<'a>,
    /// Seconds from the run's start to the prolog's.
    start_offset: i64,
    /// Seconds by which the prolog's start lies outside the run.
    distance: i64,
    /// The number of earlier runs with the job ID.
    ordinal: u32,
    /// The number of requeued runs that directly precede it. A reused ID starts again from 0.
    requeue_count: u32,
}

fn list_candidates<'a>(rows: &'a [Row], job: u32, started_at: i64) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    let mut requeue_count = 0;
    for (ordinal, run) in (0..).zip(split_runs(rows).filter(|run| run.first().raw_id == job)) {
        if let Some(start) = run.first().start {
            let after_end = run.end().map_or(0, |end| started_at - end);
            candidates.push(Candidate {
                run,
                start_offset: started_at - start,
                distance: (start - started_at).max(after_end).max(0),
                ordinal,
                requeue_count,
            });
        }
        requeue_count = if run.may_requeue() {
            requeue_count + 1
        } else {
            0
        };
    }
    candidates
}

/// `excluded_runs` are the database indexes of runs that are known not to be the record's.
pub(super) fn find_matching_run<'a>(
    rows: &'a [Row],
    record: &NodeRecord,
    identity: &RunIdentity,
    excluded_runs: &[u64],
) -> Option<RunMatch<'a>> {
    let max_distance = match identity.by_node_clock {
        true => MAX_CLOCK_SKEW_SECONDS + TOLERANCE_SECONDS,
        false => TOLERANCE_SECONDS,
    };
    let is_plausible = |candidate: &Candidate| {
        let (run, first) = (candidate.run, candidate.run.first());
        let has_node = |row: &Row| hostlist::contains(&row.node_list, &record.node);
        // 22.05 inserts a short job's row without its owner, and fills that in later if it can.
        (first.uid == identity.uid || first.uid == 0)
            && candidate.distance <= max_distance
            && !excluded_runs.contains(&first.index)
            && run.rows().iter().any(has_node)
    };
    // An epilog without a prolog knows no restart count.
    let has_restart_count = |candidate: &Candidate| {
        let counts = [candidate.ordinal, candidate.requeue_count];
        !record.is_measured() || counts.contains(&identity.restarts)
    };
    let has_duration = |candidate: &Candidate| {
        let times = candidate.run.first().start.zip(candidate.run.end());
        let measured_seconds = (record.duration_ms / 1000) as i64;
        times
            .is_some_and(|(start, end)| (end - start - measured_seconds).abs() <= TOLERANCE_SECONDS)
    };
    let candidates = list_candidates(rows, record.job, identity.started_at.as_second());
    let best = candidates
        .into_iter()
        .filter(is_plausible)
        .min_by_key(|c| {
            // The node's clock can be minutes off, so it only breaks ties.
            let clock_free = (!has_restart_count(c), !has_duration(c));
            let clock_free = Some(clock_free).filter(|_| identity.by_node_clock);
            (
                clock_free,
                c.distance,
                c.start_offset.abs(),
                !has_restart_count(c),
            )
        })?;
    let is_consistent = match identity.by_node_clock {
        true => {
            // An earlier GPU job with the same ID has its own record, by which it is excluded.
            let is_gpu_job = best.run.gpus().is_some();
            has_restart_count(&best)
                && (best.distance <= TOLERANCE_SECONDS || has_duration(&best) || is_gpu_job)
        }
        false => best.ordinal >= identity.restarts,
    };
    Some(RunMatch {
        run: best.run,
        is_certain: is_consistent && best.run.first().uid == identity.uid,
    })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn build_row(index: u64, start: i64, end: i64, state: &str) -> Row {
        Row {
            index,
            start: Some(start),
            end: Some(end),
            state: state.to_owned(),
            node_list: "n[1-2]".to_owned(),
            uid: 7,
            ..Row::default()
        }
    }

    fn build_identity(started_at: i64, restarts: u32) -> RunIdentity {
        RunIdentity {
            uid: 7,
            restarts,
            started_at: Timestamp::from_second(started_at).unwrap(),
            by_node_clock: true,
        }
    }

    /// The matching run's index and the certainty, for a record of 10 s.
    fn match_run(rows: &[Row], identity: RunIdentity) -> Option<(u64, bool)> {
        let record = NodeRecord {
            node: "n2".into(),
            duration_ms: 10_000,
            ..NodeRecord::default()
        };
        let found = find_matching_run(rows, &record, &identity, &[])?;
        Some((found.run.first().index, found.is_certain))
    }

    #[test]
    fn consecutive_runs_are_distinguished_whatever_the_clock_skew() {
        let rows = [
            build_row(1, 1000, 1010, "REQUEUED"),
            build_row(2, 1012, 1022, "COMPLETED"),
        ];
        for skew in [-240, -90, -12, 0, 12, 90, 240] {
            let (first, second) = (
                build_identity(1000 + skew, 0),
                build_identity(1012 + skew, 1),
            );
            assert_eq!(match_run(&rows, first), Some((1, true)), "{skew}");
            assert_eq!(match_run(&rows, second), Some((2, true)), "{skew}");
        }
    }

    #[test]
    fn an_earlier_run_is_an_uncertain_match() {
        let rows = [build_row(1, 100, 102, "REQUEUED")];
        assert_eq!(match_run(&rows, build_identity(103, 1)), Some((1, false)));
        assert_eq!(match_run(&rows, build_identity(110, 0)), Some((1, false)));
    }

    #[test]
    fn a_reused_id_never_matches() {
        let mut rows = [build_row(9, 90_000, 90_010, "COMPLETED")];
        assert_eq!(match_run(&rows, build_identity(100, 0)), None);
        rows[0].uid = 8;
        assert_eq!(match_run(&rows, build_identity(90_000, 0)), None);
    }

    #[test]
    fn a_row_without_its_owner_is_preferred_to_a_later_job_with_the_same_id() {
        let mut rows = [
            build_row(1, 100, 110, "COMPLETED"),
            build_row(2, 117, 127, "COMPLETED"),
        ];
        rows[0].uid = 0;
        assert_eq!(match_run(&rows, build_identity(100, 0)), Some((1, false)));
    }

    #[test]
    fn a_start_time_from_the_controller_must_be_exact() {
        let rows = [build_row(1, 100, 110, "COMPLETED")];
        let build = |started_at| RunIdentity {
            by_node_clock: false,
            ..build_identity(started_at, 0)
        };
        assert_eq!(match_run(&rows, build(100)), Some((1, true)));
        assert_eq!(match_run(&rows, build(60)), None);
    }
}
