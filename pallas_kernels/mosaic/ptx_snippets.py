"""The longer pieces of PTX behind `Threads`. Operands are $0, $1 and so on, the results first."""

import itertools

MMA_FLOAT16 = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
)

UNPACK_HALF2 = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"

# Thread 0 increments the counter at $1, after all of the block's stores and before its later loads.
# `atom.inc` wraps to zero once the counter has reached $2, the number of blocks minus one. The
# closing barrier tells every thread whether that happened.
IS_LAST_BLOCK = """{
    .reg .pred first, last; .reg .b32 thread, before;
    bar.sync 0;
    mov.u32 thread, %tid.x; mov.u32 before, 0; setp.eq.u32 first, thread, 0;
    @first atom.acq_rel.gpu.global.inc.u32 before, [$1], $2;
    setp.eq.and.u32 first, before, $2, first;
    bar.red.or.pred last, 0, first;
    selp.b32 $0, 1, 0, last;
}"""


def half2_scale(half: int, *, has_offsets: bool) -> str:
    """Both values of $1 times one half of $2, plus the same half of $3 if there are offsets.

    ptxas folds these moves into the multiplication, so they cost no instruction and no register.
    """
    lines = [".reg .b16 h<2>; .reg .b32 both<2>;"]
    for i in range(2 if has_offsets else 1):
        lines.append(f"mov.b32 {{h0, h1}}, ${2 + i}; mov.b32 both{i}, {{h{half}, h{half}}};")
    if has_offsets:
        lines.append("fma.rn.f16x2 $0, $1, both0, both1;")
    else:
        lines.append("mul.rn.f16x2 $0, $1, both0;")
    return _scope(lines)


def mma_int8(b_registers: int, *, has_minimums: bool) -> str:
    """An integer `mma` whose results are scaled and added to float32 accumulators.

    Converting an integer to a float is slow, so the integer sum starts at 0x4B400000, the bits of
    the float 1.5 * 2^23. The result then reads as a float that is too large by that constant. The
    first `fma` removes the constant exactly, since a row's scale has few enough significant bits.
    """
    operand_numbers = itertools.count(4)  # $0 to $3 are the results

    def next_operands(count: int) -> list[str]:
        return [f"${next(operand_numbers)}" for _ in range(count)]

    num_factors = 4 if has_minimums else 2
    acc = next_operands(4)
    a = next_operands(2 * b_registers)
    b = next_operands(b_registers)
    row_factors = next_operands(num_factors)
    token_factors = next_operands(num_factors)
    lines = [
        ".reg .b32 start, c<4>, excess<2>; mov.b32 start, 0x4B400000;",
        f"mma.sync.aligned.m16n8k{16 * b_registers}.row.col.s32.s8.s8.s32 {{c0,c1,c2,c3}}, "
        f"{{{','.join(a)}}}, {{{','.join(b)}}}, {{start,start,start,start}};",
    ]
    for row in range(2):
        lines.append(f"mul.rn.f32 excess{row}, {row_factors[row]}, 0fCB400000;")  # -1.5 * 2^23
    for i in range(4):
        row, token = divmod(i, 2)
        lines.append(f"fma.rn.f32 c{i}, c{i}, {row_factors[row]}, excess{row};")
        lines.append(f"fma.rn.f32 ${i}, c{i}, {token_factors[token]}, {acc[i]};")
        if has_minimums:
            minimum, activation_sum = row_factors[2 + row], token_factors[2 + token]
            lines.append(f"fma.rn.f32 ${i}, {minimum}, {activation_sum}, ${i};")
    return _scope(lines)


def _scope(lines: list[str]) -> str:
    return "{ " + " ".join(lines) + " }"
