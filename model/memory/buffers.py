"""A planned allocation. The plan lists them and the loader makes them, so both use one arithmetic."""

import math
from dataclasses import dataclass

ITEMS = ("weights", "kv_cache", "recurrent_state", "rollback", "draft", "expert_cache", "scratch")
_DTYPE_BYTES = {"uint8": 1, "int8": 1, "float16": 2, "int32": 4, "float32": 4, "int64": 8, "float64": 8}


@dataclass(frozen=True)
class Buffer:
    """One tensor of the engine. `item` is the line of the plan that it is charged to."""

    name: str
    item: str
    dtype: str
    shape: tuple[int, ...]
    host: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPE_BYTES[self.dtype]
