"""The figures that the SemAlign paper prints, to compare with. None of them is a measurement of ours."""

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
_TABLE_2 = {
    "FixMatch + SC": 78.1,
    "SC + L_out": 78.3,
    "SC + L_out + Aug": 79.5,
    "SemAlign, no language": 79.5,  # the same row, as small.yaml names it
    "SC + L_out + Aug + L_SA": 80.8,
    "SC + L_out + Aug + L_SA + L_con": 81.1,
    "SC + L_out + Aug + L_SA + L_orth": 81.2,
    "SC + Aug + L_SA + L_orth + L_con": 81.0,
}

# By label, dataset and number of labels.
ACCURACY = {
    (label, *column): figure for label, row in _TABLE_1.items() for column, figure in zip(_COLUMNS, row, strict=True)
} | {(label, "SSDGPACS", 210): figure for label, figure in _TABLE_2.items()}
EPOCH_SECONDS = {"FixMatch": 38.53, "StyleMatch": 97.54, "SemAlign": 60.2}  # Table 3

_ORDER = [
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


def place_of(row: str) -> tuple[int, str]:
    """Sorts rows as the paper has them, with a method's variants after it and other methods last."""
    family = row if row in _ORDER else row.partition(",")[0]
    return _ORDER.index(family) if family in _ORDER else len(_ORDER), row
