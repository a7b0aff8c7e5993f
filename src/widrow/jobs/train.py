"""Training a network on a table: the candidates, their selection by cross-validation, and the summary."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_predict

import widrow
from widrow.errors import WidrowError
from widrow.io.tables.dataframe import DataTable
from widrow.jobs.cross_validation import Folds, SplitMethod, make_folds
from widrow.jobs.outputs import JobSummary, OutputFiles
from widrow.jobs.training_data import BASE_CATEGORY_LIMIT, TrainingData, read_training_data
from widrow.networks.validation import resolve_seed
from widrow.plots.figures import save_figure
from widrow.validation import Array, validate_integer

_MODEL_CLASS_NAMES = {"linear": "LinearNetwork", "adaline": "Adaline", "madaline": "Madaline"}
_MAX_INTEGER_CLASS_COUNT = 10  # an integer target with more distinct values is only fitted by regression
_HIDDEN_UNITS_PER_CLASS = 2
_HIDDEN_UNIT_RANGE = (8, 64)
_MIN_IMPROVEMENT_SIGMAS = 1.5  # for a later candidate to replace a simpler one
_MAX_LISTED_COUNT = 20  # the summary abbreviates a longer list of inputs or classes


@dataclasses.dataclass(frozen=True)
class TrainingSummary:
    """The result of `train_file`; the field names are `--json` keys. A score is None if the table has too few rows."""

    model: str
    targets: list[str]
    inputs: list[str]
    rows: int
    skipped_rows: int
    measure: str
    training_score: float
    cross_validated_score: float | None
    folds: int
    split: SplitMethod
    commonest_class_share: float | None
    recall: dict[str, float] | None  # for each class; cross-validated if there are folds
    candidates: dict[str, float]  # the cross-validated accuracy of each network that was compared

    def __str__(self) -> str:
        format_score = "{:.4f}".format if self.measure == "R2" else "{:.1%}".format
        validation_text = (
            "too few rows" if self.cross_validated_score is None else format_score(self.cross_validated_score)
        )
        inputs = ", ".join(self.inputs) if len(self.inputs) <= _MAX_LISTED_COUNT else f"{len(self.inputs):,} columns"
        skipped_text = f", and {self.skipped_rows:,} skipped (incomplete, or totals)" if self.skipped_rows else ""
        folds_text = f" ({self.folds} {self.split} folds)" if self.folds else ""
        lines = [
            f"{self.model} predicts {', '.join(self.targets)} from {inputs}",
            f"Rows: {self.rows:,}{skipped_text}",
            f"Cross-validated {self.measure}: {validation_text}{folds_text}",
            f"Training {self.measure}: {format_score(self.training_score)}",
        ]
        if self.commonest_class_share is not None:
            lines.append(f"Majority-class baseline: {format_score(self.commonest_class_share)}")
        if self.recall and len(self.recall) > _MAX_LISTED_COUNT:
            lowest = sorted(self.recall.items(), key=lambda item: item[1])[:_MAX_LISTED_COUNT]
            lines.append(f"Lowest recall per class: {_format_fractions(dict(lowest))}")
        elif self.recall:
            lines.append(f"Recall per class: {_format_fractions(self.recall)}")
        if len(self.candidates) > 1:
            lines.append(f"Selected by cross-validated accuracy: {_format_fractions(self.candidates)}")
        return "\n".join(lines)


class TrainRequest(NamedTuple):
    """The options of a `widrow train` command. Columns are selectors; `options` are the network's parameters."""

    targets: Sequence[str]
    inputs: Sequence[str]
    ignored: Sequence[str]
    model_type: str | None
    options: dict[str, Any]
    folds: int
    split: SplitMethod | None


class _Candidate(NamedTuple):
    network: Any
    y: Array
    held_out: Array | None = None  # the prediction for each row by the network that was not trained on it


