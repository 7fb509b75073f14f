//! Slurm's host lists, such as `gpu[01-04,07],login1`. gres.conf writes files the same way.

/// Far above any cluster, and low enough that a typo cannot exhaust memory.
pub const MAX_NAMES: usize = 100_000;
const MAX_NAME_BYTES: usize = 1024;
/// What always fits a u64.
const MAX_DIGITS: usize = 18;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    #[error("malformed list {}", gpupower_base::text::quote_text(.0))]
    Malformed(String),
    #[error("a list holds more than {MAX_NAMES} names")]
    TooManyNames,
    #[error("a name in a list is over {MAX_NAME_BYTES} bytes")]
    NameTooLong,
}

struct Range {
    first: u64,
    last: u64,
    width: usize,
}

impl Range {
    fn compute_width(&self, number: u64) -> usize {
        self.width
            .max(number.checked_ilog10().unwrap_or(0) as usize + 1)
    }

    fn format_numbers(&self) -> impl Iterator<Item = String> {
        let width = self.width;
        (self.first..=self.last).map(move |number| format!("{number:0width$}"))
    }
}

/// Splits at commas and blanks outside brackets.
fn split_patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    })
    .filter(|pattern| !pattern.is_empty())
}

/// The text before the first bracket, the ranges in it, and the text after it.
fn parse_first_bracket(pattern: &str) -> Option<(&str, Vec<Range>, &str)> {
    let (prefix, rest) = pattern.split_once('[')?;
    let (inside, suffix) = rest.split_once(']')?;
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let number = |text: &str| {
            let is_digits =
                text.len() <= MAX_DIGITS && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse().ok().filter(|_| is_digits)
        };
        let range = Range {
            first: number(first)?,
            last: number(last)?,
            width: first.len(),
        };
        (range.first <= range.last && !prefix.contains(']')).then_some(range)
    };
    Some((
        prefix,
        inside.split(',').map(range).collect::<Option<_>>()?,
        suffix,
    ))
}

/// The names in order, duplicates included.
pub fn expand(list: &str) -> Result<Vec<String>, HostlistError> {
    let malformed = || HostlistError::Malformed(list.to_owned());
    let mut all = Vec::new();
    for mut rest in split_patterns(list) {
        // The limits are checked before any name is made.
        let (mut brackets, mut count, mut bytes) = (Vec::new(), 1_u64, 0);
        while rest.contains(['[', ']']) {
            let (prefix, ranges, suffix) = parse_first_bracket(rest).ok_or_else(malformed)?;
            let sizes = ranges.iter().map(|range| range.last - range.first + 1);
            count = count.saturating_mul(sizes.fold(0, u64::saturating_add));
            let widths = ranges.iter().map(|range| range.compute_width(range.last));
            bytes += prefix.len() + widths.max().unwrap_or(0);
            brackets.push((prefix, ranges));
            rest = suffix;
        }
        if count > (MAX_NAMES - all.len()) as u64 {
            return Err(HostlistError::TooManyNames);
        }
        if bytes + rest.len() > MAX_NAME_BYTES {
            return Err(HostlistError::NameTooLong);
        }
        let mut names = vec![String::new()];
        // A bracket with one number is buffered here, so that it does not copy every name again.
        let mut literal = String::new();
        for (prefix, ranges) in brackets {
            literal += prefix;
            let numbers: Vec<String> = ranges.iter().flat_map(Range::format_numbers).collect();
            if let [only] = &numbers[..] {
                literal += only;
                continue;
            }
            let middle = std::mem::take(&mut literal);
            let mut extended = Vec::new();
            for head in &names {
                extended.extend(numbers.iter().map(|n| format!("{head}{middle}{n}")));
            }
            names = extended;
        }
        all.extend(names.into_iter().map(|head| head + &literal + rest));
    }
    Ok(all)
}

/// Without expanding, so the cost does not grow with the ranges. A malformed list holds nothing.
pub fn contains(list: &str, name: &str) -> bool {
    split_patterns(list).any(|pattern| matches_pattern(pattern, name))
}

fn matches_pattern(mut pattern: &str, name: &str) -> bool {
    // What may be left of the name: adjacent brackets can split its digits in several ways.
    let mut suffixes = vec![name];
    while let Some(open) = pattern.find('[') {
        suffixes = suffixes
            .iter()
            .filter_map(|rest| rest.strip_prefix(&pattern[..open]))
            .collect();
        let bracket = if suffixes.is_empty() {
            None
        } else {
            parse_first_bracket(pattern)
        };
        let Some((_, ranges, suffix)) = bracket else {
            return false;
        };
        let is_listed = |digits: &str| {
            let Ok(n) = digits.parse::<u64>() else {
                return false;
            };
            ranges
                .iter()
                .any(|r| (r.first..=r.last).contains(&n) && digits.len() == r.compute_width(n))
        };
        let mut next = Vec::new();
        for rest in suffixes {
            let digits = rest
                .bytes()
                .take_while(u8::is_ascii_digit)
                .count()
                .min(MAX_DIGITS);
            next.extend(
                (1..=digits)
                    .filter(|&n| is_listed(&rest[..n]))
                    .map(|n| &rest[n..]),
            );
        }
        next.sort_unstable();
        next.dedup();
        (suffixes, pattern) = (next, suffix);
    }
    !pattern.contains(']') && suffixes.contains(&pattern)
}

/// The reverse of `expand`, sorted, for messages.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let split = |name: &'a str| {
        let (prefix, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match digits.parse::<u32>() {
            Ok(number) if digits.len() <= MAX_DIGITS => (prefix, digits.len(), number, digits),
            _ => (name, 0, 0, ""),
        }
    };
    let mut names: Vec<_> = names.into_iter().map(split).collect();
    names.sort_unstable();
    names.dedup();
    let groups = names.chunk_by(|a, b| a.0 == b.0 && a.1 > 0).map(|group| {
        let is_consecutive = |a: &(_, usize, u32, _), b: &(_, _, u32, &str)| {
            b.3 == format!("{:01$}", u64::from(a.2) + 1, a.1)
        };
        let ranges: Vec<String> = group
            .chunk_by(is_consecutive)
            .map(|run| match run {
                [first, .., last] => format!("{}-{}", first.3, last.3),
                _ => run[0].3.to_owned(),
            })
            .collect();
        match group {
            [only] => format!("{}{}", only.0, only.3),
            _ => format!("{}[{}]", group[0].0, ranges.join(",")),
        }
    });
    groups.collect::<Vec<_>>().join(",")
}
