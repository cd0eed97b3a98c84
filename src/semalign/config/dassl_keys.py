"""Support for the config files of Dassl and of the baselines' official code.

Those files have foreign keys, which this package does not use, and may keep a trainer's keys under another node.
`KeyTranslator` renames the node, checks that each foreign value can be honoured, and drops the foreign keys, so that no
other module sees them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from semalign.config.config import Settings
from semalign.config.option import Option, fixed, under, unused

# Dassl's names for the four benchmarks, each with the name that it is read as. Dassl's own readers would reveal every
# label, or use the target domain as the unlabeled images.
DASSL_BENCHMARK_NAMES = {
    "PACS": "SSDGPACS",
    "OfficeHomeDG": "SSDGOfficeHome",
    "DigitsDG": "SSDGDigitsDG",
    "miniDomainNet": "SSDGMiniDomainNet",
}
DASSL_ONLY_KEYS = {
    "VERBOSE": unused(True),
    "VERSION": unused(1),
    "INPUT.NO_TRANSFORM": fixed(False, "List the transforms that you want in INPUT.TRANSFORMS instead."),
    "DATALOADER.K_TRANSFORMS": fixed(1, "Each augmented view of an image is drawn once per step."),
    "DATALOADER.RETURN_IMG0": unused(False),
    "MODEL.HEAD.NAME": fixed("", "Layers between the backbone and the classifier are not supported."),
    "TEST.FINAL_MODEL": fixed("last_step", "The protocol evaluates the final model, with no checkpoint selection."),
    "TEST.EVALUATOR": fixed("Classification", "Only top-1 classification is evaluated."),
    "TEST.COMPUTE_CMAT": fixed(False, "For the confusion matrix, run `semalign visualize`."),
}
# Foreign keys of every optimiser's node, such as OPTIM and C_OPTIM.
_OPTIMIZER_KEYS = {
    "SGD_DAMPNING": fixed(0, "SGD with dampening is not supported."),
    "STAGED_LR": fixed(False, "The head has its own learning rate: set C_OPTIM.LR under the trainer's node."),
    "WARMUP_RECOUNT": fixed(True, "The schedule always starts from its beginning after the warm-up."),
}


@dataclass(frozen=True)
class BaselineKeys:
    """The keys that a baseline's official config files use for it.

    Attributes:
        nodes: Names under TRAINER that are aliases of the baseline's node in this package.
        keys: The foreign keys in those nodes.
    """

    nodes: tuple[str, ...] = ()
    keys: Mapping[str, Option] = field(default_factory=dict)


_SAVE_SIGMA = {"SAVE_SIGMA": fixed(False, "The checkpoint already holds the stochastic head's standard deviations.")}
_LINEAR_HEAD_ONLY = {"CLASSIFIER": fixed("normal", "Only the variant that builds on FixMatch has been published.")}
# ssdg-benchmark's files set these even where no style transfer is applied.
_NO_STYLE_TRANSFER = _SAVE_SIGMA | {
    "APPLY_STY": fixed(False, "For style transfer, use --trainer StyleMatch."),
    "INFERENCE_MODE": fixed("deterministic", "This trainer always evaluates with the head's mean weights."),
    "N_ENSEMBLE": unused(10),
    "ADAIN_DECODER": unused(""),
    "ADAIN_VGG": unused(""),
}
_ERM_KEYS = _NO_STYLE_TRANSFER | {
    "APPLY_AUG": fixed(False, "To train on strongly augmented views, use --trainer FixMatch."),
    "CONF_THRE": unused(0.95),
}
_FIXMATCH_KEYS = _NO_STYLE_TRANSFER | {
    "APPLY_AUG": fixed(True, "To train without strongly augmented views, use --trainer ERM.")
}
_DGWM_KEYS = _LINEAR_HEAD_ONLY | {"APPLY_AUG": fixed(True, "DGWM always has a loss on strongly augmented views.")}
_UPCSC_KEYS = _SAVE_SIGMA | {"Adaptive_SC": unused(True), "NORMALIZE_SC": unused(False)}
BASELINE_KEYS = {
    "ERM": BaselineKeys(("STYLEMATCH",), _ERM_KEYS),
    "FixMatch": BaselineKeys(("FIXMATCH", "STYLEMATCH"), _FIXMATCH_KEYS),
    "StyleMatch": BaselineKeys((), _SAVE_SIGMA),
    "FBCSA": BaselineKeys(("FBASA",), _LINEAR_HEAD_ONLY),
    "DGWM": BaselineKeys((), _DGWM_KEYS),
    "UPCSC": BaselineKeys(("STYLEMATCH",), _UPCSC_KEYS),
}


@dataclass(frozen=True)
class KeyTranslator:
    """Translates settings from Dassl's and the baselines' keys into the keys of one trainer.

    Attributes:
        options: Every key that a run of this trainer has.
        node: The trainer's node, such as "TRAINER.ERM".
        baseline: The aliases and foreign keys of the baseline that the trainer is, or builds on.
    """

    options: Mapping[str, Option]
    node: str = ""
    baseline: BaselineKeys = BaselineKeys()

    @cached_property
    def foreign_options(self) -> dict[str, Option]:
        """The keys that are accepted and checked, but left out of the run's config."""
        foreign = DASSL_ONLY_KEYS | under(self.node, self.baseline.keys)
        for key in self.options:
            if key.endswith(".LR_SCHEDULER"):
                foreign |= under(key.removesuffix(".LR_SCHEDULER"), _OPTIMIZER_KEYS)
        return {key: option for key, option in foreign.items() if key not in self.options}

    @property
    def accepted_options(self) -> dict[str, Option]:
        """All keys that are accepted: the run's own and the foreign ones."""
        return {**self.options, **self.foreign_options}

    def translate(self, layer: Mapping[str, Any]) -> Settings:
        """Return flat settings with aliased nodes renamed and foreign keys dropped.

        Raises:
            SemAlignError: If a foreign key has a value that this package cannot honour.
        """
        settings = {self.in_trainer_node(key): value for key, value in layer.items()}
        for key, value in settings.items():
            if key in self.foreign_options:
                self.foreign_options[key].parse(key, value)
        return {key: value for key, value in settings.items() if key not in self.foreign_options}

    def in_trainer_node(self, key: str) -> str:
        """Move a key from an alias to the trainer's own node: TRAINER.FBASA.X becomes TRAINER.FBCSA.X."""
        for alias in self.baseline.nodes:
            if key.startswith(f"TRAINER.{alias}."):
                return self.node + key.removeprefix(f"TRAINER.{alias}")
        return key


def all_trainer_options(translators: Iterable[KeyTranslator]) -> dict[str, Option]:
    """Return every key under TRAINER that any of the translators accepts.

    If a node is one trainer's own and also another's alias, as TRAINER.STYLEMATCH is, its owner declares its keys.
    """
    by_own_node = {translator.node: translator for translator in translators}
    by_alias = {
        f"TRAINER.{alias}": translator for translator in by_own_node.values() for alias in translator.baseline.nodes
    }
    return {
        node + key.removeprefix(translator.node): option
        for node, translator in (by_alias | by_own_node).items()
        for key, option in translator.accepted_options.items()
        if key.startswith(f"{translator.node}.")
    }
