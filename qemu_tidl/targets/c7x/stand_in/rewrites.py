"""The compiler's rewrites, one rule each. A layer is named after its output, and a merge takes the later name."""

from dataclasses import replace

import numpy as np

from qemu_tidl.fixed.arrays import times_rows
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.c7x import naming, tables, windows
from qemu_tidl.targets.c7x.record import Range, f32
from qemu_tidl.targets.c7x.stand_in import composites
from qemu_tidl.targets.c7x.stand_in.draft import (
    Clip,
    Data,
    Dequantize,
    Divide,
    Draft,
    Identity,
    Item,
    Prelu,
    Quantize,
    Relu,
    Subtract,
    ToFloat,
)

_TAKE_A_RELU = ops.Filter | ops.Eltwise | ops.Scale | ops.Gemm | Subtract | Divide
_TAKE_A_CLIP = ops.Weighted | ops.Eltwise | ops.MatrixProduct | ops.Concat | Subtract | Divide | Relu | Clip
_CONVERTERS = "Set advanced_options:add_data_convert_ops to 3, or to 2 for uint8 inputs"


def merge_relus(draft: Draft) -> None:
    for item in draft.of(Relu):
        if (host := item.sole_source) and isinstance(host.op, _TAKE_A_RELU) and not host.has_activation:
            host.rectifies, host.range = item.rectifies, item.range
            draft.merge(item)


def merge_quantizers(draft: Draft) -> None:
    """A Q/DQ pair becomes a Clip on its producer, in place of any ReLU. A second DequantizeLinear is undone."""
    if draft.settings.options.prequantized:
        merge_relus(draft)
    for item in draft.of(Quantize):
        host, readers = item.source, list(item.readers)
        if not item.sole_source or not all(isinstance(reader.op, Dequantize) for reader in readers):
            raise item.unpredictable(
                "a tensor that is read both quantized and not", "Give all its readers one Q/DQ pair"
            )
        if len(readers) > 2:
            problem = "the compiler stops at three DequantizeLinear nodes on a tensor, as three readers come to have"
            raise item.refusal(problem, "Use a Clip on that tensor")
        if host.is_split:
            raise item.refusal("the compiler stops at a Q/DQ pair behind a Split", "Use one Slice for each part")
        assert item.range
        is_shifted_product = ops.is_eltwise(host.op, "product") and not draft.target.paths.can_multiply("product", 8)
        if is_shifted_product and item.range.low < 0:
            problem = "on this firmware, the compiler was seen to drop the negative values of a Mul with a Q/DQ pair"
            raise host.refusal(problem, "State its range in a prototxt")
        keeps_activation = isinstance(host.op, Prelu | ops.Pointwise)
        host.range, host.rectifies = (
            item.range._replace(clips=not keeps_activation),
            not keeps_activation and bool(item.range.low >= 0),
        )
        draft.merge(item)
        for reader in readers:
            draft.merge(reader)
        host.name = min((x.name for x in reversed(readers)), key=lambda name: "/duplicated" in name)
    for item in draft.of(Dequantize):
        raise item.unpredictable("a DequantizeLinear without its QuantizeLinear", "Cast an integer input instead")


def merge_clips(draft: Draft) -> None:
    for item in draft.of(Clip):
        host = item.sole_source
        if host and isinstance(host.op, _TAKE_A_CLIP) and not (isinstance(host.op, ops.Scale) and host.has_activation):
            assert item.range
            low, high, _ = item.range
            if host.range:
                low, high = max(low, host.range.low), min(high, host.range.high)
            low = max(low, f32(0)) if host.rectifies else low
            host.range, host.rectifies = Range(low, high), bool(low >= 0)
            draft.merge(item)


