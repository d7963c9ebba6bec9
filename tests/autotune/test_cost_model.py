"""The cost model's fit: the layers that it is given, how they are timed, and how good it is."""

import dataclasses
import itertools
import json
import statistics
import sys

import pytest

from tools.docs import facts
from tools.measure import cross_validate, fit_model, sampler, tuning_study
from tools.measure.sampler import layer_of
from tools.measure.tuning_study import FIT, FRESH, UNSEEN
from triton_conv.autotune import configs, cost_model, select, store
from triton_conv.autotune.gpus import KNOWN
from triton_conv.autotune.registry import AUTO, AUTO_GRADIENTS, RUNGS
from triton_conv.bench.suites import RANKED, SUITES
from triton_conv.bench.workbench import Workbench
from triton_conv.core.formats import FORMATS
from triton_conv.core.problem import from_key
from triton_conv.lowering.passes import as_run_by, core_of
from triton_conv.runtime.dispatch import gpu_times
from triton_conv.runtime.plan import sketch
from triton_conv.tuning import session

H100, A100 = KNOWN["H100"], KNOWN["A100"]
STORED = *sorted(facts.RESULTS.glob("tuning/fit*.json")), *store.SHIPPED.glob("*.json")
# On held-out layers: the least geometric mean of the share of the best speed, and the least share.
FLOORS = {
    "any rung": (0.93, 0.38),
    "depthwise": (0.95, 0.60),
    "depthwise_weight_gradient": (0.94, 0.64),
    "fft": (0.96, 0.47),
    "fft_weight_gradient": (0.98, 0.93),
    "implicit_gemm": (0.94, 0.73),
    "pointwise": (0.96, 0.63),
    "pointwise_weight_gradient": (0.96, 0.60),
    "polyphase": (0.96, 0.68),
    "polyphase_weight_gradient": (0.97, 0.75),
    "tensor_core": (0.95, 0.46),
    "tensor_core_weight_gradient": (0.96, 0.77),
    "tma": (0.95, 0.60),
    "tma_weight_gradient": (0.94, 0.51),
    "winograd": (0.99, 0.96),
}


@pytest.fixture(scope="module")
def tables():
    return fit_model.by_architecture(STORED)["sm90"]


def run(tool, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [tool.__name__, *map(str, arguments)])
    tool.main()


def below_floors(shares):
    found = {name: (statistics.geometric_mean(it), min(it)) for name, it in shares.items()}
    return {name: it for name, it in found.items() if any(map(float.__lt__, it, FLOORS[name]))}


def test_the_shipped_coefficients_are_the_fit_of_the_shipped_timings(tables):
    given = {from_key(key) for table in tables for _, key in table.entries}
    assert not given & {*itertools.chain(UNSEEN, SUITES["zoo"], *FRESH)}
    fitted = fit_model.fit(tables, {})
    for rung, shipped in cost_model.fitted()["sm90"].items():
        assert dict.fromkeys(shipped, 0) | fitted[rung] == pytest.approx(shipped, rel=0.01)


@pytest.mark.parametrize("layout", ["nchw", "channels_last", "strided"])
def test_every_feature_of_any_layer_has_a_coefficient(layout):
    for problem in itertools.chain(*FRESH):
        _, times = gpu_times(core_of(dataclasses.replace(problem, layout=layout)), H100)
        assert times and min(times.values()) > 0


def test_the_fit_chooses_well_on_layers_that_it_never_saw(tables):
    assert "any rung" not in below_floors(cross_validate.cross_validate(tables))


def test_each_rung_chooses_well_on_the_layers_that_have_several_sizes(tables):
    single = {sizes[0].key for sizes in FIT if len(sizes) == 1}
    tables = [
        it._replace(entries={key: own for key, own in it.entries.items() if key[1] not in single})
        for it in tables
    ]
    shares = cross_validate.cross_validate(tables)
    assert shares.keys() == FLOORS.keys() and below_floors(shares) == {}


