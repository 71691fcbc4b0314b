"""Errors that are frostline's, and also of the types that Caffe2 raises."""

from frostline.errors import FrostlineError, PlanError


class NetError(PlanError, RuntimeError):
    """A net cannot be built, created or run."""


class UnknownOperatorError(FrostlineError, AttributeError):
    """A script calls an operator that is not supported."""