def train_file(table_path: Path, request: TrainRequest, outputs: OutputFiles) -> JobSummary:
    """Select a network by cross-validation, train it on the table's complete rows, and write it and its plot."""
    fold_count = validate_integer("--folds", request.folds, 2)
    outputs.check_writable([table_path], slow=True)
    data = read_training_data(DataTable(table_path), request.targets, request.inputs, request.ignored)
    candidates = [_build_candidate(model_type, request, data) for model_type in _list_model_types(request, data)]
    first_network, first_targets, _ = candidates[0]
    seed = resolve_seed(first_network.random_state)
    folds = make_folds(
        data.x,
        first_targets,
        data.groups,
        fold_count,
        seed,
        request.split,
        is_classification=is_classifier(first_network),
    )
    (network, y, held_out), accuracies = _select_candidate(candidates, data.x, folds)
    predicted = network.fit(data.x, y).predict(data.x)
    is_classification = is_classifier(network)
    if is_classification:
        training_score = float(_find_correct_rows(y, predicted).mean())
        validation_score = None if held_out is None else float(_find_correct_rows(y, held_out).mean())
    else:
        training_score = float(r2_score(y, predicted))
        validation_score = None if held_out is None else folds.compute_r_squared(y, held_out)
    training_summary = TrainingSummary(
        model=type(network).__name__,
        targets=data.targets,
        inputs=list(data.encoding),
        rows=len(y),
        skipped_rows=data.skipped_count,
        measure="accuracy" if is_classification else "R2",
        training_score=training_score,
        cross_validated_score=validation_score,
        folds=len(folds.splits),
        split=folds.method,
        commonest_class_share=_compute_majority_fraction(y) if is_classification else None,
        recall=_compute_recall(y, predicted if held_out is None else held_out) if is_classification else None,
        candidates=accuracies,
    )
    network.feature_names_in_ = np.array(data.input_names, object)
    network.table_columns_ = {"inputs": data.encoding, "targets": data.targets}
    with outputs.write_atomically([table_path]) as temporary_files:
        if temporary_files.output:
            widrow.save(network, temporary_files.output)
        if temporary_files.plot:
            import pandas as pd

            frame = pd.DataFrame(data.x, columns=data.input_names)
            save_figure(widrow.plot(network, frame, y, managed=False), temporary_files.plot)
    return outputs.build_summary(str(training_summary), dataclasses.asdict(training_summary), data.notes)


def _list_model_types(request: TrainRequest, data: TrainingData) -> list[str]:
    """Return the types of network that suit the targets and the options, simplest first."""
    if request.model_type:
        return [request.model_type]
    has_one_target = len(data.targets) == 1
    classifiers = ["adaline", "madaline"] if has_one_target else ["madaline"]
    class_count = math.inf if data.labels is None else len(np.unique(data.labels))
    has_codes = data.prefers_labels and class_count <= max(BASE_CATEGORY_LIMIT, len(data.x) / 2)
    if data.values is None or has_codes or (has_one_target and class_count <= 2):
        model_types = classifiers
    elif has_one_target and class_count <= _MAX_INTEGER_CLASS_COUNT:
        model_types = ["linear", *classifiers]
    else:
        model_types = ["linear"]
    return [name for name in model_types if not _find_unsupported_options(name, request.options)] or model_types[:1]


def _find_unsupported_options(model_type: str, options: dict[str, Any]) -> list[str]:
    parameters = getattr(widrow, _MODEL_CLASS_NAMES[model_type])().get_params()
    return [name for name in options if name not in parameters]


