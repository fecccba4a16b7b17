"""Weight formats as the kernels read them.

A matrix is a list of self-contained rows of int32 words. Each type has a `Layout` (its size), a `repack` (GGUF rows to
packed rows, once, at load) and one `decode`, which every kernel that reads weights calls:

    decode(row, table, unit, UNITS) -> eight float32 tensors [rows, units, 4], and a power of two

`row` points at packed rows, as [rows, 1, 1] or [rows, units, 1]. `unit` [1, units, 1] picks runs of 32 weights, and is
always in range; a row has `UNITS` of them. Element [n, u, lane] of tensor `p`, times that factor, is weight
`32 * unit + 8 * lane + p`, exactly as the `gguf` package decodes it. `table` points at the type's codebook, if any.

On a GPU one thread holds a unit, so a decoder is fastest when each load is either [rows, units, 4] consecutive words
or [rows, units, 1] values.
"""
