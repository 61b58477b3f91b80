//! A config file with its `--set` overrides applied, and where each value came from.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use crate::error::{Context, Error, Result};

const MAX_BYTES: u64 = 1 << 20;
const MAX_SET_DEPTH: usize = 8;

pub struct Document {
    name: String,
    source: String,
    pub(super) root: Table,
    /// Maps each dotted key to its place in the text, so that an error can point at it.
    spans: HashMap<String, Range<usize>>,
    /// Pairs a dotted key with the `--set` argument that gave it, which an error then quotes.
    overrides: Vec<(String, String)>,
    /// Whether a path may name a variable that is not set.
    pub leaves_variables: bool,
}

impl Document {
    pub fn read(path: &Path, overrides: &[String]) -> Result<Self> {
        let name = path.display().to_string();
        let mut source = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut source))
            .or_input(format_args!("cannot read the config {name}"))
            .map_err(|error| error.help("give the path of a TOML file, saved as UTF-8"))?;
        if source.len() as u64 > MAX_BYTES {
            return Err(Error::input(format_args!(
                "the config {name} is larger than the limit of 1 MiB"
            )));
        }
        Self::parse(name, source, overrides)
    }

    pub fn parse(name: String, source: String, overrides: &[String]) -> Result<Self> {
        let mut document = Self {
            name,
            source,
            root: Table::new(),
            spans: HashMap::new(),
            overrides: Vec::new(),
            leaves_variables: false,
        };
        let syntax = |error| document.syntax_error(&error);
        let root = document.source.parse().map_err(syntax)?;
        let spanned =
            DeValue::Table(DeTable::parse(&document.source).map_err(syntax)?.into_inner());
        collect_spans("", &spanned, &mut document.spans);
        document.root = root;
        for argument in overrides {
            document.apply(argument)?;
        }
        Ok(document)
    }

    /// The file's text, which the overrides do not change.
    pub fn source(&self) -> &str {
        &self.source
    }

    fn apply(&mut self, argument: &str) -> Result<()> {
        let refuse = |why: &str| Error::input(format_args!("--set {argument}: {why}"));
        let (key, text) = argument.split_once('=').ok_or_else(|| {
            refuse("expected KEY=VALUE").help("for example: --set optimizer.lr=0.01")
        })?;
        let (key, text) = (key.trim(), text.trim());
        let parts: Vec<_> = key.split('.').collect();
        if parts.len() > MAX_SET_DEPTH || parts.contains(&"") {
            return Err(refuse("not a key of the config"));
        }
        let empty = || Value::Table(Table::new());
        let mut slot = self.root.entry(parts[0]).or_insert_with(empty);
        for part in &parts[1..] {
            slot = match slot {
                Value::Table(table) => table.entry(*part).or_insert_with(empty),
                Value::Array(items) => {
                    let missing =
                        refuse(&format!("the list has {} items, counted from 0", items.len()));
                    part.parse()
                        .ok()
                        .and_then(|index: usize| items.get_mut(index))
                        .ok_or(missing)?
                }
                _ => {
                    return Err(refuse(&format!(
                        "what comes before `{part}` is a value, not a table"
                    )));
                }
            };
        }
        // The shell has eaten the quotes of a string by now.
        *slot = text.parse().unwrap_or_else(|_| Value::String(text.into()));
        self.overrides.push((key.into(), argument.into()));
        Ok(())
    }

    /// The `--set` argument that gave this key, or the table or list around it.
    pub(super) fn override_of(&self, key: &str) -> Option<&str> {
        let found = self.overrides.iter().rfind(|(set, _)| is_within(key, set));
        found.map(|(_, argument)| argument.as_str())
    }

    pub(super) fn error(&self, key: &str, message: &str) -> Error {
        let span = self.spans.get(key).cloned();
        let created_by =
            || self.overrides.iter().find(|(set, _)| span.is_none() && is_within(set, key));
        match self.override_of(key).or_else(|| Some(created_by()?.1.as_str())) {
            Some(argument) => Error::input(message).note(format_args!("in --set {argument}")),
            None => self.error_at(span, message),
        }
    }

    fn syntax_error(&self, cause: &toml::de::Error) -> Error {
        let error = self.error_at(cause.span(), &format!("invalid TOML: {}", cause.message()));
        // Text pasted from a page or a PDF has spaces and quotes that only look right.
        let culprit = cause.span().and_then(|span| {
            self.source.get(span.start..)?.chars().take(span.len().max(1)).find(|c| !c.is_ascii())
        });
        match culprit {
            Some(c) => error.help(format_args!(
                "there is a U+{:04X} here; retype it as a plain space, quote or letter",
                u32::from(c)
            )),
            None => error,
        }
    }

    fn error_at(&self, span: Option<Range<usize>>, message: &str) -> Error {
        let Some(span) = span.filter(|span| self.source.get(span.clone()).is_some()) else {
            return Error::input(message).note(format_args!("in {}", self.name));
        };
        let snippet = Snippet::source(&self.source)
            .path(&self.name)
            .annotation(AnnotationKind::Primary.span(span));
        Error::input(
            Renderer::plain()
                .render(&[Level::ERROR.no_name().primary_title(message).element(snippet)]),
        )
    }
}

fn is_within(key: &str, outer: &str) -> bool {
    key.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub(super) fn join(outer: &str, key: impl std::fmt::Display) -> String {
    if outer.is_empty() { key.to_string() } else { format!("{outer}.{key}") }
}

fn collect_spans(key: &str, value: &DeValue, spans: &mut HashMap<String, Range<usize>>) {
    let mut visit = |key: String, span, value| {
        collect_spans(&key, value, spans);
        spans.insert(key, span);
    };
    match value {
        DeValue::Table(table) => {
            for (name, item) in table.iter() {
                visit(join(key, name.get_ref()), name.span(), item.get_ref());
            }
        }
        DeValue::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                visit(join(key, index), item.span(), item.get_ref());
            }
        }
        _ => {}
    }
}
