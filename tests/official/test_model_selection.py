"""Which hyperparameters DomainBed's training-domain validation selects, for each seed of a generated sweep."""

import json
import statistics

import pytest
from support import checkout

from official.stored import store_if_asked, stored
from official.tensors import generator
from semalign.reports.columns import read_report
from semalign.runs.result import Result
from semalign.runs.sweep_plan import Plan, PlannedRun, write_plan

SEEDS, POINTS, SOURCES = range(10, 30), 5, ["art_painting", "cartoon", "sketch"]


def runs_of(seed):
    """Each grid point's target accuracy, and its held-out accuracy on each source. Exact ties are common."""
    rng = generator(f"sweep {seed}")
    return [(rng.uniform(0, 100), rng.choice([25, 50, 75], len(SOURCES)).tolist()) for _ in range(POINTS)]


def result_of(seed, point, accuracy, held_out):
    return Result(
        seed=seed,
        departures={"OPTIM.LR": point},
        accuracy=accuracy,
        val_accuracy_by_source=dict(zip(SOURCES, held_out, strict=True)),
        val_accuracy=100 - statistics.fmean(held_out),  # A rule that read this pooled accuracy would choose otherwise.
        # The remaining fields are the same for every run.
        val_labels=800,
        trainer="FixMatch",
        label="FixMatch",
        engine="builtin",
        dataset="SSDGPACS",
        sources=SOURCES,
        targets=["photo"],
        classes=list("tuvwxyz"),
        num_labeled=210,
        added_labels=0,
        all_labels=False,
        split={"sha256": "0" * 64, "origin": "found", "labeled": 210, "unlabeled": 7000},
        measure="target",
        evaluated_on="photo",
        overlap_unknown=False,
        per_class_accuracy={},
        skipped=[],
        backbone="resnet18",
        weights="random",
        precision="fp32",
        device="cpu",
        versions={},
        seconds=1,
        history=[],
    )


def test_domainbed_selects_the_stored_runs():
    checkout("DomainBed")
    from domainbed.lib.query import Q
    from domainbed.model_selection import IIDAccuracySelectionMethod

    accuracies = {}
    for seed in SEEDS:
        records = []
        for point, (accuracy, held_out) in enumerate(runs_of(seed)):  # Environment 0 is the target.
            scores = {f"env{number}_out_acc": each for number, each in enumerate([0, *held_out])}
            records.append(scores | {"env0_in_acc": accuracy, "args": {"test_envs": [0], "hparams_seed": point}})
        accuracies[f"seed {seed}"] = IIDAccuracySelectionMethod.sweep_acc(Q(records))
    store_if_asked("selection", accuracies)
    assert accuracies == pytest.approx(stored("selection"))


def test_our_report_selects_the_stored_runs(tmp_path):
    planned = {}
    for seed in SEEDS:
        for point, run in enumerate(runs_of(seed)):
            folder = tmp_path / f"seed{seed}_{POINTS - point}"  # The plan's order must break ties, not the names'.
            folder.mkdir()
            (folder / "result.json").write_text(json.dumps(result_of(seed, point, *run).as_json()))
            planned[folder.name] = PlannedRun(("photo",), seed, f"LR={point}")
    write_plan(tmp_path, Plan(runs=planned))
    picks = read_report([tmp_path], seeds=list(SEEDS), rule="val").picks
    assert {f"seed {pick.result.seed}": pick.result.accuracy for pick in picks} == pytest.approx(stored("selection"))
