"""Maps the top-level folders into the package, so that `datasets/` shadows nobody's."""

from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup

MAPPED = ["trainers", "datasets", "configs", "tools"]
EXTRAS = {
    "dassl": ["wilds", "pandas", "six", "ftfy", "regex"],
    "slurm": ["submitit>=1.5"],
    "onnx": ["torch>=2.9", "onnx>=1.19.1", "onnxscript>=0.6.2", "onnxruntime>=1.20"],
}
EXTRAS["test"] = [
    *(package for extra in EXTRAS.values() for package in extra),
    *[
        "hypothesis",
        "openpyxl",
        "pillow-heif",  # The tests run release 0.2.0, which imports it.
        "pytest",
        "pytest-xdist",
        "ruff",
        "mypy",
        "import-linter>=2.18",
        "setuptools>=70.1",
        "types-PyYAML",
        "types-tabulate",
    ],
]
config_folders = [f"semalign.configs.{name}" for name in find_namespace_packages("configs", exclude=["*__pycache__"])]

setup(
    name="semalign",
    version="0.3.0",
    description="Semi-supervised domain generalization: SemAlign and its baselines",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[*find_packages("src"), *(f"semalign.{name}" for name in MAPPED), *config_folders],
    package_dir={"semalign": "src/semalign", **{f"semalign.{name}": name for name in MAPPED}},
    package_data={"": ["*.yaml", "*.json", "templates/*.html", "py.typed"]},
    install_requires=Path("requirements.txt").read_text(encoding="utf-8").splitlines(),
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["semalign = semalign.tools.__main__:main"]},
)
