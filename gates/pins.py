"""The constants that decide verdicts."""

# PIN(2026-12-25): a penalised logit takes an approximate division (4 roundoffs), three settings held in float32, and
# three more operations, each within one roundoff of the sum of its terms' sizes.
PENALTY_ROUNDINGS = 10

# PIN(2026-12-25): top-p and min-p may cut this far from their settings, as a share. A float32 sum of 80 steps over
# approximate exponentials, whose error grows with the gap, is within 160 roundoffs.
FILTER_SLACK = 1e-5

# PIN(2026-12-25): a drawn token may trail the reference's by this much. Both racers are under 25 in size, and the
# noise's 1 - u loses up to 32 roundoffs, so each is within 2e-5.
DRAW_SLACK = 4e-5

# PIN(2026-12-25): draws in each test of the sampler's distribution; eight times this on a GPU. Looser: smaller.
SAMPLING_DRAWS = 8192

# PIN(2026-12-25): the chance that those tests fail a correct sampler at some seed. Looser: smaller.
SAMPLING_FALSE_ALARM = 1e-6

# PIN(2026-12-25): a server's errors may be this many times those of the oracle's imitation of its rounding, which
# cannot know where the engine puts its casts.
SERVER_NOISE_FACTOR = 2.5

# PIN(2026-12-25): no band on a server's logprobs is narrower than this, in nats. It covers the order of f32 sums, which
# is not imitated.
SERVER_FLOOR = 1e-3

# PIN(2026-12-25): the same for the worst rows of a model with experts. At a fine precision, a near-tie in routing flips
# so rarely that the imitation may show none, and one flip disturbs the rows after it.
SERVER_ROUTING_FLOOR = 0.25

# PIN(2027-01-01): a server's logprobs below this are not judged. Servers take them from f32 probabilities, and put a
# placeholder where those vanish.
SERVER_UNDERFLOW = -60.0

# PIN(2026-12-29): a server has a band at each of these quantiles of the imitation's errors, given as the share of rows
# above it. Looser: smaller.
SERVER_SHARES_ABOVE = {"median": 0.5, "tail": 0.1, "far tail": 0.02, "largest": 0.0}

# PIN(2026-12-29): a near-tie's margin is the difference of two logprobs' errors, so its floor is this many bands.
SERVER_MARGIN_BANDS = 2

# PIN(2026-12-25): one row alone fails a server if it is this many nats off.
SERVER_GROSS_ERROR = 5.0

# PIN(2026-12-29): and this many times as far as the widest band.
SERVER_GROSS_BANDS = 2

# PIN(2026-12-25): the chance that one count of rows outside a band fails a server whose noise is at the limit, if its
# rows are independent. Looser: smaller.
SERVER_FALSE_ALARM = 1e-6

# PIN(2026-12-25): deviations by which a server's count of accepted drafts, or a score of its sampled tokens, may miss
# the oracle's. A normal score does so once in 16,000 runs.
SERVER_SIGMAS = 4.0

# PIN(2026-12-25): a server that cuts its chains where the draft is unsure must still have this share of the accepted
# drafts that full chains would give. Looser: smaller.
SERVER_LEAST_DRAFT_SHARE = 0.2

# PIN(2026-12-29): a server that proposes under this share of the oracle's drafts per pass is taken to cut its chains.
SERVER_FULL_CHAINS = 0.9

# PIN(2026-12-25): a band is this many estimated standard deviations of a row's rounding error. A row whose error
# is one Gaussian draw along a single direction leaves it once in 5e8; the estimates are upper ones.
SIGMAS = 6.0

# PIN(2026-12-25): a band also has this many deviations of the row's most uncertain element. A narrow row cannot average
# out the correlation between its inputs' errors: llama.cpp's one-wide gate, carried through a trained layer, reaches 4.
PEAK_SIGMAS = 4.0

# PIN(2026-12-25): the chance that any pooled test of a run fails an engine whose fixed errors are within the
# allowances below. Looser: smaller.
POOLED_FALSE_ALARM = 1e-5

# PIN(2026-12-29): that chance is divided among this many tests of each tap: more than its heads, experts, positions,
# shares and known faults ask for.
POOLED_TESTS_PER_TAP = 2048

# PIN(2026-12-25): a fit needs this many distinct tokens, or channels, before their scatter says anything.
POOLED_LEAST_CLUSTERS = 6

# PIN(2026-12-25): however many rows there are, a fit fails only at this multiple of the allowed fixed error.
POOLED_MARGIN = 2.0

# PIN(2026-12-25): the fixed gain error allowed to a whole tap or op: a third of bf16's roundoff. Double rounding,
# rounded constants and truncating tensor cores leave one; MLX in bf16 reaches 1e-3.
FIXED_GAIN = 1.3e-3

