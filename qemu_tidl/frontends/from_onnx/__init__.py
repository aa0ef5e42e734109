"""From an ONNX file to a torch model."""
