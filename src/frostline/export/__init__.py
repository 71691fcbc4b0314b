"""Choose where an export goes, and write its ONNX file or its model card."""
