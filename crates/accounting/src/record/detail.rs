//! A run's per-node detail: the text after the total, from which the total can be recomputed.
//!
//! Any user can list the transaction log, which repeats every comment that is written. So the text
//! identifies a run by its database index, and a node by its index in the run's node list.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use gpupower_base::Status;

use super::fields::{
    FieldReader, FieldWriter, FormatError, sanitize_name, split_pairs, strip_prefix,
};
use super::node_record::NodeRecord;
use super::node_set::NodeSet;
use super::sum::UsageSum;
use super::total::{DETAIL_KEY, Record};

/// Starts detail without a total, which is in a field only until it is in the transaction log.
const LOG_PREFIX: &str = "gpupower-log/1";
/// A transaction's `Info` column holds 65,535 bytes, for the text of all fields together.
const MAX_DETAIL_BYTES: usize = 60_000;
/// An upper bound for a sum without its segments and its bitmap.
const SUM_HEADER_BYTES: usize = 1000;
const NODE_KEY: &str = "node";
const OMITTED_KEY: &str = "omitted";

/// The nodes whose records did not fit, and their exact sum.
#[derive(Clone, Debug, Default)]
struct OmittedNodes {
    indexes: NodeSet,
    sum: UsageSum,
}

/// The union of everything that is known of one run, with each node counted once.
#[derive(Clone, Debug)]
pub struct RunDetail {
    run_index: u64,
    node_names: Vec<String>,
    /// Keyed by `normalize_node_name`.
    node_indexes: HashMap<String, usize>,
    /// It can overlap `omitted`, after a merge of several texts.
    records: BTreeMap<usize, NodeRecord>,
    omitted: OmittedNodes,
}

/// Whether gpupower wrote `text`, in any of its formats.
pub fn is_own_text(text: &str) -> bool {
    Record::is_in(text)
        || strip_prefix(text, LOG_PREFIX).is_some()
        || NodeRecord::is_in(strip_lent_prefix(text))
}

/// The database index of the first row of the run that `text` describes. `None` for a total
/// without detail, and for another tool's text.
pub fn find_run_index(text: &str) -> Option<u64> {
    let key = match NodeRecord::is_in(strip_lent_prefix(text)) {
        true => "row",
        false => is_own_text(text).then_some(DETAIL_KEY)?,
    };
    let (_, index) = split_pairs(text).find(|pair| pair.0.eq_ignore_ascii_case(key))?;
    index.parse().ok()
}

fn strip_lent_prefix(text: &str) -> &str {
    text.strip_prefix(NodeRecord::LENT).unwrap_or(text)
}

fn normalize_node_name(name: &str) -> String {
    sanitize_name(name).to_ascii_lowercase()
}

/// Orders nodes by how much their per-GPU detail explains.
fn compute_priority(record: &NodeRecord) -> impl Ord + use<> {
    let throttled = record.gpus.iter().map(|gpu| gpu.throttled);
    let throttled_ms = throttled.flat_map(|ms| [ms.thermal_ms, ms.power_brake_ms]);
    (
        !record.is_measured(),
        record.all_flags() != Status::OK,
        throttled_ms.flatten().max().unwrap_or(0),
        record.gpus.iter().any(|gpu| gpu.idle),
    )
}

fn format_node(index: usize, record: &NodeRecord) -> String {
    let mut header = FieldWriter::new_nested();
    record.write_header(header.write_value("index", index));
    let mut out = FieldWriter::new_comment("");
    record.write_lists(out.write_value(NODE_KEY, header));
    format!(" {out}")
}

impl RunDetail {
    /// `run_index` and `node_names` are the database index and the nodes of the run's first row.
    pub fn new(run_index: u64, node_names: Vec<String>) -> Self {
        let keys = node_names.iter().map(|name| normalize_node_name(name));
        Self {
            run_index,
            node_indexes: keys.zip(0..).collect(),
            node_names,
            records: BTreeMap::new(),
            omitted: OmittedNodes::default(),
        }
    }

    fn find_node_index(&self, node: &str) -> Option<usize> {
        self.node_indexes.get(&normalize_node_name(node)).copied()
    }

    /// Adds the nodes in a comment or a transaction's text. Ignores text that is malformed or
    /// that does not describe this run.
    pub fn merge_text(&mut self, text: &str) {
        if find_run_index(text) != Some(self.run_index) {
            return;
        }
        if let Ok(record) = strip_lent_prefix(text).parse() {
            self.add_node_record(record);
        } else if let Ok((records, omitted)) = parse_detail(text) {
            for (index, record) in records {
                self.insert_record(index, record);
            }
            if omitted.indexes.count() > self.omitted.indexes.count() {
                self.omitted = omitted;
            }
        }
    }

    /// Has no effect if the node is not one of the run's, or already has a measured record.
    pub fn add_node_record(&mut self, record: NodeRecord) {
        if let Some(index) = self.find_node_index(&record.node) {
            self.insert_record(index, record);
        }
    }

    /// Removes the record of `node`, unless it is only in the sum of omitted nodes.
    pub fn remove_node_record(&mut self, node: &str) -> Option<NodeRecord> {
        let index = self.find_node_index(node)?;
        self.records.remove(&index)
    }

    fn insert_record(&mut self, index: usize, record: NodeRecord) {
        let known = self.records.get(&index);
        if let Some(node) = self.node_names.get(index)
            && known.is_none_or(|known| record.is_measured() && !known.is_measured())
        {
            let (row, node) = (self.run_index, node.clone());
            let record = NodeRecord {
                row,
                node,
                ..record
            };
            self.records.insert(index, record);
        }
    }