def merge_pads(draft: Draft) -> None:
    """Into an average always; into a convolution or a max pool if its larger sides are half the kernel."""
    for item in draft.of(ops.Pad):
        assert isinstance(item.op, ops.Pad)
        reader, (left, right, top, bottom) = item.readers[0], item.op.borders
        if len(item.readers) > 1 or not isinstance(op := reader.op, ops.Conv | ops.Pool):
            continue
        is_max = isinstance(op, ops.Pool) and op.kind == "max"
        halves = tuple(side // 2 for side in op.window.kernel)
        if (is_max or isinstance(op, ops.Conv)) and halves != (max(top, bottom), max(left, right)):
            continue
        if (left, top) != (right, bottom):
            raise item.refusal(
                f"the compiler merges this uneven Pad into '{reader.nodes[0]}', and puts it on the wrong side",
                "State it as that node's pads",
            )
        if any(op.window.padding + op.window.far_padding) or op.window.rounding != "floor":
            raise item.unpredictable(
                "a Pad in front of a layer that pads too", "State all padding as that layer's pads"
            )
        if is_max and not _is_never_negative(item.source):
            problem = "the compiler drops the zeros of the Pad in front of it, so a negative border stays negative"
            reader.caveat = "pad-before-max", problem, "State it as the pool's pads, and fine-tune"
        reader.op = replace(op, window=op.window.padded(item.op.borders))
        reader.nodes += item.nodes
        draft.bypass(item)


def _is_never_negative(item: Item) -> bool:
    passes_on = isinstance(item.op, ops.Pool | ops.Resize | ops.Concat | ops.Part | ops.Reshape | Identity)
    return item.should_rectify or item.rectifies or (passes_on and all(map(_is_never_negative, item.inputs)))


def make_crops(draft: Draft) -> None:
    """Of a slice on the height next to one on the width."""
    for item in draft.of(ops.Part):
        host = item.sole_source
        if (
            host
            and isinstance(host.op, ops.Part)
            and isinstance(item.op, ops.Part)
            and {host.op.axis, item.op.axis} == {1, 2}
        ):
            rows, columns = sorted((host.op, item.op), key=lambda op: op.axis)
            host.op = ops.Crop((rows.start, columns.start), item.shape[1:])
            host.dimensions, host.range = item.dimensions, item.range
            draft.merge(item)


def split_resizes(draft: Draft) -> None:
    """Stages of 4 go in front, until 2 or 4 is left."""
    for item in draft.of(ops.Resize):
        stage = 0
        while isinstance(op := item.op, ops.Resize) and op.factor > 4:
            *leading, height, width = item.source.dimensions
            name = f"{item.name}{naming.RESIZE_STAGE}{stage}"
            draft.before(item, name, replace(op, factor=4), (*leading, 4 * height, 4 * width)).range = item.range
            item.op, stage = replace(op, factor=op.factor // 4), stage + 1


def drop_identities(draft: Draft) -> None:
    for item in draft.of(Identity | ops.GlobalPool):
        if isinstance(item.op, Identity) or item.source.shape[1:] == (1, 1):
            _vanish(draft, item)


def _vanish(draft: Draft, item: Item) -> None:
    if item.range and not item.source.range and item.sole_source:
        item.source.range, item.source.rectifies = item.range, item.source.rectifies or item.rectifies
    draft.merge(item)


def fold_scales(draft: Draft) -> None:
    """A BatchNorm folds into a BatchNorm or convolution without an activation, or through a Concat into such."""

    def takes_it(host: Item, kind: type) -> bool:
        return isinstance(host.op, kind) and len(host.readers) == 1 and not host.has_activation

    for kind in (ops.Scale, ops.Filter):
        for item in draft.of(ops.Scale):
            host = item.source
            if takes_it(host, kind):
                _fold(host, item.weight, item.bias)
            elif kind is ops.Filter and takes_it(host, ops.Concat) and all(takes_it(x, kind) for x in host.inputs):
                if host.op != ops.Concat(0):
                    continue
                stops = np.cumsum([part.shape[0] for part in host.inputs])[:-1]
                for part, *terms in zip(
                    host.inputs, np.split(item.weight, stops), np.split(item.bias, stops), strict=True
                ):
                    _fold(part, *terms)
                if item.has_activation:
                    raise item.unpredictable("an activation that folds through a Concat", "Fold the BatchNorm yourself")
            else:
                continue
            host.range, host.rectifies = item.range, item.rectifies
            draft.merge(item)


def _fold(host: Item, scale: np.ndarray, shift: np.ndarray) -> None:
    host.weight, host.bias = times_rows(host.weight, scale), shift if host.bias is None else host.bias * scale + shift


def split_patch_embeddings(draft: Draft) -> None:
    """Into a MatMul and an Add among reshapes. The activation stays on the last reshape, where it does nothing."""
    if draft.settings.options.prequantized:
        return
    for item in draft.of(ops.Conv):
        if not (isinstance(op := item.op, ops.Conv) and windows.cuts_patches(op, item.source.shape)):
            continue
        if item.bias is None:
            raise item.unpredictable("a patch embedding without a bias", "Set advanced_options:prequantized_model to 1")
        stem, side = f"{item.source.name}__{next(draft.counter)}", op.window.kernel[0]
        channels, rows, columns = item.shape
        blocks = (1, op.in_channels, rows, side, columns, side)
        patches, features = rows * columns, op.in_channels * side * side

        def stage(op: ops.Op, *dimensions: int, stem: str = stem, item: Item = item) -> Item:
            return draft.before(item, f"{stem}__{next(draft.counter)}", op, dimensions)

        stage(ops.Reshape(ops.as_shape(blocks)), *blocks)
        stage(ops.Transpose(blocks, (0, 2, 4, 1, 3, 5)), 1, rows, columns, op.in_channels, side, side)
        flat = stage(ops.Reshape((1, patches, features)), 1, patches, features)
        weights = draft.constant(f"_{next(draft.counter)}", item.weight.reshape(channels, features).T[None])
        product = stage(ops.MatMul(features, channels), 1, patches, channels)
        product.weight = item.weight.reshape(channels, features)
        draft.rewire(product, [flat, weights])
        turned = stage(ops.Transpose(product.dimensions, (0, 2, 1)), 1, channels, patches)
        total = draft.before(item, stem, ops.Eltwise("sum"), turned.dimensions)
        draft.rewire(
            total, [turned, draft.constant(f"_{next(draft.counter)}", item.bias[None, :, None].repeat(patches, 2))]
        )
        item.op, item.weight, item.bias = ops.Reshape(item.shape), None, None


def drop_unit_windows(draft: Draft) -> None:
    """A max pool or a resize that only copies vanishes, and a 1x1 depthwise convolution becomes a BatchNorm."""
    for item in draft:
        op = item.op
        if op == ops.Pool("max", Window((1, 1))) or (isinstance(op, ops.Resize) and op.factor == 1):
            _vanish(draft, item)
        elif isinstance(op, ops.Conv) and op.depthwise and replace(op.window, dilation=(1, 1)) == Window((1, 1)):
            item.op, item.weight = ops.Scale(op.out_channels), item.weight.ravel()
            item.bias = np.zeros_like(item.weight) if item.bias is None else item.bias


def spread_widths(draft: Draft) -> None:
    """A layer that cannot change the width is 16-bit behind one that is."""
    for item in draft.in_running_order():
        can_change = isinstance(item.op, ops.Pool) and item.op.kind == "average"
        can_change |= isinstance(item.op, ops.Pointwise) and item.op.name not in tables.OF_ONE_WIDTH
        if not (can_change or isinstance(item.op, ops.Conv | ops.Scale | ops.Eltwise | Relu | Clip | Data)):
            item.is_wide |= any(source.is_wide for source in item.inputs)


def make_lone_activations_scales(draft: Draft) -> None:
    for item in draft.of(ops.Activate):
        channels = item.shape[0]
        item.op, item.weight, item.bias = ops.Scale(channels), np.ones(channels, f32), np.zeros(channels, f32)


def make_classifiers_inner_products(draft: Draft) -> None:
    """A 1x1 convolution between an average of one pixel and the end, or a reshape, drops to the shift path."""
    for item in draft.of(ops.Conv):
        op, host = item.op, item.sole_source
        assert isinstance(op, ops.Conv)
        is_average = host and isinstance(host.op, ops.Pooling) and host.op.kind == "average"
        if not (host and is_average and host.shape[1:] == item.shape[1:] == op.window.kernel == (1, 1)):
            continue
        ends = [isinstance(reader.op, Data | ops.Reshape | ops.Dense) for reader in item.readers]
        if any(ends):
            if not all(ends) or op.groups > 1 or not isinstance(host.op, ops.GlobalPool):
                raise item.unpredictable("such a classifier", "Put a Reshape to 1 x C, and one back, behind the pool")
            host.op, host.dimensions = replace(host.op, flat=True), (1, op.in_channels)
            item.op, item.dimensions = ops.Gemm(op.in_channels, op.out_channels), (1, op.out_channels)
            item.weight = item.weight.reshape(op.out_channels, -1)


def refuse_folds_into_the_next_layer(draft: Draft) -> None:
    for item in draft.of(ops.Scale) if draft.settings.folds_into_next else ():
        if not item.has_activation and len(item.readers) == 1 and isinstance(item.readers[0].op, ops.Conv):
            raise item.unpredictable(
                "a BatchNorm in front of a convolution", "Set advanced_options:pre_batchnorm_fold to 0"
            )


def add_input_converters(draft: Draft) -> None:
    for item in draft.of(Data):
        if item.inputs:
            continue
        assert isinstance(item.op, Data)
        dtype, op = item.op.dtype, ops.Input(item.shape, flat=len(item.dimensions) == 2)
        if dtype not in (np.float32, np.uint8, np.int8):
            raise item.unpredictable(f"an input of {dtype}", "Use float32 or uint8")
        arrives = None if dtype == np.float32 else Format(1, dtype == np.int8)
        if draft.settings.converts_inputs:
            converter = draft.behind(item, item.name + naming.INTEGER_SIDE, op, item.dimensions)
            converter.range, converter.arrives = item.range, arrives
        elif arrives:
            item.arrives = replace(arrives, bits=draft.target.bits)
        else:
            raise item.refusal("without a converter, the compiler gives a float input other integers", _CONVERTERS)


def add_output_converters(draft: Draft) -> None:
    for item in draft.outputs:
        assert isinstance(item.op, Data)
        host = item.source
        if len(draft.outputs) > 1 and set(item.name) & set(" ,"):
            problem = (
                f"TI's inference fails on '{item.name}', one of several outputs, for the space or comma in its name"
            )
            raise host.refusal(problem, "Rename it")
        if isinstance(host.op, ops.ArgMax) and item.op.dtype == np.int64:
            continue
        if not draft.settings.converts_outputs:
            raise host.refusal("without a converter, the compiler gives an output other integers", _CONVERTERS)
        if isinstance(host.op, Data | ops.Input) or any(isinstance(reader.op, ToFloat) for reader in host.readers):
            raise host.unpredictable("an output that repeats an input or another output", "Remove that output")
        host.name = item.name + naming.INTEGER_SIDE
        draft.before(item, item.name, ToFloat(), host.dimensions)


def merge_biases(draft: Draft) -> None:
    """Under scale type 4, a vector that is added to a MatMul becomes its bias."""
    for item in draft.of(ops.Eltwise) if draft.target.scale_type == 4 else ():
        host, addend = sorted(item.inputs, key=lambda x: isinstance(x.op, ops.Constant))
        is_vector = isinstance(addend.op, ops.Constant) and addend.shape == (1, 1, host.shape[2])
        is_bare = isinstance(host.op, ops.MatMul) and len(host.readers) == 1 and host.bias is None
        if ops.is_eltwise(item.op, "sum") and is_vector and is_bare:
            draft.rewire(item, [host])
            draft.discard(addend)
            host.bias, host.range, host.rectifies = addend.weight.ravel(), item.range, item.rectifies
            draft.merge(item)


def drop_idle_reshapes(draft: Draft) -> None:
    """Those that keep the shape, once both are padded to six axes."""
    for item in draft.of(ops.Reshape):
        before, after = ((1,) * (6 - len(x.dimensions)) + x.dimensions for x in (item.source, item))
        if before == after:
            if isinstance(item.source.op, ops.Reshape):  # which takes the later name even if others read it too
                item.source.name = item.name
            _vanish(draft, item)


def add_pads(draft: Draft) -> None:
    """A convolution keeps only the padding that its kernel needs to keep the map's size."""
    for item in draft.of(ops.Conv):
        op = item.op
        assert isinstance(op, ops.Conv)
        if windows.gets_pad(op, item.source.shape):
            rows, columns = (
                min(pad, (side - 1) // 2) for pad, side in zip(op.window.padding, op.window.extent, strict=True)
            )
            above, beside = op.window.padding[0] - rows, op.window.padding[1] - columns
            pad = ops.Pad((beside, beside, above, above))
            draft.before(
                item, f"{item.source.name}__{next(draft.counter)}", pad, (1, *pad.output_shapes([item.source.shape])[0])
            )
            item.op = replace(op, window=op.window.padded((columns, columns, rows, rows)))


def work_around_virtual_borders(draft: Draft) -> None:
    """A deconvolution gets a copy on each side. An unpadded convolution is padded, and its output cropped."""
    filters = list(draft.of(ops.Filter))
    widths = {item: 16 if item.is_wide else draft.target.bits for item in filters}
    if not windows.borders_are_virtual(draft.target.soc, ((x.op, x.source.shape, widths[x]) for x in filters)):
        return
    for item in filters:
        op = item.op
        assert isinstance(op, ops.Filter)
        name, source = item.name, item.source
        if isinstance(op, ops.Deconv):
            item.name = f"{name}_{next(draft.counter)}"
            draft.behind(item, name, ops.Copy(), item.dimensions)
            draft.before(item, source.name, ops.Copy(), source.dimensions)
            source.name = f"{source.name}_{next(draft.counter)}"
        elif any(axes := windows.unpadded_axes(op)):
            window = op.window
            top, left = ((side - 1) // 2 * axis for side, axis in zip(window.extent, axes, strict=True))
            bottom, right = (side // 2 * axis for side, axis in zip(window.extent, axes, strict=True))
            (above, beside), (below, beyond) = window.padding, window.far_padding
            item.op = replace(op, window=window.padded((beside + left, beyond + right, above + top, below + bottom)))
            draft.behind(item, name, ops.Crop((top, left), item.shape[1:]), item.dimensions).range = item.range
            item.name, item.dimensions = name + naming.BEFORE_CROP, (1, *item.op.output_shapes([source.shape])[0])


def merge_reshapes(draft: Draft) -> None:
    for item in draft.of(ops.Reshape):
        if (host := item.sole_source) and isinstance(host.op, ops.Reshape):
            host.op, host.dimensions, host.range = item.op, item.dimensions, item.range or host.range
            draft.merge(item)


def merge_transposes(draft: Draft) -> None:
    for item in draft.of(ops.Transpose):
        host = item.sole_source
        if host and isinstance(first := host.op, ops.Transpose) and isinstance(second := item.op, ops.Transpose):
            if len(first.order) != len(second.order):
                raise item.unpredictable("two transposes of different ranks", "Write them as one")
            host.op = replace(first, order=tuple(first.order[axis] for axis in second.order))
            host.dimensions, host.range = item.dimensions, item.range or host.range
            draft.merge(item)


def widen_halving_kernels(draft: Draft) -> None:
    """A 2x2 kernel with stride 2 is stored as 3x3, with zeros above and to the left."""
    for item in draft.of(ops.Conv):
        op = item.op
        assert isinstance(op, ops.Conv)
        if op.window.kernel == op.window.stride == (2, 2):
            if any(op.window.padding + op.window.far_padding):
                raise item.unpredictable("a padded 2x2 kernel with stride 2", "Pad the kernel with zeros to 3x3")
            item.op = replace(op, window=replace(op.window, kernel=(3, 3)).padded((1, 0, 1, 0)))
            item.weight = np.pad(item.weight, [(0, 0), (0, 0), (1, 0), (1, 0)])


def add_late_copies(draft: Draft) -> None:
    """A reshape cannot write the borders that a padded convolution needs. The copy that does needs no range."""
    for item in draft.of(ops.Reshape | ops.Transpose):
        if any(isinstance(x.op, ops.Conv) and any(x.op.window.padding + x.op.window.far_padding) for x in item.readers):
            draft.behind(item, item.name, ops.Copy(passes_zero_point=True), item.dimensions)
            item.name = f"{item.name}__{next(draft.counter)}"


def refuse_mere_reshapes(draft: Draft) -> None:
    if all(isinstance(item.op, Data | ops.Input | ToFloat | ops.Reshape) for item in draft):
        raise draft.outputs[0].source.refusal(
            "the compiler leaves a network of only reshapes on the Arm core", "Add a layer"
        )


IN_ORDER = (
    merge_quantizers, composites.split_layer_norms, composites.fuse_layer_norms, composites.fuse_activations,
    merge_clips, merge_pads, composites.split_means, composites.split_rearrangements,
    composites.split_inverse_operations, make_crops, split_resizes, drop_identities, merge_relus, fold_scales,
    merge_relus, split_patch_embeddings, drop_unit_windows, spread_widths, make_lone_activations_scales,
    make_classifiers_inner_products, refuse_folds_into_the_next_layer, add_input_converters, add_output_converters,
    merge_biases, composites.fold_layer_norms, composites.merge_leading_axes, drop_idle_reshapes, add_pads,
    work_around_virtual_borders, composites.turn_softmaxes, merge_reshapes, drop_idle_reshapes, merge_transposes,
    composites.absorb_transposes, widen_halving_kernels, refuse_mere_reshapes,
)  # fmt: skip
