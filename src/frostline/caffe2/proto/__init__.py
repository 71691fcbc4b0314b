"""Stands in for `caffe2.proto`."""
