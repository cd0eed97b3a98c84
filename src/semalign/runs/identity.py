"""What makes two runs' settings the same."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from semalign.config.option import AUTO, Option
from semalign.config.tree import Settings
from semalign.fingerprints import fingerprint, locate

METHOD_CODE = "the method's code"


def resolved(settings: Settings) -> Settings:
    """With precision and compiling decided. bf16 is not yet shown to match fp32, nor compiling to repay its start."""
    precision = settings["TRAIN.PRECISION"]
    return settings | {
        "TRAIN.PRECISION": "fp32" if precision == AUTO else precision,
        "TRAIN.COMPILE": settings.get("TRAIN.COMPILE") is True,
    }


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A run's settings, with all that must be known of its method to compare them with another run's."""

    settings: Settings
    options: Mapping[str, Option]
    method_name: str
    has_shipped_name: bool
    code_digest: str  # of a user's method; empty for ours

    def located(self) -> Settings:
        """The settings, with each local file by its absolute path."""
        return self.settings | {
            key: locate(self.settings[key], self.settings["DATASET.ROOT"] if option.under_root else "")
            for key, option in self.options.items()
            if option.is_location
        }

    def identity(self, most_bytes: int | None = None) -> Settings:
        """The settings that can change the result, as JSON values. Local files stand as their fingerprints."""
        settings = resolved(self.located())
        settings["TRAINER.NAME"] = self.method_name
        settings["DATASET.TARGET_DOMAINS"] = sorted(set(settings["DATASET.TARGET_DOMAINS"]))
        identity = {
            key: fingerprint(settings[key], most_bytes) if option.is_location else settings[key]
            for key, option in self.options.items()
            # The sources are compared once "all the others" has been spelt out.
            if self._is_in_effect(key) and key != "DATASET.SOURCE_DOMAINS"
        }
        return _as_json(identity | {METHOD_CODE: self.code_digest})

    def changes_from(self, stored: Settings, most_bytes: int | None = None) -> list[str]:
        """From a stored identity, in words. A key that it lacks stood at its default; one that has gone is ignored."""
        if stored["TRAINER.NAME"] == self.method_name:
            unstated = {key: option.default for key, option in self.options.items() if not option.is_location}
            if self.has_shipped_name:  # format 1 does not name the code, and ran ours under such a name
                unstated[METHOD_CODE] = ""
            stored = unstated | stored
        stored = _as_json(stored)
        return [
            f"{key} was {stored[key] or 'ours'}, now {now or 'ours'}"
            if key == METHOD_CODE
            else f"{key} was {stored[key]}, now {now}"
            for key, now in self.identity(most_bytes).items()
            if stored.get(key, now) != now
        ]

    def method_files(self) -> dict[str, str]:
        """What a method reads that no departure shows: a user's code, and files under the root."""
        options = self.options
        files = {key: value for key, value in self.identity().items() if key in options and options[key].under_root}
        return files | ({"code": self.code_digest} if self.code_digest else {})

    def _is_in_effect(self, key: str) -> bool:
        option, node = self.options[key], key.rpartition(".")[0]
        return option.changes_result and (not option.only_if or self.settings[f"{node}.{option.only_if}"])


def _as_json(settings: Settings) -> Settings:
    return json.loads(json.dumps(settings))
