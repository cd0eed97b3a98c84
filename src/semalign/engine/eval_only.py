"""`evaluate` and `train --eval-only`: each setting is honoured, agrees with the stored model, or is refused."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.layers import last_given, merge
from semalign.config.option import AUTO, Option, Scope, in_scope
from semalign.config.tree import Settings
from semalign.data.readers import Reader, read_dataset
from semalign.engine.configure import parse_layers, translator_for
from semalign.engine.evaluation import Evaluation
from semalign.engine.scores import log_scores
from semalign.engine.stored_model import StoredModel, evaluation_of_export
from semalign.errors import SemAlignError
from semalign.fingerprints import fingerprint
from semalign.inference.loading import is_export
from semalign.log import transcript
from semalign.methods import find_method
from semalign.methods.lookup import shipped_methods
from semalign.models.classifier import Classifier
from semalign.runs.run import Run


def evaluate(
    model_dir: str,
    epoch: int | None,
    layers: Sequence[Settings],
    read: Reader = read_dataset,
    more_options: Mapping[str, Option] | None = None,
) -> None:
    """`--eval-only`, with the command's layers of settings."""
    with transcript() as log:
        model = StoredModel(Path(model_dir), _honoured(Run(model_dir, layers), layers, more_options), read, epoch)
        model.introduce()
        log_scores(model.evaluation.announced_scores(), model.classifier.class_names, model.cfg.TEST.PER_CLASS_RESULT)
        # Never into a run's own log, where it would pass for that run's accuracy.
        output = Run(last_given(layers, "OUTPUT_DIR"))
        if any("OUTPUT_DIR" in layer for layer in layers) and not output.is_begun:
            output.path.mkdir(parents=True, exist_ok=True)
            log.flush_to(output.log)


def evaluation_of(model: Path, typed: Settings) -> tuple[Classifier, Evaluation]:
    """Of a run folder's model or of an export, on the images that the settings name."""
    options = in_scope(SHARED_OPTIONS, Scope.EVALUATE)
    if unheeded := [key for key in typed if key in SHARED_OPTIONS and key not in options]:
        raise SemAlignError(f"{unheeded[0]} has no bearing on a stored model's score. Leave it out.")
    given = merge([typed], options, {})
    if is_export(model):
        return evaluation_of_export(model.expanduser(), given)
    stored = StoredModel(model, given)
    return stored.classifier, stored.evaluation


def _honoured(run: Run, layers: Sequence[Settings], more_options: Mapping[str, Option] | None) -> Settings:
    """The given settings that choose what is scored and how. Any other must be the model's own."""
    trained_by = run.record.identity["TRAINER.NAME"]
    start = {"TRAINER.NAME": trained_by} if trained_by in shipped_methods() else {}  # a user's code is not needed
    method = find_method(last_given([start, *layers], "TRAINER.NAME"))
    translator = translator_for(method, more_options)
    given, options = parse_layers(layers, translator), translator.options
    stored = run.settings | {"TRAINER.NAME": trained_by}
    for key, value in given.items():
        if Scope.EVALUATE in options[key].scope or not options[key].changes_result or key not in stored:
            continue
        value = method.__name__ if key == "TRAINER.NAME" else value
        follows = value == AUTO or (key.endswith("_OPTIM.MAX_EPOCH") and not value)
        if not (follows or (_same_file(value, key, run) if options[key].is_location else value == stored[key])):
            raise SemAlignError(
                f"The model in {run.path} was trained with {key} {stored[key]}, so --eval-only cannot honour "
                f"{value}. Leave it out, or train another."
            )
    return {key: value for key, value in given.items() if Scope.EVALUATE in options[key].scope}


def _same_file(name: str, key: str, run: Run) -> bool:
    """By its name, for it may have gone since, or else by its content."""
    return Path(name).name == Path(run.settings[key]).name or fingerprint(name) == run.record.identity.get(key)
