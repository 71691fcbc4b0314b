"""A trained network as ONNX, as safetensors, or in its own format."""
