//! Root's requests from other hosts, which the agent passes on.

use std::error::Error;

use gpupower_check::run_checks;
use gpupower_node::Node;
use gpupower_node::budget::serve_budget_request;
use gpupower_node::limit::{apply_pending_limits, perform_limit_action};
use gpupower_node::status::{Snapshot, find_registered_slurm};
use gpupower_protocol::Service;
use serde::Serialize;
use serde::de::DeserializeOwned;

type JsonResult = Result<String, Box<dyn Error>>;

fn serve_json<Body: DeserializeOwned, Reply: Serialize, Failure: Error + 'static>(
    body: &str,
    serve: impl FnOnce(Body) -> Result<Reply, Failure>,
) -> JsonResult {
    Ok(serde_json::to_string(&serve(serde_json::from_str(body)?)?)?)
}

pub fn serve_admin_request(node: &Node, service: Service, body: &str) -> JsonResult {
    match service {
        Service::Limit => serve_json(body, |action| perform_limit_action(node, &action)),
        Service::PendingLimits => serve_json(body, |()| apply_pending_limits(node)),
        Service::Budget => serve_json(body, |request| serve_budget_request(node, request)),
        Service::Status => Ok(serde_json::to_string(&Snapshot::read(node))?),
        Service::Check => serve_json(body, |request| {
            run_checks(&node.hook, &find_registered_slurm(&node.store), &request)
        }),
    }
}
