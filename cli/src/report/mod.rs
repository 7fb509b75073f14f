//! `gpupower report`: GPU energy over a period, summed from the jobs that sacct shows.

mod args;
mod chart;
mod csv;
mod html;
mod json;
mod numbers;
mod statistics;
mod table;
mod view;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use gpupower_report::Site;
use gpupower_report::report::{JobListSize, PeriodError, ReportError, ReportQuery, load_report};

pub use self::args::Args;
use self::view::{PreviousPeriod, ReportView};
use crate::context::Context;
use crate::job::format::{load_site, print_warning, start_spinner};
use crate::output::Format;

fn load_previous_period(
    site: &Site,
    query: &ReportQuery,
) -> Result<Option<PreviousPeriod>, ReportError> {
    let Some(period) = query.period.compute_previous() else {
        return Ok(None);
    };
    let query = ReportQuery {
        period,
        group_keys: Vec::new(),
        job_list_size: JobListSize::Top(std::num::NonZeroUsize::MIN),
        ..query.clone()
    };
    let _spinner = start_spinner("reading the previous period");
    let (report, _) = load_report(site, &query, |_| {})?;
    Ok(Some(PreviousPeriod {
        period: query.period,
        total: report.total,
        notes: report.notes,
    }))
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    args.validate(context.format)
        .unwrap_or_else(|error| error.exit());
    let site = load_site(context);
    let query = match args.build_query(&site, context.format) {
        Ok(query) => query,
        Err(PeriodError::Command(error)) => return Err(error.into()),
        Err(usage_error) => {
            print_warning(usage_error);
            return Ok(ExitCode::from(2));
        }
    };
    let spinner = start_spinner("waiting for slurmdbd");
    let (report, mut jobs) = load_report(&site, &query, |row_count| {
        spinner.set_message(format!("{row_count} jobs read"));
    })?;
    drop(spinner);
    let previous = match args.previous || context.format == Format::Html {
        true => load_previous_period(&site, &query)?,
        false => None,
    };

    let jobs = jobs.read_jobs();
    let view = ReportView {
        site: &site,
        query: &query,
        report: &report,
        previous,
        rates: site
            .rates
            .list_rates(query.period.start, query.period.last_instant()),
        listed_job_count: args.lists_jobs().then(|| jobs.len() as u64),
    };
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match context.format {
        Format::Table => writeln!(out, "{}", table::render_report(&view, jobs)?)?,
        Format::Html => writeln!(out, "{}", html::render_page(&view, jobs)?)?,
        Format::Json => json::write_report(&mut out, &view, jobs)?,
        Format::Csv => {
            csv::write_rows(&mut out, &view, jobs)?;
            view.list_notes().iter().for_each(print_warning);
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