# PIN(2026-12-29): after an untapped norm whose output lies in one channel, that allowance is this many roundoffs: the
# channel's gain is rounded, and SwiGLU squares it. It falls as the root of the number of loud channels.
FIXED_LOUD_GAIN_UNITS = 1.5

# PIN(2026-12-25): that allowance is at least this many deviations, for ops as coarse as a 4-bit cache.
FIXED_LEAST_SIGMAS = 0.05

# PIN(2026-12-25): and at most this many, for ops as fine as f32, where all of the error may be one fixed bias.
FIXED_MOST_SIGMAS = 1.5

# PIN(2026-12-25): attention that sums in f16 loses its small terms, and more of them as the cache grows. Its allowance
# rises to that most at this many positions; llama.cpp's is 1 to 3% short at 4,000. Looser: smaller.
FIXED_HALF_SUM_POSITIONS = 1024

# PIN(2026-12-25): the allowance for a head, an expert or a range of positions, and for any bias. One rounded constant
# can scale a whole head.
FIXED_PART_GAIN = 2.6e-3

# PIN(2026-12-25): its lower bound in deviations. A rounded decay rate moves a head by most of its deviation.
FIXED_PART_LEAST_SIGMAS = 1.0

# PIN(2026-12-25): its upper bound, which with the margin is the band's own multiple.
FIXED_PART_MOST_SIGMAS = 3.0

# PIN(2026-12-25): the allowance for the share of a narrow op, or of one expert. A decay gate's bias of -4, rounded to
# bf16, moves it by up to 0.8%.
FIXED_NARROW_GAIN = 8e-3

# PIN(2026-12-25): an op with fewer channels than this is narrow: their fixed errors do not cancel.
NARROW_BELOW = 64

# PIN(2026-12-25): a residual must hold this much of a known fault's own direction. It holds 0 or 1.
KNOWN_FAULT_SHARE = 0.5

# PIN(2026-12-29): a fault that rounds cannot be imitated to the bit, so one also matches, and can be waived, if it
# leaves this share of the error.
KNOWN_FAULT_RESIDUE = 0.1

# PIN(2026-12-25): the limit on the RMS of many errors, each in its own deviations. Right engines give about 1, and
# emulated ones up to 3.1.
SCALED_ERROR = 8.0

# PIN(2026-12-25): one element counts for at most this many deviations there. A sum in f16 reaches 19.
SCALED_ERROR_CLIP = 24.0

# PIN(2026-12-25): in pooled tests, each element's variance gains this share of the median in its head.
TYPICAL_VARIANCE_SHARE = 0.05

# PIN(2026-12-25): a row is conclusive if its band is under this share of it, so that a gross fault would show.
GROSS_FAULT = 0.5

# PIN(2026-12-25): an error is carried through a curved op by its secant over this many deviations, not by its slope,
# which is near zero on the flat side of a sigmoid however uncertain the input.
SECANT_SIGMAS = 3.0

# PIN(2026-12-25): deviation, in f32 units, of exp, log, sin, rsqrt and division. A GPU's fast ones err by up to 2 ulp,
# and its log and sin by up to 6 units absolute.
FUNCTION_UNITS = 2.0

# PIN(2026-12-29): the same for a few products and sums in f32: a conv, or decoding an embedding's row.
SHORT_FORMULA_UNITS = 1.0

# PIN(2026-12-29): a sigmoid that is computed as (1 + tanh) / 2 errs by this many f32 units, however small it is.
SIGMOID_UNITS = 0.5

# PIN(2026-12-29): deviation of a RoPE angle, in f32 units of itself, for each multiplication that built its frequency.
ANGLE_UNITS = 1.0

# PIN(2026-12-29): of the terms that are too small to change an f32 sum, the share that counts as a deviation.
ABSORBED_SHARE = 0.5

# PIN(2026-12-29): the largest value of a block in a head that was rotated for a quantized cache, in units of its RMS.
ROTATED_PEAK = 2.4

# PIN(2027-01-01): the channels that may share a scale in a quantized cache: MLX's default, and two of ggml's blocks.
CACHE_SCALE_GROUP = 64

# PIN(2026-12-25): variance that each term adds to an f32 sum, in squared units of the products' norm and of the result.
# One serial loop, the worst order in use, adds about 1/11 of the first and 1/16 of the second.
SUM_GROWTH = 1 / 16

# PIN(2026-12-25): the same for a norm. Its serial sum of squares adds about 1/16, and the root halves the deviation.
NORM_GROWTH = 1 / 64

# PIN(2026-12-25): the same in f16 units, for a tensor core that sums in f16, rounding once in 16 terms.
HALF_SUM_GROWTH = 1 / 64

