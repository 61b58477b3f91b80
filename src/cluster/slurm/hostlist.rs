//! Slurm's compressed lists: `gpu[01-03,07],login` and `2(x3),1`.

pub const MAX_HOSTS: usize = 1 << 16;
pub const MAX_TASKS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 255;

/// The names, in the order of `scontrol show hostnames`.
pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut in_brackets = false;
    let items = list.split(|c: char| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && (c == ',' || c.is_whitespace())
    });
    let mut hosts = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        hosts.extend(expand_item(item, MAX_HOSTS - hosts.len())?);
    }
    if hosts.is_empty() { Err("it names no host".into()) } else { Ok(hosts) }
}

fn too_many() -> String {
    format!("it has more than the limit of {MAX_HOSTS} hosts")
}

fn expand_item(item: &str, room: usize) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = item;
    while !rest.is_empty() {
        let (text, numbers, after) = match rest.split_once('[') {
            Some((text, bracketed)) => {
                let (ranges, after) = bracketed.split_once(']').ok_or("a `[` is not closed")?;
                (text, expand_ranges(ranges)?, after)
            }
            None => (rest, vec![String::new()], ""),
        };
        rest = after;
        if text.contains(']') {
            return Err("a `]` has no `[`".into());
        }
        if names.len() * numbers.len() > room {
            return Err(too_many());
        }
        if names[0].len() + text.len() > MAX_NAME_BYTES {
            return Err(format!("a name is longer than {MAX_NAME_BYTES} bytes"));
        }
        // In Slurm the last range runs fastest, and then the others from the first on.
        let join = |name: &String, number: &String| format!("{name}{text}{number}");
        names = if rest.contains('[') {
            numbers
                .iter()
                .flat_map(|number| names.iter().map(move |name| join(name, number)))
                .collect()
        } else {
            names
                .iter()
                .flat_map(|name| numbers.iter().map(move |number| join(name, number)))
                .collect()
        };
    }
    Ok(names)
}

fn expand_ranges(ranges: &str) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let parse = |text: &str| text.parse::<u64>().ok().filter(|_| text.len() <= 18);
        let (first, last) = parse(low)
            .zip(parse(high))
            .filter(|(first, last)| first <= last)
            .ok_or(format!("`{range}` is not a range"))?;
        if numbers.len() as u64 + (last - first) >= MAX_HOSTS as u64 {
            return Err(too_many());
        }
        // Each range is padded to the width of its own lower end.
        numbers.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
    }
    Ok(numbers)
}

/// Tasks on each node.
pub fn expand_counts(list: &str) -> Result<Vec<usize>, String> {
    let (mut counts, mut tasks) = (Vec::new(), 0);
    for item in list.split(',') {
        let (count, repeats) =
            item.strip_suffix(')').and_then(|item| item.split_once("(x")).unwrap_or((item, "1"));
        let parse =
            |text: &str| text.parse().ok().filter(|number| (1..=MAX_TASKS).contains(number));
        let (count, repeats): (usize, usize) =
            parse(count).zip(parse(repeats)).ok_or(format!("`{item}` is not a count of tasks"))?;
        tasks += count * repeats;
        if tasks > MAX_TASKS {
            return Err(format!("it has more than the limit of {MAX_TASKS} tasks"));
        }
        counts.extend(std::iter::repeat_n(count, repeats));
    }
    Ok(counts)
}

pub fn compress_counts(counts: &[usize]) -> String {
    let runs = counts.chunk_by(PartialEq::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_as_scontrol_does() {
        for (list, hosts) in [
            ("alpha,beta", "alpha beta"),
            ("linux[1,2]", "linux1 linux2"),
            ("n[098-101]", "n098 n099 n100 n101"),
            ("n[9,010]", "n9 n010"),
            ("n[8-010]", "n8 n9 n10"),
            ("a[7],b[1-2]", "a7 b1 b2"),
            ("r[1-2]n[3-4]", "r1n3 r1n4 r2n3 r2n4"),
            ("a[1-2]b[3-4]c[5-6]", "a1b3c5 a1b3c6 a2b3c5 a2b3c6 a1b4c5 a1b4c6 a2b4c5 a2b4c6"),
            ("jean-zay-iam[07-08] a,,b", "jean-zay-iam07 jean-zay-iam08 a b"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
    }

    #[test]
    fn refuses_broken_and_huge_lists() {
        for list in [
            "",
            "n[",
            "n]",
            "n[]",
            "n[3-1]",
            "n[a]",
            "n[[1]]",
            "n[0-99999999999]",
            "a[1-999]b[1-999]",
            "a[1-65536],b",
        ] {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    #[test]
    fn expands_task_counts() {
        assert_eq!(expand_counts("2(x3),1"), Ok(vec![2, 2, 2, 1]));
        for list in ["", "0", "2(x)", "2(x0)", "1024(x1025)"] {
            assert!(expand_counts(list).is_err(), "{list}");
        }
    }
}
