"""The most that a model's files may claim. Past a limit they are refused before the work or the memory is spent."""

# GGUF. Qwen3.5 has 11 MB of header and half a million strings.
MAX_HEADER_BYTES = 128 << 20  # of all shards together
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_ARRAY_ITEMS = 1 << 22  # in all the arrays of a file
MAX_NAME_BYTES = 1 << 12

# Checkpoints. 60 layers of 512 experts in NVFP4 are 370,000 tensors, and their index is about 40 MB.
MAX_JSON_BYTES = 128 << 20  # of one file, or of all the safetensors headers together
MAX_JSON_VALUES = 1 << 22  # in one file or header
MAX_JSON_DEPTH = 32
MAX_TENSORS = 1 << 20
MAX_TOKENS = 1 << 22
MAX_INTEGERS = 1 << 10  # in a tensor of hash constants

MAX_SHARDS = 4096
