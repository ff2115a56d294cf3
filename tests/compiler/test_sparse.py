"""Sparse gradients, which no compiler gives or takes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_hwsel as hw

from .scripts import STEPS, Custom, Net, compare, fastest_route, report, total

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]
SPARSE = {
    "embedding": lambda m, x: m.table((x[:, 0] > 0).long()),
    "bag": lambda m, x: F.embedding_bag((x[:, :2] > 0).long(), m.table.weight, mode="sum", sparse=True),
    "gather": lambda m, x: m.table.weight.gather(0, (x > 0).long(), sparse_grad=True),
    "of a computed table": lambda m, x: F.embedding((x[:, 0] > 0).long(), m.table.weight * 2 * 3, sparse=True),
}


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients(name, device):
    def script(s):
        for _ in range(STEPS + 1):
            s.model.zero_grad()
            total(s.model(s.batch())).backward()
            yield [(g.layout, g.to_dense()) for g in s.gradients() if g is not None]
        s.model.zero_grad()

    def forward(m, x):
        return m.b(m.a(x).cos() + SPARSE[name](m, x)).sin()

    model = compare(lambda: Custom(forward, table=nn.Embedding(2, 8, sparse=True)), script, device, warms_up=False)
    assert report(model).kinds[0].route == ("eager" if "computed" in name else fastest_route(device))


def test_a_sparse_gradient_from_outside_is_refused(device):
    model = compare(Net, lambda s: (), device)
    out = model(torch.ones(6, 8, device=device))
    with pytest.raises(hw.HwselError, match=r"sparse gradient.*enabled=False"):
        out.gather(0, out.new_zeros(1, 4, dtype=torch.long), sparse_grad=True).sum().backward()
