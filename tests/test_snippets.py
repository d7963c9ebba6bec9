"""Every command and snippet in the README and the lessons, run as a reader would.

A line or a Python block that says `# needs a GPU` runs only on one, and the others only without.
Code that a page copies from the source is tested where it lives.
"""

import re
import shlex

import pytest

from tests.helpers import DEVICE, ROOT, run_python
from triton_conv import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("tutorials/*.md"))]
GPU, ACCOUNT = "# needs a GPU", "# needs an account"
SETUP = {"make bench", "make test", ". .venv/bin/activate"}  # these are how .ci/run got here
_passed = set()  # several pages give the same command


def blocks(page, language):
    text = re.sub(r"<!--\{code\(.*?<!--/-->", "", page.read_text(), flags=re.DOTALL)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(page, on_gpu):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines = [line for line in lines if ACCOUNT not in line and (GPU in line) == on_gpu]
    return [shlex.split(line, comments=True) for line in lines]


def run(words, folder):
    match words:
        case ["python", "run_bench.py", *flags]:
            assert cli.main(["bench", *flags]) == 0, words
        case ["triton-conv", *arguments]:
            assert cli.main(arguments) == 0, words
        case ["python", *arguments]:
            done = run_python(*arguments, cwd=folder, PYTHONPATH=str(ROOT))
            assert done.returncode == 0, done.stdout + done.stderr
        case _:
            assert " ".join(words) in SETUP
            assert " ".join(words) in (ROOT / ".ci/run").read_text()


def each_page():
    without = pytest.mark.skipif(DEVICE == "cuda", reason="runs where there is no GPU")
    for page in PAGES:
        for on_gpu, mark in ((False, without), (True, pytest.mark.gpu)):
            snippets = [block for block in blocks(page, "python") if (GPU in block) == on_gpu]
            if snippets or commands(page, on_gpu):
                name = f"{page.relative_to(ROOT)}{' on a GPU' * on_gpu}"
                yield pytest.param(commands(page, on_gpu), snippets, id=name, marks=mark)


@pytest.mark.parametrize(("lines", "snippets"), [*each_page()])
def test_page(lines, snippets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in lines:
        if "export" in words or tuple(words) not in _passed:
            run(words, tmp_path)
        _passed.add(tuple(words))
    if snippets:  # a page's blocks go on from one another
        (tmp_path / "page.py").write_text("\n".join(snippets))
        run(["python", "page.py"], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes(page):
    fences = re.findall(r"^ *```(.*)", page.read_text(), re.MULTILINE)
    assert set(fences[::2]) <= {"", "sh", "python"}
    for block in re.findall(r"^```(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert not re.match(r"\n(python|triton-conv|make|import|pip) ", block), "give it a language"
