//! Typed, range-checked access to the tables and values of a config.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use toml::{Table, Value};

use super::document::{Document, join};
use crate::error::{Error, Result};

/// A table. One that is absent reads as empty.
pub struct Section<'a> {
    document: &'a Document,
    key: String,
    table: Option<&'a Table>,
}

pub struct Field<'a> {
    document: &'a Document,
    key: String,
    value: &'a Value,
}

impl Document {
    pub fn root(&self) -> Section<'_> {
        Section::new(self, String::new(), Some(&self.root))
    }
}

impl<'a> Section<'a> {
    fn new(document: &'a Document, key: String, table: Option<&'a Table>) -> Self {
        Self { document, key, table }
    }

    /// Refuses any other key. Call it first: a missing key is usually a misspelt one.
    pub fn allow(&self, known: &[&str]) -> Result<()> {
        let mut names = self.table.into_iter().flat_map(Table::keys);
        let Some(unknown) = names.find(|name| !known.contains(&name.as_str())) else {
            return Ok(());
        };
        let key = join(&self.key, unknown);
        Err(self
            .document
            .error(&key, &format!("unknown key `{key}`"))
            .help(suggest(unknown, known)))
    }

    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        let value = self.table?.get(name)?;
        Some(Field { document: self.document, key: join(&self.key, name), value })
    }

    pub fn fields(&self) -> impl Iterator<Item = (&'a str, Field<'a>)> {
        let names = self.table.into_iter().flat_map(Table::keys);
        names.filter_map(|name| Some((name.as_str(), self.get(name)?)))
    }

    pub fn need(&self, name: &str) -> Result<Field<'a>> {
        self.get(name)
            .ok_or_else(|| self.error(&format!("the key `{}` is missing", join(&self.key, name))))
    }

    pub fn optional<T>(
        &self,
        name: &str,
        read: impl FnOnce(Field<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(name).map(read).transpose()
    }

    pub fn or<T>(
        &self,
        name: &str,
        default: T,
        read: impl FnOnce(Field<'a>) -> Result<T>,
    ) -> Result<T> {
        self.get(name).map_or(Ok(default), read)
    }

    pub fn section(&self, name: &str) -> Result<Section<'a>> {
        self.or(name, Self::new(self.document, join(&self.key, name), None), Field::section)
    }

    pub fn error(&self, message: &str) -> Error {
        self.document.error(&self.key, message)
    }
}

impl<'a> Field<'a> {
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn error(&self, problem: &str) -> Error {
        self.document.error(&self.key, &format!("`{}` {problem}", self.key))
    }

    fn expected(&self, what: &str) -> Error {
        let found = match self.value {
            Value::Table(_) => "a table".into(),
            Value::Array(_) => "a list".into(),
            Value::String(text) => format!("the text {text:?}"),
            other => other.to_string(),
        };
        self.error(&format!("must be {what}, not {found}"))
    }

    pub fn is_overridden(&self) -> bool {
        self.document.override_of(&self.key).is_some()
    }

    pub fn section(self) -> Result<Section<'a>> {
        let table = self.value.as_table().ok_or_else(|| self.expected("a table"))?;
        Ok(Section::new(self.document, self.key, Some(table)))
    }

    /// The items of a list; a lone value is a list of one.
    pub fn items(&self) -> Vec<Field<'a>> {
        let field = |key, value| Field { document: self.document, key, value };
        match self.value.as_array() {
            Some(items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| field(join(&self.key, index), item))
                .collect(),
            None => vec![field(self.key.clone(), self.value)],
        }
    }

    pub fn as_boolean(&self) -> Option<bool> {
        self.value.as_bool()
    }

    pub fn boolean(self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub fn whole(self, range: RangeInclusive<usize>) -> Result<usize> {
        let number = match *self.value {
            Value::Integer(number) => usize::try_from(number).ok(),
            // Users write `steps = 1e5`, which TOML reads as a float.
            Value::Float(number) if number.fract() == 0.0 && number >= 0.0 => Some(number as usize),
            _ => None,
        };
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            self.expected(&format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    /// A finite number for which `holds` is true; `rule` says the same in words.
    pub fn number(self, rule: &str, holds: impl Fn(f64) -> bool) -> Result<f64> {
        let number = self.value.as_float().or_else(|| Some(self.value.as_integer()? as f64));
        number
            .filter(|&number| (number as f32).is_finite() && holds(number))
            .ok_or_else(|| self.expected(rule))
    }

    pub fn choice(self, choices: &[&'static str]) -> Result<&'static str> {
        let text = self
            .value
            .as_str()
            .ok_or_else(|| self.expected(&format!("one of {}", choices.join(", "))))?;
        let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
        found
            .copied()
            .ok_or_else(|| self.error(&format!("cannot be {text:?}")).help(suggest(text, choices)))
    }

    /// Kept as written: a variable such as `$SCRATCH` may expand differently in the next run.
    pub fn path(self) -> Result<String> {
        let is_unchecked = self.document.leaves_variables;
        self.parsed(|text| {
            if is_unchecked { Ok(text.into()) } else { expand_path(text).map(|_| text.into()) }
        })
    }

    /// Reads the value as a command line would spell it, so that a key and its flag agree.
    pub fn parsed<T>(self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        let text = match self.value {
            Value::String(text) => text.clone(),
            Value::Datetime(clock) => clock.to_string(),
            Value::Integer(_) | Value::Float(_) => self.value.to_string(),
            _ => return Err(self.expected("text or a number")),
        };
        parse(&text).map_err(|why| self.error(&format!("is not valid: {why}")))
    }
}

/// Expands `$VAR`, `${VAR}` and a leading `~`.
pub fn expand_path(text: &str) -> Result<PathBuf, String> {
    match shellexpand::full(text) {
        Ok(path) if path.is_empty() => Err("the path is empty".into()),
        Ok(path) => Ok(path.into_owned().into()),
        Err(error) => Err(format!("the environment variable {} is not set", error.var_name)),
    }
}

fn suggest(given: &str, known: &[&str]) -> String {
    let given = given.to_lowercase();
    // PyTorch's longer names (out_channels, kernel_size) contain ours, and `lr` is an acronym.
    let acronym: String = given.split(['_', '-']).filter_map(|word| word.chars().next()).collect();
    let likeness = |name: &str| {
        let related = acronym == name || (name.len() > 2 && given.contains(name));
        strsim::normalized_damerau_levenshtein(&given, name) + f64::from(related)
    };
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|name| likeness(name) >= 0.4) {
        Some(name) => format!("did you mean `{name}`? The choices are {}", known.join(", ")),
        None => format!("the choices are {}", known.join(", ")),
    }
}
