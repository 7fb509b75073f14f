use super::*;
use crate::record::NodeRecord;

const ELECTED: RoutingOutcome = RoutingOutcome::Elected {
    is_confirmed: false,
};
const CONFIRMED: RoutingOutcome = RoutingOutcome::Elected { is_confirmed: true };

fn build_collection(local_node: &str, records: &[(&str, Origin)], now: Instant) -> Collection {
    let mut collection = Collection::new(1, Some("n[1-3]".into()), local_node, now);
    for &(node, origin) in records {
        let submission = Submission {
            name: "entry".into(),
            run: Default::default(),
            record: NodeRecord {
                node: node.into(),
                ..NodeRecord::default()
            },
        };
        collection.add_record(submission, origin, now);
    }
    collection
}

fn build_write(deadline: Instant, may_be_partial: bool) -> Action {
    Action::Write {
        deadline: Some(deadline),
        may_be_partial,
    }
}

#[test]
fn the_first_node_writes_at_once_only_while_every_node_is_known_to_wait() {
    let now = Instant::now();
    let mut records = [
        ("n1", Origin::Local),
        ("n2", Origin::Direct),
        ("n3", Origin::Direct),
    ];
    let collection = build_collection("n1", &records, now);
    assert_eq!(
        collection.select_action(now),
        build_write(now + HANDOVER_LEASE, false)
    );
    assert_eq!(
        collection.select_action(now + HANDOVER_LEASE),
        Action::Route
    );

    records[2].1 = Origin::Relayed;
    let collection = build_collection("n1", &records, now);
    assert_eq!(
        collection.select_action(now + FIRST_NODE_DELAY),
        Action::Route
    );
}

#[test]
fn a_partial_total_needs_a_recent_confirmation() {
    let start = Instant::now();
    let mut collection = build_collection("n2", &[("n2", Origin::Local)], start);
    assert_eq!(collection.select_action(start), Action::Route);
    collection.apply_routing_outcome(ELECTED, &[], start);
    assert_eq!(
        collection.select_action(start + FIRST_NODE_DELAY),
        Action::Route
    );

    let now = start + MISSING_NODE_TIMEOUT;
    assert_eq!(collection.select_action(now), Action::Confirm);
    collection.apply_routing_outcome(CONFIRMED, &[], now);
    assert_eq!(
        collection.select_action(now),
        build_write(now + CONFIRMATION_LEASE, true)
    );
    assert_eq!(
        collection.select_action(now + CONFIRMATION_LEASE),
        Action::Confirm
    );
}

#[test]
fn a_node_that_cannot_be_reached_never_writes() {
    let start = Instant::now();
    let mut collection = build_collection("n1", &[("n1", Origin::Local)], start);
    collection.apply_routing_outcome(ELECTED, &[], start);
    let now = start + MISSING_NODE_TIMEOUT;
    collection.apply_routing_outcome(RoutingOutcome::Failed, &[], now);
    assert_eq!(
        collection.select_action(now + MAX_RETRY_DELAY),
        Action::Route
    );
}

#[test]
fn a_sender_does_not_write_within_its_collectors_lease() {
    let now = Instant::now();
    let mut collection =
        build_collection("n2", &[("n2", Origin::Local), ("n3", Origin::Direct)], now);
    let sent: Vec<_> = collection.records.keys().cloned().collect();
    collection.apply_routing_outcome(RoutingOutcome::HandedOver, &sent, now);
    assert!(collection.records.keys().eq(&sent[..1]));
    collection.apply_routing_outcome(CONFIRMED, &[], now);
    assert_eq!(
        collection.select_action(now + HANDOVER_LEASE),
        Action::Route
    );
    assert_eq!(
        collection.select_action(now + HANDOVER_HOLD),
        Action::Confirm
    );
}