# PIN(2026-12-25): deviation of attention that is summed in f16 a row at a time, as a share of its worst case. It
# doubles as terms are lost. llama.cpp's flash attention on a CPU reaches 0.28 of the worst case, up to 4,000 rows.
HALF_SUM_BIAS = 0.1

# PIN(2026-12-29): however long the prompt, attention's sum deviates by at most this share of a head, unless f16
# accumulation is declared. Half of one head lost is then 14 deviations, which fails the scaled error of one row.
LONG_SUM_DEVIATION = 0.05

# PIN(2026-12-25): bias that each term adds to a tensor core's f32 sum, in units: it truncates once in 16 terms.
TRUNCATION_GROWTH = 1 / 16

# PIN(2026-12-25): where routing is not tapped and is nearly tied, the outputs of the experts in doubt count as
# deviations of this share of their size. The band then holds three times the swap.
ROUTING_SWAP_SHARE = 0.5

# PIN(2026-12-25): that share falls as the margin widens, but not below this, at which the band still holds the swap.
ROUTING_LEAST_SWAP_SHARE = 0.2

# PIN(2026-12-25): the experts in doubt that are allowed for on one row, for each expert used: every one swapped out,
# and as many swapped in.
ROUTING_RIVALS = 2

# PIN(2026-12-25): roundings in a sum of two taps. A fused add sees the terms before their taps were rounded, and then
# rounds its result.
ADD_ROUNDINGS = 2

# PIN(2026-12-25): roundings of a result that is scaled afterwards: a norm by its gains, attention's scores and the
# delta rule's output by 1/sqrt(D), and routing weights by their sum.
SCALED_ROUNDINGS = 2

# PIN(2026-12-25): roundings in each product of a matmul or of attention: one for each operand.
OPERAND_ROUNDINGS = 2

# PIN(2026-12-25): roundings in RoPE: of cos or sin, of each product, and of their sum.
ROPE_ROUNDINGS = 3

# PIN(2026-12-25): f32 roundings of a state element in one row of the delta rule: its decay, and the write.
STATE_UPDATE_ROUNDINGS = 2

# PIN(2026-12-25): a chunked delta rule rounds each write, and the chunk's later rows do not correct that. Counted on
# the value and on what was recalled, this matches an emulation of flash-linear-attention's casts on keys that
# are alike.
CHUNKED_WRITE_ROUNDINGS = 1

# PIN(2026-12-25): where the cache's rounding is imitated on an uncertain value, oracle and engine both round it.
CACHE_ROUNDINGS = 2

# PIN(2026-12-25): roundings that each term adds to the sum over experts, in units of its terms and its result.
# Partial sums hold half of the terms on average, and the two sizes count the same sum twice.
SHORT_SUM_GROWTH = 1 / 4

# PIN(2026-12-25): two vectors of unit length are at most 2 apart, so no variance of one can exceed this.
NORMED_VARIANCE_CAP = 4

# PIN(2026-12-25): the share by which a plan may exceed the measured peak, or an item its measurement, besides rounding.
PLAN_EXCESS = 0.03

# PIN(2026-12-25): an input that an engine quantizes may take either of two codes if it lies within this many deviations
# of their tie. One that flips from further away, 1 in 16,000 at most, is lost among those that count as noise.
QUANTIZER_SIGMAS = 4.0

# PIN(2026-12-25): and within this many f32 units: the scale and the division may each use an approximate reciprocal.
QUANTIZER_UNITS = 8.0

# PIN(2026-12-25): a converter's f32 exp is within one ulp of the true value, and rounding ours costs up to one more.
WEIGHTS_EXP_ULPS = 2

# PIN(2026-12-25): RMS error of one quantized row, in code steps. Rounding to nearest costs at most half a step, but an
# importance matrix lets the quantizer clip: ggml reached 1.2 steps on outlier columns under very uneven importance.
WEIGHTS_ROW_STEPS = 2.0

# PIN(2026-12-25): the same over 32 rows, where clipping averages out: twice the worst case of rounding to nearest.
WEIGHTS_GROUP_STEPS = 1.0

# PIN(2026-12-25): and as a share of those rows' size. Zeros score 1 and unrelated rows about 1.4; ggml's IQ2_XXS
# reached 0.88 on outlier columns under very uneven importance.
WEIGHTS_GROUP_SHARE = 0.95

# PIN(2027-01-01): a subnormal f16 scale's error is multiplied by at most this, by the block's length. These are the
# largest multiples of its scale that any block can hold: Q8_0's, and Q6_K's.
WEIGHTS_SCALE_MULTIPLE = {32: 128, 256: 4096}

# PIN(2026-12-25): a decode kernel's relative error, given its own inputs and the same cache contents. This is the
# engine's promise, about 170 float32 roundoffs, and it stands beside the computed bands.
DECODE_ERROR = 1e-5
