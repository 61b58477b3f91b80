"""What code a run had, and frozen copies of it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

# In place of Slurm, which tests/slurm has: it keeps the script for the test to run.
SBATCH = '#!/bin/sh\nfor last; do :; done; ln -sf "$last" job; echo 1'
SRUN = '#!/bin/sh\nshift 2; exec "$@"'
MAIN = """
    import pathlib, sys
    sys.path.append(str(pathlib.Path(__file__).parents[2] / "beside"))
    import editable, extra, helper, package.inner
    paths = [pathlib.Path(__file__).parents[1] / "data/a.txt", "data/a.txt", sys.argv[1]]
    print("old", editable.WORD, extra.WORD, helper.WORD, package.inner.WORD, *[open(p).read() for p in paths])
"""
FINDER = """
    import importlib.util, os, sys
    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            if name == "editable":
                return importlib.util.spec_from_file_location(name, os.path.abspath("src/editable.py"))
    def refuse(entry):
        raise ImportError
    sys.meta_path.append(Finder)
    sys.path_hooks.append(refuse)
"""
MODULES = ["code/helper.py", "package/inner.py", "src/editable.py", "../beside/extra.py"]


def run_job(project):
    """Its stdout and then its stderr, since a lone worker's two streams may meet inside a line."""
    return project.finish(project.spawn("bash", "-c", "bash job 2>../err; code=$?; cat ../err; exit $code"))


@pytest.fixture
def project(desk):
    for name, text in [("sbatch", SBATCH), ("srun", SRUN), ("sitecustomize.py", FINDER)]:
        desk.write(text, f"site-packages/{name}")
        (desk.home / "site-packages" / name).chmod(0o755)
    tools = desk.home / "site-packages"
    desk.env |= {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": f"{tools}:."}
    desk.home /= "project"
    desk.home.mkdir()
    for name in MODULES:
        desk.write("WORD = 'old'", name)
    for name, text in [("code/main.py", MAIN), ("data/a.txt", "old"), ("c.yaml", "old")]:
        desk.write(text, name)
    desk.write(f"#!/bin/sh\n{sys.executable} code/main.py $1", "wrapper.sh")
    (desk.home / "wrapper.sh").chmod(0o755)
    return desk


def git(desk, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *identity, *words], cwd=desk.home, text=True)


@pytest.mark.parametrize("program", ["code/main.py", "./wrapper.sh", "-m code.main"])
def test_a_frozen_job_has_the_old_code_and_the_present_data(project, program):
    if "-m" in program:
        project.write("", "code/__init__.py")
        project.env["PYTHONPATH"] += ":code"
    submit = ["submit", "--freeze", "--freeze-also=../beside", "--name=r", "--", "run", *program.split()]
    project.finish(project.spawn(project.ddpl, *submit, "c.yaml"))
    for name in ["code/main.py", "data/a.txt", "c.yaml", "wrapper.sh", *MODULES[2:]]:
        (project.home / name).write_text((project.home / name).read_text().replace("old", "new"))
    for name in MODULES[:2]:
        (project.home / name).unlink()
    assert "[0] old old old old old new new old\n" in run_job(project)
    assert not [it for it in project.home.glob("ddpl-runs/**/*") if it.is_symlink() or it.name == "a.txt"]


def test_a_frozen_job_reads_the_old_config_and_writes_to_the_real_output(project):
    project.write(
        "import helper, sys\nopen(sys.argv[3], 'w').write(open(sys.argv[1][9:]).read())", "code/convert.py"
    )
    (project.home / "link.py").symlink_to("code/convert.py")
    for name in ["c.json", "o.json"]:
        project.write("1", name)
    command = ["run", "link.py", "--config=c.json", "--metrics", "o.json"]
    project.finish(project.spawn(project.ddpl, "submit", "--freeze", "--", *command))
    for name in ["c.json", "o.json"]:
        project.write("2", name)
    run_job(project)
    assert (project.home / "o.json").read_text() == "1"


def test_a_frozen_job_reads_the_same_after_its_source_is_gone_and_sees_what_it_writes(project):
    project.write(
        """
        import glob, inspect, json, os, pathlib, runpy, helper, package.inner
        here = pathlib.Path(__file__).parent
        assert (here, helper.__file__) == (pathlib.Path.cwd() / "code", str(here / "helper.py"))
        assert os.path.isfile("conf/a.yaml") and "'old'" in inspect.getsource(helper)
        configs = [open(it).read() for it in glob.glob("conf/*.yaml")]
        print(*configs, runpy.run_path("src/editable.py")["WORD"])
        count = json.load(open("count.json"))
        json.dump(count + 1, open("count.json", "w"))
        (here / "out.txt").write_text(f"{package.inner.WORD} {json.load(open('count.json'))}")
        """,
        "code/work.py",
    )
    for name, text in [("conf/a.yaml", "a"), ("count.json", "0")]:
        project.write(text, name)
    project.finish(project.spawn(project.ddpl, "submit", "--freeze", "--", "run", "code/work.py"))
    for name in ["conf", "package", "src"]:
        shutil.rmtree(project.home / name)
    for name in ["code/work.py", "code/helper.py"]:
        project.write("raise SystemExit(9)", name)
    for count in [1, 2]:
        assert "[0] a old\n" in run_job(project)
        assert (project.home / "code/out.txt").read_text() == f"old {count}"


