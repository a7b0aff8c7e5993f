"""Parallel map over items, in local processes or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from threadpoolctl import threadpool_limits

from widrow.errors import WidrowError
from widrow.io.atomic import remove_own_temporary_files
from widrow.io.dependencies import import_optional

_CONNECT_TIMEOUT_SECONDS = 10  # for the scheduler connection, and again for its first worker


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], process_count: int
) -> Generator[tuple[Item, Result | None]]:
    """Yield each item with its result, in completion order. The result is None if the item crashes its process."""
    existing_children = set(multiprocessing.active_children())
    # A forked child would inherit locks held by the progress bar's thread.
    pool = ProcessPoolExecutor(
        min(process_count, len(items)), multiprocessing.get_context("spawn"), _initialize_worker, (process_count,)
    )
    unfinished_items = []
    try:
        futures = {pool.submit(function, item): item for item in items}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenProcessPool:
                unfinished_items.append(futures[future])
    except BaseException:
        for child in set(multiprocessing.active_children()) - existing_children:
            child.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    # One crash breaks the entire pool. Only the first `process_count` items were running, so retry those singly.
    unfinished_items = [item for item in items if item in unfinished_items]
    if unfinished_items and len(items) == 1:
        yield items[0], None
    elif unfinished_items:
        for item in unfinished_items[:process_count]:
            yield from map_in_processes(function, [item], 1)
        if unfinished_items[process_count:]:
            yield from map_in_processes(function, unfinished_items[process_count:], process_count)


def _initialize_worker(process_count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and terminates the workers
    threading.Thread(target=_exit_after_parent, daemon=True).start()
    if process_count > 1:
        threadpool_limits(1)


def _exit_after_parent() -> None:
    """Delete this worker's partial files and exit once its parent is gone: a killed parent cannot clean up."""
    if parent := multiprocessing.parent_process():
        parent.join()
        remove_own_temporary_files()
        os._exit(1)


def map_on_cluster[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], address: str
) -> Generator[tuple[Item, Result | None]]:
    """Yield results as `map_in_processes` does, using the Dask scheduler at `address`.

    The scheduler reassigns the items of a worker that terminates.
    """
    distributed = import_optional("distributed", "--scheduler", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except OSError, ValueError:
        raise WidrowError(f"cannot connect to a Dask scheduler at {address}; `dask scheduler` starts one") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise WidrowError(f"the scheduler has no workers; `dask worker {address}` starts one") from None
        futures = {client.submit(function, item, pure=False): item for item in items}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield futures[future], future.result()
            except distributed.KilledWorker:
                yield futures[future], None
            except Exception as error:
                raise WidrowError(
                    f"the cluster failed ({error!r}); check that it is running, "
                    "and that every worker has this version of widrow"
                ) from None
