import pytest


@pytest.fixture
def fp8_anywhere(monkeypatch):
    """Without a GPU, transformers would expand the checkpoint."""
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
