"""`widrow apply`."""

from pathlib import Path

from widrow.cli.options import ForceFlag, OutputPath, SelectorList
from widrow.cli.terminal import print_message, print_result


def apply(
    model: Path,
    table: Path,
    /,
    *,
    keep: SelectorList = None,
    output: OutputPath = None,
    force: ForceFlag = False,
) -> None:
    """Predict the target for each row of a table with a trained network.

    widrow apply model.json new.csv --keep id -o predictions.csv

    Parameters
    ----------
    model
        A file from `widrow train` or widrow.save.
    table
        A text table. The model's columns are matched by name, in any order; their units must be equal.
    keep
        Columns to copy before the predictions: names, patterns or numbers; "*" for all.
    output
        Write the predictions to this .csv or .tsv file, instead of standard output.
    """
    from widrow.jobs.apply import apply_file
    from widrow.jobs.outputs import OutputFiles

    text, notes = apply_file(model, table, keep or (), OutputFiles(output, force=force))
    if not output:
        print_result(text.removesuffix("\n"))
    for note in notes:
        print_message(note)
