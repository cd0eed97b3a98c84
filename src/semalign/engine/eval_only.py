"""`evaluate` and `train --eval-only`: each setting is honoured, agrees with the stored model, or is refused."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.layers import last_given, merge
from semalign.config.option import AUTO, Option
from semalign.config.tree import Settings, flatten
from semalign.data.readers import Reader, read_dataset
from semalign.engine.configure import build_config, translator_for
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
from semalign.runs.earlier_run import EarlierRun
from semalign.runs.folder import RunFolder

_HONOURED = (
    "DATASET.",
    "TEST.",
    "DATALOADER.TEST.",
    "DATALOADER.NUM_WORKERS",
    "INPUT.FIT",
    "INPUT.VALUE_RANGE",
    "USE_CUDA",
)


def evaluate(
    model_dir: str,
    epoch: int | None,
    files: Sequence[Settings],
    typed: Settings,
    read: Reader = read_dataset,
    more_options: Mapping[str, Option] | None = None,
) -> None:
    """`files` are the command's config files, and `typed` its flags and pairs."""
    with transcript() as log:
        given = _honoured(EarlierRun(model_dir), files, typed, more_options)
        model = StoredModel(Path(model_dir), given, read, epoch)
        model.introduce()
        log_scores(model.evaluation.announced_scores(), model.classifier.class_names, model.cfg.TEST.PER_CLASS_RESULT)
        # Never into a run's own log, where it would pass for that run's accuracy.
        output = RunFolder(last_given([*files, typed], "OUTPUT_DIR"))
        if any("OUTPUT_DIR" in layer for layer in [*files, typed]) and not output.record.exists():
            output.path.mkdir(parents=True, exist_ok=True)
            log.flush_to(output.log)


def evaluation_of(model: Path, typed: Settings) -> tuple[Classifier, Evaluation]:
    """Of a run folder's model or of an export, on the images that the settings name."""
    options = {key: option for key, option in SHARED_OPTIONS.items() if key.startswith(_HONOURED)}
    if unheeded := [key for key in typed if key in SHARED_OPTIONS and key not in options]:
        raise SemAlignError(f"{unheeded[0]} has no bearing on a stored model's score. Leave it out.")
    given = merge([typed], options, {})
    if is_export(model):
        return evaluation_of_export(model.expanduser(), given)
    stored = StoredModel(model, given)
    return stored.classifier, stored.evaluation


def _honoured(
    run: EarlierRun, files: Sequence[Settings], typed: Settings, more_options: Mapping[str, Option] | None
) -> Settings:
    """The given settings that choose what is scored and how. Any other must be the model's own."""
    stored, trained_by = run.settings(), run.identity["TRAINER.NAME"]
    start = {"TRAINER.NAME": trained_by} if trained_by in shipped_methods() else {}  # a user's code is not needed
    method = find_method(last_given([start, *files, typed], "TRAINER.NAME"))
    translator = translator_for(method, more_options)
    options = translator.options
    start |= {key: value for key, value in stored.items() if key in options and key != "TRAINER.NAME"}
    settings = flatten(build_config(start, *files, typed, more_options=more_options))
    settings["TRAINER.NAME"], stored["TRAINER.NAME"] = method.__name__, trained_by

    typed_keys = translator.translate(typed).keys()
    keys = [key for layer in [*files, typed] for key in translator.translate(layer) if key in options]
    for key in keys:
        option, value = options[key], settings[key]
        # A dataset's file repeats the defaults, whatever the run was trained with.
        is_a_choice = value != AUTO and (key in typed_keys or value != option.default)
        if key.startswith(_HONOURED) or not (is_a_choice and option.changes_result):
            continue
        is_stored = _same_file(value, stored, run, key) if option.is_location else value == stored.get(key, value)
        if not is_stored:
            raise SemAlignError(
                f"The model in {run.folder.path} was trained with {key} {stored[key]}, so --eval-only cannot honour "
                f"{value}. Leave it out, or train another."
            )
    return {key: settings[key] for key in keys if key.startswith(_HONOURED)}


def _same_file(name: str, stored: Settings, run: EarlierRun, key: str) -> bool:
    """By its name, for it may have gone since, or else by its content."""
    if key not in stored or Path(name).name == Path(stored[key]).name:
        return True
    return fingerprint(name, run.fingerprint_bytes) == run.identity.get(key)
