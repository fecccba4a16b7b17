"""Where the embedded model and its reference set are."""

from pathlib import Path

_EMBEDDED = Path(__file__).parent / "embedded"

MODEL = _EMBEDDED / "tiny-moe-Q4_K_M.gguf"
REFSET = _EMBEDDED / "tiny-moe-taps"
