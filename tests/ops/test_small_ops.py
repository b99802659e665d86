import pytest
import torch

from megablocks import ops


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_round_up(device, dtype):
    rounded = ops.round_up(torch.tensor([0, 1, 127, 128, 129, 255], dtype=dtype, device=device), 128)
    assert rounded.dtype == torch.int32
    assert rounded.tolist() == [0, 128, 128, 128, 256, 256]


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64, torch.uint64])
def test_round_up_reaches_the_last_multiple_that_int32_holds(device, dtype):
    x = torch.tensor([2**31 - 255, 2**31 - 128], dtype=dtype).to(device)
    assert ops.round_up(x, 128).tolist() == [2**31 - 128] * 2


@pytest.mark.parametrize(
    ("count", "dtype"),
    [
        (2**31 - 127, torch.int32),
        (2**32 - 1, torch.uint32),
        (2**32 + 5, torch.int64),
        (-(2**32), torch.int64),
        (2**63 - 1, torch.int64),
        (2**64 - 1, torch.uint64),
    ],
)
def test_round_up_never_wraps(count, dtype):
    with pytest.raises(ValueError, match="x: expected multiples of 128 that int32 can hold"):
        ops.round_up(torch.tensor([1, count], dtype=dtype), 128)


def test_repeat():
    x = torch.tensor([[1.0, 2.0]], requires_grad=True)
    assert ops.repeat(x, (1, 1)) is x
    tiled = ops.repeat(x, torch.Size([3, 1]))
    tiled.sum().backward()
    assert tiled.tolist() == [[1, 2]] * 3 and x.grad.tolist() == [[3, 3]]


def test_sum():
    x = torch.tensor([[1, 2, 3]], dtype=torch.int32)
    assert ops.sum(x).tolist() == [1, 2, 3] and ops.sum(x).data_ptr() == x.data_ptr()
    assert ops.sum(x, dim=1).tolist() == [6]
