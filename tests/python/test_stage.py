"""`--stage` gives the files that `tar` and `unzip` give, or an error that names the cause."""

import gzip
import io
import os
import struct
import subprocess
import tarfile
import zipfile

import pytest

# Each file's kind, mode, count of links and target, and then the sums of the contents.
DESCRIBE = "find . -mindepth 1 -printf '%p %y %m %n %l\\n' | sort; find . -type f -exec md5sum {} + | sort"


def shell(directory, line):
    return subprocess.check_output(
        ["sh", "-ec", line], cwd=directory, text=True, errors="replace", timeout=100
    )


def stage(desk, name, code=0):
    desk.write(f"cd $DDPL_STAGED; ({DESCRIBE}) >{desk.home}/found", "describe.sh")
    output = desk.run(f"--stage={name} sh describe.sh", code=code)
    assert (desk.home / "found").exists() == (code == 0)
    return output


@pytest.fixture(autouse=True)
def data(desk):
    directory = desk.home / "d"
    (directory / "locked").mkdir(parents=True)
    (directory / "empty").mkdir()
    (directory / "a").write_bytes(os.urandom(300_000))
    (directory / "locked" / f"café {'long' * 40}").write_text("text")
    (directory / "locked").chmod(0o555)
    (directory / "hard").hardlink_to(directory / "a")
    (directory / "soft").symlink_to("a")
    (directory / "outside").symlink_to("/etc/hostname")
    with (directory / "sparse").open("wb") as sparse:
        # So many that the map needs several blocks.
        for piece in range(1, 100):
            sparse.seek(piece << 16)
            sparse.write(b"data %d" % piece)
        sparse.truncate(8 << 20)


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("d.tar", "tar -Scf d.tar d"),
        ("d.tgz", "mkfifo d/pipe; tar -Sczf d.tgz -C d ."),
        ("gzipped.tar", "tar -czf gzipped.tar d"),
        ("plain.tar.gz", "tar -cf plain.tar.gz d"),
        *[
            ("d.tar", f"tar -Scf d.tar --format=posix --sparse-version={it} d")
            for it in ["0.0", "0.1", "1.0"]
        ],
        ("d.tar", "tar -cPf d.tar $PWD/d/a $PWD/d/hard"),
        ("d.tar", "tar -cf d.tar d d/a; rm d/hard; echo new >d/hard; tar -rf d.tar d/hard"),
        ("d.tar", "tar -cf d.tar --listed-incremental=snapshot d"),
        (
            "d.tgz",
            "tar -cf d.tar d; head -c 100000 d.tar | gzip >d.tgz; tail -c +100001 d.tar | gzip >>d.tgz",
        ),
        ("d.zip", "zip -qry d.zip d"),
        ("d.zip", "zip -qr - d/a d/locked | cat >d.zip"),
    ],
)
def test_the_files_are_those_that_the_usual_tool_gives(desk, name, packing):
    unpacking = f"unzip -q ../{name}" if name.endswith(".zip") else f"tar -xf ../{name}"
    expected = shell(desk.home, f"{packing}; mkdir out; cd out; {unpacking}; {DESCRIBE}")
    stage(desk, name)
    assert (desk.home / "found").read_text(errors="replace") == expected


def tar_of(*members):
    """Each is a name, a type and a link's target."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    return packed.getvalue()


def zip_of(*names, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", compression) as archive:
        for name in names:
            archive.writestr(name, "contents")
    return packed.getvalue()


def flipped(packed, at):
    return packed[:at] + bytes([packed[at] ^ 1]) + packed[at:][1:]


A, B = (("a", tarfile.REGTYPE, ""), ("b", tarfile.REGTYPE, ""))
THREE = zip_of("a", "b", "c")
DAMAGED = {
    "checksum.tgz": (flipped(gzip.compress(tar_of(A)), -8), "checksum"),
    "cut.tgz": (gzip.compress(tar_of(A))[:-4], "end of file"),
    "cut.tar": (tar_of(A, B)[:512], "cut short"),
    "header.tar": (flipped(tar_of(A, B), 512), "damaged after a"),
    "joined.tar": (tar_of(A) + tar_of(B), "several archives"),
    "text.tar": (b"<html>" * 200, "neither tar nor gzipped"),
    "empty.tar": (b"", "cut short"),
    "dots.tar": (tar_of(("../a", tarfile.REGTYPE, "")), "../a: a member's name must not contain `..`"),
    "device.tar": (tar_of(("null", tarfile.CHRTYPE, "")), "null: it is a device"),
    "orphan.tar": (tar_of(("a", tarfile.LNKTYPE, "gone")), "a: No such file"),
    "through.tar": (tar_of(("up", tarfile.SYMTYPE, ".."), ("up/a", tarfile.FIFOTYPE, "")), "leads it out"),
    "checksum.zip": (flipped(THREE, THREE.index(b"contents")), "checksum"),
    "dots.zip": (zip_of("../a"), "../a: a member's name must not contain `..`"),
    "count.zip": (THREE[:-14] + struct.pack("<HH", 2, 2) + THREE[-10:], "lists 3 members"),
    "lzma.zip": (zip_of("a", compression=zipfile.ZIP_LZMA), "ompression method"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_an_archive_that_cannot_be_unpacked_whole_is_refused(desk, name):
    packed, cause = DAMAGED[name]
    (desk.home / name).write_bytes(packed)
    assert cause in stage(desk, name, code=2)
