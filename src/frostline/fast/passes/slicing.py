"""Cut the batch into slices whose values stay in the processor's cache."""

from frostline.fast.passes.program import Program

SLICE_BYTES = 8 * 2**20


def slice_batch(program: Program) -> None:
    """Give each node on a CPU as many samples as keep all later values within `SLICE_BYTES`.

    Maps shrink with depth, so the slices grow, and the large weights of late layers are read less
    often.
    """
    if not program.nodes or program.nodes[0].device.type != "cpu":
        return
    largest = 0
    for node in reversed(program.nodes):
        for value in (node, *node.operands):
            largest = max(largest, value.shape[1:].numel() * value.dtype.itemsize)
        fitting = max(1, SLICE_BYTES // largest)
        node.slice_size = min(node.samples, 2 ** (fitting.bit_length() - 1))
