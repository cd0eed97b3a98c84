"""The host that needs no Dassl."""

from semalign.config.config import Config
from semalign.data.readers import read_dataset
from semalign.engine.scores import log_scores
from semalign.engine.training import Training, check_settings
from semalign.log import transcript


def train(cfg: Config, *, only_build: bool = False) -> None:
    with transcript():
        check_settings(cfg)  # before any split is drawn
        run = Training(cfg, read_dataset(cfg), "builtin")
        if only_build:
            return
        with run.opened():
            while not run.loop.is_finished:
                run.run_epoch()
            run.finish(lambda scores: log_scores(scores, run.dataset.class_names, cfg.TEST.PER_CLASS_RESULT))