def test_a_model_that_learns_nothing_is_below_the_floors(tables, monkeypatch):
    monkeypatch.setattr(fit_model, "fit_trials", lambda *_: {})
    assert len(below_floors(cross_validate.cross_validate(tables))) > len(FLOORS) // 2


def test_each_layer_is_held_out_once_and_whole(tables):
    def layers(part):
        return {layer_of(from_key(key)) for table in part for _, key in table.entries}

    folds = [(layers(given), layers(held_out)) for given, held_out in cross_validate.folds(tables)]
    assert not any(given & held_out for given, held_out in folds)
    assert sorted(it for _, held_out in folds for it in held_out) == sorted(layers(tables))


def test_a_fit_learns_another_architecture_and_leaves_the_rest_to_hopper(tmp_path, monkeypatch):
    def predictions(gpu, rung=RUNGS["tensor_core"]):
        problems = [it for it in (*UNSEEN, *SUITES["cnn"]) if not rung.refusal(it, gpu)]
        return {
            (it.key, configs.label(config)): select.predict(rung, it, gpu, [config]).ms
            for it in problems
            for config in rung.space.fitting(it)
            if rung.space.shared(config, it) <= gpu.architecture.shared_bytes
        }

    def others():
        return predictions(H100), predictions(KNOWN["L4"]), predictions(A100, RUNGS["pointwise"])

    monkeypatch.setattr(cost_model, "SPILL_PENALTY", 1)
    before, doubled = others(), {key: 2 * ms for key, ms in predictions(A100).items()}
    entries = []
    for key, group in itertools.groupby(doubled, lambda pair: pair[0]):
        trials = {label: doubled[key, label] for _, label in group}
        config = configs.to_json(RUNGS["tensor_core"].space.configs[0])
        entries.append(store.Entry("tensor_core", key, config, min(trials.values()), "3", trials))
    store.add(tmp_path / "a100.json", A100.name, A100.capability, entries)
    monkeypatch.setattr(cost_model, "COEFFICIENTS", tmp_path / "coefficients.json")
    run(fit_model, monkeypatch, tmp_path / "a100.json")

    written = json.loads(cost_model.COEFFICIENTS.read_text())
    assert written["sm90"] == cost_model.fitted()["sm90"] and [*written["sm80"]] == ["tensor_core"]
    with fit_model.in_use(written["sm80"], "sm80"):
        assert predictions(A100) == pytest.approx(doubled, rel=0.02) and others() == before


def test_a_gpu_that_is_not_listed_is_named(tmp_path, monkeypatch, capsys):
    store.add(tmp_path / "table.json", "Test GPU", (8, 0), [])
    with pytest.raises(SystemExit):
        run(fit_model, monkeypatch, tmp_path / "table.json")
    assert "Test GPU are not known" in capsys.readouterr().err


@pytest.mark.parametrize("layers", [FIT[:80], FRESH], ids=["the fit's first layers", "fresh"])
def test_a_sample_is_wide(layers):
    problems = [problem for sizes in layers for problem in sizes]
    assert len({(it.rank, it.pass_) for it in problems}) == 3 * 3
    assert {it.number_format for it in problems} == FORMATS.keys()
    assert all(from_key(it.key) == it for it in problems)
    searches = (tuning_study.searches_for(sizes[:1], H100) for sizes in layers)
    rungs = {rung for it in searches for rungs in it.values() for rung in rungs}
    assert rungs == {*AUTO, *AUTO_GRADIENTS}


def test_the_samples_are_seeded_and_share_no_layer_with_each_other_or_a_suite(monkeypatch):
    fit, fresh = ({layer_of(it) for sizes in layers for it in sizes} for layers in (FIT, FRESH))
    judged = {layer_of(it) for suite in SUITES.values() for it in suite}
    assert len(fresh) == 100 and not (fit & fresh or judged & (fit | fresh))
    first = next(sampler.sample(5))
    assert next(sampler.sample(5)) == first != next(sampler.sample(6))
    monkeypatch.setitem(SUITES, "new", first)
    assert layer_of(next(sampler.sample(5))[0]) != layer_of(first[0])


