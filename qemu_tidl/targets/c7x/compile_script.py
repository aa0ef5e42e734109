"""Compile the model in this folder with TI's tools, into the folder `artifacts` beside this file.

Run it with the Python of edgeai-tidl-tools. TIDL_TOOLS_PATH must name the tools for the SoC in manifest.json.
It fails if a node stays on the Arm core or if calibration runs, since the integers are then not the model's.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = HERE / "model.onnx"
RANGES = "advanced_options:quant_params_proto_path"
STAND_INS = {"HardSwish": "Softsign", "Mish": "Softplus"}
"""onnxruntime takes these apart unless a provider claims them, as TI's does. It leaves the others whole."""


def renamed(model: bytes, operators: "dict[str, str]") -> bytes:
    import onnx

    parsed = onnx.load_from_string(model)
    for node in parsed.graph.node:
        node.op_type = operators.get(node.op_type, node.op_type)
    return parsed.SerializeToString()


def compile_into(artifacts: Path, scratch: Path) -> int:
    """Returns how many nodes onnxruntime offered to TI's provider."""
    try:
        import numpy as np
        import onnx
        import onnxruntime
    except ImportError as error:
        sys.exit(f"error: {error}. Run this with the Python of edgeai-tidl-tools.")
    if "TIDLCompilationProvider" not in onnxruntime.get_available_providers():
        sys.exit("error: this onnxruntime has no TIDL provider. Run this with the Python of edgeai-tidl-tools.")
    if not Path(os.environ.get("TIDL_TOOLS_PATH") or MODEL).is_dir():
        sys.exit("error: TIDL_TOOLS_PATH names no folder. Set it to the tidl_tools folder of your SoC.")

    options = json.loads((HERE / "compile_options.json").read_bytes())
    options[RANGES] = shutil.copy(HERE / options[RANGES], scratch)  # the compiler overwrites it
    options.update(tidl_tools_path=os.environ["TIDL_TOOLS_PATH"], artifacts_folder=str(artifacts))
    artifacts.mkdir()
    session = onnxruntime.InferenceSession(
        str(MODEL), providers=["TIDLCompilationProvider", "CPUExecutionProvider"], provider_options=[options, {}]
    )
    # The compiler writes the network when the first frame arrives, and does not look at its values.
    types = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}
    session.run(None, {x.name: np.zeros(x.shape, types[x.type]) for x in session.get_inputs()})
    del session

    basic = onnxruntime.SessionOptions()
    basic.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    basic.optimized_model_filepath = str(scratch / "offered.onnx")
    onnxruntime.InferenceSession(renamed(MODEL.read_bytes(), STAND_INS), basic, providers=["CPUExecutionProvider"])
    return len(onnx.load(basic.optimized_model_filepath).graph.node)


def problem_with(artifacts: Path, nodes: int) -> str:
    allowed = artifacts / "allowedNode.txt"
    subgraphs, offloaded = map(int, [*(allowed.read_text().split() if allowed.is_file() else []), "0", "0"][:2])
    if subgraphs != 1 or offloaded < nodes:
        return (
            f"some nodes stayed on the Arm core: there are {subgraphs} subgraphs, and the first has {offloaded} of "
            f"{nodes} nodes. The compiler's table above names them. Check that the tools are for the export's SoC"
        )
    if any(artifacts.rglob("*stats_tool_out.bin")):
        return "calibration ran, so the compiler did not use qparams.prototxt. Its messages above say why"
    if not any(artifacts.glob("*_tidl_net.bin")):
        return "the compiler wrote no network. Its messages above say why"
    return ""


def main() -> None:
    """Earlier artifacts are replaced only by good ones."""
    artifacts, rejected = HERE / "artifacts", HERE / "artifacts_rejected"
    with tempfile.TemporaryDirectory(prefix=".compiling-", dir=HERE) as name:
        draft = Path(name, "artifacts")
        problem = problem_with(draft, compile_into(draft, Path(name)))
        destination = rejected if problem else artifacts
        if destination.exists():
            destination.rename(Path(name, "earlier"))
        draft.rename(destination)
    if problem:
        sys.exit(f"error: {problem}. The compiler's files are in {rejected}.")
    print(f"Compiled into {artifacts}. To check every integer, run: qemu-tidl compare {HERE} {artifacts}")


if __name__ == "__main__":
    main()
