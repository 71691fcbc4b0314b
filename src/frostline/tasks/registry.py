"""The tasks that a recipe's `[train] task` can name. A new task is one line here."""

TASKS = {
    "classify": "frostline.tasks.classification:ClassificationTask",
    "multilabel": "frostline.tasks.multilabel:MultilabelTask",
    "regress": "frostline.tasks.regression:RegressionTask",
    "tag": "frostline.tasks.tagging:TaggingTask",
    "generate": "frostline.tasks.generation:GenerationTask",
}
