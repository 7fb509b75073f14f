//! `gpupower-hook`: the executable on a node. It serves the plugin's requests, `Prolog=` and
//! `Epilog=`, and runs as the agent.
#![forbid(unsafe_code)]

mod admin;
mod dispatch;
mod responder;

use std::env;
use std::process::ExitCode;

use gpupower_base::cgroup::leave_job_cgroups;
use gpupower_node::{agent, log_to_syslog};
use gpupower_profiles::ConfigPath;
use gpupower_protocol::{Hook, Request};
use gpupower_slurm::forward::{SendOrder, run_helper};
use nix::sys::stat::{Mode, umask};

use crate::responder::{Responder, ResponseFormat};

const USAGE: &str = "usage: gpupower-hook [--config FILE] [prolog | epilog | agent [--stop]]

Set Prolog= and Epilog= in slurm.conf to this program, or call it from your own scripts.
Without an argument, SLURM_SCRIPT_CONTEXT says which hook it is. The agent starts by itself.";

enum Invocation {
    /// From a script: the request runs in a child, as it does for the plugin, so that a crash or a
    /// hang in the driver cannot fail the script.
    Supervise(Request),
    Serve(Request, ResponseFormat),
    RunAgent,
    StopAgent,
    Forward(SendOrder),
}

fn parse_arguments(config: &mut ConfigPath) -> Option<Invocation> {
    let (mut words, mut arguments) = (Vec::new(), env::args_os().skip(1));
    while let Some(argument) = arguments.next() {
        match argument.to_str()? {
            "--config" => config.0 = Some(arguments.next()?.into()),
            flag @ ("--request" | "--task") => {
                let format = if flag == "--task" {
                    ResponseFormat::Text
                } else {
                    ResponseFormat::Json
                };
                return Some(Invocation::Serve(
                    serde_json::from_str(arguments.next()?.to_str()?).ok()?,
                    format,
                ));
            }
            "forward" => return Some(Invocation::Forward(SendOrder::Sequential)),
            "scatter" => return Some(Invocation::Forward(SendOrder::Concurrent)),
            word => match word.strip_prefix("--config=") {
                Some(file) => config.0 = Some(file.into()),
                None => words.push(word.to_owned()),
            },
        }
    }
    if words.is_empty() {
        words.extend(env::var("SLURM_SCRIPT_CONTEXT"));
    }
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [.., "prolog" | "prolog_slurmd"] => Some(Invocation::Supervise(Request::Prolog)),
        [.., "epilog" | "epilog_slurmd"] => Some(Invocation::Supervise(Request::Epilog)),
        ["agent"] => Some(Invocation::RunAgent),
        ["agent", "--stop"] => Some(Invocation::StopAgent),
        _ => None,
    }
}

/// A process that outlives its parent must not keep slurmd's sockets and pipes open.
fn close_inherited_files() {
    let entries = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let descriptors: Vec<i32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in descriptors.into_iter().filter(|&descriptor| descriptor > 2) {
        let _ = nix::unistd::close(descriptor);
    }
}

fn log_error(message: &str) {
    log_to_syslog();
    log::error!("{message}");
}

fn main() -> ExitCode {
    // Under RunInJob, Slurm starts `Prolog=` and `Epilog=` inside the job's cgroups.
    leave_job_cgroups();
    let mut config = ConfigPath::default();
    let (Some(invocation), Ok(program)) = (parse_arguments(&mut config), env::current_exe()) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    umask(Mode::from_bits_truncate(0o022));
    close_inherited_files();
    let hook = Hook { program, config };
    let result = match invocation {
        Invocation::Forward(order) => return run_helper(order),
        Invocation::Supervise(request) => {
            return ExitCode::from(u8::from(!hook.supervise(&request, log_error)));
        }
        Invocation::Serve(request, format) => {
            log_to_syslog();
            let responder = Responder::new(format);
            dispatch::serve_request(hook, request, &responder);
            return responder.get_exit_code();
        }
        Invocation::RunAgent => {
            log_to_syslog();
            agent::run_agent(hook)
        }
        Invocation::StopAgent => agent::stop_agent(hook),
    };
    result.map_or_else(
        |error| {
            log_error(&format!("agent: {error}"));
            eprintln!("gpupower-hook: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
