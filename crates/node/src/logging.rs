//! `log` to the local syslog socket. `syslog::init` would fall back to the network.

use syslog::{BasicLogger, Facility, Formatter3164};

/// Without a socket nothing is logged: that is no reason to fail a job.
pub fn log_to_syslog() {
    let formatter = Formatter3164 {
        facility: Facility::LOG_DAEMON,
        hostname: None,
        process: "gpupower".to_owned(),
        pid: std::process::id(),
    };
    if let Ok(logger) = syslog::unix(formatter)
        && log::set_boxed_logger(Box::new(BasicLogger::new(logger))).is_ok()
    {
        log::set_max_level(log::LevelFilter::Info);
    }
}
