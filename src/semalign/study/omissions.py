"""The settings that a run was given, and that its sweep no longer states.

`train` keeps those. A sweep states the whole experiment, so there a setting that is left out asks for the default.
"""

from semalign.config.config import Config, Origin
from semalign.config.keys import FIT
from semalign.config.tree import Settings
from semalign.engine.configure import build_config
from semalign.errors import SemAlignError
from semalign.fitting.config import fit_config
from semalign.runs.identity import SOURCES, Record, identity_of
from semalign.runs.run import Run


def refuse_omissions(run: Run, cfg: Config, stated: Settings) -> None:
    """`cfg` has the `stated` settings over the run's own.

    The sweep is compared with itself, with and without the omitted settings. So a default that has changed since the
    run was begun makes no difference.
    """
    omitted = {
        key: cfg[key] for key in cfg.options if cfg.origin(key) is Origin.STORED and _was_chosen(key, cfg, run.record)
    }
    if not omitted:
        return
    former = {key: value for key, value in run.record.former_defaults.items() if key in cfg.options}
    stated = stated | {"DATASET.ROOT": cfg["DATASET.ROOT"], "OUTPUT_DIR": ""}
    then, now = _experiment(former | omitted | stated), _experiment(former | stated)
    keys = sorted((key for key in then if then[key] != now.get(key, then[key])), key=lambda key: key not in omitted)
    if changes := [f"{key} was {then[key]}, now {'not set' if now[key] in ('', ()) else now[key]}" for key in keys]:
        raise SemAlignError(
            f"{run.path} holds a run with other settings: {'; '.join(changes[:8])}.\n"
            "State them in the sweep again, or choose another --output-dir."
        )


def _was_chosen(key: str, cfg: Config, record: Record) -> bool:
    """Earlier formats do not say. There, a value counts as chosen if it is no default of then or of today."""
    if record.first_format > 2:
        return key in record.chosen
    option = cfg.options[key]
    if option.follows_data or key == SOURCES:  # the run stored what it had found
        return False
    former = option.parse(key, record.former_defaults.get(key, option.default))
    is_unusual = option.changes_result and not option.is_location and cfg[key] not in (option.default, former)
    return is_unusual or key in record.chosen


def _experiment(settings: Settings) -> Settings:
    """The identity of a new run with these settings, and the keys that say which images it reads."""
    cfg = fit_config(settings) if settings["TRAINER.NAME"] == FIT else build_config(settings)
    of_images = [SOURCES, "DATASET.SPLIT_DIR", *(key for key, option in cfg.options.items() if option.for_folders)]
    return identity_of(cfg) | {key: cfg[key] for key in of_images}
