//! How sbatch's options are written.

pub const DIRECTIVE: &str = "#SBATCH";
/// Slurm's, for a `--signal` with no time.
const DEFAULT_SECONDS_AHEAD: u32 = 60;

/// The lines of a script that sbatch looks for options in.
pub fn header(script: &str) -> impl Iterator<Item = &str> {
    let is_header = |line: &&str| line.trim_start().starts_with('#') || line.trim().is_empty();
    script.split_inclusive('\n').take_while(is_header)
}

pub fn directives(script: &str) -> Vec<String> {
    let lines = header(script).filter_map(|line| shlex::split(line.strip_prefix(DIRECTIVE)?));
    lines.flatten().collect()
}

/// `flags` are the spellings of one option that takes a value.
pub(super) fn last_value<'a>(words: &'a [String], flags: &[&str]) -> Option<&'a str> {
    (0..words.len()).rev().find_map(|at| {
        flags.iter().find_map(|flag| match words[at].strip_prefix(flag)? {
            "" => words.get(at + 1).map(String::as_str),
            rest if flag.starts_with("--") => rest.strip_prefix('='),
            rest => Some(rest),
        })
    })
}

/// Of any of Slurm's six ways to write a time, rounded up as Slurm does. Zero means no limit.
pub fn minutes(time: &str) -> Option<u32> {
    let (days, clock) = time.split_once('-').unwrap_or(("0", time));
    let fields = Vec::from_iter(clock.split(':'));
    let units: &[u64] =
        if time.contains('-') || fields.len() == 3 { &[3600, 60, 1] } else { &[60, 1] };
    let parts = [(days, &(24 * 3600))].into_iter().chain(fields.into_iter().zip(units));
    let seconds: Option<u64> =
        parts.map(|(count, unit)| Some(u64::from(count.parse::<u32>().ok()?) * unit)).sum();
    u32::try_from(seconds?.div_ceil(60)).ok().filter(|&minutes| minutes > 0)
}

/// The value of `--signal`.
pub struct SignalOption<'a> {
    pub name: &'a str,
    /// In seconds. It is absent if it is no number.
    pub ahead: Option<u32>,
}

impl<'a> SignalOption<'a> {
    /// Returns nothing for a signal that goes only to the batch script.
    pub fn parse(option: &'a str) -> Option<Self> {
        let (flags, rest) = option.rsplit_once(':').unwrap_or(("", option));
        let (name, ahead) = match rest.split_once('@') {
            Some((name, seconds)) => (name, seconds.parse::<u16>().ok().map(u32::from)),
            None => (rest, Some(DEFAULT_SECONDS_AHEAD)),
        };
        (!flags.contains(['B', 'b'])).then_some(Self { name, ahead })
    }
}
