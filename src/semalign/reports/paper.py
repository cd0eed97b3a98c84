"""The numbers that the SemAlign paper reports, for comparison. None of them was measured with this package."""

# The columns of Table 1, as DATASET.NAME and number of labels: 5 labels per class and source domain, then 10.
_COLUMNS = [
    *[("SSDGPACS", 105), ("SSDGOfficeHome", 975), ("SSDGDigitsDG", 150), ("SSDGMiniDomainNet", 1890)],
    *[("SSDGPACS", 210), ("SSDGOfficeHome", 1950), ("SSDGDigitsDG", 300), ("SSDGMiniDomainNet", 3780)],
]
_TABLE_1 = {
    "FixMatch": [75.2, 55.2, 55.0, 34.6, 77.1, 58.2, 64.5, 39.8],
    "StyleMatch": [78.4, 56.3, 55.9, 36.6, 79.7, 59.8, 66.1, 40.6],
    "FBC-SA": [75.4, 55.8, 64.3, 36.1, 78.1, 59.3, 69.4, 41.3],
    "DGWM": [78.0, 56.3, 55.9, 36.4, 78.8, 59.6, 65.6, 41.3],
    "SemAlign": [79.6, 57.0, 66.3, 36.7, 81.8, 60.3, 74.2, 42.2],
}
# The ablation on PACS with 210 labels. SC is the stochastic classifier.
_TABLE_2 = {
    "FixMatch + SC": 78.1,
    "SC + L_out": 78.3,
    "SC + L_out + Aug": 79.5,
    "SemAlign, no language": 79.5,  # the row above, under its name in configs/sweeps/small.yaml
    "SC + L_out + Aug + L_SA": 80.8,
    "SC + L_out + Aug + L_SA + L_con": 81.1,
    "SC + L_out + Aug + L_SA + L_orth": 81.2,
    "SC + Aug + L_SA + L_orth + L_con": 81.0,
}

# The mean target accuracy in percent, by row name, DATASET.NAME and number of labels.
ACCURACY = {
    (label, *column): value for label, row in _TABLE_1.items() for column, value in zip(_COLUMNS, row, strict=True)
} | {(label, "SSDGPACS", 210): value for label, value in _TABLE_2.items()}
EPOCH_SECONDS = {"FixMatch": 38.53, "StyleMatch": 97.54, "SemAlign": 60.2}  # Table 3

_ROW_ORDER = [
    "ERM",
    "FixMatch",
    *_TABLE_2,
    "StyleMatch",
    "FBC-SA",
    "DGWM",
    "UPCSC",
    "FullMatch",
    "FreeMatch",
    "UPLM",
    "SemAlign",
]


def row_sort_key(row: str) -> tuple[int, str]:
    """Return a key that sorts rows in the paper's order, with a method's variants after it and other methods last."""
    method = row if row in _ROW_ORDER else row.partition(",")[0]
    return _ROW_ORDER.index(method) if method in _ROW_ORDER else len(_ROW_ORDER), row
