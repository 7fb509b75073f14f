//! The files of the state directory, read by the functions that the hooks use.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gpupower_accounting::Spool;
use gpupower_base::store::{Store, encode_state};
use gpupower_control::JournalEntry;
use gpupower_node::inventory::InventoryCache;
use gpupower_node::site::SiteLimit;
use gpupower_node::{JobFile, Node};
use gpupower_protocol::{Hook, JobNotice};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::find_fixtures;
use crate::mutation::{list_lost_values, mutate_each_key};

/// Reads the file with the given stem, and encodes it again. `None` is "read as absent".
type Reader = fn(&Node, &str) -> io::Result<Option<Value>>;

/// Each kind of file: its pattern in a state directory, and its reader.
const FILE_KINDS: [(&str, Reader); 5] = [
    ("boot-*/*.json", |node, _| {
        let entry = JournalEntry::load_all(&node.store).pop();
        match entry {
            Some(entry) if entry.is_baseline_lost => Err(io::Error::other("unreadable")),
            entry => Ok(entry.map(encode)),
        }
    }),
    ("jobs/*.json", |node, stem| {
        Ok(node.load_job_file(stem.parse().unwrap())?.map(encode))
    }),
    ("spool/*.json", |node, stem| {
        let entry = Spool::new(&node.store).load_entry(stem)?;
        Ok(entry.map(|entry| encode(json!({ "parcel": entry }))))
    }),
    ("limit.json", |node, _| {
        let limits = SiteLimit::load_all(&node.store)?;
        Ok((!limits.is_empty()).then(|| encode(json!({ "limits": limits }))))
    }),
    ("inventory.json", |node, _| {
        let cache = node.store.load::<InventoryCache>("inventory.json")?;
        Ok(cache.map(encode))
    }),
];

fn encode(content: impl Serialize) -> Value {
    serde_json::from_slice(&encode_state(&content)).unwrap()
}

/// A temporary state directory with a copy of one fixture.
struct StateDirectory {
    node: Node,
    file: PathBuf,
    _directory: TempDir,
}

impl StateDirectory {
    /// `depth` is the number of components of the fixture's path below its state directory.
    fn with_fixture(fixture: &Path, depth: usize) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let name = fixture.strip_prefix(fixture.ancestors().nth(depth).unwrap());
        let (name, mut store) = (name.unwrap(), Store::open_read_only(directory.path()));
        store.boot_id = name.parent().unwrap().display().to_string();
        let file = directory.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, fs::read(fixture).unwrap()).unwrap();
        let mut hook = Hook {
            program: PathBuf::new(),
            config: Default::default(),
        };
        hook.config.0 = Some(directory.path().join("gpupower.toml"));
        Self {
            node: Node::new(hook, |_| Ok(store)).unwrap(),
            file,
            _directory: directory,
        }
    }

    fn parse_file(&self) -> Value {
        serde_json::from_slice(&fs::read(&self.file).unwrap()).unwrap()
    }

    fn read_with(&self, reader: Reader) -> io::Result<Option<Value>> {
        reader(&self.node, self.file.file_stem().unwrap().to_str().unwrap())
    }
}

fn for_each_fixture(mut check: impl FnMut(&str, &StateDirectory, Reader)) {
    for (pattern, reader) in FILE_KINDS {
        for fixture in find_fixtures(&format!("*/{pattern}")) {
            let depth = pattern.split('/').count();
            check(
                pattern,
                &StateDirectory::with_fixture(&fixture, depth),
                reader,
            );
        }
    }
}

