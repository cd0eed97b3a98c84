"""What `semalign evaluate` says of a model. Accuracies are in percent."""

from typing import Any

from semalign import escaping
from semalign.engine.evaluation import Evaluation
from semalign.models.classifier import Classifier

_CONFUSIONS = 10


def scorecard(classifier: Classifier, evaluation: Evaluation) -> dict[str, Any]:
    scores, names = evaluation.announced_scores(), classifier.class_names
    counts = scores.labels.bincount(minlength=len(names)).tolist()
    card = {
        "evaluated_on": evaluation.evaluated_on,
        "overlap_unknown": evaluation.images.overlap_unknown,
        "total": len(scores.labels),
        "accuracy": scores.accuracy,
        "interval": scores.interval,
        "balanced_accuracy": scores.balanced_accuracy,
        "per_class_accuracy": scores.per_class(names),
        "per_class_total": {name: count for name, count in zip(names, counts, strict=True) if count},
        "confusions": [
            {"label": names[label], "predicted": names[guess], "count": count}
            for (label, guess), count in scores.confusions()[:_CONFUSIONS]
        ],
    }
    if classifier.doubt is None:
        return card | {"unsure": None, "sure_accuracy": None, "unsure_accuracy": None}
    is_unsure = classifier.doubt.is_unsure(scores.features, scores.logits).tolist()
    right = scores.by_group(is_unsure, [False, True])
    return card | {"unsure": sum(is_unsure), "sure_accuracy": right.get(False), "unsure_accuracy": right.get(True)}


def as_text(card: dict[str, Any]) -> str:
    (low, high), totals = card["interval"], card["per_class_total"]
    lines = [
        f"Evaluated on {escaping.for_terminal(card['evaluated_on'])}: {card['total']:,} images",
        f"Accuracy: {card['accuracy']:.1f}% (95% interval: {low:.1f} to {high:.1f})",
        f"Balanced accuracy: {card['balanced_accuracy']:.1f}%",
    ]
    if card["sure_accuracy"] is not None:
        lines.append(f"Sure of {card['total'] - card['unsure']:,}, of which {card['sure_accuracy']:.1f}% are right")
    if card["unsure"]:
        lines.append(f"Unsure of {card['unsure']:,}, of which {card['unsure_accuracy']:.1f}% are right")
    by_class = [(name, f"{totals[name]:,}", f"{right:.1f}%") for name, right in card["per_class_accuracy"].items()]
    parts = ["\n".join(lines), escaping.table(["Class", "Images", "Right"], by_class)]
    if confusions := [(each["label"], each["predicted"], f"{each['count']:,}") for each in card["confusions"]]:
        parts.append(escaping.table(["Class", "Taken for", "Images"], confusions))
    return "\n\n".join(parts)
