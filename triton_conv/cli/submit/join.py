"""Joining the package's own source into one file: some functions, and all that they use.

Definitions are copied as text, with their comments. For that to work, the modules involved import
from each other only as `from module import name`, and no two of them define the same name.
The result has two parts: what runs on the GPU, and what runs on the host.
"""

import ast
import functools
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

PACKAGE = "triton_conv"
PLAIN = "triton_conv.cli.submit.plain"  # its definitions replace those of the same name
FORMATS_MODULE = "triton_conv.core.formats"
Symbol = tuple[str, str]  # a module, and a name at its top level


class Unjoinable(Exception):
    """The source is written in a way that does not survive joining."""


@dataclass
class Definition:
    names: list[str]
    uses: list[str]
    text: str  # with the comments above it
    is_assignment: bool

    @property
    def is_kernel(self) -> bool:
        return bool(re.search(r"^@triton\.jit", self.text, re.MULTILINE))


@dataclass
class Module:
    path: str  # as in a checkout
    docstring: str
    definitions: list[Definition] = field(default_factory=list)
    ours: dict[str, Symbol] = field(default_factory=dict)  # names imported from the package
    foreign: dict[str, tuple[str, str]] = field(default_factory=dict)  # name: (from, what)


@functools.cache
def read_module(name: str) -> Module:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    source = Path(spec.origin).read_text(encoding="utf-8-sig")
    tree, lines = ast.parse(source), source.replace("  # fmt: skip", "").split("\n")
    path = name.replace(f"{PACKAGE}.kernels", "kernels").replace(".", "/") + ".py"
    module, previous_end = Module(path, ast.get_docstring(tree) or ""), 0

    for node in tree.body[bool(module.docstring) :]:
        if isinstance(node, ast.Import | ast.ImportFrom):
            _note_import(module, node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            is_assignment = isinstance(node, ast.Assign | ast.AnnAssign)
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
            while first > previous_end and lines[first - 1].startswith("#"):
                first -= 1
            text = "\n".join(lines[first : node.end_lineno])
            module.definitions.append(
                Definition(_defined(node), _names(node, ast.Load), text, is_assignment)
            )
        else:
            raise Unjoinable(f"{path}, line {node.lineno}, is neither an import nor a definition")
        previous_end = node.end_lineno or 0
    return module


def _defined(node: ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign) -> list[str]:
    """Return the names that a statement defines. A comprehension's variables do not count."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [name for target in targets for name in _names(target, ast.Store)]


def _names(node: ast.AST, context: type) -> list[str]:
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context))
    return [name.id for name in found]


def _note_import(module: Module, node: ast.Import | ast.ImportFrom) -> None:
    origin = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
    for alias in node.names:
        if (origin or alias.name).split(".")[0] != PACKAGE:
            module.foreign[alias.asname or alias.name] = origin, ast.unparse(alias)
        elif origin and not alias.asname:
            module.ours[alias.name] = origin, alias.name
        else:
            raise Unjoinable(
                f"{module.path}, line {node.lineno}, must be `from module import name`"
            )


class Joined(NamedTuple):
    imports: str
    kernels: str  # with the constants that they read
    host: str
    launched: list[str]  # the names of the kernels that the host launches


def join(roots: Sequence[Symbol]) -> Joined:
    """Join the roots and all that they use. A module's section follows those that it imports."""
    owners: dict[str, str] = {}  # the module that defines each name that is needed
    foreign: set[tuple[str, str]] = {("", "torch"), ("", "triton")}
    replaced = {name for it in read_module(PLAIN).definitions for name in it.names}

    def need(module_name: str, name: str, always: bool = False) -> None:
        if (module_name, name) == (PLAIN, "FORMATS") and not always:
            return  # only `Problem.format` uses it, and most rungs do without that
        module_name = PLAIN if name in replaced else module_name
        module = read_module(module_name)
        if name in module.foreign:
            foreign.add(module.foreign[name])
        elif name in module.ours:
            need(*module.ours[name])
        for definition in (d for d in module.definitions if name in d.names):
            if owners.get(name) == module_name:
                return
            for defined in definition.names:
                if (other := owners.setdefault(defined, module_name)) != module_name:
                    raise Unjoinable(f"{other} and {module_name} both define {defined}")
            for used in definition.uses:
                need(module_name, used)

    for root in roots:
        need(*root)
    used = "".join(it.text for name in {*owners.values()} for it in _owned(name, owners))
    if "problem.format" in used:
        need(PLAIN, "FORMATS", always=True)
    modules = [FORMATS_MODULE, PLAIN, *(it for root, _ in roots for it in _imported_first(root))]
    needed = {name: _owned(name, owners) for name in modules}
    everything = [it for definitions in needed.values() for it in definitions]
    on_gpu = _kernels_and_their_constants(everything)
    kernels, host = [], []
    for name, definitions in needed.items():
        module = read_module(name)
        first = [it for it in definitions if it in on_gpu]
        second = [it for it in definitions if it not in on_gpu]
        # A shared module gets no heading, since most of what its docstring describes is left out.
        is_shared = not module.path.startswith("kernels/") or "/common/" in module.path
        about = "" if is_shared else banner(module.path, "-", module.docstring)
        kernels += [_section(about, first)] * bool(first)
        heading = about.partition("\n")[0] if first else about
        host += [_section(heading, second)] * bool(second)

    host_uses = {name for it in everything if it not in on_gpu for name in it.uses}
    launched = [it.names[0] for it in on_gpu if it.is_kernel and it.names[0] in host_uses]
    host_text = _without_unused_members("\n\n\n".join(host))
    kernel_text = "\n\n\n".join(kernels)
    words = set(re.findall(r"\w+", kernel_text + host_text))
    foreign = {(origin, what) for origin, what in foreign if not origin or what in words}
    return Joined(_import_lines(foreign), kernel_text, host_text, launched)


def _owned(module: str, owners: dict[str, str]) -> list[Definition]:
    return [it for it in read_module(module).definitions if owners.get(it.names[0]) == module]


def _kernels_and_their_constants(definitions: list[Definition]) -> list[Definition]:
    found = [it for it in definitions if it.is_kernel]
    for user in found:  # the list grows, since a constant may be made of others
        found += [it for it in definitions if it not in found and {*it.names} & {*user.uses}]
    return found


def _without_unused_members(text: str) -> str:
    """Drop each method and each optional field of `Problem` and `Output` that nothing uses."""
    lines = text.split("\n")
    classes = [it for it in ast.parse(text).body if isinstance(it, ast.ClassDef)]
    for member in (line for it in classes if it.name in ("Problem", "Output") for line in it.body):
        is_method = isinstance(member, ast.FunctionDef)
        if isinstance(member, ast.FunctionDef | ast.Assign | ast.AnnAssign):
            names = "|".join(_defined(member))
            is_used = re.search(rf"(problem|out|self)\.({names})\b|\b({names})=", text)
            if not is_used and (is_method or getattr(member, "value", None)):
                above = len(getattr(member, "decorator_list", ())) + is_method  # and a blank line
                del lines[member.lineno - 1 - above : member.end_lineno]
                return _without_unused_members("\n".join(lines))
    return text


def _imported_first(name: str) -> Iterator[str]:
    for origin in dict.fromkeys(origin for origin, _ in read_module(name).ours.values()):
        yield from _imported_first(origin)
    yield name


def banner(title: str, rule: str, about: str = "") -> str:
    lines = [f"{rule * 4} {title} ".ljust(98, rule), *about.splitlines()]
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _section(heading: str, definitions: list[Definition]) -> str:
    text, after_assignment = heading, True
    for it in definitions:
        tight = after_assignment and (it.is_assignment or text == heading)
        text += ("\n" if tight else "\n\n\n") + it.text
        after_assignment = it.is_assignment
    return text.lstrip()


def _import_lines(foreign: set[tuple[str, str]]) -> str:
    blocks: dict[bool, list[str]] = {True: [], False: []}  # the standard library, then the rest
    for origin in sorted({origin for origin, _ in foreign}):
        names = sorted(what for source, what in foreign if source == origin)
        for line in [f"from {origin} import {', '.join(names)}"] if origin else names:
            top = (origin or line).split()[0].split(".")[0]
            blocks[top in sys.stdlib_module_names].append(line if origin else f"import {line}")
    return "\n\n".join("\n".join(lines) for lines in blocks.values() if lines)
