"""The kinds of model that frostline opens, each behind the `ModelSource` interface."""
