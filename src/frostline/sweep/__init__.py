"""Try the usual ways to freeze a model on some data, and choose among them."""
