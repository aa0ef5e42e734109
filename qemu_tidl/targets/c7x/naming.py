"""The names that TI's compiler gives its layers, and their types."""

from qemu_tidl.graph import ops

INTEGER_SIDE = "_netFormat"
"""Behind a float input's or output's name: the same tensor in integers."""
BEFORE_CROP = "_cropLayer"
RESIZE_STAGE = "_TIDL_"

_TYPES: dict[type[ops.Op], str] = {
    ops.Input: "DataConvert",
    ops.Copy: "DataConvert",
    ops.Constant: "ConstData",
    ops.Conv: "Convolution",
    ops.Dense: "Convolution",
    ops.Deconv: "Deconv2D",
    ops.Gemm: "InnerProduct",
    ops.MatMul: "InnerProduct",
    ops.MatrixProduct: "InnerProduct",
    ops.AxisSoftmax: "SoftMax",
    ops.ColumnExtreme: "Reduce",
    ops.Scale: "BatchNorm",
    ops.Pointwise: "BatchNorm",
    ops.Pool: "Pooling",
    ops.GlobalPool: "Pooling",
    ops.Eltwise: "EltWise",
    ops.Flatten: "Reshape",
    ops.Part: "Slice",
    ops.ArgMax: "ArgOp",
}


def layer_type(op: ops.Op) -> str:
    """What stands between `TIDL_` and `Layer`."""
    return next((_TYPES[kind] for kind in type(op).__mro__ if kind in _TYPES), type(op).__name__)
