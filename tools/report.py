"""Make the paper's tables from the result files in a folder."""

from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.errors import SemAlignError
from semalign.reports import tables
from semalign.reports.columns import read_report
from semalign.reports.notes import notes_on_selection
from semalign.reports.output import refuse_other_file, report_as_csv
from semalign.reports.selection import RULES
from semalign.reports.statistics import choose_baseline
from semalign.utils.files import write_text
from semalign.utils.log import logger


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="a sweep's --output-dir, or any folder of runs")
    parser.add_argument("--format", choices=["text", "markdown", "latex", "booktabs", "csv"], default="text")
    parser.add_argument("--output", type=Path, help="write to this file, which is new or an earlier report")
    parser.add_argument("--baseline", metavar="ROW", help="the row that gains are taken over; default: FixMatch")
    parser.add_argument(
        "--select", choices=RULES, default="", help="of each method's settings, the best on the sources or the target"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the accuracy, as .png, .pdf or .svg")
    parser.add_argument("--over", metavar="AXIS", help="the plot's axis: labels (default), sources, or a key")
    parser.add_argument("--per-target", action="store_true", help="add each target's accuracy")
    parser.add_argument("--per-seed", action="store_true", help="add each run's accuracy")
    parser.add_argument("--time", action="store_true", help="add the time of an epoch, as in Table 3")
    parser.add_argument("--by", nargs="+", default=[], metavar="KEY", help="a column for each value of these keys")
    parser.add_argument("--targets", nargs="+", default=[], help="count only these")
    parser.add_argument("--seeds", nargs="+", default=[], type=int, help="count only these")
    args = parser.parse_args(argv)

    if args.plot.suffix not in (".png", ".pdf", ".svg") if args.plot else args.over:
        raise SemAlignError("--plot takes a file that ends in .png, .pdf or .svg, and --over goes with it.")
    if args.output:
        refuse_other_file(args.output)
    axis = args.over or "labels"
    by = args.by if axis in ("labels", "sources") else [*args.by, axis]
    report = read_report(args.folders, by, args.targets, args.seeds, args.select)
    columns, selection = report.columns, tables.selection_suffix(report)
    baseline = choose_baseline(columns, args.baseline)
    if args.format == "csv":
        text = report_as_csv(report, baseline, per_target=args.per_target, per_seed=args.per_seed)
    else:
        chosen = list(tables.main_tables(report, baseline))
        chosen += [tables.target_table(column, selection) for column in columns if args.per_target]
        chosen += [tables.seed_table(column, selection) for column in columns if args.per_seed]
        chosen += [tables.time_table(column, baseline) for column in columns if args.time]
        chosen += [tables.picks_table(report)] if report.rule else []
        text = "\n\n".join(table.render(args.format) for table in chosen)
    if report.unfinished and (args.format == "csv" or args.output):
        logger.warning(notes_on_selection(report)[-1])
    if args.plot:
        from semalign.reports.plot import write_plot  # matplotlib is slow to import

        write_plot(columns, axis, f"Accuracy (%){selection}", args.plot)
    if args.output:
        write_text(args.output, text + "\n")
    else:
        print(text)


if __name__ == "__main__":
    run_command(main)
