//! Text for a terminal.

/// ddpl's messages quote workers and files, whose text must not steer the terminal.
pub fn inert(text: &str) -> String {
    let spell = |c: char| match c.is_control() && !"\n\t".contains(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(spell).collect()
}

pub fn table<R: AsRef<[String]>>(rows: Vec<R>) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.as_ref().get(column))
            .map(|it: &String| it.chars().count())
            .max()
    };
    let widths = Vec::from_iter((0_usize..).map_while(width).map(|it| it.min(1000)));
    let line = |row: &R| {
        let cells =
            row.as_ref().iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", String::from_iter(cells).trim_end())
    };
    rows.iter().map(line).collect()
}
