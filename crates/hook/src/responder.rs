//! Sending a request's one response.

use std::cell::OnceCell;
use std::io::{self, Write};
use std::process::ExitCode;

use gpupower_protocol::{Outcome, Response};

#[derive(Clone, Copy)]
pub enum ResponseFormat {
    Json,
    /// Lines and an exit status, for a slurmstepd that loaded the plugin of release 0.1.0.
    Text,
}

pub struct Responder {
    format: ResponseFormat,
    sent: OnceCell<Outcome>,
}

impl Responder {
    pub fn new(format: ResponseFormat) -> Self {
        Self {
            format,
            sent: OnceCell::new(),
        }
    }

    /// Only the first call sends anything. The caller may have gone, so a failed write is ignored.
    pub fn send_response(&self, response: &Response) {
        if self.sent.set(response.outcome).is_err() {
            return;
        }
        let text: String = match self.format {
            ResponseFormat::Json => format!(
                "\n{}\n",
                serde_json::to_string(response).expect("a response is plain data")
            ),
            ResponseFormat::Text => response
                .messages
                .iter()
                .map(|message| format!("{}\n", message.text))
                .collect(),
        };
        let _ = match (self.format, response.outcome) {
            (ResponseFormat::Text, Outcome::Failed) => io::stderr().write_all(text.as_bytes()),
            _ => io::stdout().write_all(text.as_bytes()),
        };
    }

    pub fn get_exit_code(&self) -> ExitCode {
        ExitCode::from(match self.sent.get() {
            Some(Outcome::Success) => 0,
            Some(Outcome::Failed) | None => 1,
            Some(Outcome::Refused) => 3,
            Some(Outcome::NeedsDrain) => 4,
        })
    }
}
