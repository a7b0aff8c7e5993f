import os
import subprocess
import sys

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

import widrow
from widrow.kernels import jit


def run_python(code, **environment):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process


def test_import_does_not_load_numpy_or_numba():
    assert run_python("import sys, widrow; print({'numpy', 'numba'} & set(sys.modules))").stdout.strip() == "set()"


def test_second_process_loads_kernels_from_cache(tmp_path):
    code = (
        "import logging, widrow; logging.basicConfig(level='INFO');"
        "print(widrow.LMS(1, 0.5, momentum=0.5).adapt([1, 1], [8, 8])[1])"
    )
    first_run, second_run = (run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first_run.stderr.count("Compiling") == 1
    assert "Compiling" not in second_run.stderr
    assert first_run.stdout == second_run.stdout == "[8. 6.]\n"


def test_cached_custom_gain_does_not_import_module_of_previous_process(tmp_path):
    for name in ("first", "second"):
        module_path = tmp_path / f"{name}.py"
        module_path.write_text("def gain(error, energy, mu):\n    return mu * error\n")
        code = (
            f"import widrow, {name}; print(widrow.CustomLMS(delays=[0, 2], gain={name}.gain).adapt([1, 1], [8, 8])[1])"
        )
        python_path = os.pathsep.join([str(tmp_path), *sys.path])
        assert (
            subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path})
            == b"[8. 0.]\n"
        )
        module_path.unlink()


def make_kernel():
    def increment(value):
        return value + 1

    return jit.kernel(increment)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_corrupt_cache_file_is_rebuilt(pattern, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    make_kernel()(1)
    (path,) = tmp_path.rglob(pattern)
    os.truncate(path, 50)
    rebuilt, reloaded = make_kernel(), make_kernel()
    assert (rebuilt(1), reloaded(1)) == (2, 2)
    assert not rebuilt.stats.cache_hits and reloaded.stats.cache_hits


def test_kernel_runs_if_cache_cannot_be_written(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert make_kernel()(1) == 2


def test_disabled_jit_is_named(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(widrow.WidrowError, match="NUMBA_DISABLE_JIT"):
        make_kernel()(1)