def test_a_frozen_shell_script_gets_the_old_config_and_its_output_arrives(project):
    project.write('. "$(dirname "$0")/words.sh"; echo "$WORD $(cat $1)" >$2', "work.sh")
    for name, text in [("words.sh", "WORD=old"), ("o.json", "1")]:
        project.write(text, name)
    command = ["run", "sh", "work.sh", "c.yaml", "o.json"]
    project.finish(project.spawn(project.ddpl, "submit", "--freeze", "--", *command))
    for name in ["words.sh", "c.yaml", "o.json"]:
        project.write("WORD=new", name)
    run_job(project)
    assert (project.home / "o.json").read_text() == "old old\n"


def test_what_git_tracks_is_frozen_whatever_its_name(project):
    names = ["prompt.txt", "outputs/head.py", ".conf/c.yaml", "grid/0.yaml"]
    for name in [*names, *(f"grid/{number}.yaml" for number in range(300))]:
        project.write("old", name)
    project.write(f"print(*[open(__file__[:-7] + name).read() for name in {names}])", "show.py")
    (project.home / ".conf").chmod(0o700)
    git(project, "init", "-q"), git(project, "add", ".")
    project.finish(project.spawn(project.ddpl, "submit", "--freeze", "--", "run", "show.py"))
    for name in names:
        project.write("new", name)
    assert "[0] old old old old\n" in run_job(project)
    [private] = project.home.glob(f"ddpl-runs/*/submissions/1/source/tree{project.home}/.conf")
    assert private.stat().st_mode & 0o777 == 0o700


def test_a_tree_that_is_too_large_is_refused_with_its_large_files(project):
    with open(project.home / "code/kernels.so", "wb") as file:
        file.truncate(200 << 20)
    submit = project.spawn(project.ddpl, "submit", "--freeze", "--", "run", "code/main.py")
    assert f"204800 KiB: {project.home}/code/kernels.so" in project.finish(submit, 2)


@pytest.mark.parametrize("has_git", [True, False])
def test_a_run_records_its_code_and_the_next_names_what_has_changed(project, has_git):
    if has_git:
        for words in ["init -q", "add .", "commit -qm first"]:
            git(project, *words.split())
    assert "changed" not in project.run("code/main.py c.yaml", MY_TOKEN="a-secret")
    project.write("WORD = 'new'", "code/helper.py")
    project.write("{}", "results.json")
    assert "has changed since the last run: code/helper.py\n" in project.run("code/main.py c.yaml")
    assert [event["files"] for event in project.events("code_changed")] == [["code/helper.py"]]

    logs = project.home / "run/logs/run-2"
    record = json.loads((logs / "code.json").read_text())
    assert record["command"][-2:] == ["code/main.py", "c.yaml"]
    assert record["commit"] == (git(project, "rev-parse", "HEAD").strip() if has_git else None)
    assert not has_git or "+WORD = 'new'" in (logs / "code.diff").read_text()
    packages = (logs / "packages.txt").read_text()
    assert packages.startswith(f"# Python {sys.version.split()[0]}")
    assert f"\npytest=={pytest.__version__}\n" in packages
    assert not any(b"a-secret" in it.read_bytes() for it in logs.parent.parent.rglob("*") if it.is_file())


def test_a_record_says_what_git_has_not_told(project):
    for words in ["init -q", "add .", "commit -qm first"]:
        git(project, *words.split())
    tools = project.home.parent / "site-packages"
    (tools / "git").write_text(f'#!/bin/sh\ncase $* in *" diff "*) exit 1; esac; {shutil.which("git")} "$@"')
    (tools / "git").chmod(0o755)
    project.run("code/main.py c.yaml")
    record = json.loads((project.home / "run/logs/run-1/code.json").read_text())
    assert (len(record["commit"]), [*record["missing"]]) == (40, ["diff"])


def test_no_file_that_others_can_read_holds_an_argument_or_a_private_files_text(project):
    project.write("A=1", ".env"), project.write("a", "vault.txt")
    project.write("vault.txt diff=crypt", ".gitattributes")
    (project.home / ".env").chmod(0o600)
    for words in ["init -q", "add .", "commit -qm first"]:
        git(project, *words.split())
    git(project, "config", "diff.crypt.textconv", "sed s/b/decrypted-sesame/")
    project.write("A=sesame", ".env"), project.write("b", "vault.txt")
    project.write("key: sesame", "c.yaml")
    project.write("import ddpl\nopen('c.yaml').read()\nfor _ in ddpl.resume().steps(2): pass", "t.py")
    setup = "--setup=export KEY=sesame"
    submit = ["submit", "--freeze", "--name=r", setup, "--", "run", "t.py", "--api-key", "sesame"]
    project.finish(project.spawn(project.ddpl, *submit))
    run_job(project)

    run_dir = project.home / "ddpl-runs/r"
    telling = [it for it in run_dir.rglob("*") if it.is_file() and b"sesame" in it.read_bytes()]
    assert {"code.diff", "code.json", "experiment.json", "job.sbatch", ".env"} <= {it.name for it in telling}
    for path in telling:
        inside = [path, *(it for it in path.parents if run_dir in it.parents)]
        assert any(it.stat().st_mode & 0o077 == 0 for it in inside), path
        assert b"decrypted" not in path.read_bytes()
