"""What other frameworks' files mean, as a Graph and a run."""
