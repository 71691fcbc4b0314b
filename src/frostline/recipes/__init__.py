"""TOML recipes: a model, its data and its rules in one short file."""
