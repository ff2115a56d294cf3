"""Sparse gradients, which no compiler gives or takes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .scripts import STEPS, Custom, compare, fastest_route, report, total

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

    options = {"warms_up": False, "falls_back": "sparse gradient" if "computed" in name else None}
    model = compare(lambda: Custom(forward, table=nn.Embedding(2, 8, sparse=True)), script, device, **options)
    assert report(model).kinds[0].route == ("eager" if "computed" in name else fastest_route(device))


def test_a_sparse_gradient_from_outside(device):
    def script(s):
        out = s.model(s.batch())
        out.gather(0, out.new_zeros(1, 8, dtype=torch.long), sparse_grad=True).sum().backward()
        yield s.model.table.grad.layout, s.model.table.grad.to_dense()
        s.model.zero_grad()

    compare(lambda: Custom(lambda m, x: -(m.table * 2 + x.sin()), table=nn.Parameter(torch.ones(6, 8))), script, device)
