"""The three kinds of classification, and the shapes that each takes."""

import operator
from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice, whole_number
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.metrics._inputs import class_labels, counted_targets, operands, require_numbers
from pullback.metrics._metric import Metric


class Task(Metric):
    """A metric of a classifier. `columns` is the number of classes or labels; 1 if binary."""

    def __init__(
        self,
        task: str,
        num_classes: int | None,
        num_labels: int | None,
        average: str | None,
        ignore_index: int | None,
        logits: bool,
    ) -> None:
        name = type(self).__name__
        check_choice(name, "task", task, "binary", "multiclass", "multilabel")
        average = "none" if average is None else average
        check_choice(name, "average", average, "micro", "macro", "weighted", "none")
        self._columns = 1
        for own, what, size, least in (
            ("multiclass", "num_classes", num_classes, 2),
            ("multilabel", "num_labels", num_labels, 1),
        ):
            if task == own:
                self._columns = whole_number(name, what, size, least)
            elif size is not None and (task, what, size) != ("binary", "num_classes", 2):
                raise ValueError(f"{name}: {what} is for the task {own!r}, not {task!r}")
        self.task, self.num_classes, self.num_labels = task, num_classes, num_labels
        self.average, self.logits = average, bool(logits)
        self.ignore_index = None if ignore_index is None else operator.index(ignore_index)

    def extra_repr(self) -> str:
        """The settings."""
        hidden = "training", "totals"
        settings = [x for x in vars(self).items() if x[0][0] != "_" and x[0] not in hidden]
        return ", ".join(f"{name}={value!r}" for name, value in settings if value is not None)

    def _is_scalar(self) -> bool:
        return self.task == "binary" or self.average != "none"

    def _rows(self, preds: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The predictions, the labels, and which of those count, with a row for each sample.

        All three are `(samples, columns)`, but a multiclass task has one label for each sample,
        and so may its predictions.
        """
        name = type(self).__name__
        preds, target = operands(name, preds, target)
        are_scores = KIND[preds.dtype] == "f"
        self._check_shapes(preds, target, are_scores)
        if self.task == "multiclass":
            preds = self._by_column(preds) if are_scores else pb.ravel(preds)
            target, classes = pb.ravel(target), self._columns
        else:
            preds, target, classes = self._by_column(preds), self._by_column(target), 2
        counted = counted_targets(target, self.ignore_index)
        if are_scores:
            spread = counted if counted.ndim == 2 else counted[:, None]
            preds = require_numbers(name, preds, spread)
        return preds, class_labels(name, "target", target, classes, counted), counted

    def _by_column(self, x: Tensor) -> Tensor:
        x = x[..., None] if self.task == "binary" else pb.moveaxis(x, 1, -1)
        return pb.reshape(x, (-1, self._columns))

    def _check_shapes(self, preds: Tensor, target: Tensor, are_scores: bool) -> None:
        wanted, form = target.shape, "preds and target of one shape"
        if self.task == "multilabel":
            wanted = (*target.shape[:1], self._columns, *target.shape[2:])
            form = f"preds and target of shape (batch, {self._columns}, ...)"
        elif self.task == "multiclass":
            if are_scores:
                wanted = (*target.shape[:1], self._columns, *target.shape[1:])
            form = (
                f"a target (batch, ...) with floating scores (batch, {self._columns}, ...), or "
                "with integer labels of its own shape"
            )
        has_columns = self.task == "multilabel" or (self.task == "multiclass" and are_scores)
        if (
            preds.shape != wanted
            or (has_columns and preds.ndim < 2)
            or (self.task == "multilabel" and target.shape != wanted)
        ):
            raise ValueError(
                f"{type(self).__name__}: a {self.task} task takes {form}, but preds is "
                f"{preds.dtype} {preds.shape} and target is {target.shape}"
            )
