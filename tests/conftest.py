import gc
import os
import platform
from dataclasses import replace

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")
if platform.machine() == "x86_64":
    # The sampler's pinned choices include near ties, which the rounding of other BLAS kernels can turn.
    os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in ("NAS_DB", "NAS_SERVER", "NAS_TOKEN", "NAS_RAY", "NAS_RAY_WAIT", "NAS_CHECKPOINTS"):
    os.environ.pop(name, None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=1, help="above 1, the fault tests take their long form")
    parser.addoption("--fault-seed", type=int, default=0, help="it chooses the moments of the faults")


def pytest_collection_finish():
    # Or each full garbage collection would walk all that PyTorch and transformers have imported.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["NAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, and no plug-in that an earlier test defined."""
    from nas.plugins import registry

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_in_script", {})
    return tmp_path


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, here, monkeypatch):
    """An empty database of each kind, as NAS_DB."""
    from databases import new_database

    with new_database(request.param, here) as location:
        monkeypatch.setenv("NAS_DB", location)
        yield location


@pytest.fixture
def inline(here, monkeypatch):
    """Searches run in this process, on a simulated pool, for tests of logic that would only wait for Ray."""
    from searching import InlinePool

    return InlinePool(monkeypatch)


@pytest.fixture
def pace(monkeypatch):
    """Runs report the seconds that a device of `pace["flops"]` a second would take."""
    import searching

    pace, measure = {"flops": 2e10}, searching.measure

    def timed(request):
        outcome, proxy = measure(request), request.fidelity.proxy_shape(request.shape)
        if not request.objective.trains:
            return outcome
        return replace(outcome, seconds=6 * proxy.params.total * request.fidelity.tokens / pace["flops"])

    monkeypatch.setattr(searching, "measure", timed)
    return pace
