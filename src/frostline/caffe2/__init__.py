"""A replacement for `caffe2.python`. A recorded net becomes a `Graph` and rules for an `Engine`.

Modules without a leading underscore have Caffe2's names, except `native`, which hands a model over
to the rest of frostline.
"""
