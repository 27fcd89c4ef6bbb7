"""The tuned numbers that describe a machine. `scripts/fit_costs.py` fits the floats to timings."""

from dataclasses import dataclass


@dataclass
class MachineCosts:
    """Prices in cycles of one core, for one vector unless the name or the comment says more."""

    # What every plan assumes, so that kernels and results do not vary with the size of the host.
    cores: int = 2
    many_cores: int = 64  # a long call should have a task for each of these
    many_cores_share: float = 0.05  # of the time that they would stand idle
    l3_bytes: int = 32 << 20

    # Rates, and how the caches behave.
    fmas_per_cycle: float = 2
    loads_per_cycle: float = 2
    l2_bytes_per_cycle: float = 40
    l3_bytes_per_cycle: float = 18
    memory_bytes_per_cycle: float = 6.5
    unhidden_share: float = 0.25  # of the shorter, when arithmetic and traffic overlap
    exposed_share: float = 0.7  # of the traffic between two layers, which nothing hides
    cold_share: float = 0.25  # of the wait for weights that the first rows cannot hide
    l2_miss_onset: float = 0.7  # how full L2 is when its misses begin
    l2_miss_ramp: float = 0.8  # how much fuller it is when everything misses
    l2_spill_ramp: float = 1.5  # the same, for data that a task has just written
    l2_band_share: float = 0.8  # left to a Winograd band, whose lines hold other channels too
    l3_share: float = 0.1  # left to weights, beside activations and a server's other tenants

    # Calls and tasks.
    call: float = 3_000  # for each core, to finish one call and start the next
    task: float = 100
    strip: float = 1_500  # to start a layer on a strip, and to fill its last register tile
    enough_tasks: int = 256
    shortest_task: int = 6_000
    longest_task: int = 20_000_000  # so that a cancelled run stops soon

    # The register tile.
    fma_latency: float = 4
    hidden_load: float = 0.14  # what a load costs even when the multiplies hide it
    l1_vectors: int = 256  # a larger panel of weights comes from L2 for each tile
    l2_vector: float = 0.35
    tile: float = 20
    store: float = 1
    prefetch: float = 0.3
    scale_vector: float = 2.5  # to find a row's peak, and write the row in 16 bits
    rounding_price: float = 1.05  # how many times as fast a plan that rounds to 16 bits must be
    scale_unaligned: float = 1.5  # more, where the halves of a row are not whole vectors
    scale_exposed: float = 1.5  # times as long in the direct kernel, where nothing hides its waits
    scale_row: float = 4
    scale_sum: float = 1  # to scale a sum back
    split_vector: float = 6  # to copy codes, and split the pairs that could saturate

    # Convolutions.
    gathered_tap: float = 5  # for one pixel
    indirect_tap: float = 1  # for one pixel
    indirect_row: float = 0.5  # for each tap of each row of a tile
    copied_tap: float = 1
    operand_copy: float = 1.5
    planar_store: float = 14  # of a vector of channels into planes
    line_copy: float = 20  # for each input line of a first layer
    line_visit: float = 2  # for each tile that reads that line
    line_vector: float = 3
    line_gather: float = 1.5  # for each element
    shifted_load: float = 1.6  # in loads, for pixels that may straddle two cache lines
    staged_row: float = 100  # to find the inputs and outputs of one run
    staged_transform: float = 2  # for each point
    staged_row_bytes: int = 64 << 10  # of the inputs of one run
    group_shuffle: float = 0.4
    depthwise_load: float = 4.5
    depthwise_store: float = 4.5
    expanded_task: float = 600  # to find a box, its ring and its weights
    handovers: float = 1.5  # for each core: how often it takes over a walk from another
    winograd_input: float = 1.3  # for each point and each transformed axis
    winograd_output: float = 0.8
    winograd_write: float = 30  # for each tile
    winograd_locate: float = 80  # for each tile
    winograd_loop: float = 8  # for each scaled register tile, in a task that has several
    staging_trips: float = 2.5  # a staged slot is fetched, evicted, and read by another core
    pack_weight: float = 1.0  # for each weight that is read
    pack_word: float = 0.25  # for each word that is written
    repack_byte: float = 0.4  # where Winograd's weights are packed on every call
    gradient_transform: float = 3.5  # for each point, through all three axes
    gradient_locate: float = 120  # for each tile
    gradient_sum: float = 12  # to write a partial sum and read it again
    gradient_line: float = 40

    # AMX.
    amx_product: float = 16  # of two matrix registers
    amx_step: float = 30  # to wait for the loads of a tile's four products
    amx_tile: float = 120  # to store a tile's sums, and start the next
    amx_task: float = 600  # to set up the registers, and release them
    amx_store: float = 3
    amx_copy: float = 8  # to stage a cache line

    # The other kernels.
    simple_function: float = 0.4
    short_function: float = 1
    long_function: float = 7
    byte_table: float = 3
    map_row: float = 3
    transpose: float = 4
    gather: float = 3
    random_element: float = 2.0
    blended_sum: float = 1.0
    vote: float = 10
    reduce_row: float = 20
    reduce: float = 1
    arg_reduce: float = 4
    layer_norm: float = 4
    softmax: float = 14
    statistics_part: float = 12
    window_output: float = 8  # to read a pool's or a resize's tables, and store the result
    unpool_tap: float = 4

    # How far ahead kernels prefetch. Not every CPU does that in time by itself.
    weight_words_ahead: int = 256  # into L1
    winograd_words_ahead: int = 2048  # into L2, at the least
    rows_ahead: int = 4
    squares_ahead: int = 2
    parts_ahead: int = 8


COSTS = MachineCosts()
