//! A node's comment in slurmctld, and the times and names that an admin types.
#![no_main]

use gpupower_node::limit::{NodeComment, TimeValue, resolve_period};
use gpupower_node::site::LimitName;
use jiff::Timestamp;
use jiff::tz::TimeZone;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let written = NodeComment::parse(text).to_string();
    assert!(text.contains("gpupower-pending=") || written == text);
    if let Ok(name) = text.parse::<LimitName>() {
        assert_eq!(name.as_str().parse::<LimitName>().unwrap(), name);
    }
    let (at, until) = text.split_once('\n').unwrap_or((text, ""));
    let [at, until] = [at, until].map(|text| text.parse::<TimeValue>().ok());
    let now = Timestamp::constant(1_800_000_000, 0);
    if let Ok(period) = resolve_period(at, until, None, &TimeZone::UTC, now) {
        let start = period.start.unwrap_or(now).max(now);
        assert!(period.end.is_none_or(|end| end.to_timestamp(now) > start));
    }
});
