"""Runs on_fake_cuda.py, in a process of its own since it needs a library loaded before PyTorch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
START = "import ctypes, sys, pytest; ctypes.CDLL(sys.argv[1]); sys.exit(pytest.main(sys.argv[2:]))"


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.skipif(
    sys.platform != "linux" or torch.backends.cuda.is_built(), reason="needs Linux's CPU build"
)
def test_the_cuda_branches_run_on_fake_tensors(tmp_path):
    root, library = Path(torch.__file__).parent, tmp_path / "fake_cuda.so"
    flags = [
        f"-I{root / 'include'}",
        f"-L{root / 'lib'}",
        f"-Wl,-rpath,{root / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]
    source = HERE.parents[1] / "support" / "fake_cuda.cpp"
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, *flags, "-o", library], check=True)
    command = [sys.executable, "-c", START, library, "-q", "-p", "no:cacheprovider", HERE / "on_fake_cuda.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
