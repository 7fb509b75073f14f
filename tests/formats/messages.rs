//! Hook requests, and the records in Slurm's database.

use std::fmt::{Debug, Display};
use std::fs;
use std::str::FromStr;

use gpupower_accounting::{NodeRecord, Record};
use gpupower_protocol::Request;
use serde_json::Value;

use crate::find_fixtures;
use crate::mutation::list_lost_values;

fn read_fixture_lines(name: &str) -> Vec<String> {
    let paths = find_fixtures(name);
    let text: String = paths
        .iter()
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    text.lines().map(str::to_owned).collect()
}

/// Asserts that every word of every line is still there after parsing and formatting.
#[track_caller]
fn assert_lines_round_trip<T: FromStr<Err: Debug> + Display>(name: &str) {
    for line in read_fixture_lines(name) {
        let rewritten = line.parse::<T>().unwrap().to_string();
        for word in line.split(' ') {
            let is_kept = rewritten.split(' ').any(|other| other == word);
            assert!(is_kept, "{word} of {line} is not in {rewritten}");
        }
    }
}

#[test]
fn records_are_read_whole() {
    assert_lines_round_trip::<Record>("records.txt");
}

#[test]
fn node_records_are_read_whole() {
    assert_lines_round_trip::<NodeRecord>("node-records.txt");
}

#[test]
fn requests_are_read_whole() {
    for line in read_fixture_lines("requests.jsonl") {
        let stored: Value = serde_json::from_str(&line).unwrap();
        let request: Request = serde_json::from_str(&line).expect(&line);
        // The agent does the work of both background tasks.
        if stored == "wake" || stored == "deliver" {
            assert_eq!(request, Request::StartAgent);
        } else {
            let lost = list_lost_values(&stored, &serde_json::to_value(request).unwrap());
            assert!(lost.is_empty(), "{line} lost {lost:?}");
        }
    }
}
