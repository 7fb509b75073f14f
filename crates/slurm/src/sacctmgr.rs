//! Writing a job's text fields, and reading the writes back from the transaction log.

use std::fmt::Write;
use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use gpupower_base::process::{ChildProcess, CommandError};

use crate::commands::Slurm;
use crate::sacct::Row;

/// munge refuses clocks that are further apart.
pub const MAX_CLOCK_SKEW_SECONDS: i64 = 300;
/// Slurm's commands reject an earlier `uts` time.
pub const MIN_UNIX_TIME: i64 = 1_000_000;
/// Each row's name costs slurmdbd a comparison with every log row in the time range.
const ROWS_PER_QUERY: usize = 64;
/// A sacctmgr that is built without readline reads 4,095 bytes of a line.
const MAX_SCRIPT_LINE_BYTES: usize = 4000;
const SCRIPT_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Each text column of the job table, and the field name that sacct and sacctmgr give it.
const TEXT_COLUMNS: [(&str, &str); 4] = [
    ("admin_comment", "AdminComment"),
    ("system_comment", "SystemComment"),
    ("derived_es", "Comment"),
    ("extra", "Extra"),
];

/// One transaction on the rows that `address` selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobEdit {
    /// A job ID or a SLUID.
    pub address: String,
    /// Field names and texts. Each text must satisfy [`is_storable_text`].
    pub texts: Vec<(&'static str, String)>,
    pub energy_tres: Option<u64>,
}

/// The write of one field, as the transaction log has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldWrite {
    pub transaction_id: u64,
    pub row_index: u64,
    pub field: &'static str,
    pub text: String,
}

/// sacctmgr replaces quotes, and slurmdbd puts the text into SQL without escaping it.
pub fn is_storable_text(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() || "'\"\\".contains(c))
}

/// The field names and texts in a transaction's `Info`, such as `derived_ec=0, extra='text'`.
pub fn parse_transaction_info(info: &str) -> impl Iterator<Item = (&'static str, &str)> {
    let mut pieces = info.split('\'');
    let assignments = std::iter::from_fn(move || pieces.next().zip(pieces.next()));
    assignments.filter_map(|(head, text)| {
        let column = head.strip_suffix('=')?.rsplit(' ').next()?;
        let (_, field) = TEXT_COLUMNS.iter().find(|known| known.0 == column)?;
        Some((*field, text))
    })
}

impl JobEdit {
    fn to_arguments(&self) -> Vec<String> {
        let command = format!("modify job where jobid={} set", self.address);
        let texts = self.texts.iter();
        let texts = texts.map(|(field, text)| format!("{field}=\"{text}\""));
        let energy = (self.energy_tres).map(|joules| format!("TRES=energy={joules}"));
        let words = command.split(' ').map(str::to_owned);
        words.chain(texts).chain(energy).collect()
    }
}

impl Slurm {
    /// Commits each edit in order, without sacctmgr's prompt: a row is locked until the commit,
    /// and slurmdbd exits if another transaction times out on that lock.
    ///
    /// A failed edit does not stop the later ones, and the last failure is returned.
    ///
    /// sacctmgr reads `script_path` as its standard input, and so inherits the lock on that file.
    /// A sacctmgr that outlives its parent therefore still excludes the next one.
    pub fn modify_jobs(&self, edits: &[JobEdit], script_path: &Path) -> Result<(), CommandError> {
        let run = |arguments: &[String], script: &str| {
            let mut command = self.command("sacctmgr");
            command.arg("--immediate").args(arguments);
            let input = write_locked_script(script_path, script).map_err(|error| CommandError {
                program: "sacctmgr".to_owned(),
                cause: format!("cannot write and lock {}: {error}", script_path.display()),
                timed_out: error.kind() == io::ErrorKind::WouldBlock,
            })?;
            command.stdin(input);
            ChildProcess::spawn(&mut command, self.timeout)?.finish()
        };
        let commands: Vec<_> = edits.iter().map(JobEdit::to_arguments).collect();
        let is_short = |words: &Vec<String>| words.join(" ").len() < MAX_SCRIPT_LINE_BYTES;
        let mut outcome = Ok(());
        for batch in commands.chunk_by(|a, b| is_short(a) && is_short(b)) {
            let result = match batch {
                [arguments] => run(arguments, ""),
                _ => {
                    let mut script = String::new();
                    for arguments in batch {
                        let _ = writeln!(script, "{}", arguments.join(" "));
                    }
                    run(&[], &(script + "exit\n"))
                }
            };
            match result {
                Err(error) if error.timed_out => return Err(error),
                Err(error) => outcome = Err(error),
                Ok(_) => {}
            }
        }
        outcome
    }

    /// The writes by `actors` to `rows`, oldest first. `since` is in seconds since the epoch, on
    /// slurmdbd's clock.
    pub fn list_field_writes(
        &self,
        rows: &[&Row],
        since: i64,
        actors: &[String],
    ) -> Result<Vec<FieldWrite>, CommandError> {
        let mut writes = Vec::new();
        for rows in rows.chunks(ROWS_PER_QUERY) {
            // The account filter also matches a log row's whole `Where` text, which is the only
            // way to make slurmdbd select by job.
            let names = rows.iter().map(|row| format!("job_db_inx={}", row.index));
            let log = self.run_command(
                "sacctmgr",
                &[
                    "--noheader",
                    "--parsable2",
                    "list",
                    "transactions",
                    "format=ID,Cluster,Where,Info",
                    &format!("Accounts={}", names.collect::<Vec<_>>().join(",")),
                    &format!("Actors={}", actors.join(",")),
                    &format!("Start=uts{}", since.max(MIN_UNIX_TIME)),
                ],
            )?;
            let transactions = log.lines();
            let transactions = transactions.filter_map(|l| parse_transaction(l, &rows[0].cluster));
            writes.extend(transactions.flatten());
        }
        writes.sort_by_key(|write: &FieldWrite| write.transaction_id);
        Ok(writes)
    }
}

fn write_locked_script(path: &Path, script: &str) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?;
    let deadline = Instant::now() + SCRIPT_LOCK_TIMEOUT;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5))
            }
            result => break result?,
        }
    }
    file.set_len(0)?;
    file.write_all_at(script.as_bytes(), 0).map(|()| file)
}

fn parse_transaction(line: &str, cluster: &str) -> Option<impl Iterator<Item = FieldWrite>> {
    let mut cells = line.splitn(4, '|');
    let transaction_id = cells.next()?.parse().ok()?;
    cells.next().filter(|name| *name == cluster)?;
    let row_index = cells.next()?.strip_prefix("job_db_inx=")?.parse().ok()?;
    let texts = parse_transaction_info(cells.next()?);
    Some(texts.map(move |(field, text)| FieldWrite {
        transaction_id,
        row_index,
        field,
        text: text.to_owned(),
    }))
}
