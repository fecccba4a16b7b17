"""Recording a model in transformers and mlx-lm, under tapgate's names and orders.

`record` runs a loaded model through prefill, decode and rollback. `hooked` taps passes that the caller runs.
"""

from tapgate.tools.adapters.api import hooked, record

__all__ = ["hooked", "record"]
