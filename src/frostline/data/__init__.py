"""Turn stored samples into batches: data sets, transforms, and the pipeline that joins them."""
