"""Make one HTML page about a run, from its folder alone."""
