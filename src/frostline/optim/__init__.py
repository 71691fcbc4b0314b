"""Update rules and their state, by parameter name."""
