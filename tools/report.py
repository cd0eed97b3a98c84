"""Compare the results of finished runs in tables, as CSV or in a plot.

The tables give each method's accuracy (mean and standard deviation over
seeds), its gap to the SemAlign paper, and its paired difference from a
baseline, with a 95% paired t confidence interval given three or more seeds.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.errors import SemAlignError
from semalign.reports import tables
from semalign.reports.columns import Report, read_report
from semalign.reports.notes import unfinished_runs_note
from semalign.reports.output import check_can_overwrite, report_as_csv
from semalign.reports.selection import RULES
from semalign.reports.statistics import DEFAULT_BASELINE, choose_baseline
from semalign.utils.files import write_text
from semalign.utils.log import logger


def main(argv: Sequence[str] | None = None) -> None:
    """Run `semalign report` with the given arguments, or with those of the command line."""
    args = _build_parser().parse_args(argv)
    if args.plot and args.plot.suffix not in (".png", ".pdf", ".svg"):
        raise SemAlignError(f"--plot needs a file name that ends in .png, .pdf or .svg, not {args.plot}.")
    if args.over and not args.plot:
        raise SemAlignError("--over sets the x axis of a plot. Add --plot FILE, or leave --over out.")
    if args.output:
        check_can_overwrite(args.output)

    axis = args.over or "labels"
    by = args.by if axis in ("labels", "sources") else [*args.by, axis]
    report = read_report(args.folders, by, args.targets, args.seeds, args.select)
    text = _format_report(report, args)
    if report.unfinished and (args.format == "csv" or args.output):  # otherwise, a printed table has this note
        logger.warning(unfinished_runs_note(report))
    if args.plot:
        from semalign.reports.plot import write_plot  # matplotlib is slow to import

        write_plot(report.columns, axis, f"Accuracy (%){tables.selection_suffix(report)}", args.plot)
    if args.output:
        write_text(args.output, text + "\n")
    else:
        print(text)


def _format_report(report: Report, args: argparse.Namespace) -> str:
    baseline = choose_baseline(report.columns, args.baseline)
    if args.format == "csv":
        return report_as_csv(report, baseline, per_target=args.per_target, per_seed=args.per_seed)
    title_suffix = tables.selection_suffix(report)
    chosen = list(tables.main_tables(report, baseline))
    if args.per_target:
        chosen += [tables.target_table(column, title_suffix) for column in report.columns]
    if args.per_seed:
        chosen += [tables.seed_table(column, title_suffix) for column in report.columns]
    if args.time:
        chosen += [tables.time_table(column, baseline) for column in report.columns]
    if report.rule:
        chosen.append(tables.selection_table(report))
    return "\n\n".join(table.render(args.format) for table in chosen)


def _build_parser() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="a sweep's --output-dir, or any folder that holds runs"
    )
    parser.add_argument(
        "--format",
        choices=["text", "markdown", "latex", "booktabs", "csv"],
        default="text",
        help="the output format; booktabs is LaTeX with the best results in bold (default: %(default)s)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="write the report to this file, which must be new or an earlier report (default: print it)",
    )
    parser.add_argument(
        "--baseline",
        metavar="ROW",
        help=f"the row that paired differences are taken from (default: {DEFAULT_BASELINE})",
    )
    parser.add_argument(
        "--select",
        choices=RULES,
        default="",
        help="model selection, as in DomainBed: report only each method's best hyperparameters, chosen by "
        "training-domain validation (val) or by target accuracy (oracle) (default: report every run)",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="also plot the accuracies to this .png, .pdf or .svg file (default: no plot)",
    )
    parser.add_argument(
        "--over",
        metavar="AXIS",
        help="the x axis of --plot: labels (per class), sources (their number), or a numeric config key "
        "(default: labels)",
    )
    parser.add_argument("--per-target", action="store_true", help="also show the accuracy on each target domain")
    parser.add_argument("--per-seed", action="store_true", help="also show the accuracy of each single run")
    parser.add_argument("--time", action="store_true", help="also show the time per epoch, as in the paper's Table 3")
    parser.add_argument(
        "--by",
        nargs="+",
        default=[],
        metavar="KEY",
        help="give each value of these config keys, such as TRAIN.PRECISION, its own column (default: none)",
    )
    parser.add_argument(
        "--targets", nargs="+", default=[], metavar="DOMAIN", help="report only these target domains (default: all)"
    )
    parser.add_argument(
        "--seeds", nargs="+", default=[], type=int, metavar="SEED", help="report only these seeds (default: all)"
    )
    return parser


if __name__ == "__main__":
    run_command(main)
