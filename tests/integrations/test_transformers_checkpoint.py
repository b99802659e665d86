"""Checkpoint conversion: the converted weights must compute the same function in the other library."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import megablocks
from megablocks.integrations.transformers import dmoe_to_transformers, transformers_to_dmoe
from tests.checks import assert_rows_close
from tests.small_models import EXPERTS, FEATURES, HIDDEN, TOP_K, random_tokens, small_model

pytestmark = pytest.mark.transformers


def dmoe(**changes):
    arguments = {
        "hidden_size": HIDDEN,
        "ffn_hidden_size": FEATURES,
        "moe_num_experts": EXPERTS,
        "moe_top_k": TOP_K,
        "moe_normalize_expert_weights": 1,
        "mlp_type": "glu",
        "activation_fn": F.silu,
        "bias": False,
        "return_bias": False,
        "fp16": False,
        "device": "cpu",
    }
    return megablocks.dMoE(megablocks.Arguments(**{**arguments, **changes})).eval()


def test_a_dmoe_runs_as_a_mixtral_block():
    layer, block, x = dmoe(bias=True), small_model("mixtral", layers=1).model.layers[0].mlp, torch.randn(2, 9, HIDDEN)
    block.load_state_dict(dmoe_to_transformers(layer.state_dict()))
    assert_rows_close(block(x), layer(x))


def test_a_whole_model_runs_on_dmoe_layers():
    model, tokens = small_model("qwen3_moe").eval(), random_tokens("cpu")
    expected, state = model(tokens).logits, transformers_to_dmoe(model.state_dict())
    for layer in model.model.layers:
        layer.mlp = dmoe()
    model.load_state_dict(state)
    assert_rows_close(model(tokens).logits, expected)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.booleans(), st.booleans())
def test_every_layout_and_back(experts, features, hidden, gated, transposed, interleaved):
    names = ["w1", "w2", "v1"] if gated else ["w1", "w2"]
    w = {name: torch.randn(experts, features, hidden) for name in names}
    state = {f"a.experts.mlp.{name}": weight.flatten(0, 1) for name, weight in w.items()}
    state.update({"a.router.layer.weight": torch.randn(experts, hidden), "a.shared_experts.mlp.w1": torch.randn(3)})
    options = {"router": "router", "transposed": transposed, "interleaved": interleaved}

    fused = dmoe_to_transformers(state, **options)
    assert all(tensor.is_contiguous() for tensor in fused.values())
    w_up, w_down = fused["a.experts.gate_up_proj" if gated else "a.experts.up_proj"], fused["a.experts.down_proj"]
    w_up, w_down = (w_up.mT, w_down.mT) if transposed else (w_up, w_down)
    assert torch.equal(w_down.mT, w["w2"])
    assert torch.equal(w_up[:, ::2] if gated and interleaved else w_up[:, :features], w["w1"])
    torch.testing.assert_close(transformers_to_dmoe(fused, **options), state, rtol=0, atol=0)


def test_what_cannot_be_converted_is_refused():
    state = dmoe(bias=True).state_dict()
    with pytest.raises(ValueError, match=r"experts\.bias: expected zeros"):
        dmoe_to_transformers({**state, "experts.bias": torch.ones(HIDDEN)})
    with pytest.raises(ValueError, match=r"experts\.mlp\.w1: expected shape \[E\*F, 64\]"):  # an MoE's
        dmoe_to_transformers({**state, "experts.mlp.w1": torch.ones(EXPERTS, HIDDEN, FEATURES)})
    with pytest.raises(ValueError, match="expected a multiple of the router's 8 rows, got 9"):
        dmoe_to_transformers({**state, "experts.mlp.w1": torch.ones(9, HIDDEN)})
    with pytest.raises(ValueError, match=r"expected a key that ends in experts\.gate_up_proj"):
        transformers_to_dmoe(state)
    with pytest.raises(ValueError, match=r"expected the key 'router\.weight'"):
        transformers_to_dmoe(dmoe_to_transformers(state), router="router")
    with pytest.raises(ValueError, match=r"experts\.down_proj: expected shape \[8, F, 64\]"):
        transformers_to_dmoe(dmoe_to_transformers(state), transposed=True)
    with pytest.raises(ValueError, match="gate_up_proj_bias: expected zeros"):
        transformers_to_dmoe(small_model("gpt_oss").state_dict(), router="router", transposed=True, interleaved=True)
