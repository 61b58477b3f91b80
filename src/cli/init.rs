//! `ddpl init`

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use ddpl_shared::error::{Context, Error, Result, exit};

const TEMPLATE: &str = include_str!("init.toml");
/// Each has the size of its synthetic images, and how many a CPU gets through in some seconds.
const PRESETS: [(&str, usize, usize); 4] =
    [("resnet20", 32, 2048), ("resnet18", 96, 512), ("resnet9", 32, 512), ("mlp", 32, 8192)];

macro_rules! recipes {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../configs/", $name, ".toml")))),*] };
}

const RECIPES: [(&str, &str); 8] = recipes!(
    "mnist",
    "fashion-mnist",
    "fashion-mnist-resnet",
    "cifar10",
    "cifar100",
    "stl10",
    "images",
    "regression"
);

#[derive(clap::Args)]
pub struct InitArgs {
    /// A model, which starts on synthetic data; or a recipe for a data set
    #[arg(default_value = PRESETS[0].0, value_parser = names())]
    preset: String,

    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "config.toml")]
    output: PathBuf,
}

fn names() -> PossibleValuesParser {
    let presets = PRESETS.map(|(name, ..)| name);
    PossibleValuesParser::new(presets.into_iter().chain(RECIPES.map(|(name, _)| name)))
}

impl InitArgs {
    pub fn write(self) -> Result<u8> {
        let of_presets = PRESETS.map(|(name, side, samples)| {
            let sized = TEMPLATE
                .replace("SIDE", &side.to_string())
                .replace("SAMPLES", &samples.to_string());
            (name, sized.replace("PRESET", name))
        });
        let mut all = of_presets.into_iter().chain(RECIPES.map(|(name, text)| (name, text.into())));
        let (_, text) = all.find(|(name, _)| *name == self.preset).unwrap_or_default();
        let shown = ddpl_shared::text::quote(&self.output.to_string_lossy());
        match File::create_new(&self.output).and_then(|mut file| file.write_all(text.as_bytes())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(Error::input(format_args!("{shown} exists already"))
                    .help("name another file with --output"));
            }
            written => written.or_input(format_args!("cannot write {shown}"))?,
        }
        eprintln!(
            "wrote {shown}\n  try it here:   ddpl train {shown}\n  on a cluster:  ddpl submit --nodes=2 --gres=gpu:4 --time=1:00:00 -- train {shown}"
        );
        Ok(exit::FINISHED)
    }
}
