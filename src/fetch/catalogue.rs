//! The data sets that ddpl can download. The addresses and checksums are those that torchvision has.

pub struct Download<'a> {
    pub name: &'a str,
    pub site: &'a str,
    /// Each file has its name and its MD5. A `.tar.gz` is unpacked.
    pub files: &'a [(&'a str, &'a str)],
    /// What to put under `[data]`.
    pub format: &'a str,
}

pub const CATALOGUE: [Download; 5] = [
    Download {
        name: "mnist",
        site: "https://ossci-datasets.s3.amazonaws.com/mnist",
        files: &[
            ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
            ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
            ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
            ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
        ],
        format: "idx",
    },
    Download {
        name: "fashion-mnist",
        site: "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        files: &[
            ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
            ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
            ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
            ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
        ],
        format: "idx",
    },
    Download {
        name: "cifar10",
        site: "https://www.cs.toronto.edu/~kriz",
        files: &[("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")],
        format: "cifar",
    },
    Download {
        name: "cifar100",
        site: "https://www.cs.toronto.edu/~kriz",
        files: &[("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85")],
        format: "cifar",
    },
    Download {
        name: "stl10",
        site: "http://ai.stanford.edu/~acoates/stl10",
        files: &[("stl10_binary.tar.gz", "91f7769df0f17e558f3565bffb0c7dfb")],
        format: "stl10",
    },
];
