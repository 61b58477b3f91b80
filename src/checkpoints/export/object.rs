//! Finding one object's tensors in the ranks' files, by the state that `_resume/encoding.py` describes.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::text::list;
use serde_json::Value;

use super::join::{Shard, ShardedTensor};
use crate::checkpoints::tensor_file::{Tensor, TensorFile};

#[derive(Default)]
pub struct SavedObject {
    pub tensors: Vec<ShardedTensor>,
    pub warnings: Vec<String>,
    /// Of each name among the tensors.
    places: HashMap<String, usize>,
    left_out: BTreeSet<String>,
    uneven: BTreeSet<String>,
}

struct RankFile {
    rank: usize,
    state: Value,
    trained: Option<Value>,
    tensors: HashMap<String, Tensor>,
}

impl RankFile {
    fn read(file: &File, rank: usize) -> Result<Self> {
        let attempt = format!("the file of rank {rank} is damaged");
        let TensorFile { metadata, tensors } = TensorFile::read(file).or_input(&attempt)?;
        let parse = |key| serde_json::from_str::<Value>(metadata[key].as_str().unwrap_or_default());
        let (state, trained) = (parse("state").or_input(&attempt)?, parse("trained").ok());
        let tensors = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        Ok(Self { rank, state, trained, tensors })
    }
}

fn pairs(node: &Value) -> impl Iterator<Item = (&Value, &Value)> {
    let pairs = ["dict", "defaultdict"].iter().find_map(|kind| node[kind].as_array());
    pairs.into_iter().flatten().map(|pair| (&pair[0], &pair[1]))
}

fn item<'a>(node: &'a Value, key: &str) -> &'a Value {
    pairs(node).find(|(own, _)| *own == key).map_or(&Value::Null, |(_, value)| value)
}

fn quoted<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    list(names.into_iter().map(|name| format!("`{name}`")).collect())
}

/// Without a name, it is `model` or else the only module.
fn choose(state: &Value, name: Option<&str>) -> Result<String> {
    let all = state.as_object().into_iter().flatten().map(|(name, _)| name);
    let all = Vec::from_iter(all.filter(|name| !name.starts_with("run.")));
    let notes = |name: &str| item(item(&state["run.position"], "notes"), name);
    let modules =
        Vec::from_iter(all.iter().filter(|name| !item(notes(name), "evaluating").is_null()));
    let name = match (name, &modules[..]) {
        (None, [only]) => only,
        _ => name.unwrap_or("model"),
    };
    if !all.iter().any(|own| *own == name) {
        return Err(Error::input(format_args!("there is no `{name}`, only {}", quoted(all)))
            .help("choose one with --name"));
    }
    if *item(notes(name), "is_local") == true {
        return Err(Error::input(format_args!(
            "`{name}` is in flat parts, which only its script can join"
        ))
        .help("have the script write its state dict after the loop, and run it once more"));
    }
    Ok(name.into())
}

impl SavedObject {
    pub fn read(files: &[File], name: Option<&str>) -> Result<Self> {
        let first =
            RankFile::read(files.first().ok_or("it is empty").or_input("no rank has a file")?, 0)?;
        let (name, mut object) = (choose(&first.state, name)?, Self::default());
        object.add(&first.state[&name], "", &first, &first)?;
        for (rank, file) in files.iter().enumerate().skip(1) {
            let own = RankFile::read(file, rank)?;
            object.add(&own.state[&name], "", &own, &first)?;
        }
        if let Some(broken) = object.tensors.iter().find(|tensor| !tensor.is_tiled()) {
            return Err(Error::input(format_args!(
                "the shards of `{}` do not fit together",
                broken.whole.name
            )));
        }
        if object.tensors.is_empty() {
            return Err(Error::input(format_args!("`{name}` has no dense tensor")));
        }
        // The widest come first, so that each is aligned.
        object.tensors.sort_by_key(|tensor| Reverse(tensor.value_bytes));
        for (names, what) in [
            (&object.left_out, "the file has only dense tensors, and so not"),
            (&object.uneven, "the file has the first rank's values, though the ranks differ in"),
        ] {
            object
                .warnings
                .extend((!names.is_empty()).then(|| format!("{what} {}", quoted(names))));
        }
        Ok(object)
    }

    /// Rank 0's file also says which tensors there are.
    pub fn ranks_used(&self) -> BTreeSet<usize> {
        let shards = self.tensors.iter().flat_map(|tensor| &tensor.shards);
        shards.map(|shard| shard.rank).chain([0]).collect()
    }

    fn add(&mut self, node: &Value, name: &str, own: &RankFile, first: &RankFile) -> Result<()> {
        let below = |key: &Value| {
            let key = key.as_str().map_or(key.to_string(), String::from);
            if name.is_empty() { key } else { format!("{name}.{key}") }
        };
        if let Some(items) = node.as_array().or(node["tuple"].as_array()) {
            for (index, inner) in items.iter().enumerate() {
                self.add(inner, &below(&index.into()), own, first)?;
            }
        } else if node["dict"].is_array() || node["defaultdict"].is_array() {
            for (key, inner) in pairs(node) {
                self.add(inner, &below(key), own, first)?;
            }
        } else if let Some(stored) = node["tensor"].as_str().or(node["shard"].as_str()) {
            // A tensor that is the same as rank 0's is only in its file.
            let file = if own.tensors.contains_key(stored) { own } else { first };
            self.add_shard(node, name, stored, file)
                .ok_or("it is missing")
                .or_input(format_args!("cannot read `{name}`"))?;
        } else {
            self.left_out.insert(name.into());
        }
        Ok(())
    }

    fn add_shard(&mut self, node: &Value, name: &str, stored: &str, file: &RankFile) -> Option<()> {
        let stored = file.tensors.get(stored)?.clone();
        let numbers = |key| serde_json::from_value::<Vec<u64>>(node[key].clone()).ok();
        let shape = numbers("shape").unwrap_or(stored.shape.clone());
        let offsets = numbers("offsets").unwrap_or(vec![0; shape.len()]);
        let at = *self.places.entry(name.into()).or_insert(self.tensors.len());
        if at == self.tensors.len() {
            // A type's first number is its bits, as in BF16 and F8_E4M3. BOOL has none.
            let bits = stored
                .dtype
                .split(|c: char| !c.is_ascii_digit())
                .find_map(|bits| bits.parse::<u64>().ok());
            let value_bytes = bits.unwrap_or(8) / 8;
            let bytes = shape.iter().try_fold(value_bytes, |all, &size| all.checked_mul(size))?;
            let whole = Tensor { name: name.into(), shape, bytes, ..stored.clone() };
            self.tensors.push(ShardedTensor { whole, shards: Vec::new(), value_bytes });
        }
        let shards = &mut self.tensors[at].shards;
        let is_known = shards.iter().any(|shard| shard.offsets == offsets);
        // Buffers often differ, as batch norm's do.
        let is_trained = file.trained.as_ref().is_some_and(|all| all.get(&stored.name).is_some());
        if is_known && is_trained && file.rank > 0 && node["tensor"].is_string() {
            self.uneven.insert(name.into());
        } else if !is_known && stored.bytes > 0 {
            shards.push(Shard { rank: file.rank, stored, offsets });
        }
        Some(())
    }
}
