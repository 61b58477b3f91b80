//! The points of a sweep: every combination of some values.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::{Error, Result};

/// Where Slurm does not tell its own limit.
const MAX_POINTS: usize = 10_000;
const MAX_NAME_BYTES: usize = 120;

#[derive(Clone)]
pub struct SweepAxis {
    pub name: String,
    pub values: Vec<String>,
}

#[derive(Default)]
pub struct SweepPoint {
    /// Of its run directory.
    pub name: String,
    /// One for each axis.
    pub values: Vec<String>,
}

impl SweepAxis {
    /// A comma inside brackets or quotes belongs to its value.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why| {
            Error::input(format_args!("--sweep {text:.100} {why}"))
                .help("write it as in --sweep lr=0.1,0.01")
        };
        let (name, list) = text.split_once('=').ok_or_else(|| invalid("has no ="))?;
        let (mut depth, mut quote) = (0_usize, None);
        let values = list.split(|c| {
            match c {
                _ if quote == Some(c) => quote = None,
                _ if quote.is_some() => {}
                '"' => quote = Some(c),
                '[' | '{' | '(' => depth += 1,
                ']' | '}' | ')' => depth = depth.saturating_sub(1),
                _ => {}
            }
            c == ',' && depth == 0 && quote.is_none()
        });
        let (name, values) =
            (name.trim(), Vec::from_iter(values.map(|value| value.trim().to_owned())));
        if name.is_empty() || values.iter().any(String::is_empty) {
            return Err(invalid("has an empty name or value"));
        }
        if BTreeSet::from_iter(&values).len() < values.len() {
            return Err(invalid("has a value twice"));
        }
        Ok(Self { name: name.into(), values })
    }
}

/// The last axis changes fastest. `limit` is the site's, for one array.
pub fn points(axes: &[SweepAxis], limit: Option<usize>) -> Result<Vec<SweepPoint>> {
    let count = axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.values.len()));
    let (most, whose) = limit
        .filter(|&most| most < MAX_POINTS)
        .map_or((MAX_POINTS, "ddpl"), |most| (most, "this site"));
    if count > most {
        return Err(Error::input(format_args!(
            "the sweep has {count} points, and {whose} allows {most} in an array"
        ))
        .help("split it into several, each with its own --name"));
    }
    if BTreeSet::from_iter(axes.iter().map(|axis| &axis.name)).len() < axes.len() {
        return Err(Error::input("two of the --sweep options have the same name"));
    }
    let combinations = axes.iter().fold(vec![Vec::new()], |earlier, axis| {
        let longer = |start: &Vec<String>| {
            Vec::from_iter(
                axis.values.iter().map(|value| [&start[..], std::slice::from_ref(value)].concat()),
            )
        };
        earlier.iter().flat_map(longer).collect()
    });
    let plain = |values: &[String]| {
        let name = Vec::from_iter(
            axes.iter().zip(values).map(|(axis, value)| format!("{}-{value}", axis.name)),
        )
        .join("_");
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-+.".contains(c), "_");
        format!("{:.MAX_NAME_BYTES$}", name.trim_start_matches(['-', '.']))
    };
    let mut uses = BTreeMap::<String, usize>::new();
    for values in &combinations {
        *uses.entry(plain(values)).or_default() += 1;
    }
    let named = combinations.into_iter().map(|values| {
        let mut name = plain(&values);
        if uses[&name] > 1 {
            name += &format!("-{:08x}", crc32c::crc32c(values.join("\0").as_bytes()));
        }
        SweepPoint { name, values }
    });
    Ok(named.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_point_has_its_values_and_a_name_of_its_own() {
        let axes = ["lr=0.1, 1e-3", r#"x=[1,2],"a,b",a/b,a b"#]
            .map(|text| SweepAxis::parse(text).unwrap());
        let all = points(&axes, Some(8)).unwrap();
        assert_eq!(
            (&*all[4].name, &all[5].values),
            ("lr-1e-3_x-_1_2_", &vec!["1e-3".into(), "\"a,b\"".into()])
        );
        assert_eq!(BTreeSet::from_iter(all.iter().map(|point| &point.name)).len(), 8);
        assert!(
            points(&axes, Some(7))
                .is_err_and(|error| error.text().contains("8 points, and this site allows 7"))
        );
        assert!(["lr", "=1", "a=1,", "a=1,1"].iter().all(|text| SweepAxis::parse(text).is_err()));
    }
}
