//! `gpupower compare`: jobs side by side.

use std::process::ExitCode;

use gpupower_report::Site;
use gpupower_report::job::{
    Detail, Difference, JobId, JobSummary, compute_change_percent, list_differences,
};
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::context::Context;
use crate::job::format::{
    SAVING_METHOD, SCOPE_NOTE, format_amount, format_duration, format_kwh, format_notes, load_site,
};
use crate::job::json::JobJson;
use crate::job::load_job;
use crate::job::tables::format_settings_cell;
use crate::job::text::{format_saved_energy, format_slowdown};
use crate::output::{self, Format, format_cell};

const MAX_JOBS: usize = 32;
const VARIATION_NOTE: &str = "Changes are against the first job. They are measured, but one run of \
    each cannot separate a profile's effect from the variation between runs and GPUs.";

/// Put jobs side by side: energy, time, cost and settings
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Two to 32 job IDs, as for `job`; the first is the reference
    #[arg(value_name = "ID", required = true, num_args = 2..=MAX_JOBS)]
    ids: Vec<JobId>,
    /// Wait until the jobs have ended and their records are final
    #[arg(long)]
    wait: bool,
}

const EXAMPLES: &str = "Examples:
  gpupower compare 4211 4212
  gpupower compare 4211 4212 4213 --wait --format json

Exit status: 0 every job has a record, even if they are not comparable; 1 one has none; 2 wrong usage.";

type GetValue = fn(&JobSummary, &Site) -> Option<f64>;

const GET_ENERGY: GetValue = |job, _| job.total.energy_j.map(|joules| joules as f64);
const GET_SECONDS: GetValue = |job, _| Some(job.sum_elapsed().as_secs_f64());
const GET_COST: GetValue = |job, site| job.compute_charge(site).cost;

#[derive(Serialize)]
struct ComparisonJson<'a> {
    comparable: bool,
    warnings: &'a [Difference],
    jobs: Vec<ComparedJobJson<'a>>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct ComparedJobJson<'a> {
    #[serde(flatten)]
    job: JobJson<'a>,
    energy_change_pct: Option<f64>,
    time_change_pct: Option<f64>,
    cost_change_pct: Option<f64>,
}

struct Comparison<'a> {
    site: &'a Site,
    jobs: &'a [JobSummary],
    differences: &'a [Difference],
}

impl<'a> Comparison<'a> {
    /// `None` for the reference itself.
    fn compute_change(&self, index: usize, get_value: GetValue) -> Option<f64> {
        let [reference, value] = [0, index].map(|index| get_value(&self.jobs[index], self.site));
        compute_change_percent(reference, value).filter(|_| index > 0)
    }

    fn build_json(&self) -> ComparisonJson<'a> {
        let to_json = |(index, job)| ComparedJobJson {
            job: JobJson::new(job, &[], self.site),
            energy_change_pct: self.compute_change(index, GET_ENERGY),
            time_change_pct: self.compute_change(index, GET_SECONDS),
            cost_change_pct: self.compute_change(index, GET_COST),
        };
        ComparisonJson {
            comparable: self.differences.is_empty(),
            warnings: self.differences,
            jobs: self.jobs.iter().enumerate().map(to_json).collect(),
        }
    }

    /// A job's cells by label, `None` where the value is unknown or does not apply.
    fn list_cells(&self, index: usize) -> Vec<(&'static str, Option<String>)> {
        let (job, site) = (&self.jobs[index], self.site);
        let (total, tuning) = (&job.total, job.total.tuning);
        let with_change = |get_value: GetValue, format_value: &dyn Fn(f64) -> String| {
            let change = self
                .compute_change(index, get_value)
                .map(|percent| format!(" ({percent:+.1}%)"));
            Some(format_value(get_value(job, site)?) + &change.unwrap_or_default())
        };
        let format_cost = |cost| {
            format!("{} {}", format_amount(cost), site.rates.currency)
                .trim_end()
                .to_owned()
        };
        let state = job
            .single_run()
            .map(|job_run| job_run.run.row.state.clone());
        vec![
            ("Name", Some(job.runs[0].run.row.name.clone())),
            ("State", state.or(Some(format!("{} runs", job.runs.len())))),
            ("Profile", Some(total.profile.clone())),
            ("In force", Some(format_settings_cell(total.effective))),
            (
                "Settled on",
                tuning.map(|tuning| tuning.setting.to_string()),
            ),
            ("GPUs", Some(total.gpus.to_string())),
            ("Model", total.model.clone()),
            (
                "Energy",
                with_change(GET_ENERGY, &|joules| format!("{} kWh", format_kwh(joules))),
            ),
            (
                "Time",
                with_change(GET_SECONDS, &|_| format_duration(job.sum_elapsed())),
            ),
            ("Per GPU", total.avg_w.map(|watts| format!("{watts} W"))),
            ("Cost", with_change(GET_COST, &format_cost)),
            (
                "CO2",
                job.compute_charge(site)
                    .co2_kg
                    .map(|kg| format!("{} kg", format_amount(kg))),
            ),
            (
                "Est. saving",
                tuning.map(|tuning| format_saved_energy(tuning.saved_j)),
            ),
            ("Est. slowdown", tuning.as_ref().map(format_slowdown)),
            ("Status", Some(total.status.to_string())),
        ]
    }

    fn render_text(&self) -> String {
        let columns: Vec<_> = (0..self.jobs.len())
            .map(|index| self.list_cells(index))
            .collect();
        let to_row = |(index, (label, _)): (usize, &(&str, _))| {
            let cells = || columns.iter().map(|column| column[index].1.as_ref());
            let row = [(*label).to_owned()]
                .into_iter()
                .chain(cells().map(format_cell));
            cells().any(|text| text.is_some()).then(|| row.collect())
        };
        let ids: Vec<_> = self.jobs.iter().map(|job| job.id.to_string()).collect();
        let headings: Vec<_> = ["Job"]
            .into_iter()
            .chain(ids.iter().map(String::as_str))
            .collect();
        let table =
            output::format_table(&headings, columns[0].iter().enumerate().filter_map(to_row));

        let mut notes = Vec::new();
        if !self.differences.is_empty() {
            notes.push("Warning: these jobs are not comparable.".to_owned());
        }
        notes.extend(
            self.differences
                .iter()
                .map(|difference| format!("  {}", difference.text)),
        );
        notes.push(VARIATION_NOTE.to_owned());
        notes.extend(
            self.jobs
                .iter()
                .find_map(|job| job.total.tuning)
                .map(|_| SAVING_METHOD.to_owned()),
        );
        notes.push(SCOPE_NOTE.to_owned());
        format!("{table}\n\n{}", format_notes(notes))
    }
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let site = &load_site(context);
    let jobs = args
        .ids
        .iter()
        .map(|&id| load_job(site, id, Detail::Never, args.wait));
    let jobs = &jobs.collect::<Result<Vec<_>, _>>()?;
    let comparison = Comparison {
        site,
        jobs,
        differences: &list_differences(jobs),
    };
    match context.format {
        Format::Json => output::print_json(&comparison.build_json())?,
        _ => output::print(comparison.render_text())?,
    }
    Ok(ExitCode::SUCCESS)
}
