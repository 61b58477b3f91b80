//! Telling the words of a command line apart, by what clap knows of its flags.

use std::ffi::OsString;

use clap::{Arg, Args, Command};

use super::SubmitArgs;

pub const LAUNCHING_COMMANDS: [&str; 3] = ["train", "run", "launch"];

fn flag_of<'a>(parser: &'a Command, word: &str) -> Option<&'a Arg> {
    let name = word.strip_prefix("--")?.split('=').next()?;
    parser.get_arguments().find(|flag| {
        flag.get_long() == Some(name)
            || flag.get_all_aliases().is_some_and(|all| all.contains(&name))
    })
}

fn takes_the_next_word(parser: &Command, word: &str) -> bool {
    !word.contains('=')
        && flag_of(parser, word).is_some_and(|flag| flag.get_action().takes_values())
}

/// The place of the first word after the command's name that is neither a flag nor a flag's value.
pub fn first_operand<A: Args>(words: &[String]) -> Option<usize> {
    let parser = A::augment_args(Command::new("ddpl"));
    let mut at = 1;
    while words.get(at)?.starts_with("--") {
        if words[at] == "--" {
            return Some(at + 1);
        }
        at += 1 + usize::from(takes_the_next_word(&parser, &words[at]));
    }
    Some(at)
}

/// clap cannot tell the flags of `ddpl submit` from sbatch's, so each of those is marked as `--sbatch`.
pub fn mark_sbatch_options(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let parser = SubmitArgs::augment_args(Command::new("ddpl"));
    let mut words = words.map(|word| word.to_string_lossy().into_owned()).peekable();
    let (mut marked, mut has_sbatch_options) = (Vec::new(), false);
    // After one of sbatch's options, `run` may be its value.
    while let Some(word) =
        words.next_if(|word| has_sbatch_options || !LAUNCHING_COMMANDS.contains(&&**word))
    {
        if word == "--" {
            break;
        } else if flag_of(&parser, &word).is_some() || ["-h", "--help"].contains(&&*word) {
            let value = takes_the_next_word(&parser, &word).then(|| words.next()).flatten();
            marked.extend([word].into_iter().chain(value));
        } else {
            has_sbatch_options = true;
            marked.push(format!("--sbatch={word}"));
        }
    }
    marked.into_iter().chain(["--".into()]).chain(words).map(OsString::from).collect()
}
