"""Read and write file formats as plain data, without knowing what the data means."""
