//! Names in braces in a line for the shell.

use super::quote;

/// Replaces each `{name}`, in quotes or outside them. A value that the shell could take for code
/// reaches it only as the variable `PREFIXNAME`, so at worst a mistake about the quotes splits it.
pub fn fill(line: &str, prefix: &str, values: &[(&str, &str)]) -> String {
    let variable = |name: &str| {
        let plain = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        format!("{prefix}{}", plain.to_uppercase())
    };
    let exports =
        values.iter().map(|(name, value)| format!("export {}={}; ", variable(name), quote(value)));
    let (mut filled, mut rest, mut open_quote) = (String::from_iter(exports), line, None);
    while let Some(next) = rest.chars().next() {
        let named = values.iter().find_map(|&(name, value)| {
            Some((name, value, rest.strip_prefix('{')?.strip_prefix(name)?.strip_prefix('}')?))
        });
        if let Some((name, value, after)) = named.filter(|_| !filled.ends_with('$')) {
            let variable = variable(name);
            filled += &match open_quote {
                _ if quote(value) == value => value.into(),
                None => format!("\"${{{variable}}}\""),
                Some('"') => format!("${{{variable}}}"),
                Some(_) => format!("'\"${{{variable}}}\"'"),
            };
            rest = after;
            continue;
        }
        let mut taken = 1;
        match (next, open_quote) {
            ('\\', None | Some('"')) => taken = 2,
            ('"' | '\'', None) => open_quote = Some(next),
            _ if open_quote == Some(next) => open_quote = None,
            _ => {}
        }
        let (text, after) = rest.split_at(rest.chars().take(taken).map(char::len_utf8).sum());
        filled += text;
        rest = after;
    }
    filled
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_value_stays_text_in_any_quotes() {
        let value = "a 'b' \"c\" $(echo d) `e`; * \\ {n}\n";
        for (line, expected) in [
            ("printf %s {v}", value.to_owned()),
            ("printf %s '<{v}>' \"<{v}>\"", format!("<{value}><{value}>")),
            (r#"printf %s \'{v} "it's \"{v}" é"#, format!("'{value}it's \"{value}é")),
            ("printf %s $(({n} + 1)) '${n}' {other}", "8${n}{other}".into()),
            ("sh -c 'printf %s \"$X_V\"'", value.to_owned()),
        ] {
            let script = fill(line, "X_", &[("v", value), ("n", "7")]);
            let printed = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(String::from_utf8(printed).unwrap(), expected, "{script}");
        }
    }
}
