//! Parses the output of one step: the nodes' step reports and the program's throughput.

use std::collections::VecDeque;
use std::io::{self, BufRead};
use std::process::ExitStatus;

use gpupower_accounting::StepUsage;
use gpupower_base::{GpuSettings, Millijoules, Status};
use gpupower_protocol::STEP_REPORT;
use regex_lite::Regex;

use super::step::{RunFailure, StepMeasurement};

const PLUGIN_PREFIX: &str = "gpupower: ";
const SRUN_PREFIX: &str = "srun: ";
/// Only a step's first node prints a message on success, so the last two include any failure.
const MAX_MESSAGE_COUNT: usize = 2;
const MAX_LINE_LENGTH: usize = 300;

#[derive(Default)]
pub(super) struct StepLog {
    reports: Vec<StepUsage>,
    /// The plugin's last messages, for display.
    plugin_messages: VecDeque<String>,
    last_program_line: Option<String>,
    first_srun_line: Option<String>,
    throughput: Option<f64>,
}

impl StepLog {
    pub fn parse(output: impl BufRead, throughput: Option<&Regex>) -> io::Result<Self> {
        let mut log = Self::default();
        for line in output.split(b'\n') {
            log.parse_line(&String::from_utf8_lossy(&line?), throughput);
        }
        Ok(log)
    }

    fn parse_line(&mut self, line: &str, throughput: Option<&Regex>) {
        // The plugin's output may follow a line that the program did not terminate.
        let (text, message) = line.split_once(PLUGIN_PREFIX).unwrap_or((line, ""));
        if let Some(report) = message.strip_prefix(STEP_REPORT) {
            self.reports.extend(report.trim().parse::<StepUsage>());
        } else if !message.is_empty() {
            if self.plugin_messages.len() == MAX_MESSAGE_COUNT {
                self.plugin_messages.pop_front();
            }
            self.plugin_messages.push_back(sanitize_line(message));
        }
        if let Some(srun_line) = text.strip_prefix(SRUN_PREFIX) {
            (self.first_srun_line).get_or_insert_with(|| sanitize_line(srun_line));
        } else if message.is_empty() && !text.trim().is_empty() {
            self.last_program_line = Some(sanitize_line(text));
        }
        let last_match = throughput.and_then(|regex| regex.captures_iter(text).last());
        if let Some(group) = last_match.and_then(|groups| groups.get(1)) {
            self.throughput = parse_throughput(group.as_str());
        }
    }

    pub fn into_measurement(self, exit: ExitStatus) -> Result<StepMeasurement, RunFailure> {
        let reports = self.reports.iter();
        let status: Status = reports.clone().map(|report| report.status).collect();
        let message = Vec::from(self.plugin_messages).join("; ");
        let message = Some(message).filter(|message| !message.is_empty());
        // srun checks the option before it creates the step, so its refusal comes without a report.
        let is_refused = !exit.success() && self.reports.is_empty() && message.is_some();
        if status.contains(Status::NOT_APPLIED) || is_refused {
            return Err(RunFailure::NotApplied { message });
        }
        if !exit.success() && !status.contains(Status::OVERLAP) {
            return Err(RunFailure::Exit {
                status: exit,
                last_line: self.last_program_line.or(self.first_srun_line),
            });
        }
        if self.reports.is_empty() {
            return Err(RunFailure::NotMeasured { message });
        }
        let disturbances = status & (Status::OVERLAP | Status::CHANGED | Status::LATE);
        if !disturbances.is_empty() {
            return Err(RunFailure::Disturbed(disturbances));
        }
        let sum_joules = |get_energy: fn(&StepUsage) -> Option<Millijoules>| -> Option<f64> {
            let energies = self.reports.iter().map(get_energy);
            energies.map(|energy| Some(energy?.0 as f64 / 1e3)).sum()
        };
        let duration_ms = reports.clone().map(|report| report.duration_ms).max();
        Ok(StepMeasurement {
            node_count: self.reports.len(),
            gpu_count: reports.clone().map(|report| report.gpus).sum(),
            seconds: duration_ms.unwrap_or(0) as f64 / 1e3,
            joules: sum_joules(|report| report.energy).filter(|_| !status.is_undercounted()),
            node_joules: sum_joules(|report| report.node_energy),
            effective: GpuSettings::combine_tightest(reports.map(|report| report.effective)),
            status,
            throughput: self.throughput,
        })
    }
}

