import onnx
import pytest
from onnx_models import WIDE, conv_model


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def wide_file(tmp_path):
    onnx.save(conv_model(width=WIDE), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"
