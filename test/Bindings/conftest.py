import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def traces(monkeypatch):
    """The programs that attnc.jit makes during a test."""
    from attnc.torch._jit import function

    made, make = [], function.Program
    monkeypatch.setattr(make, "__init__", _noting(make.__init__, made))
    return made


def _noting(method, objects):
    def call(self, *arguments):
        method(self, *arguments)
        objects.append(self)

    return call
