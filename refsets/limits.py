"""The most that a tap file, a manifest or a name map may hold. Each is checked before memory is spent on it."""

MANIFEST_BYTES = 128 << 20
NAME_MAP_BYTES = 1 << 20
NESTING = 32  # of JSON, and of the lists and dicts in a .pt file
STEPS = 100_000
ROWS = 1 << 22  # of all steps together
ARRAYS = 100_000  # in one file
ARRAY_BYTES = 16 << 30
PICKLE_BYTES = 32 << 20  # what a .pt file holds beside its tensors

# An entry of an .npz may unpack to this many bytes, or to this many times its packed size if that is more.
UNPACKED_BYTES = 256 << 20
UNPACKED_RATIO = 20
