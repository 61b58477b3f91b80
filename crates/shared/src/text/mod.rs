//! Text for a terminal, and names in braces in users' arguments.

pub mod duration;
pub mod shell_line;

use std::ffi::OsString;

const MAX_LISTED: usize = 16;

/// ddpl's messages quote workers and files, whose text must not steer the terminal.
pub fn inert(text: &str) -> String {
    let spell = |c: char| {
        if c.is_control() && !"\n\t".contains(c) {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    text.chars().map(spell).collect()
}

pub fn list(items: Vec<String>) -> String {
    match items.split_at_checked(MAX_LISTED) {
        Some((shown, more @ [_, ..])) => format!("{} and {} more", shown.join(", "), more.len()),
        _ => items.join(", "),
    }
}

/// Quotes a word for a shell. That cannot fail, since no argument holds a NUL, the one byte that a
/// shell could not take.
pub fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "+,-./:=@_%".contains(c);
    if word.chars().all(is_plain) && !word.is_empty() {
        word.into()
    } else {
        shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or_default().into()
    }
}

pub fn byte_size(bytes: u64) -> String {
    match bytes.div_ceil(1 << 20) {
        _ if bytes < 1 << 20 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        mebibytes @ 0..10_240 => format!("{mebibytes} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes as f64 / 1024.0),
    }
}

pub fn table<R: AsRef<[String]>>(rows: Vec<R>) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.as_ref().get(column))
            .map(|cell: &String| cell.chars().count())
            .max()
    };
    let widths = Vec::from_iter((0_usize..).map_while(width).map(|width| width.min(1000)));
    let line = |row: &R| {
        let cells =
            row.as_ref().iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", String::from_iter(cells).trim_end())
    };
    rows.iter().map(line).collect()
}

/// Replaces each `{name}` once, so that braces in a value stay text. `${name}` is a shell's or Hydra's.
pub fn fill(word: &str, values: &[(&str, &str)]) -> String {
    let mut parts = word.split('{');
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part.split_once('}').and_then(|(name, rest)| {
            let (_, value) = values.iter().find(|(known, _)| *known == name)?;
            Some((*value, rest))
        });
        let known = known.filter(|_| !filled.ends_with('$'));
        let (value, rest) = known.unwrap_or(("{", part));
        filled.push_str(value);
        filled.push_str(rest);
    }
    filled
}

pub fn fill_word(word: &mut OsString, values: &[(&str, &str)]) {
    if let Some(text) = word.to_str() {
        *word = fill(text, values).into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_are_filled_and_only_once() {
        assert_eq!(fill("{{a}} {b}{c} {a", &[("a", "{b}"), ("b", "2")]), "{{b}} 2{c} {a");
        assert_eq!(fill("${a} {a}", &[("a", "1")]), "${a} 1");
    }
}
