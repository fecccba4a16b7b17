"""The few operations that are spelled differently on a GPU and in the interpreter."""

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tapgate.kernels.runtime.launch import INTERPRETED, inline

ON_GPU = tl.constexpr(not INTERPRETED)
BYTE_BIAS = tl.constexpr(32768.0)
# The thread's index fills two bytes that are never selected. It keeps the bias in a register: were both it and the
# selector constants, ptxas would spend a move on each use.
_MOVE_BYTE = tl.constexpr(
    tuple(
        "{ .reg .u32 bias; mov.u32 bias, %tid.x; or.b32 bias, bias, 0x47000000;"
        f" prmt.b32 $0, $1, bias, 0x76{byte}6; }}"
        for byte in range(4)
    )
)
_TINY_BYTE = tl.constexpr(tuple(f"prmt.b32 $0, $1, 0, 0x4{byte}44;" for byte in range(4)))
_PREFETCH = "{ .reg .pred go; TEST @go cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
_PREFETCH_IN_THREAD_0 = tl.constexpr(_PREFETCH.replace("TEST", ".reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 go, t, 0;"))
_PREFETCH_IF_WANTED = tl.constexpr(_PREFETCH.replace("TEST", "setp.ne.u32 go, $3, 0;"))


@inline
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel ahead, then let the next one start. Before this, read nothing that it writes."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@inline
def _bulk_prefetch(starts: tl.tensor, nbytes: tl.tensor, wanted: tl.tensor, PTX: tl.constexpr) -> None:
    operands = [starts.to(tl.int64), nbytes + tl.zeros((), tl.int32), wanted.to(tl.int32)]
    tl.inline_asm_elementwise(PTX, "=r,l,r,r", operands, dtype=tl.int32, is_pure=False, pack=1)


@inline
def prefetch(start: tl.tensor, nbytes: tl.tensor, PDL: tl.constexpr) -> None:
    """Ask for `nbytes` from `start` to be brought into L2. Both are multiples of 16."""
    if PDL:
        _bulk_prefetch(start, nbytes, tl.zeros((), tl.int32), _PREFETCH_IN_THREAD_0)


@inline
def prefetch_each(starts: tl.tensor, nbytes: tl.tensor, wanted: tl.tensor, PDL: tl.constexpr) -> None:
    """As `prefetch`, from each of `starts` that is `wanted`."""
    if PDL:
        _bulk_prefetch(starts, nbytes, wanted, _PREFETCH_IF_WANTED)


@inline
def tiny_byte(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One unsigned byte of a word times 2 ** -133: a subnormal float, which has no bias to take off. GPU only."""
    bits = tl.inline_asm_elementwise(_TINY_BYTE[BYTE], "=r,r", [word], dtype=tl.int32, is_pure=True, pack=1)
    return bits.to(tl.float32, bitcast=True)


@inline
def biased_byte(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """`BYTE_BIAS` plus one unsigned byte of a word, as a float: the byte is moved into that float's mantissa.

    This is one full-rate instruction, where a shift, a mask and a conversion are three slower ones.
    """
    if ON_GPU:
        bits = tl.inline_asm_elementwise(_MOVE_BYTE[BYTE], "=r,r", [word], dtype=tl.int32, is_pure=True, pack=1)
    else:
        bits = ((word >> (8 * BYTE)) & 255) * 256 + 0x47000000
    return bits.to(tl.float32, bitcast=True)


@inline
def bound(value: tl.tensor) -> tl.tensor:
    """A run-time loop bound. Triton 3.6's interpreter cannot turn one into an int under numpy 2.4."""
    if ON_GPU:
        return value
    else:
        return value.handle.data.item()


@inline
def spread(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A scalar in the shape of `like`. Compare after spreading: Triton 3.9's interpreter mistypes a spread mask."""
    return value + tl.zeros(like.shape, tl.int32)
