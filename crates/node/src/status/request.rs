//! Asking other nodes for their status.

use gpupower_protocol::Service;
use serde::Serialize;

use super::model::Snapshot;
use crate::cluster::NodeQuery;

#[derive(Serialize)]
pub struct StatusRequest;

impl NodeQuery for StatusRequest {
    type Reply = Snapshot;
    const SERVICE: Service = Service::Status;

    fn to_arguments(&self) -> Vec<String> {
        vec!["status".to_owned()]
    }
}
