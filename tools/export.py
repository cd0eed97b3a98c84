"""Write a model as one file, in safetensors or ONNX format.

The file holds the class names and the input normalisation too.
"""

from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.errors import SemAlignError


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument(
        "--format",
        choices=["safetensors", "onnx"],
        help="the file format (default: from the ending of --output, else safetensors)",
    )
    parser.add_argument("--output", type=Path, help="the file to write (default: RUN/model.<format>)")
    args = parser.parse_args(argv)
    output = args.output or args.run / f"model.{args.format or 'safetensors'}"
    endings = [f".{args.format}"] if args.format else [".safetensors", ".onnx"]
    if output.suffix not in endings:
        raise SemAlignError(f"--output is {output}, but it must end in {' or '.join(endings)}.")
    from semalign.inference import export
    from semalign.inference.predictor import load  # torch is slow to import, and --help should not wait for it.

    classifier = load(args.run, use_cuda=False).classifier
    output.parent.mkdir(parents=True, exist_ok=True)
    (export.write_onnx if output.suffix == ".onnx" else export.write_safetensors)(classifier, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    run_command(main)
