"""Where the batch lies in each tensor. A file states sizes for one batch, and its reshapes must fit any other."""

from math import prod

from qemu_tidl.graph.onnx_node import BatchPlace, OnnxNode


def batch_behind(node: OnnxNode, shape: tuple[int, ...]) -> BatchPlace:
    """In an output of this shape."""
    source = next(value for value in node.operands if value.constant is None)
    place, rank = source.batch, len(source.shape)
    if not 0 <= place.axis < rank or not shape:
        return BatchPlace(place.size)
    if node.kind in ("Reshape", "Flatten", "Squeeze"):
        return _at_stride(place.size, place.inner * prod(source.shape[place.axis + 1 :]), shape)
    if node.kind == "Transpose":
        axis = [x % rank for x in node.attribute("perm", [*range(rank)][::-1])].index(place.axis)
    elif node.kind == "Unsqueeze":
        new = {index % len(shape) for index in node.setting("axes", 1)}
        axis = [index for index in range(len(shape)) if index not in new][place.axis]
    elif len(shape) < rank and node.kind.startswith(("Gather", "Reduce", "ArgMax")):
        gone = node.setting("axes", 1, []) if node.kind.startswith("Reduce") else [node.attribute("axis", 0)]
        axis = place.axis - sum(index % rank < place.axis for index in gone)
    else:
        axis = place.axis + max(len(shape) - rank, 0)
    return place._replace(axis=axis)


def _at_stride(size: int, stride: int, shape: tuple[int, ...]) -> BatchPlace:
    """Between two axes, a batch of one is an axis of its own, or else joins the later one unless that is the last."""
    tails = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    fitting = [axis for axis, tail in enumerate(tails) if 0 < tail <= stride and stride * size <= tail * shape[axis]]
    if not fitting:
        return BatchPlace(size)
    axis = min(fitting, key=lambda x: (shape[x] != 1, x == len(shape) - 1, x if shape[x] == 1 else -x))
    return BatchPlace(size, axis, stride // tails[axis])
