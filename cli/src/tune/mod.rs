//! `gpupower tune`: passes the arguments to the driver, and prints and saves its results.

mod args;
mod chart;
mod text;

use std::fmt::Display;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, bail};
use gpupower_config::Config;
use gpupower_slurm::Slurm;
use gpupower_tune::driver::{self, Results, SearchSpace, Session, SrunRunner};

use crate::context::Context;
use crate::output::{self, Format, replace_control_characters};

/// Boxed, as it is far larger than the other commands' options.
pub type Args = Box<args::Args>;

const EXIT_USAGE: u8 = 2;

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let (config, config_error) = Config::load_or_fall_back(&context.config);
    let catalog = config.catalog();
    let baseline = (args.baseline.as_ref()).map(|name| driver::resolve_baseline(catalog, name));
    let options = args.to_options(baseline.transpose()?, config.report.non_gpu_watts);
    let slurm = Slurm::from_shell(config.slurm_bin_dir.as_deref());
    let Some(job_id) = driver::get_current_job_id() else {
        let status = driver::run_in_new_allocation(&slurm, &options)?;
        return Ok(ExitCode::from(u8::from(!status.success())));
    };
    if let Some(option) = options.salloc_options.first()
        && !driver::is_own_allocation()
    {
        print_progress(format_args!(
            "gpupower: {} is for a new allocation, and this is job {job_id}; --srun passes options to its steps",
            replace_control_characters(option)
        ));
        return Ok(ExitCode::from(EXIT_USAGE));
    }

    if let Some(error) = config_error {
        print_progress(format_args!("warning: {error}"));
    }

    let prefix = (args.output).unwrap_or_else(|| format!("gpupower-tune-{job_id}").into());
    let log_path = append_suffix(&prefix, ".log");
    let mut runner = SrunRunner::new(&slurm, &options, job_id, &log_path)?;
    print_progress(format_args!(
        "Finding the settings that job {job_id} may use. The program's output goes to {}.",
        log_path.display()
    ));
    let space = SearchSpace::probe_catalog(&mut runner, catalog, options.baseline.as_deref())?;
    let mut session = Session::new(&options, space);

    // The finished runs are saved and printed before any later error is returned.
    let run_result = session.run_trials(&mut runner, |progress| {
        print_progress(text::render_progress(&progress));
    });
    let results = Results::new(&session, job_id);
    let save_result = save_results(&results, &prefix);
    match context.format {
        Format::Json => output::print_json(&results)?,
        _ if results.settings.is_empty() && session.get_abort_cause().is_some() => {}
        _ => output::print(format_args!("\n{}", text::render_results(&results)))?,
    }
    run_result?;
    print_progress(format_args!("Wrote {}.", save_result?.join(" and ")));
    if let Some(failure) = session.get_abort_cause() {
        bail!(
            "the command keeps failing ({failure}); see {}",
            log_path.display()
        );
    }
    Ok(ExitCode::from(u8::from(!results.is_conclusive())))
}

/// A closed standard error must not end the search.
fn print_progress(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn append_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Returns the paths of the written files.
fn save_results(results: &Results, prefix: &Path) -> anyhow::Result<Vec<String>> {
    let json = (".json", serde_json::to_string_pretty(results)?);
    let chart = chart::render_chart(results).map(|chart| (".svg", chart));
    let save_file = |(suffix, contents): (&str, String)| {
        let path = append_suffix(prefix, suffix);
        write_atomically(&path, &contents)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path.display().to_string())
    };
    [json].into_iter().chain(chart).map(save_file).collect()
}

fn write_atomically(path: &Path, contents: &str) -> io::Result<()> {
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(path))?;
    writeln!(file, "{contents}")?;
    file.persist(path)?;
    Ok(())
}
