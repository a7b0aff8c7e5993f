import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def extract_format_1(tmp_path):
    """Return a function from a case's name to the file that release 0.1.0 saved, and the output that followed."""

    def extract(name):
        with zipfile.ZipFile(Path(__file__).with_name("format-1.zip")) as archive:
            return Path(archive.extract(f"{name}.json", tmp_path)), np.load(archive.extract(f"{name}.npy", tmp_path))

    return extract


@pytest.fixture
def write_document(tmp_path):
    """Return a function that writes an edited document with a valid checksum, and returns its path."""

    def write(document):
        fields = {name: value for name, value in document.items() if name != "sha256"}
        content = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        path = tmp_path / "edited.json"
        path.write_text(f'{{"sha256":"{hashlib.sha256(content.encode()).hexdigest()}",{content[1:]}')
        return path

    return write
