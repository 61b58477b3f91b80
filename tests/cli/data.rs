//! IDX files as people have them.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::support::{Sandbox, Start};

const CONFIG: &str = r#"
data = { format = "idx", path = "d" }
model.layers = [{ type = "flatten" }, { type = "linear", features = 3 }]
optimizer = { type = "sgd", lr = 0.1 }
train = { epochs = 1, batch_size = 4 }
"#;

fn idx(sizes: &[u32], modulus: usize) -> Vec<u8> {
    let values =
        (0..sizes.iter().product::<u32>() as usize).map(|index| (index * 7 % modulus) as u8);
    [0, 0, 8, sizes.len() as u8]
        .into_iter()
        .chain(sizes.iter().flat_map(|size| size.to_be_bytes()))
        .chain(values)
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// `pattern` has `SPLIT`, `KIND` and `RANK` in it.
fn write_data_set(sandbox: &Sandbox, pattern: &str, encode: fn(&[u8]) -> Vec<u8>) {
    sandbox.write("c.toml", CONFIG);
    for (split, count) in [("train", 20), ("t10k", 6)] {
        for (kind, rank, bytes) in
            [("images", "idx3", idx(&[count, 4, 5], 251)), ("labels", "idx1", idx(&[count], 3))]
        {
            sandbox.write(
                &pattern.replace("SPLIT", split).replace("KIND", kind).replace("RANK", rank),
                encode(&bytes),
            );
        }
    }
}

fn plain_data_set() -> Sandbox {
    let sandbox = Sandbox::new();
    write_data_set(&sandbox, "d/SPLIT-KIND-RANK-ubyte", <[u8]>::to_vec);
    sandbox
}

#[test]
fn every_layout_gives_the_same_weights() {
    let sandbox = plain_data_set();
    write_data_set(&sandbox, "gz/SPLIT-KIND-RANK-ubyte.gz", gzip);
    write_data_set(&sandbox, "dots/SPLIT-KIND.RANK-ubyte", <[u8]>::to_vec);
    write_data_set(&sandbox, "unpacked/SPLIT-KIND-RANK-ubyte.gz", <[u8]>::to_vec);
    write_data_set(&sandbox, "root/FashionMNIST/raw/SPLIT-KIND-RANK-ubyte.gz", gzip);
    sandbox
        .run("train c.toml")
        .exits(0)
        .says_once("20 training and 6 test images of 1x4x5, in 3 classes");
    for (index, path) in
        ["gz", "dots", "unpacked", "root", "root/FashionMNIST", "root/FashionMNIST/raw"]
            .iter()
            .enumerate()
    {
        sandbox.run(&format!("train c.toml --set data.path={path} --run-dir r{index}")).exits(0);
        assert!(
            sandbox.read(&format!("r{index}/model.safetensors"))
                == sandbox.read("ddpl-runs/c/model.safetensors"),
            "{path}"
        );
    }
    write_data_set(&sandbox, "root/MNIST/raw/SPLIT-KIND-RANK-ubyte.gz", gzip);
    sandbox.run("train c.toml --set data.path=root").exits(2).says_once("more than one data set");
}

#[test]
fn a_bad_file_is_named_once_for_the_whole_job() {
    let images = idx(&[20, 4, 5], 251);
    let packed = gzip(&images);
    for (bytes, complaint) in [
        (&images[..100], "is cut off: it has 84 of the 400 bytes"),
        (&images[..6], "is cut off"),
        (&[], "is cut off"),
        (&packed[..packed.len() - 4], "is cut off"),
        (&[&images[..], &[0]].concat(), "longer than its shape"),
        (b"<!DOCTYPE html>", "not an IDX file"),
        (&[0, 0, 0x0d, 1], "only unsigned bytes"),
        (&[&[0, 0, 8, 3][..], &[0xff; 12]].concat(), "over the limit"),
        (&idx(&[19, 4, 5], 251), "has 19 images"),
        (&idx(&[20], 3), "does not hold images"),
    ] {
        let sandbox = plain_data_set();
        sandbox.write("d/train-images-idx3-ubyte", bytes);
        sandbox
            .run("train c.toml --nproc-per-node 3")
            .exits(2)
            .says_once(complaint)
            .says_once("train-images-idx3-ubyte");
    }
    let sandbox = plain_data_set();
    std::fs::remove_file(sandbox.path("d/t10k-labels-idx1-ubyte")).unwrap();
    sandbox
        .run("train c.toml --nproc-per-node 3")
        .exits(2)
        .says_once("d has no t10k-labels-idx1-ubyte");
}

#[test]
fn data_may_move_between_runs_but_not_change() {
    let sandbox = plain_data_set();
    sandbox.run("train c.toml --run-dir r").exits(0);
    std::fs::rename(sandbox.path("d"), sandbox.path("moved")).unwrap();
    sandbox
        .run("train c.toml --run-dir r --set data.path=moved --set train.epochs=2")
        .exits(0)
        .says_once("resuming");
    sandbox.write("moved/train-images-idx3-ubyte", idx(&[20, 4, 5], 250));
    sandbox
        .run("train c.toml --run-dir r --set data.path=moved --set train.epochs=3")
        .exits(2)
        .says_once("was trained on other data");
}

#[test]
fn data_that_does_not_fit_in_memory_is_not_called_damaged() {
    let sandbox = plain_data_set();
    let header = [[0, 0, 8, 3], 600_u32.to_be_bytes(), [0, 0, 4, 0], [0, 0, 4, 0]].concat();
    let refusal = |limit: &str| {
        let mut command = sandbox.ddpl("run sh -c");
        let line = format!("ulimit {limit} 400000; exec $0 submit --dry-run train c.toml");
        command.args([&line, env!("CARGO_BIN_EXE_ddpl")]).start().finish().exits(2).stderr
    };
    let path = "d/train-images-idx3-ubyte";
    sandbox.write(path, [gzip(&header), gzip(&[0; 1 << 20]).repeat(600)].concat());
    assert!(refusal("-d").contains(&format!("unpacking {path} needs 600 MiB in each worker")));
    sandbox.write(path, &header);
    let file = std::fs::File::options().write(true).open(sandbox.path(path)).unwrap();
    file.set_len(16 + (600 << 20)).unwrap();
    assert!(refusal("-v").contains(&format!("mapping {path} needs 601 MiB of address space")));
}

#[test]
fn the_trainer_reads_the_staged_copy() {
    let sandbox = plain_data_set();
    let said = sandbox.run("train c.toml --stage d").exits(0).stdout;
    assert!(
        said.lines()
            .next()
            .is_some_and(|it| it.contains("/stage-") && it.contains("/d: 20 training")),
        "{said}"
    );
}
