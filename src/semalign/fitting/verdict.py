"""What a fit says of itself at its end."""

from typing import Any

from semalign import escaping
from semalign.errors import some
from semalign.log import logger

_PARTS = {"labels": "the labels' probe", "names": "the names", "images": "all source images"}


def tell_verdict(result: dict[str, Any]) -> None:
    shares = ", ".join(f"{title} {result['shares'].get(part, 0):.0%}" for part, title in _PARTS.items())
    logger.info(f"The model rests on {shares}.")
    if unknown := result["unknown_classes"]:
        logger.warning(f"No label and no useful name tells of {some(unknown)}, so it will never be predicted.")
    if not result["calibrated"]:
        logger.warning(
            "No label could be left out and predicted from the others, so the probabilities are not calibrated."
        )
    if not result["left_out"]:
        logger.warning("Too few labels to try the fit on. `semalign suggest` picks the images to label.")
        return
    if result["trial"] == "domains":
        logger.info("Each source, as a fit without it scores it. A new domain can do worse than any of these.")
    else:
        logger.info("No source could be left out whole. These are left-out labels, which say little of a new domain.")
    rows = [
        (name, f"{each['labels']:,}", f"{each['accuracy']:.1f}%", f"{each['probe_accuracy']:.1f}%")
        for name, each in result["left_out"].items()
    ]
    logger.info(escaping.table(["Left out", "Labels", "Fit", "Plain probe"], rows))
    if result["features_failed"]:
        logger.warning(
            "Frozen features have failed here: that is nearer to chance than to being right. "
            "`semalign train`, which learns features, is the better tool; or try another --backbone."
        )
