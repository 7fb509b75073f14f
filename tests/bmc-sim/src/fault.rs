//! Failures that a test injects.

use serde_json::{Value, json};

/// What the client gets in place of the normal response.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The status, and the last word of the MessageId.
    Error(u16, &'static str),
    GpuBusy,
    GpuTimeout,
    /// 429, with `Retry-After: 0`.
    QueueFull,
    /// A status without a body, such as 202 or 204.
    Empty(u16),
    /// 200 with this body.
    Body(String),
    /// 307 to this URL.
    Redirect(String),
    Disconnect,
    /// No response until the client closes the connection.
    Hang,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub method: &'static str,
    /// It applies to the requests whose path contains this.
    pub path: &'static str,
    pub outcome: Outcome,
    /// Whether a write is carried out all the same.
    pub takes_effect: bool,
    pub remaining_count: u32,
}

impl Fault {
    /// For every matching request, none of which takes effect.
    pub fn new(method: &'static str, path: &'static str, outcome: Outcome) -> Self {
        Self {
            method,
            path,
            outcome,
            takes_effect: false,
            remaining_count: u32::MAX,
        }
    }

    pub fn with_effect(self) -> Self {
        Self {
            takes_effect: true,
            ..self
        }
    }

    pub fn with_count(self, remaining_count: u32) -> Self {
        Self {
            remaining_count,
            ..self
        }
    }
}

pub(crate) struct Response {
    pub status: u16,
    /// Whole lines.
    pub headers: String,
    pub body: String,
}

impl Response {
    pub fn new(status: u16, body: impl ToString) -> Self {
        let (headers, body) = (String::new(), body.to_string());
        Self {
            status,
            headers,
            body,
        }
    }

    pub fn build_error(status: u16, id: &str, argument: &str) -> Self {
        let messages = build_messages(id, argument);
        let error = json!({"code": messages[0]["MessageId"], "@Message.ExtendedInfo": messages});
        Self::new(status, json!({"error": error}))
    }
}

pub(crate) fn build_messages(id: &str, argument: &str) -> Value {
    json!([{"MessageId": format!("Base.1.18.1.{id}"), "Message": id, "MessageArgs": [argument]}])
}

impl Outcome {
    /// `None` if nothing is sent.
    pub(crate) fn to_response(&self) -> Option<Response> {
        let with_header = |status, header: &str| Response {
            headers: format!("{header}\r\n"),
            ..Response::new(status, "")
        };
        Some(match self {
            Self::Error(status, id) => Response::build_error(*status, id, ""),
            Self::GpuBusy => Response::build_error(500, "AsyncError", "0x50A"),
            Self::GpuTimeout => Response::build_error(500, "AsyncError", "0x600"),
            Self::QueueFull => with_header(429, "Retry-After: 0"),
            Self::Empty(status) => Response::new(*status, ""),
            Self::Body(body) => Response::new(200, body),
            Self::Redirect(url) => with_header(307, &format!("Location: {url}")),
            Self::Disconnect | Self::Hang => return None,
        })
    }
}