/// Lists the keys at which a file is still read after `mutate`. Asserts that reading leaves the
/// file as it is.
fn list_accepted_mutations(mutate: impl Fn(&mut Map<String, Value>, &str)) -> BTreeSet<String> {
    let (mut tested, mut accepted) = (BTreeSet::new(), BTreeSet::new());
    for_each_fixture(|pattern, state, reader| {
        for mutation in mutate_each_key(&state.parse_file(), &mutate) {
            let key = format!("{pattern} {}", mutation.pointer).replace(char::is_numeric, "N");
            if !tested.insert(key.clone()) {
                continue;
            }
            fs::write(&state.file, mutation.content.to_string()).unwrap();
            if state.read_with(reader).is_ok() {
                accepted.insert(key);
            }
            assert_eq!(state.parse_file(), mutation.content);
        }
    });
    assert!(tested.len() > 100, "only {tested:?}");
    accepted
}

#[test]
fn every_file_is_written_back_with_all_its_values() {
    for_each_fixture(|_, state, reader| {
        let rewritten = state.read_with(reader).unwrap().expect("a present file");
        let lost = list_lost_values(&state.parse_file(), &rewritten);
        assert!(
            lost.is_empty(),
            "{:?} lost {lost:?}: {rewritten}",
            state.file
        );
    });
}

#[test]
fn every_json_fixture_has_a_reader() {
    let mut read_count = 0;
    for_each_fixture(|_, _, _| read_count += 1);
    assert_eq!(read_count, find_fixtures("**/*.json").len());
}

#[test]
fn renamed_key_is_an_error() {
    let accepted = list_accepted_mutations(|object, key| {
        let value = object.remove(key).unwrap();
        object.insert(format!("{key}_renamed"), value);
    });
    assert_eq!(accepted, BTreeSet::new());
}

/// Serde reads an absent optional key as null. No other key may get a default.
#[test]
fn missing_key_is_an_error_unless_it_can_be_null() {
    let missing = list_accepted_mutations(|object, key| drop(object.remove(key)));
    let nullable = list_accepted_mutations(|object, key| object[key] = Value::Null);
    assert_eq!(&missing - &nullable, BTreeSet::new());
}

#[test]
fn unknown_key_is_an_error() {
    let accepted =
        list_accepted_mutations(|object, _| drop(object.insert("unknown".into(), json!(1))));
    assert_eq!(accepted, BTreeSet::new());
}

#[test]
fn empty_truncated_or_later_file_is_an_error_and_is_kept() {
    for_each_fixture(|_, state, reader| {
        let text = state.parse_file().to_string();
        let later = text.replace(r#""format":1"#, r#""format":99"#);
        for content in ["", "{}", &text[..text.len() / 2], &later] {
            fs::write(&state.file, content).unwrap();
            assert!(state.read_with(reader).is_err(), "read {content:?}");
            assert_eq!(fs::read_to_string(&state.file).unwrap(), content);
        }
    });
}

/// A crash between the two steps of enqueueing leaves a spool entry under `jobs`.
#[test]
fn spool_entry_in_a_job_file_is_a_finalized_job() {
    for fixture in find_fixtures("*/spool/*.json") {
        let state = StateDirectory::with_fixture(&fixture, 2);
        state.node.store.create_directory("jobs").unwrap();
        fs::copy(&state.file, state.node.store.path("jobs/1.json")).unwrap();
        let file = state.node.load_job_file(1).unwrap();
        assert!(matches!(file, Some(JobFile::Finalized { .. })));
    }
}

#[test]
fn plugin_reads_the_notice_in_a_job_file() {
    for fixture in find_fixtures("running/jobs/1.json") {
        let state = StateDirectory::with_fixture(&fixture, 2);
        let notice = JobNotice::load(&state.node.store, 1).unwrap().unwrap();
        assert!(notice.lines[0].starts_with("profile full on n1"));
        assert_eq!((notice.has_profile, notice.step_owners.len()), (true, 1));
    }
}

#[test]
fn table_of_ended_jobs_keeps_its_layout() {
    for fixture in find_fixtures("ramp/ended") {
        let state = StateDirectory::with_fixture(&fixture, 1);
        let has_ended = [1, 2, 3, 4].map(|job| state.node.mark_job_ended(job));
        assert_eq!(has_ended, [true, true, true, false]);
    }
}
