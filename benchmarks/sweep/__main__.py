"""Time every public function, method and command on a small and a large input, against its closest baseline.

python benchmarks/sweep                        all of them
python benchmarks/sweep "NLMS.*" "read csv"    those whose names match
python benchmarks/sweep --quick                small inputs and warm calls only, to see that every case runs

Needs Linux, gcc, Debian's libspeexdsp1, and the "test" extra.
"""

import argparse
import fnmatch
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the other benchmarks

from timing import print_row

# isort: split
from cases import CASES
from completeness import find_uncovered_names
from measurement import Measurement, measure_case

HEADERS = ("case", "size", "first call, s", "warm call, ms", "peak, MiB", "baseline", "time ratio")
LEGEND = """
The first call is in a new process, imports included; the peak is what that process adds to the inputs' memory.
A ratio above 1 means that widrow is slower. A competitor performs the same computation, and should not be faster.
A wrapper may add 20 % to its wrapped call on large inputs. A proxy performs a different, usually smaller, computation.
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="glob patterns for case names or prefixes")
    parser.add_argument("--quick", action="store_true", help="small inputs and warm calls only")
    parser.add_argument("--cold", action="store_true", help="also time the first call with no kernel cache (slow)")
    parser.add_argument("--seconds", type=float, default=0.4, help="time budget for warm calls on a large input")
    parser.add_argument("--list", action="store_true", help="list the case names and exit")
    options = parser.parse_args()
    sys.dont_write_bytecode = False  # first calls must load bytecode, as they do from an installed package
    if uncovered_names := find_uncovered_names(CASES):
        sys.exit(f"No case in benchmarks/sweep/cases.py for: {', '.join(uncovered_names)}")
    selected_cases = [case for case in CASES if any(is_name_match(case.name, pattern) for pattern in options.patterns)]
    if not selected_cases:
        sys.exit("No case matches; --list prints all case names.")
    if options.list:
        print(*(case.name for case in selected_cases), sep="\n")
        return 0

    print(LEGEND)
    cold_headers = ["first call with no cache, s"] if options.cold else []
    print_row(*HEADERS, *cold_headers, is_header=True)
    rows = []
    failed_names = []
    for case in selected_cases:
        try:
            with tempfile.TemporaryDirectory() as directory:
                case_rows = measure_case(case, Path(directory), options.seconds, quick=options.quick, cold=options.cold)
        except Exception:  # report the failure and continue with the remaining cases
            traceback.print_exc()
            failed_names.append(case.name)
            continue
        for row in case_rows:
            cold_cells = [format_number(row.cold_call_seconds)] if options.cold else []
            print_row(*format_cells(row), *cold_cells)
        rows += case_rows
    print_exceeded_limits(
        "proxies", [row for row in rows if row.case.baseline.max_time_ratio is None and row.is_largest]
    )
    print_exceeded_limits(
        "small inputs", [row for row in rows if row.case.baseline.max_time_ratio and not row.is_largest]
    )
    print_exceeded_limits("large inputs", [row for row in rows if row.case.baseline.max_time_ratio and row.is_largest])
    if failed_names:
        print(f"\nFailed: {', '.join(failed_names)}")
    return 1 if failed_names else 0


def is_name_match(name: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern + suffix) for suffix in ("", " *", ".*"))


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def format_cells(row: Measurement) -> list[str]:
    baseline = row.case.baseline
    values = (row.first_call_seconds, 1000 * row.warm_seconds, row.peak_mib)
    return [
        row.case.name,
        f"{row.size:,}",
        *map(format_number, values),
        f"{baseline.name} ({baseline.kind})",
        format_number(row.time_ratio),
    ]


def print_exceeded_limits(title: str, rows: list[Measurement]) -> None:
    """Print the rows whose time ratio exceeds the limit (1 for a proxy), in ascending order."""
    exceeded_rows = sorted((row for row in rows if row.ratio_to_limit > 1), key=lambda row: row.ratio_to_limit)
    if not exceeded_rows:
        return
    print(f"\nThe worst ratios, {title}: {len(exceeded_rows)} of {len(rows)} exceed the limit\n")
    print_row(*HEADERS, is_header=True)
    for row in exceeded_rows:
        print_row(*format_cells(row))


if __name__ == "__main__":
    sys.exit(main())