fn sanitize_line(line: &str) -> String {
    let truncated: String = line.trim().chars().take(MAX_LINE_LENGTH).collect();
    truncated.replace(char::is_control, "\u{fffd}")
}

/// A comma is accepted only as a thousands separator.
fn parse_throughput(text: &str) -> Option<f64> {
    let text = text.trim().trim_end_matches(['.', ',']);
    let mut digit_groups = text.split('.').next()?.split(',').skip(1);
    if digit_groups.any(|group| group.len() != 3) {
        return None;
    }
    let value: f64 = text.replace(',', "").parse().ok()?;
    (value.is_normal() && value > 0.0).then_some(value)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use proptest::prelude::*;

    use super::*;

    const REPORT: &str = "gpupower: step-report/1 id:1,profile:x,gpus:1,ms:9,mj:1";

    fn parse_step(output: impl AsRef<[u8]>, exit_code: i32) -> Result<StepMeasurement, RunFailure> {
        let regex = Regex::new(r"rate (\S+)").unwrap();
        let log = StepLog::parse(output.as_ref(), Some(&regex)).unwrap();
        log.into_measurement(ExitStatus::from_raw(exit_code << 8))
    }

    #[test]
    fn reports_are_summed_even_after_an_unterminated_line() {
        let output = b"rate 5\n\xff rate 1,200.5 50%gpupower: step-report/1 id:1,profile:x,gpus:2,ms:900,mj:1000\n\
              gpupower: step-report/1 id:1,profile:x,gpus:2,ms:1000,mj:3000\n";
        let step = parse_step(output, 0).unwrap();
        assert_eq!((step.node_count, step.gpu_count, step.seconds), (2, 4, 1.0));
        assert_eq!((step.joules, step.throughput), (Some(4.0), Some(1200.5)));
    }

    #[test]
    fn status_flag_decides_a_refusal_and_message_text_does_not() {
        let message = Some("any wording".to_owned());
        let refused = format!("gpupower: any wording\n{REPORT},status:not-applied\n");
        assert_eq!(
            parse_step(refused, 0).unwrap_err(),
            RunFailure::NotApplied { message }
        );
        let applied = format!("gpupower: profile y was not applied\n{REPORT}\n");
        assert_eq!(parse_step(applied, 0).unwrap().gpu_count, 1);
    }

    #[test]
    fn refusal_by_srun_keeps_its_message() {
        let failure = parse_step("srun: error: gpupower: names only\nsrun: error: other\n", 1);
        let message = Some("names only".to_owned());
        assert_eq!(failure.unwrap_err(), RunFailure::NotApplied { message });
    }

    #[test]
    fn failed_program_is_reported_with_its_last_line() {
        let output = format!("gpupower: ok\nout of\x1b memory\n{REPORT}\nsrun: error: task 0\n");
        let failure = parse_step(output, 3).unwrap_err();
        assert_eq!(failure.to_string(), "exit status 3: out of\u{fffd} memory");
    }

    #[test]
    fn overlapping_step_is_a_failure() {
        let failure = parse_step(format!("{REPORT},status:overlap\n"), 0).unwrap_err();
        assert_eq!(failure, RunFailure::Disturbed(Status::OVERLAP));
    }

    #[test]
    fn throughput_must_be_a_positive_number() {
        for text in ["0", "-3", "nan", "inf", "12,5", ""] {
            assert_eq!(parse_throughput(text), None, "{text}");
        }
        assert_eq!(parse_throughput("1.5e3."), Some(1500.0));
    }

    proptest! {
        #[test]
        fn arbitrary_output_keeps_the_report_and_yields_a_positive_throughput(
            prefix in proptest::collection::vec(any::<u8>(), 0..200),
            rate in "[-+0-9.,einfa]{0,12}",
        ) {
            let output = [prefix, format!("\nrate {rate}\n{REPORT}\n").into_bytes()].concat();
            let step = parse_step(output, 0).unwrap();
            prop_assert!(step.throughput.is_none_or(|value| value.is_finite() && value > 0.0));
        }
    }
}
