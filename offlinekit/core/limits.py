"""Limits on what an input may declare. Each is far above real data; see docs/checking.md."""

MAX_STEPS = 2_000_000_000
MAX_ROW_BYTES = 256 << 20
MAX_FIELDS = 10_000
MAX_NESTING = 32
# For anything held whole in memory: a metadata array, an episode column, a JSON or TOML file.
MAX_LOADED_BYTES = 1 << 30
# An array may declare this much, or MAX_INFLATION times its file's size if that is more.
UNQUESTIONED_BYTES = 256 << 20
MAX_INFLATION = 10_000
MAX_EXPRESSION_LENGTH = 2_000
