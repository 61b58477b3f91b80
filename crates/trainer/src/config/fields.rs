//! The kinds of value that the tables of a config share.

use ddpl_shared::config::{Field, Section};
use ddpl_shared::error::Result;

pub const MAX_WIDTH: usize = 1 << 24;
pub const MAX_WINDOW: usize = 1 << 10;
pub const MAX_COUNT: usize = u32::MAX as usize;

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn count(limit: usize) -> impl Fn(Field) -> Result<usize> {
    move |field| field.whole(1..=limit)
}

pub fn positive(field: Field) -> Result<f64> {
    field.number("a number above 0", |number| number as f32 > 0.0)
}

pub fn non_negative(field: Field) -> Result<f64> {
    field.number("a number that is 0 or more", |number| number >= 0.0)
}

pub fn fraction(field: Field) -> Result<f64> {
    field.number("at least 0 and below 1", |number| (0.0..1.0).contains(&(number as f32)))
}

pub fn list<T>(field: &Field, read: impl Fn(Field) -> Result<T>) -> Result<Vec<T>> {
    field.items().into_iter().map(read).collect()
}

pub fn exactly<T, const N: usize>(
    field: Field,
    form: &str,
    read: impl Fn(Field) -> Result<T>,
) -> Result<[T; N]> {
    list(&field, read)?.try_into().map_err(|_| field.error(&format!("must be {form}")))
}

/// Reads the key that says which other keys a table may have, and refuses the rest.
pub fn kind(table: &Section, tag: &str, kinds: &[(&'static str, &[&str])]) -> Result<&'static str> {
    let names: Vec<_> = kinds.iter().map(|(name, _)| *name).collect();
    let chosen = table.optional(tag, |field| field.choice(&names))?;
    let mut keys = vec![tag];
    for key in kinds
        .iter()
        .filter(|(name, _)| chosen.is_none_or(|chosen| chosen == *name))
        .flat_map(|(_, keys)| *keys)
    {
        if !keys.contains(key) {
            keys.push(key);
        }
    }
    table.allow(&keys).map_err(|error| match chosen {
        Some(chosen) => error.note(format_args!("(for {tag} = \"{chosen}\")")),
        None => error,
    })?;
    table
        .need(tag)
        .map_err(|error| error.help(format_args!("the choices are {}", names.join(", "))))?
        .choice(&names)
}

/// Reads two keys that exclude each other. `--set` of one replaces the file's other, since `--set`
/// cannot remove a key.
pub fn either<'a>(table: &Section<'a>, names: [&str; 2]) -> Result<[Option<Field<'a>>; 2]> {
    match names.map(|name| table.get(name)) {
        [Some(first), Some(second)] => match (first.is_overridden(), second.is_overridden()) {
            (true, false) => Ok([Some(first), None]),
            (false, true) => Ok([None, Some(second)]),
            _ => Err(second
                .error(&format!("and `{}` are both given", first.key()))
                .help("keep one of them")),
        },
        given => Ok(given),
    }
}
