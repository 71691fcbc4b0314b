"""The tasks that a recipe's `[train] task` can name. A new task is one line here."""

TASKS = {
    "classify": "frostline.tasks.classification:ClassificationTask",
    "regress": "frostline.tasks.regression:RegressionTask",
    "generate": "frostline.tasks.generation:GenerationTask",
}
