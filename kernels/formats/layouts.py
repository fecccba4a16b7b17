"""The size of each type once packed. Planning needs only this, so it imports neither torch nor Triton."""

from dataclasses import dataclass

UNIT = 32  # weights that a decoder yields at once


@dataclass(frozen=True)
class Layout:
    block: int  # weights in a block
    block_bytes: int  # once packed
    table_words: int = 0  # size of the codebook

    def row_words(self, columns: int) -> int:
        """Rows are padded to 16 bytes, the widest load."""
        return -(-(columns // self.block * self.block_bytes) // 16) * 4


LAYOUTS = {
    "F32": Layout(32, 128),
    "F16": Layout(32, 64),
    "BF16": Layout(32, 64),
    "Q8_0": Layout(32, 34),
    "Q4_K": Layout(256, 148),
    "Q5_K": Layout(256, 180),
    "Q6_K": Layout(256, 210),
    "Q4_0": Layout(32, 18),
    "Q4_1": Layout(32, 20),
    "Q5_0": Layout(32, 22),
    "Q5_1": Layout(32, 24),
    "Q2_K": Layout(256, 84),
    "Q3_K": Layout(256, 114),
    "IQ4_NL": Layout(32, 18, 4),
    "IQ4_XS": Layout(256, 138, 4),
    "MXFP4": Layout(32, 17, 4),
    "IQ1_S": Layout(256, 50, 4096),
    "IQ1_M": Layout(256, 56, 4096),
    "IQ2_XXS": Layout(256, 66, 512),
    "IQ2_XS": Layout(256, 74, 1024),
    "IQ2_S": Layout(256, 82, 2048),
    "IQ3_XXS": Layout(256, 98, 256),
    "IQ3_S": Layout(256, 110, 512),
}
