//! The daemons' logs and syslog.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::thread;

pub const DIR: &str = "/var/log/sandbox";
const TAIL_LINE_COUNT: usize = 50;

pub fn capture_syslog() {
    fs::create_dir_all(DIR).expect("the log directory");
    let socket = UnixDatagram::bind("/dev/log").expect("/dev/log");
    fs::set_permissions("/dev/log", Permissions::from_mode(0o666)).expect("/dev/log");
    let mut log = File::create(format!("{DIR}/syslog.log")).expect("the syslog file");
    thread::spawn(move || {
        let mut message = vec![0; 1 << 16];
        while let Ok(length) = socket.recv(&mut message) {
            let text = String::from_utf8_lossy(&message[..length]);
            let line = format!("{}\n", text.trim_end_matches(['\n', '\0']));
            log.write_all(line.as_bytes()).expect("the syslog file");
        }
    });
}

/// A daemon's log file, followed by the lines of its output that are not in that file.
pub fn read_log(name: &str) -> String {
    let [mut log, printed] = ["log", "out"].map(|extension| {
        let bytes = fs::read(format!("{DIR}/{name}.{extension}")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    });
    // In the foreground Slurm's daemons print their log too, with other prefixes.
    for line in printed.lines() {
        let message = line
            .split_once("] ")
            .or(line.split_once(": "))
            .map_or(line, |parts| parts.1);
        if !log.contains(message) {
            log += &format!("{line}\n");
        }
    }
    log
}

/// The last lines of every log.
pub fn format_log_tails() -> String {
    let files = fs::read_dir(DIR).into_iter().flatten().flatten();
    let mut names: Vec<_> = files
        .filter_map(|file| Some(file.path().file_stem()?.to_str()?.to_owned()))
        .collect();
    names.sort();
    names.dedup();
    let section = |name: &String| {
        let log = read_log(name);
        let lines: Vec<_> = log.lines().collect();
        let tail = &lines[lines.len().saturating_sub(TAIL_LINE_COUNT)..];
        format!("---- {name} ----\n{}\n", tail.join("\n"))
    };
    names.iter().map(section).collect()
}
