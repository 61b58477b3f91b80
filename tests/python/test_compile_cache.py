"""The real `torch.compile` after a move to another node. tests/cli/compile_caches.rs has the other cases."""

import json
import shutil

import pytest

SCRIPT = """
    import json, os, pathlib, sys, torch
    from torch._dynamo.utils import counters
    def libraries():
        cache = pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        return {it.name: it.stat().st_mtime_ns for it in cache.rglob("*.so")}
    before = libraries()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU())
    torch.compile(model)(torch.rand(4, 16)).sum().backward()
    found = {
        "gradient": model[0].weight.grad.tolist(),
        "graphs": counters["inductor"]["fxgraph_cache_miss"],
        "libraries": len(libraries().items() - before.items()),
    }
    pathlib.Path("found.json").write_text(json.dumps(found))
    sys.exit(1)
"""


@pytest.mark.slow
def test_nothing_is_compiled_again_on_another_node(desk):
    def run_on(node):
        (disk := desk.home / node).mkdir()
        desk.run(code=1, TMPDIR=str(disk))
        shutil.rmtree(disk)
        return json.loads((desk.home / "found.json").read_text())

    desk.write(SCRIPT)
    cold = run_on("first")
    assert min(cold["graphs"], cold["libraries"]) > 0
    (archive,) = desk.home.glob("run/logs/compile-caches/*")
    inode = archive.stat().st_ino
    assert run_on("second") == cold | {"graphs": 0, "libraries": 0}
    assert archive.stat().st_ino == inode
