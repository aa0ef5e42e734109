"""From torch models and ONNX files to device layers, and from device layers to ONNX."""
