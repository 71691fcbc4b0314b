"""How a run is scored on its valid list."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scoring:
    throughout: bool = False
    """Every four passes over the training images, and not only at the end."""
    iou_thresh: float = 0.5
    points: int = 0
    """Recalls at which a detector's precision is sampled; 0 gives the exact area."""

    @property
    def name(self) -> str:
        """Of a detector's score."""
        return f"map{100 * self.iou_thresh:g}"
