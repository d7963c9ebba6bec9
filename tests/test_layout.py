"""The rules of docs/development.md on what may import what."""

import ast
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "triton_conv"
LAYERS = [  # each may import from itself and from those before it
    {"core"},
    {"kernels"},
    {"autotune"},
    {"lowering"},
    {"runtime"},
    {"pytorch"},
    {"api", "nn", "prepared"},
]
SOURCES = [
    (path, path.relative_to(folder.parent if folder != PACKAGE else PACKAGE).parts[0])
    for folder in (PACKAGE, ROOT / "kernels", ROOT / "autotune")
    for path in folder.rglob("*.py")
]


def layer_of(name):
    """The commands, and all that only they use, come last."""
    name = name.removesuffix(".py")
    return next((index for index, names in enumerate(LAYERS) if name in names), len(LAYERS))


def test_imports_run_one_way():
    upward, count = [], 0
    for path, part in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("triton_conv"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    count += 1
                    upward += [(path.name, name)] * (layer_of(name) > layer_of(part))
    assert count > 100 and upward == []


def test_private_names_of_torch_and_triton_stand_in_one_file_and_the_compiler():
    private = re.compile(
        r"\b(torch|triton|tl|forward_ad)(\.\w+)*\._[A-Za-z]|triton\.(backends|runtime)\b|\.warmup\("
    )
    found = [path for path, _ in SOURCES if private.search(path.read_text())]
    assert [it.name for it in found if it.parent.name != "compiler"] == ["internals.py"]


def test_the_package_holds_its_public_face_and_folders():
    loose = {path.stem for path in PACKAGE.glob("*.py")}
    assert loose == {"__init__", "__main__", "api", "nn", "prepared"}


def test_the_tutorials_need_no_tools():
    sources = [path.read_text() for path in (ROOT / "tutorials").rglob("*.py")]
    assert sources and not any(re.search(r"^\s*(from|import) tools", it, re.M) for it in sources)
