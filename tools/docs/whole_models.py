"""What the pages quote from runs of `--model`, and from the study of fp8's images."""

from pathlib import Path
from typing import Any

from tools.docs.studies import markdown, read_json
from triton_conv.bench.table import format_model

COLUMNS = {  # of a summary, by contender
    "triton_conv": "`tc.compile`",
    "fp8": "the same in fp8",
    "convert": "`convert`, then `torch.compile`",
    "max_autotune": "`max-autotune` with freezing",
    "whole_graph": "`torch.compile` with no graph break",
    "fla": "flash-linear-attention",
}


def title(spec: str) -> str:
    name, *rest = spec.split(":")
    batch = "".join(f", batch {it}" for it in rest[:1])
    return f"`{name}`{' training' * ('train' in rest)}{batch}"


class Run:
    """One file's models, each with its contenders' figures."""

    def __init__(self, path: Path) -> None:
        found = read_json(path)
        self.models = {spec: it["contenders"] for spec, it in found["models"].items()}
        self.gpu, self.cores = found["environment"]["gpu"], found["environment"]["cores"]
        self.torch = found["environment"]["torch"].partition("+")[0]
        self.trials = sum(map(len, self.models.values()))

    def speed(self, spec: str, name: str, rival: str = "", ms: str = "ms") -> float:
        """Compare with a rival. By default that is the faster of eager torch and torch.compile."""
        own, rivals = self.models[spec], [rival] if rival else ["eager", "torch_compile"]
        return min(own[it][ms] for it in rivals) / own[name][ms]

    def row(self, spec: str, names: list[str]) -> list[str]:
        def speeds(name: str) -> str:
            return " / ".join(f"{self.speed(spec, name, ms=it):.2f}x" for it in ("ms", "graph_ms"))

        return [title(spec), *(speeds(it) if it in self.models[spec] else "" for it in names)]

    def table(self, spec: str, *names: str) -> str:
        own = self.models[spec]
        return format_model({it: own[it] for it in names or own}, "pipe")

    @property
    def tables(self) -> str:
        names = [it for it in COLUMNS if any(it in own for own in self.models.values())]
        rows = [self.row(spec, names) for spec in self.models]
        summary = markdown(rows, "model", *map(COLUMNS.__getitem__, names))
        return "\n\n".join([summary, *(f"{title(it)}:\n\n{self.table(it)}" for it in self.models)])


def fp8_images(folder: Path) -> str:
    found = read_json(folder / "fp8_images.json")
    photographs = found["decibels"]
    rows = [[name, *(f"{it:.1f} dB" for it in own.values())] for name, own in photographs.items()]
    table = markdown(rows, "photograph", *next(iter(photographs.values())))
    return f"On an {found['gpu']}:\n\n{table}"


def names(folder: Path) -> dict[str, Any]:
    runs = {name: Run(folder / f"{name}.json") for name in ("compiled", "decoders", "sequences")}

    def headlines(*left_out: str) -> str:
        shown = ["triton_conv", "fp8", "max_autotune"]
        pairs = ((run, spec) for run in runs.values() for spec in run.models)
        rows = [run.row(spec, shown) for run, spec in pairs if spec not in left_out]
        return markdown(rows, "model", *map(COLUMNS.__getitem__, shown))

    return runs | {"headlines": headlines, "fp8_images": fp8_images(folder)}
