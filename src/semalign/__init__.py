"""Semi-supervised domain generalization: SemAlign and its baselines."""

from typing import TYPE_CHECKING, Any

from semalign.errors import SemAlignError

if TYPE_CHECKING:
    from semalign.api import fit, load, train

__all__ = ["SemAlignError", "fit", "load", "train"]


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, and commands such as `report` never need it.
    if name in ("fit", "load", "train"):
        from semalign import api

        return getattr(api, name)
    raise AttributeError(f"module 'semalign' has no attribute '{name}'")
