//! `ddpl completions` and `ddpl man`, and the examples in `--help`.

use clap::CommandFactory;
use clap_complete::Shell;
use ddpl_shared::error::{Context, Result};

use super::Cli;

const EXAMPLES: &[(&str, &str)] = &[
    (
        "ddpl",
        "ddpl init\nddpl train config.toml\nddpl submit --nodes=2 --gres=gpu:4 --time=20:00:00 -- run train.py\nddpl status --watch",
    ),
    (
        "train",
        "srun ddpl train config.toml\nddpl train config.toml --set optimizer.lr=0.01 --nproc-per-node 2",
    ),
    (
        "run",
        "srun ddpl run train.py --epochs 90\nddpl run --nnodes 2 --node-rank 0 --master-addr first -m package.train",
    ),
    (
        "verify",
        "ddpl verify train.py --epochs 90\nsrun --gres=gpu:4 ddpl verify --steps 60 train.py",
    ),
    ("adopt", "ddpl adopt train.py --epochs 90\nsrun --gres=gpu:1 ddpl adopt --write train.py"),
    ("plan", "srun ddpl plan"),
    (
        "submit",
        "ddpl submit --nodes=2 --gres=gpu:4 --time=20:00:00 -- train config.toml\nddpl submit --gres=gpu:1 --setup 'module load pytorch' -- run train.py --epochs 90\nddpl submit --name rates --sweep lr=0.1,0.01 -- run train.py --lr {lr}",
    ),
    ("conclude", "ddpl conclude 75 train config.toml\nddpl conclude 1 --run-dir ddpl-runs/config"),
    (
        "status",
        "ddpl status --watch\nddpl status config --html report.html\nddpl status first second third",
    ),
    ("cancel", "ddpl cancel first 4711"),
    ("resume", "ddpl resume first --time=20:00:00"),
    ("checkpoints", "ddpl checkpoints first\nddpl checkpoints first --pin 4000"),
    (
        "export",
        "ddpl export first model.safetensors\nddpl export first@best ema.safetensors --name ema",
    ),
    ("clean", "ddpl clean first second\nddpl clean first second --yes"),
    ("ls", "ddpl ls --watch"),
    ("logs", "ddpl logs --follow\nddpl logs 4711 --rank 3"),
    ("stacks", "ddpl stacks\nddpl stacks 4711"),
    ("doctor", "srun --nodes=2 --gres=gpu:4 ddpl doctor"),
    ("init", "ddpl init\nddpl init cifar10 --output cifar10.toml"),
    ("fetch", "ddpl fetch cifar10 $SCRATCH/cifar10"),
    ("eval", "ddpl eval config.toml --best"),
];

pub fn command() -> clap::Command {
    with_examples(Cli::command()).mut_subcommands(with_examples)
}

fn with_examples(command: clap::Command) -> clap::Command {
    match EXAMPLES.iter().find(|(name, _)| *name == command.get_name()) {
        Some((_, lines)) => {
            command.after_help(format!("Examples:\n  {}", lines.replace('\n', "\n  ")))
        }
        None => command,
    }
}

/// clap_complete would offer the hidden commands too.
fn public() -> clap::Command {
    let all = command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let root = clap::Command::new("ddpl").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    root.about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
}

pub fn completions(shell: Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public(), "ddpl", &mut script);
    super::print(&String::from_utf8_lossy(&script))
}

/// Prints one page, with a section for each command.
pub fn man() -> Result<u8> {
    let (mut root, mut page) = (public().disable_help_subcommand(true), Vec::new());
    root.build();
    let mut render = || {
        let man = clap_mangen::Man::new(root.clone());
        man.render_title(&mut page)?;
        man.render_name_section(&mut page)?;
        man.render_synopsis_section(&mut page)?;
        man.render_extra_section(&mut page)?;
        for command in root.get_subcommands() {
            let (man, mut part) = (clap_mangen::Man::new(command.clone()), Vec::new());
            man.render_description_section(&mut part)?;
            man.render_options_section(&mut part)?;
            man.render_extra_section(&mut part)?;
            let part = String::from_utf8_lossy(&part)
                .replace(".SH DESCRIPTION\n", "")
                .replace(".SH ", ".SS ");
            page.extend(format!(".SH \"ddpl {}\"\n{part}", command.get_name()).bytes());
        }
        std::io::Result::Ok(())
    };
    render().or_failed("cannot write the manual")?;
    super::print(
        &String::from_utf8_lossy(&page)
            .replace(" EXTRA\nExamples:", " EXAMPLES\n.nf")
            .replace("\n.S", "\n.fi\n.S"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_parses() {
        for line in EXAMPLES.iter().flat_map(|(_, lines)| lines.lines()) {
            let words = shlex::split(&line[line.find("ddpl").unwrap()..]).unwrap();
            assert!(command().try_get_matches_from(words).is_ok(), "{line}");
        }
    }
}