def test_a_shortlist_has_autos_choice_and_few_others():
    def count(searches):
        problem, rungs = next(iter(searches.items()))
        return sum(len(it.space.fitting(as_run_by(it, core_of(problem)))) for it in rungs)

    short = whole = 0
    for sizes in FIT[:12]:
        searches = tuning_study.searches_for(sizes, H100, shortlist=4)
        short += count(searches)
        whole += count(tuning_study.searches_for(sizes, H100))
        for plan in (sketch(it, H100) for it in sizes):
            (rung,) = (it for it in searches[plan.problem] if it.name == plan.rung.name)
            assert plan.config in rung.space.configs
    assert short < whole / 2


@pytest.fixture
def timed(monkeypatch):
    """An H100 on which nothing runs, and each config takes 1 ms. Lists the problems timed."""
    problems = []

    def random_case(problem, *_):
        problems.append(problem)

    monkeypatch.setattr(session.gpus, "gpu_of", lambda device: H100)
    monkeypatch.setattr(session, "Pruner", lambda *_: None)
    monkeypatch.setattr(session.Case, "random", random_case)
    monkeypatch.setattr(Workbench, "check", lambda self, *_: self._make_case())
    monkeypatch.setattr(Workbench, "timer", lambda *_: lambda: 1.0)
    return problems


def test_a_study_stops_on_time_and_goes_on_from_its_table(timed, tmp_path, monkeypatch, cache):
    monkeypatch.setattr(tuning_study, "FIT", FIT[:10])
    problems = [problem for sizes in FIT[:10] for problem in sizes]
    flags, path = [tmp_path, "fit_sample", "--shortlist=2"], tmp_path / "fit_sample.json"
    with monkeypatch.context() as patch:
        patch.setattr(session.time, "monotonic", lambda: len(timed))  # a second for each config
        run(tuning_study, monkeypatch, *flags, "--budget=30")
    done = {key for _, key in store.read_table(path).entries}
    assert len(timed) == 30 and 0 < len(done) < len(problems)

    timed.clear()
    run(tuning_study, monkeypatch, *flags, "--resume")
    assert {it.key for it in timed} == {it.key for it in problems} - done
    assert [*cache.iterdir()] == []
    # The fit sees each problem as its rung did, with the phases of a transposed layer.
    rung, entries = RUNGS["tensor_core"], store.read_table(path).entries
    phased = next(it for it in problems if core_of(it).phases and (rung.name, it.key) in entries)
    seen = fit_model.problem_of(rung, entries[rung.name, phased.key])
    assert seen == as_run_by(rung, core_of(phased))


def test_the_study_of_warps_and_stages_times_its_own_configs(timed, tmp_path, monkeypatch):
    run(tuning_study, monkeypatch, tmp_path, "warps_and_stages")
    (entry,) = store.read_table(tmp_path / "warps_and_stages.json").entries.values()
    assert {*map(configs.label, tuning_study.WARPS_AND_STAGES)} <= entry.trials.keys()


def test_auto_is_judged_by_the_plan_that_it_makes(tmp_path):
    plan = sketch(RANKED, H100)
    config, trials = configs.to_json(plan.config), {configs.label(plan.config): 4.0}
    own = store.Entry(plan.rung.name, RANKED.key, config, 4.0, "3", trials)
    rival = store.Entry("tensor_core", RANKED.key, config, 3.0, "3")
    store.add(path := tmp_path / "fresh.json", H100.name, H100.capability, [own, rival])
    shares = cross_validate.shares_of_auto([store.read_table(path)])
    assert shares == {"any rung": [0.75], plan.rung.name: [0.75]}
