"""The Triton kernel for channels-last depthwise convolution. A 2-D image has a depth of one.

Threads lie along the channels and then the columns, so every load is coalesced. Each thread keeps
the sums of several output rows, one dilation apart, because those read the same input rows: a
column of taps costs `ROWS + KH - 1` loads at stride 1, and not `ROWS * KH`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stridewise.torch.depthwise.geometry import WARPS, Geometry, Tile
from stridewise.torch.strides import CHANNELS_LAST


@triton.jit
def depthwise(
    image, taps, bias, out,
    depth, height, width, out_depth, out_height, out_width, row_groups, phases,
    CHANNELS: tl.constexpr, MULTIPLIER: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    PD: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    DD: tl.constexpr, DH: tl.constexpr, DW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """`taps` is [KD, KH, KW, CHANNELS]. K, S, P and D are kernel, stride, padding and dilation."""
    # Neighbours in the grid are neighbours in memory, so they find their halos in L2.
    channel_blocks = (CHANNELS + LANES - 1) // LANES
    column_blocks = (out_width + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    channel = program % channel_blocks * LANES + tl.arange(0, LANES)[None, :]
    program //= channel_blocks
    column = program % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    program //= column_blocks
    group = program % row_groups
    first_row = group // phases * DH * ROWS + group % phases
    out_plane = (program // row_groups).to(tl.int64)  # only offsets within a row are 32-bit
    sample, z = out_plane // out_depth, out_plane % out_depth

    is_channel = channel < CHANNELS
    start = tl.full((COLUMNS, LANES), 0, tl.float32)
    if bias is not None:
        start += tl.load(bias + channel, is_channel, other=0).to(tl.float32)
    sums = (start,) * ROWS

    pitch = CHANNELS // MULTIPLIER
    for kd in range(KD):
        in_z = z * SD - PD + kd * DD
        in_plane = is_channel & (in_z >= 0) & (in_z < depth)
        top = (sample * depth + in_z) * height
        for kw in range(KW):
            in_x = column * SW - PW + kw * DW
            inside = in_plane & (in_x >= 0) & (in_x < width)
            offsets = in_x * pitch + channel // MULTIPLIER
            pixels = ()
            for step in tl.static_range((ROWS - 1) * SH + KH):
                in_y = first_row * SH - PH + step * DH
                row = image + (top + in_y) * width * pitch
                mask = inside & (in_y >= 0) & (in_y < height)
                pixels += (tl.load(row + offsets, mask, other=0).to(tl.float32),)
            for kh in tl.static_range(KH):
                tap = taps + ((kd * KH + kh) * KW + kw) * CHANNELS
                weight = tl.load(tap + channel, is_channel, other=0).to(tl.float32)
                updated = ()
                for i in tl.static_range(ROWS):
                    updated += (sums[i] + pixels[i * SH + kh] * weight,)
                sums = updated

    for i in tl.static_range(ROWS):
        y = first_row + i * DH
        out_row = out + (out_plane * out_height + y) * out_width * CHANNELS
        is_output = is_channel & (column < out_width) & (y < out_height)
        tl.store(out_row + column * CHANNELS + channel, sums[i], is_output)


def convolve(
    image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, tile: Tile
) -> Tensor:
    """A channels-last result, from an image and a weight of any strides."""
    memory_format = CHANNELS_LAST[image.ndim]
    channels = len(weight)
    out = torch.empty(
        (len(image), channels, *geometry.output_size(image.shape[2:])),
        dtype=image.dtype,
        device=image.device,
        memory_format=memory_format,
    )
    full = geometry.in_three_axes()
    size, out_size = ((1, *tensor.shape[2:])[-3:] for tensor in (image, out))
    out_depth, out_height, out_width = out_size
    phases = min(full.dilation[1], out_height)
    row_groups = triton.cdiv(out_height, full.dilation[1] * tile.rows) * phases
    blocks = triton.cdiv(out_width, tile.columns), triton.cdiv(channels, tile.channels)
    programs = math.prod((len(image), out_depth, row_groups, *blocks))
    with torch.cuda.device_of(image):
        depthwise[(programs,)](
            image.contiguous(memory_format=memory_format),
            weight.reshape(channels, -1).t().contiguous(),  # on each call, so it is never stale
            None if bias is None else bias.contiguous(),
            out,
            *size, *out_size, row_groups, phases,
            channels, channels // image.shape[1],
            *full.kernel, *full.stride, *full.padding, *full.dilation,
            tile.rows, tile.columns, tile.channels,
            num_warps=WARPS,
        )  # fmt: skip
    return out
