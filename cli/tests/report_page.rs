//! `gpupower report` on a mock sacct: the page in a real browser, and rows that cannot be parsed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// 2026-12-01T00:00:00 UTC.
const DECEMBER: i64 = 1_796_083_200;
const DAY: i64 = 86_400;
const HOSTILE_NAME: &str = "</td><img src=x onerror=alert(1)><script>alert(1)</script>\"'&amp;";

/// Prints the file `rows` with the requested delimiter in place of each tab.
const MOCK_SACCT: &str = r#"#!/bin/sh
for option; do
    case $option in
    --delimiter=*) delimiter=${option#*=} ;;
    --state=*) exit 0 ;;
    esac
done
sed "s/\t/$delimiter/g" "${0%/*}/rows"
"#;

/// Loads the report in a wide and a narrow frame, and replaces itself with their measurements.
const MEASURING_PAGE: &str = r#"<!DOCTYPE html>
<iframe src="report.html" width="1200" height="800"></iframe>
<iframe src="report.html" width="375" height="800"></iframe>
<script>
onload = () => {
  const results = [frames[0], frames[1]].map(({ document: page, performance }) => {
    const selectAll = (selector) => [...page.querySelectorAll(selector)];
    const getBox = (selector) => page.querySelector(selector).getBoundingClientRect();
    return {
      overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
      leadsWithSaving: getBox('#saving').top <= getBox('#trend').top
        && getBox('#trend').bottom <= getBox('#timeline').top && getBox('#timeline').top < 800,
      loadedCount: performance.getEntriesByType('resource').length,
      injectedCount: selectAll('script, img').length,
      barHeights: selectAll('rect.used').map((bar) => Math.round(bar.getBoundingClientRect().height)),
      savedBarCount: selectAll('rect.saved').length,
      text: page.body.innerText,
    };
  });
  document.body.textContent = JSON.stringify(results)
    .replace(/[<>&]/g, (character) => `\\u00${character.charCodeAt(0).toString(16)}`);
};
</script>"#;

/// In the order of the fields that gpupower asks sacct for.
fn format_row(job: &str, start: i64, end: i64, name: &str, keys: &str) -> String {
    let elapsed = end - start;
    format!(
        "{job}|{job}|{job}|hpc1|{start}|{start}|{end}|{elapsed}|COMPLETED|alice|physics|gpu|normal|\
         n1|{name}|node=1,gres/gpu=1|gpupower/1 {keys} profile=none gpus=1 nodes=1/1 status=ok||\n"
    )
    .replace('|', "\t")
}

fn run_report(directory: &TempDir, rows: &[String], format: &str) -> String {
    let path = directory.path();
    let config = format!(
        "slurm_bin_dir = {path:?}\n[report]\nprice_per_kwh = 0.2\ncurrency = '<b>'\npue = 1.5"
    );
    for (name, text) in [
        ("sacct", MOCK_SACCT),
        ("rows", &rows.concat()),
        ("gpupower.toml", &config),
    ] {
        fs::write(path.join(name), text).unwrap();
        fs::set_permissions(path.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_gpupower"))
        .args(["report", "--month", "2026-12", "--format", format])
        .env("GPUPOWER_CONFIG", path.join("gpupower.toml"))
        .env("TZ", "UTC0")
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    String::from_utf8(output.stdout).unwrap()
}

fn measure_in_browser(directory: &TempDir, page: &str) -> Vec<Value> {
    let path = directory.path();
    fs::write(path.join("report.html"), page).unwrap();
    fs::write(path.join("measure.html"), MEASURING_PAGE).unwrap();
    let output = Command::new("chromium")
        .args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
        ])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
        ])
        .args(["--allow-file-access-from-files", "--dump-dom"])
        .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!(
            "--user-data-dir={}",
            path.join("profile").display()
        ))
        .arg(path.join("measure.html"))
        .stdin(Stdio::null())
        .output()
        .expect("chromium on PATH; `make tools` installs it");
    let dom = String::from_utf8_lossy(&output.stdout);
    let body = dom
        .split_once("<body>")
        .and_then(|(_, body)| body.split_once("</body>"));
    let (json, _) = body.unwrap_or_else(|| panic!("no body in {output:?}"));
    serde_json::from_str(json).unwrap_or_else(|error| panic!("{error} in {dom}"))
}

#[test]
fn the_page_leads_with_the_saving_and_spreads_a_long_job_in_a_browser() {
    let tuned = "energy_j=108000000 saved_j=36000000 saved_ci_j=32400000/39600000 slowdown_pct=2 \
        slowdown_ci_pct=1/3 max_slowdown_pct=3 profile=auto";
    let rows = [
        format_row(
            "1",
            DECEMBER - 2 * DAY,
            DECEMBER - DAY,
            "old",
            "energy_j=216000000",
        ),
        format_row("2", DECEMBER + DAY, DECEMBER + 4 * DAY, HOSTILE_NAME, tuned),
    ];
    let directory = TempDir::new().unwrap();
    let page = run_report(&directory, &rows, "html");
    // 10 kWh a day on an axis of 16 kWh and 180 pixels.
    let mut bar_heights = [0; 31];
    bar_heights[1..4].fill(113);
    let results = measure_in_browser(&directory, &page);
    assert_eq!(results.len(), 2);
    for mut result in results {
        let text = result["text"].take();
        let expected = json!({
            "overflows": false, "leadsWithSaving": true, "loadedCount": 0, "injectedCount": 0,
            "barHeights": bar_heights, "savedBarCount": 3, "text": null,
        });
        assert_eq!(result, expected);
        for expected in [
            "GPU energy on hpc1",
            "0.2 <b> per kWh, PUE 1.5",
            "25.0% of the baseline energy of 1 self-tuning job",
            "95% interval: 9 to 11 kWh",
            "-50.0% against the previous period",
            HOSTILE_NAME,
        ] {
            assert!(
                text.as_str().unwrap().contains(expected),
                "{expected} in {text}"
            );
        }
    }
}

#[test]
fn an_unparsable_row_is_reported_and_the_others_count() {
    let rows = ["1", "broken", "3"]
        .map(|job| format_row(job, DECEMBER, DECEMBER + 60, "name", "energy_j=5"));
    let json: Value =
        serde_json::from_str(&run_report(&TempDir::new().unwrap(), &rows, "json")).unwrap();
    assert_eq!(json["total"]["energy_j"], 10);
    let expected = "1 of sacct's rows could not be parsed, the first for job broken";
    assert!(json["notes"].to_string().contains(expected), "{json}");
}
