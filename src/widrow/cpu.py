"""The CPU count available for parallel work."""

import functools


@functools.cache
def get_available_cpu_count() -> int:
    """Return the number of CPUs that this process may use, given its affinity mask and container CPU quota."""
    from joblib import cpu_count

    return int(cpu_count())
