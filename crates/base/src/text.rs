//! Matching names as people type them, and showing their text back safely.

/// The input is none of the valid names. The message lists them.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownChoiceError(String);

/// Letter case and the choice between `-`, `_` and a space do not matter in a name.
pub fn is_same_name(a: &str, b: &str) -> bool {
    fold_name(a).eq(fold_name(b))
}

pub fn fold_name(name: &str) -> impl Iterator<Item = char> {
    name.trim().chars().map(|c| {
        if c == '_' || c == ' ' {
            '-'
        } else {
            c.to_ascii_lowercase()
        }
    })
}

/// A user's text in quotes, shortened, with control characters escaped.
pub fn quote_text(text: &str) -> String {
    let truncated: String = text.chars().take(80).collect();
    format!(
        "{truncated:?}{}",
        if truncated.len() < text.len() {
            "..."
        } else {
            ""
        }
    )
}

/// `; did you mean "x"?`, or nothing when no choice is close.
pub fn suggest_choice<'a>(input: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let input: String = fold_name(input).take(80).collect();
    let compute_similarity = |choice: &str| {
        let choice: String = fold_name(choice).collect();
        let edits = strsim::normalized_damerau_levenshtein(&input, &choice);
        (edits + strsim::sorensen_dice(&input, &choice)) / 2.0
    };
    choices
        .into_iter()
        .map(|choice| (compute_similarity(choice), choice))
        .filter(|(score, _)| *score >= 0.35)
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map_or(String::new(), |(_, choice)| {
            format!("; did you mean \"{choice}\"?")
        })
}

/// Looks a word up in a short table, or says what it could have been.
pub fn find_choice<T: Copy>(
    kind: &str,
    input: &str,
    table: &[(&str, T)],
) -> Result<T, UnknownChoiceError> {
    table
        .iter()
        .find(|row| is_same_name(row.0, input))
        .map(|row| row.1)
        .ok_or_else(|| {
            let names: Vec<&str> = table.iter().map(|row| row.0).collect();
            let hint = suggest_choice(input, names.iter().copied());
            UnknownChoiceError(format!(
                "unknown {kind} {}{hint} (choices: {})",
                quote_text(input),
                names.join(", ")
            ))
        })
}

/// `1 GPU`, `2 GPUs`.
pub fn format_count(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}