    /// Whether the total counts `record`, or a record of its node that takes precedence.
    pub fn includes(&self, record: &NodeRecord) -> bool {
        self.find_node_index(&record.node).is_some_and(|index| {
            let known = self.records.get(&index);
            self.omitted.indexes.contains(index)
                || known.is_some_and(|known| known.is_measured() || !record.is_measured())
        })
    }

    pub fn get_node_record(&self, node: &str) -> Option<&NodeRecord> {
        self.records.get(&self.find_node_index(node)?)
    }

    /// In the order of the node list. `job` is 0, because the text does not hold it.
    pub fn node_records(&self) -> impl Iterator<Item = &NodeRecord> {
        self.records.values()
    }

    /// The records that `omitted` does not count.
    fn list_separate_records(&self) -> impl Iterator<Item = (usize, &NodeRecord)> {
        let records = self.records.iter().map(|(&index, record)| (index, record));
        records.filter(|&(index, _)| !self.omitted.indexes.contains(index))
    }

    /// The number of nodes that have reported.
    pub fn node_count(&self) -> u32 {
        self.list_separate_records().count() as u32 + self.omitted.indexes.count()
    }

    /// The number of nodes that the total counts and `node_records` lacks.
    pub fn omitted_node_count(&self) -> u32 {
        self.node_count().saturating_sub(self.records.len() as u32)
    }

    pub fn list_missing_nodes(&self) -> Vec<String> {
        let is_missing =
            |index| !self.records.contains_key(&index) && !self.omitted.indexes.contains(index);
        let missing = self
            .node_names
            .iter()
            .enumerate()
            .filter(|&(index, _)| is_missing(index));
        missing.map(|(_, name)| name.clone()).collect()
    }

    pub fn is_complete(&self) -> bool {
        self.node_count() as usize >= self.node_names.len()
    }

    /// `gpus_allocated` is Slurm's GPU count, which is used while some nodes are missing.
    pub fn to_record(&self, gpus_allocated: Option<u32>) -> Record {
        let mut sum = self.omitted.sum.clone();
        for (_, record) in self.list_separate_records() {
            sum.add_node(record);
        }
        sum.into_record(self.node_names.len() as u32, gpus_allocated)
    }

    /// The total, followed by as much detail as fits.
    pub fn format_comment(&self, total: &Record) -> String {
        let total = total.to_string();
        // The total is written to two fields, and the sum of omitted nodes repeats its segments.
        let detail = self.format_detail(MAX_DETAIL_BYTES.saturating_sub(3 * total.len()));
        total + &detail
    }

    /// The detail alone, for a run whose row cannot hold it.
    pub fn format_log_entry(&self) -> String {
        let total_bytes = self.to_record(None).to_string().len();
        let detail = self.format_detail(MAX_DETAIL_BYTES.saturating_sub(total_bytes));
        LOG_PREFIX.to_owned() + &detail
    }

    fn format_detail(&self, max_bytes: usize) -> String {
        let mut records: Vec<_> = self.list_separate_records().collect();
        records.sort_by_cached_key(|&(_, record)| Reverse(compute_priority(record)));
        let reserved_bytes = SUM_HEADER_BYTES + self.node_names.len().div_ceil(4);
        let mut free_bytes = max_bytes.saturating_sub(reserved_bytes);
        let (mut texts, mut omitted) = (BTreeMap::new(), self.omitted.clone());
        for (index, record) in records {
            let text = (free_bytes > 0).then(|| format_node(index, record));
            if let Some(text) = text.filter(|text| text.len() <= free_bytes) {
                free_bytes -= text.len();
                texts.insert(index, text);
            } else {
                free_bytes = 0;
                omitted.indexes.insert(index);
                omitted.sum.add_node(record);
            }
        }
        let mut detail = format!(" {DETAIL_KEY}={}", self.run_index);
        detail.extend(texts.into_values());
        if omitted.indexes.count() > 0 {
            let mut header = FieldWriter::new_nested();
            header.write_value("nodes", &omitted.indexes);
            omitted.sum.write_header(&mut header);
            let mut out = FieldWriter::new_comment(&detail);
            omitted
                .sum
                .write_lists(out.write_value(OMITTED_KEY, header));
            return out.to_string();
        }
        detail
    }
}

/// Each `node` or `omitted` key starts a section, which has the list items that follow it.
fn parse_detail(text: &str) -> Result<(Vec<(usize, NodeRecord)>, OmittedNodes), FormatError> {
    let is_section = |key: &str| {
        [NODE_KEY, OMITTED_KEY]
            .iter()
            .any(|k| k.eq_ignore_ascii_case(key))
    };
    let pairs: Vec<_> = split_pairs(text)
        .skip_while(|pair| !is_section(pair.0))
        .collect();
    let (mut records, mut omitted) = (Vec::new(), OmittedNodes::default());
    for section in pairs.chunk_by(|_, next| !is_section(next.0)) {
        let (key, header) = (section[0].0, FieldReader::parse_nested(section[0].1));
        let lists = FieldReader(section[1..].to_vec());
        if key.eq_ignore_ascii_case(NODE_KEY) {
            let index = header.read_required("index")?;
            records.push((index, NodeRecord::read_fields(&header, &lists)?));
        } else {
            let indexes: NodeSet = header.read_required("nodes")?;
            let sum = UsageSum::read_fields(indexes.count(), &header, &lists)?;
            omitted = OmittedNodes { indexes, sum };
        }
    }
    Ok((records, omitted))
}
