//! The slurmd context: its start also starts the agent, which repairs what a crash or a reboot left.

use gpupower_config::{Config, Mode};
use gpupower_protocol::{Hook, Request};

use crate::{arguments, ffi};

pub fn start_agent() {
    let (config, error) = Config::load_or_fall_back(&arguments::get_config_path());
    if let Some(error) = error {
        ffi::log_error(&error.to_string());
    }
    if config.mode == Mode::Off && !config.state_dir.exists() {
        return;
    }
    let mut command = arguments::get_hook().build_request_command(&Request::SlurmdStart);
    if let Err(error) = Hook::run_command(&mut command, Hook::get_timeout(&config)) {
        ffi::log_error(&error.to_string());
    }
}
