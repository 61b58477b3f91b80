//! `ddpl fetch`

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ddpl_shared::error::{Result, exit};

use crate::fetch::{CATALOGUE, Download, fetch};

#[derive(clap::Args)]
pub struct FetchArgs {
    #[arg(ignore_case = true, value_parser = source())]
    dataset: &'static Download<'static>,

    /// Where to put it [default: data/DATASET]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,

    /// Download files of the same names from here
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
}

fn source() -> impl TypedValueParser<Value = &'static Download<'static>> {
    PossibleValuesParser::new(CATALOGUE.iter().map(|source| source.name)).try_map(|name| {
        CATALOGUE.iter().find(|source| source.name.eq_ignore_ascii_case(&name)).ok_or("unknown")
    })
}

impl FetchArgs {
    pub fn run(self) -> Result<u8> {
        let directory = self.directory.unwrap_or(Path::new("data").join(self.dataset.name));
        fetch(self.dataset, self.mirror.as_deref(), &directory)?;
        let (format, path) =
            (self.dataset.format, toml::Value::from(directory.display().to_string()));
        eprintln!("done; in a config:\n\n[data]\nformat = \"{format}\"\npath = {path}");
        Ok(exit::FINISHED)
    }
}
