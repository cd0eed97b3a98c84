"""Make the paper's tables from the result files in a folder."""

from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.files import write_text
from semalign.study import tables
from semalign.study.results import read_columns
from semalign.study.summary import choose_baseline


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="a sweep's --output-dir, or any folder of runs")
    parser.add_argument("--format", choices=["text", "markdown", "latex", "csv"], default="text")
    parser.add_argument("--output", type=Path, help="write to this file")
    parser.add_argument("--baseline", metavar="ROW", help="the row that gains are taken over; default: FixMatch")
    parser.add_argument("--per-target", action="store_true", help="add each target's accuracy")
    parser.add_argument("--per-seed", action="store_true", help="add each run's accuracy")
    parser.add_argument("--time", action="store_true", help="add the time of an epoch, as in Table 3")
    parser.add_argument("--by", nargs="+", default=[], metavar="KEY", help="a column for each value of these keys")
    parser.add_argument("--targets", nargs="+", default=[], help="count only these")
    parser.add_argument("--seeds", nargs="+", default=[], type=int, help="count only these")
    args = parser.parse_args(argv)

    columns = read_columns(args.folders, args.by, args.targets, args.seeds)
    baseline = choose_baseline(columns, args.baseline)
    if args.format == "csv":
        report = tables.as_csv(columns, baseline, per_target=args.per_target, per_seed=args.per_seed)
    else:
        chosen = list(tables.main_tables(columns, baseline))
        chosen += [tables.target_table(column) for column in columns if args.per_target]
        chosen += [tables.seed_table(column) for column in columns if args.per_seed]
        chosen += [tables.time_table(column, baseline) for column in columns if args.time]
        report = "\n\n".join(table.render(args.format) for table in chosen)
    if args.output:
        write_text(args.output, report + "\n")
    else:
        print(report)


if __name__ == "__main__":
    run_command(main)
