"""Errors that are frostline's own and also have the types that Caffe2 raises."""

from frostline.errors import FormatError, FrostlineError, PlanError


class NetError(PlanError, RuntimeError):
    """A net cannot be built, created or run."""


class DatabaseError(FormatError, RuntimeError):
    """A database or log is missing or damaged, or cannot be written."""


class UnknownOperatorError(FrostlineError, AttributeError):
    """A script calls an operator that is not supported."""
