//! From a request to the function that serves it.

use std::error::Error;
use std::thread;

use gpupower_base::store::Store;
use gpupower_config::{Config, Mode};
use gpupower_epilog::{abandon_epilog, finish_step, run_epilog, summarize_job};
use gpupower_node::lifecycle::{DrainFailed, renew_licenses};
use gpupower_node::limit::{apply_pending_before_job, forget_pending_check, prune_site_limits};
use gpupower_node::live::{is_job_owner_or_operator, serve_measurements};
use gpupower_node::recovery::repair_node;
use gpupower_node::relay::relay_request;
use gpupower_node::status::register_slurmd;
use gpupower_node::tuning::run_tuner;
use gpupower_node::wake::{WakeReason, wake_agent};
use gpupower_node::{Job, JobFile, Node};
use gpupower_prolog::{relock_clocks, run_prolog, start_step, update_job_profile};
use gpupower_protocol::{
    Hook, OPTION_VARIABLE, Outcome, RepairScope, Request, Response, SCRIPT_VARIABLE,
};
use gpupower_slurm::JobEnv;

use crate::admin::serve_admin_request;
use crate::responder::Responder;

type ServeResult = Result<Response, Box<dyn Error>>;

pub fn serve_request(hook: Hook, request: Request, responder: &Responder) {
    let respond = |result: ServeResult| {
        responder.send_response(&result.unwrap_or_else(|error| {
            log::error!("{error}");
            Response::from_outcome(Outcome::Failed).with_message(error, true)
        }))
    };
    if let Some(result) = relay_request(&hook, &request) {
        return respond(result.map_err(Into::into));
    }
    match open_node(hook, &request) {
        Ok(node) => thread::scope(|scope| {
            // The driver's start takes longest, so the job's files are read meanwhile.
            if will_open_driver(&node, &request) {
                let _ = thread::Builder::new().spawn_scoped(scope, || node.get_session());
            }
            respond(dispatch_request(&node, request, responder));
        }),
        Err(error) => respond(Err(error)),
    }
}

/// True for a GPU job's first prolog and its first epilog.
fn will_open_driver(node: &Node, request: &Request) -> bool {
    match request {
        Request::Prolog if node.config.mode != Mode::Off => {
            read_job_env().is_ok_and(|env| !env.gpus.is_empty() && !node.has_job(env.id))
        }
        Request::Epilog => read_job_env().is_ok_and(|env| node.has_job(env.id)),
        _ => false,
    }
}

fn open_node(hook: Hook, request: &Request) -> Result<Node, Box<dyn Error>> {
    let open_store = |config: &Config| match Store::open(&config.state_dir) {
        // A restore must not depend on the state directory's permissions.
        Err(error) if matches!(request, Request::Epilog | Request::Abandon) => {
            log::error!("{error}");
            Store::open_read_only(&config.state_dir)
                .into_mirror_store()
                .ok_or(error)
        }
        result => result,
    };
    let mut node = Node::new(hook, open_store)?;
    node.sees_all_gpus = matches!(
        request,
        Request::Repair(_) | Request::Tune | Request::Admin { .. }
    );
    if !node.sees_all_gpus {
        node.start_deadline();
    }
    Ok(node)
}

fn read_job_env() -> Result<JobEnv, Box<dyn Error>> {
    Ok(JobEnv::read(&[SCRIPT_VARIABLE, OPTION_VARIABLE])?)
}

fn to_response(result: &Result<(), DrainFailed>) -> Response {
    Response::from_outcome(if result.is_ok() {
        Outcome::Success
    } else {
        Outcome::NeedsDrain
    })
}

/// The error is the same for a job that is not here, so that it discloses nothing.
fn load_authorized_job(node: &Node, id: u32, uid: u32) -> Result<Job, Box<dyn Error>> {
    let is_authorized = |job: &Job| {
        is_job_owner_or_operator(&node.prepare_slurm(&job.slurm), uid, job.env.uid).unwrap_or(false)
    };
    let job = node
        .load_job(id)
        .filter(|job| !job.is_ending && is_authorized(job));
    Ok(job.ok_or_else(|| format!("user {uid} has no job {id} with GPUs on this node"))?)
}

/// Runs `edit` on a running job's file, under its lock.
fn edit_job(node: &Node, id: u32, edit: impl FnOnce(&mut Job) -> Response) -> ServeResult {
    let _lock = node.lock_job(id)?;
    let mut job = match node.load_job_file(id)? {
        Some(JobFile::Open(job)) if !job.is_ending => job,
        _ => return Err(format!("job {id} is not running on this node").into()),
    };
    let response = edit(&mut job);
    node.save_job_or_log(&mut job);
    Ok(Response {
        notice: Some(job.notice),
        ..response
    })
}

fn dispatch_request(node: &Node, request: Request, responder: &Responder) -> ServeResult {
    let respond_early = |response: Response| {
        responder.send_response(&response);
        node.clear_deadline();
    };
    match request {
        Request::Prolog => {
            node.config_error
                .iter()
                .for_each(|error| log::error!("{error}"));
            node.save_last_valid_config();
            apply_pending_before_job(node);
            run_prolog(node, read_job_env()?, || respond_early(Response::default()));
        }
        Request::Epilog => {
            return Ok(to_response(&run_epilog(node, read_job_env()?, |result| {
                respond_early(to_response(result))
            })));
        }
        Request::Abandon => return Ok(to_response(&abandon_epilog(node, read_job_env()?.id))),
        Request::StepStart(step) => {
            return edit_job(node, step.job, |job| start_step(node, job, &step));
        }
        // A step can outlive its job's file, which is then finalized with the step in it.
        Request::StepEnd { job, .. } | Request::Relock { job } if !node.has_job(job) => {}
        Request::StepEnd { job, step, report } => {
            return edit_job(node, job, |job| finish_step(node, job, step, report));
        }
        Request::Relock { job } => {
            return edit_job(node, job, |job| {
                relock_clocks(node, job);
                Response::default()
            });
        }
        Request::Summary { job } => {
            return Ok(node
                .load_job(job)
                .map(|job| summarize_job(node, job))
                .unwrap_or_default());
        }
        Request::Measure { job, uid } => {
            serve_measurements(node, || load_authorized_job(node, job, uid))?;
        }
        Request::Update { job, option, uid } => {
            load_authorized_job(node, job, uid)?;
            return edit_job(node, job, |job| update_job_profile(node, job, &option));
        }
        Request::SlurmdStart => {
            node.save_last_valid_config();
            forget_pending_check(&node.store);
            let result = register_slurmd(&node.store);
            wake_agent(node, WakeReason::RepairNeeded);
            result?;
        }
        Request::StartAgent => wake_agent(node, WakeReason::StateChanged),
        Request::Repair(scope) => {
            repair_node(node, scope, false);
            if scope == RepairScope::Everything {
                renew_licenses(node);
                prune_site_limits(node)?;
            }
        }
        Request::Tune => run_tuner(node),
        Request::Admin { service, body } => {
            let reply = serve_admin_request(node, service, &body)?;
            return Ok(Response::default().with_message(reply, false));
        }
    }
    Ok(Response::default())
}
