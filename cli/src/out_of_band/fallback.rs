//! An in-band action's counterpart on the BMCs, for the nodes that did not confirm a limit.

use std::collections::BTreeMap;

use gpupower_config::Config;
use gpupower_node::limit::{LimitAction, NodeReply};
use gpupower_redfish::{Action, Limit, Origin, Selector, StateStore};

use super::command::perform_action;
use super::render::describe_report;
use super::request::Request;
use crate::admin::{is_root, print_error};
use crate::context::Context;

/// A `set` goes to the BMC of each node that neither confirmed nor
/// refused it. A `clear`, or a `set` that the node confirmed, lifts what stood in for that limit.
pub fn fall_back(context: &Context, in_band: &LimitAction, replies: &mut [NodeReply]) {
    let Request { action, is_dry_run } = in_band.into();
    let config = Config::load_or_fall_back(&context.config).0;
    let Some(settings) = config.bmc.as_ref().filter(|_| is_root()) else {
        return;
    };
    let store = StateStore::open_read_only(&config.state_dir);
    let select_fallbacks = |name| Selector {
        name,
        origins: &[Origin::Fallback],
    };
    let saved_nodes = store.list_all_nodes();
    let has_state = |reply: &NodeReply| saved_nodes.binary_search(&reply.node).is_ok();
    let mut run = |action: Action, is_selected: &dyn Fn(&NodeReply) -> bool| {
        let selected = replies.iter_mut().filter(|reply| is_selected(reply));
        let mut selected = BTreeMap::from_iter(selected.map(|reply| (reply.node.clone(), reply)));
        if selected.is_empty() {
            return;
        }
        let nodes_to_lift = match &action {
            Action::Clear(selector) => store.list_nodes(selector),
            _ => Vec::new(),
        };
        let nodes = selected.keys().cloned().collect();
        let reports = perform_action((context, &config), &action, nodes, is_dry_run);
        let reports = reports.unwrap_or_else(|error| {
            print_error(format_args!("cannot use the BMCs: {error:#}"));
            Vec::new()
        });
        for node in &nodes_to_lift {
            let is_lifted = reports
                .iter()
                .any(|report| report.confirmed && report.node == *node);
            selected
                .entry(node.clone())
                .and_modify(|reply| reply.confirmed &= is_lifted);
        }
        for report in reports {
            selected.entry(report.node.clone()).and_modify(|reply| {
                reply.confirmed |= report.confirmed && matches!(action, Action::Set(_));
                reply.out_of_band = Some(describe_report(&report, is_dry_run));
            });
        }
    };
    match action {
        Action::Set(limit) => {
            if settings.has_fallback() {
                let origin = Origin::Fallback;
                let action = Action::Set(Limit {
                    origin,
                    ..limit.clone()
                });
                run(action, &|reply| !reply.confirmed && !reply.refused);
            }
            let selector = select_fallbacks(Some(limit.name));
            let replaced_nodes = store.list_nodes(&selector);
            run(Action::Clear(selector), &|reply| {
                let is_confirmed_in_band = reply.confirmed && reply.out_of_band.is_none();
                is_confirmed_in_band && replaced_nodes.binary_search(&reply.node).is_ok()
            });
        }
        Action::Clear(selector) => run(Action::Clear(select_fallbacks(selector.name)), &has_state),
        action => run(action, &has_state),
    }
}