def _build_candidate(model_type: str, request: TrainRequest, data: TrainingData) -> _Candidate:
    """Return an untrained network of `model_type`, with its targets."""
    options = request.options
    y = data.values if model_type == "linear" else data.labels
    if y is None and model_type == "linear":
        raise WidrowError("the target is text, so it requires a classifier; use --model adaline or --model madaline")
    if y is None or (model_type != "linear" and len(np.unique(y)) > max(BASE_CATEGORY_LIMIT, len(y) / 2)):
        if y is not None and data.values is None:
            raise WidrowError(
                f"the target has too many distinct text values for classes, such as {str(y.flat[0])!r}; "
                "for regression, keep only numbers in it"
            )
        raise WidrowError("the target has fractions or too many values for classes; for regression use --model linear")
    if model_type == "adaline" and y.shape[1] > 1:
        raise WidrowError("--model adaline supports one target; for multi-label classification use --model madaline")
    if unsupported_options := _find_unsupported_options(model_type, options):
        raise WidrowError(
            f"--{unsupported_options[0].replace('_', '-')} does not apply to --model {model_type}; omit it"
        )
    if model_type != "madaline" and options.keys() & {"learning_rate", "momentum", "epochs"}:
        options = {"solver": "widrow-hoff"} | options
        if options["solver"] != "widrow-hoff":
            raise WidrowError(f"--solver {options['solver']} is exact; omit --learning-rate, --momentum, --epochs")
    if model_type == "madaline" and not request.model_type:
        options = {
            "hidden": (int(np.clip(_HIDDEN_UNITS_PER_CLASS * len(np.unique(y)), *_HIDDEN_UNIT_RANGE)),)
        } | options
    network = getattr(widrow, _MODEL_CLASS_NAMES[model_type])().set_params(**options)
    return _Candidate(network, y[:, 0] if y.shape[1] == 1 else y)


def _select_candidate(candidates: list[_Candidate], x: Array, folds: Folds) -> tuple[_Candidate, dict[str, float]]:
    """Return the simplest candidate that no other beats significantly, and the accuracy of each one compared.

    The comparison is McNemar's test, on the held-out rows that exactly one of two networks gets right.
    """
    best = candidates[0]
    if not folds.splits:
        return best, {}
    accuracies = {}
    is_best_correct = None
    for network, y, _ in candidates:
        if is_best_correct is not None and np.sum(~is_best_correct) <= _MIN_IMPROVEMENT_SIGMAS**2:
            break  # too few errors remain for any improvement to be significant
        if is_classifier(network) and any(len(np.unique(y[indices])) < 2 for indices, _ in folds.splits):
            break
        candidate = _Candidate(network, y, held_out := cross_val_predict(network, x, y, cv=folds.splits))
        if len(candidates) == 1:
            return candidate, {}
        is_correct = _find_correct_rows(y, held_out if is_classifier(network) else _round_to_classes(held_out, y))
        accuracies[type(network).__name__] = float(is_correct.mean())
        if is_best_correct is None or _is_significantly_better(is_correct, is_best_correct):
            best, is_best_correct = candidate, is_correct
    return best, accuracies


def _is_significantly_better(is_correct: Array, is_baseline_correct: Array) -> bool:
    improvement = is_correct.sum() - is_baseline_correct.sum()
    return bool(improvement > _MIN_IMPROVEMENT_SIGMAS * math.sqrt(np.sum(is_correct != is_baseline_correct)))


def _round_to_classes(predicted: Array, y: Array) -> Array:
    classes = np.unique(y)
    return np.asarray(classes[np.searchsorted((classes[1:] + classes[:-1]) / 2, predicted)])


def _find_correct_rows(y: Array, predicted: Array) -> Array:
    return np.asarray(np.reshape(predicted == y, (len(y), -1)).all(axis=1))


def _compute_majority_fraction(y: Array) -> float:
    return float(np.unique(y, axis=0, return_counts=True)[1].max() / len(y))


def _compute_recall(y: Array, predicted: Array) -> dict[str, float]:
    """Return the fraction of each class that is predicted correctly. With several targets, a class is a combination."""
    classes, class_indices, counts = np.unique(y.reshape(len(y), -1), axis=0, return_inverse=True, return_counts=True)
    fractions = np.bincount(class_indices.ravel(), _find_correct_rows(y, predicted)) / counts
    return {"/".join(map(str, labels)): float(fraction) for labels, fraction in zip(classes, fractions, strict=True)}


def _format_fractions(fractions: dict[str, float]) -> str:
    return ", ".join(f"{name} {fraction:.1%}" for name, fraction in fractions.items())
