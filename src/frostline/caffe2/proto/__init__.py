"""A replacement for `caffe2.proto`."""
