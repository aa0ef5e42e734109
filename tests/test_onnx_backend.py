"""ONNX's own test cases for the operators that the reader builds from torch."""

import importlib
import pkgutil
import warnings
from collections import Counter

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from qemu_tidl.frontends.from_onnx.modules import Foreign
from qemu_tidl.frontends.from_onnx.operators import CONVERTERS
from qemu_tidl.frontends.from_onnx.reader import read_onnx

OPERATORS = {*CONVERTERS, "Identity"} - {"Cast"}  # its cases are all about types other than float32
JOINS = {"Add", "Concat", "Div", "Max", "Mul", "Sub", "Sum"}


def float_cases():
    """Importing an operator's module makes its cases; `collect_testcases` would make every operator's."""
    for module in pkgutil.iter_modules(node_cases.__path__):
        if any(operator.lower().startswith(module.name.replace("_", "")) for operator in OPERATORS):
            importlib.import_module(f"{node_cases.__name__}.{module.name}")
    for case in node_cases._NodeTestCases:
        nodes, (inputs, _) = case.model.graph.node, case.data_sets[0]
        is_float = isinstance(inputs[0], np.ndarray) and inputs[0].dtype == np.float32
        is_random = "training_dropout" in case.name  # its stored result is one draw
        is_ours = len(nodes) == 1 and nodes[0].op_type in OPERATORS
        if is_ours and is_float and inputs[0].size and inputs[0].ndim and not is_random:
            yield case


def run(case, path):
    """Inputs beyond the first become weights, except those of joins."""
    model, (inputs, expected) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    count = len(inputs) if model.graph.node[0].op_type in JOINS else 1
    for entry, values in list(zip(model.graph.input, inputs, strict=True))[count:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), entry.name))
    onnx.save(model, path)
    module, _ = read_onnx(path)
    if any(isinstance(getattr(child, "function", None), Foreign) for child in module.modules()):
        return "set aside"
    with torch.no_grad():
        results = module(*map(torch.tensor, inputs[:count]))
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert actual.shape == np.shape(wanted), case.name
        np.testing.assert_allclose(actual.numpy(), wanted, rtol=1e-3, atol=1e-5, err_msg=case.name)
    return "passed"


def test_each_case_passes_or_is_set_aside_for_refusal(tmp_path):
    """Those set aside are forms that no device has, such as pools in one or three dimensions."""
    with warnings.catch_warnings(action="ignore"):
        cases = list(float_cases())
    outcomes = Counter(run(case, tmp_path / "case.onnx") for case in cases)
    print(f"onnx {onnx.__version__}: {dict(outcomes)}")
    assert outcomes["passed"] > 2 * outcomes["set aside"] > 0
