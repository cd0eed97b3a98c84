"""The keys of Dassl's and the baselines' files that are not ours. They are checked here, and go no further."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from semalign.config.config import Settings
from semalign.config.option import Option, fixed, under, unused

# Dassl's names for the four benchmarks. Its readers would give every label, or the target as the unlabeled images.
DASSL_BENCHMARK_NAMES = {
    "PACS": "SSDGPACS",
    "OfficeHomeDG": "SSDGOfficeHome",
    "DigitsDG": "SSDGDigitsDG",
    "miniDomainNet": "SSDGMiniDomainNet",
}
DASSL_ONLY_KEYS = {
    "VERBOSE": unused(True),
    "VERSION": unused(1),
    "INPUT.NO_TRANSFORM": fixed(False, "name the transforms instead"),
    "DATALOADER.K_TRANSFORMS": fixed(1, "one draw of each view"),
    "DATALOADER.RETURN_IMG0": unused(False),
    "MODEL.HEAD.NAME": fixed("", "no layers between backbone and classifier"),
    "TEST.FINAL_MODEL": fixed("last_step", "the protocol selects no model"),
    "TEST.EVALUATOR": fixed("Classification", "top-1 accuracy"),
    "TEST.COMPUTE_CMAT": fixed(False, "`semalign visualize` draws the confusion matrix"),
}
_IN_EACH_OPTIMIZER = {
    "SGD_DAMPNING": fixed(0, "no dampening"),
    "STAGED_LR": fixed(False, "the head has its own rate, in C_OPTIM"),
    "WARMUP_RECOUNT": fixed(True, "the schedule starts from its beginning after the warm-up"),
}


@dataclass(frozen=True)
class BaselineKeys:
    """How a baseline's official files speak of it."""

    nodes: tuple[str, ...] = ()  # under TRAINER, that stand for ours
    keys: Mapping[str, Option] = field(default_factory=dict)  # in those nodes, that ours lacks


_NO_SIGMA = {"SAVE_SIGMA": fixed(False, "the checkpoint has the head's scales")}
_AFFINE_HEAD = {"CLASSIFIER": fixed("normal", "only the version on FixMatch is published")}
_NO_STYLE = _NO_SIGMA | {  # ssdg-benchmark's files set these even where no style is applied
    "APPLY_STY": fixed(False, "for style, use StyleMatch"),
    "INFERENCE_MODE": fixed("deterministic", "test with the head's mean weights"),
    "N_ENSEMBLE": unused(10),
    "ADAIN_DECODER": unused(""),
    "ADAIN_VGG": unused(""),
}
BASELINE_KEYS = {
    "ERM": BaselineKeys(
        ("STYLEMATCH",),
        _NO_STYLE | {"APPLY_AUG": fixed(False, "for the strong view, use FixMatch"), "CONF_THRE": unused(0.95)},
    ),
    "FixMatch": BaselineKeys(
        ("FIXMATCH", "STYLEMATCH"), _NO_STYLE | {"APPLY_AUG": fixed(True, "without the strong view, use ERM")}
    ),
    "StyleMatch": BaselineKeys((), _NO_SIGMA),
    "FBCSA": BaselineKeys(("FBASA",), _AFFINE_HEAD),
    "DGWM": BaselineKeys((), _AFFINE_HEAD | {"APPLY_AUG": fixed(True, "DGWM has the loss on the strong view")}),
    "UPCSC": BaselineKeys(("STYLEMATCH",), _NO_SIGMA | {"Adaptive_SC": unused(True), "NORMALIZE_SC": unused(False)}),
}


@dataclass(frozen=True)
class KeyTranslator:
    """For the runs of one trainer."""

    options: Mapping[str, Option]  # every key that such a run has
    node: str = ""  # the trainer's, as in TRAINER.ERM
    dialect: BaselineKeys = BaselineKeys()

    @cached_property
    def foreign_options(self) -> dict[str, Option]:
        """The keys that are accepted, though a run does not have them."""
        foreign = DASSL_ONLY_KEYS | under(self.node, self.dialect.keys)
        for key in self.options:
            if key.endswith(".LR_SCHEDULER"):
                foreign |= under(key.removesuffix(".LR_SCHEDULER"), _IN_EACH_OPTIMIZER)
        return {key: option for key, option in foreign.items() if key not in self.options}

    @property
    def accepted_options(self) -> dict[str, Option]:
        return {**self.options, **self.foreign_options}

    def translate(self, layer: Mapping[str, Any]) -> Settings:
        """The layer in our keys. A foreign key is left out, or refused if we cannot honour its value."""
        settings = {self.in_our_node(key): value for key, value in layer.items()}
        for key, value in settings.items():
            if key in self.foreign_options:
                self.foreign_options[key].parse(key, value)
        return {key: value for key, value in settings.items() if key not in self.foreign_options}

    def in_our_node(self, key: str) -> str:
        for name in self.dialect.nodes:
            if key.startswith(f"TRAINER.{name}."):
                return self.node + key.removeprefix(f"TRAINER.{name}")
        return key


def all_trainer_options(translators: Iterable[KeyTranslator]) -> dict[str, Option]:
    """Every key under TRAINER that one of these accepts. A node is its own trainer's before it is another's alias."""
    by_own_node = {each.node: each for each in translators}
    by_alias = {f"TRAINER.{name}": each for each in by_own_node.values() for name in each.dialect.nodes}
    return {
        node + key.removeprefix(each.node): option
        for node, each in (by_alias | by_own_node).items()
        for key, option in each.accepted_options.items()
        if key.startswith(f"{each.node}.")
    }
