"""The warning for a model that is set to our experts and has none that we run."""

import contextlib
import warnings

import pytest
import torch

from megablocks.integrations.transformers import keep_mxfp4, register
from tests.small_models import small_model, transformers, write_mxfp4_checkpoint

pytestmark = pytest.mark.transformers
AutoModel = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def registered():
    register()
    register()  # must not double the warning


@contextlib.contextmanager
def warns_of(*models):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    starts = [str(warning.message).split(":")[0] for warning in caught if "megablocks" in str(warning.message)]
    assert starts == [f'experts_implementation="megablocks" has no effect on {model}' for model in models]


def one_layer(model_type, **options):
    sizes = {
        "dbrx": {"n_layers": 1, "attn_config": {"rope_theta": 1e4}},
        "longcat_flash": {"num_layers": 1},
    }
    return transformers.AutoConfig.for_model(model_type, **sizes.get(model_type, {"num_hidden_layers": 1}), **options)


@pytest.mark.parametrize("how", ["argument", "config", "setter"])
@pytest.mark.parametrize(
    "model_type", ["llama4_text", "dbrx", "jetmoe", "aria_text", "longcat_flash", "llama", "olmoe"]
)
def test_models_outside_the_interface(model_type, how):
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(one_layer(model_type))]
    unused = not cls._can_set_experts_implementation()  # transformers' own view, from the model's source
    assert unused == (model_type != "olmoe") or model_type in ("aria_text", "longcat_flash")  # 5.27 has taken these in
    with torch.device("meta"), warns_of(*[cls.__name__] * unused):
        if how == "argument":
            AutoModel.from_config(one_layer(model_type), experts_implementation="megablocks")
        elif how == "config":
            cls(one_layer(model_type, experts_implementation="megablocks"))
        else:
            cls(one_layer(model_type)).set_experts_implementation("megablocks")


@pytest.mark.parametrize("setting", ["megablocks", {"text_config": "megablocks"}], ids=["all", "text"])
@pytest.mark.parametrize(("text", "warned"), [("olmoe", []), ("llama", ["LlavaForConditionalGeneration"])])
def test_a_composite_model_is_judged_whole(text, warned, setting):
    def build(**options):
        config = transformers.LlavaConfig(vision_config=one_layer("clip_vision_model"), text_config=one_layer(text))
        return transformers.AutoModelForImageTextToText.from_config(config, **options)

    with torch.device("meta"), warns_of(*warned * 2):
        build(experts_implementation=setting)
        build().set_experts_implementation(setting)


def test_from_pretrained(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "kv_channels": 4, "vocab_size": 8}
    AutoModel.from_config(one_layer("jetmoe", **sizes)).save_pretrained(tmp_path)
    with warns_of():
        AutoModel.from_pretrained(tmp_path).set_experts_implementation("eager")
    with warns_of("JetMoeForCausalLM"):
        AutoModel.from_pretrained(tmp_path, experts_implementation="megablocks")


def test_a_quantizer_that_replaces_the_experts():
    model = small_model("gpt_oss", layers=1)
    model.set_experts_implementation("megablocks")
    model.model.layers[0].mlp.experts = transformers.integrations.Mxfp4GptOssExperts(model.config)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(transformers.Mxfp4Config())
    with warns_of("GptOssForCausalLM"):
        quantizer.postprocess_model(model)


def test_our_own_quantizer(tmp_path):
    write_mxfp4_checkpoint(tmp_path, layers=1)
    config = keep_mxfp4(transformers.AutoConfig.from_pretrained(tmp_path))
    with warns_of():
        AutoModel.from_pretrained(tmp_path, config=config, experts_implementation="megablocks")
