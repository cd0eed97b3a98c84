"""Upper limits on the size of input, each well above real use. docs/troubleshooting.md lists them."""

MIB = 2**20

IMAGE_PIXELS = 120_000_000
YAML_BYTES = 1 * MIB
YAML_VALUES = 50_000  # counted with aliases expanded
NESTING = 20  # levels in a YAML file
LIST_BYTES = 256 * MIB  # image lists, label tables and split files
RESULT_BYTES = 16 * MIB
ARCHIVE_BYTES = 32 * 1024 * MIB  # once unpacked
ARCHIVE_FILES = 1_000_000
SWEEP_RUNS = 100_000
