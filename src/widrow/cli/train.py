"""`widrow train`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from widrow.cli.options import INPUT_GROUP, ForceFlag, JsonFlag, OutputPath, PlotPath, SelectorList
from widrow.cli.terminal import format_summary, print_message, print_result
from widrow.errors import WidrowError

_LINEAR_GROUP = Group("Linear and Adaline", sort_key=10)
_MADALINE_GROUP = Group("Madaline", sort_key=11)
_ANY_MODEL_GROUP = Group("Any model", sort_key=12)


def train(
    table: Path,
    /,
    *,
    target: Annotated[list[str], Parameter(alias="-t", group=INPUT_GROUP, json_list=False)],
    inputs: Annotated[SelectorList, Parameter(group=INPUT_GROUP)] = None,
    ignore: Annotated[SelectorList, Parameter(group=INPUT_GROUP)] = None,
    output: OutputPath = None,
    plot: PlotPath = None,
    json: JsonFlag = False,
    force: ForceFlag = False,
    model: Annotated[Literal["linear", "adaline", "madaline"] | None, Parameter(group=_ANY_MODEL_GROUP)] = None,
    solver: Annotated[str | None, Parameter(group=_LINEAR_GROUP)] = None,
    rank: Annotated[int | None, Parameter(group=_LINEAR_GROUP)] = None,
    learning_rate: Annotated[float | None, Parameter(group=_LINEAR_GROUP)] = None,
    momentum: Annotated[float | None, Parameter(group=_LINEAR_GROUP)] = None,
    hidden: Annotated[str | None, Parameter(group=_MADALINE_GROUP)] = None,
    rule: Annotated[str | None, Parameter(group=_MADALINE_GROUP)] = None,
    gate: Annotated[str | None, Parameter(group=_MADALINE_GROUP)] = None,
    epochs: Annotated[int | None, Parameter(group=_ANY_MODEL_GROUP)] = None,
    folds: Annotated[int, Parameter(group=_ANY_MODEL_GROUP)] = 5,
    split: Annotated[Literal["shuffled", "contiguous"] | None, Parameter(group=_ANY_MODEL_GROUP)] = None,
    seed: Annotated[int, Parameter(group=_ANY_MODEL_GROUP)] = 0,
) -> None:
    """Train a network on a table, and report its cross-validated score.

    widrow train flowers.csv --target species --model madaline -o model.json
    widrow train houses.csv --target price --ignore address -o model.json --plot fit.png

    Parameters
    ----------
    table
        A text table with a row for each example. Text columns are categories. Rows with an empty cell are skipped.
    target
        The column to predict: a name, pattern or number. Each target gives one output.
    model
        By default, selected by cross-validation among those that suit the target.
    inputs
        The columns to predict it from. By default, all other columns except identifiers and dates.
    ignore
        Columns to exclude, such as names.
    output
        The file to save the model to, for `widrow apply` or widrow.load.
    solver
        auto, qr, pinv, svd or widrow-hoff.
    rank
        The number of singular values to keep.
    learning_rate
        Train by Widrow-Hoff with this learning rate.
    momentum
        Train by Widrow-Hoff with this momentum, from 0 to 1.
    hidden
        The number of units in each hidden layer, as in 8 or 32,16. By default 8; without --model, 8 to 64.
    rule
        I, II or III. By default, II.
    gate
        For Rule I: majority, and, or.
    epochs
        The number of passes over the rows. For linear and adaline, this implies Widrow-Hoff.
    folds
        The number of cross-validation folds.
    split
        How rows are assigned to folds. By default, rows of one identifier or of a time series stay together.
    seed
        The random seed for the folds and the training.
    """
    from widrow.jobs.outputs import OutputFiles
    from widrow.jobs.train import TrainRequest, train_file

    linear_options = {
        "solver": solver,
        "rank": rank,
        "learning_rate": learning_rate,
        "momentum": momentum,
        "epochs": epochs,
    }
    madaline_options = {
        "hidden": _parse_layer_sizes(hidden),
        "rule": rule and rule.upper(),
        "gate": gate and gate.lower(),
    }
    options = {name: value for name, value in (linear_options | madaline_options).items() if value is not None}
    request = TrainRequest(target, inputs or (), ignore or (), model, options | {"random_state": seed}, folds, split)
    print_result(format_summary(train_file(table, request, OutputFiles(output, plot, force=force)), json))
    if not output:
        print_message("The model was not saved; use -o to specify an output file.")


def _parse_layer_sizes(text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(map(int, text.split(",")))
    except ValueError:
        raise WidrowError(f"--hidden must be integers, as in 8 or 32,16, got {text!r}") from None
