"""What models are trained to do: each task's loss, scores and predictions."""
