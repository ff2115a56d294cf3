"""What scripts do with a model after many steps. Each must give what it gives in eager mode."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from .scripts import Net, compare, report, total

pytestmark = pytest.mark.slow
HABITS = {}
STAY_EAGER = {"takes_second_derivatives": "second derivatives", "takes_batched_gradients": "batched gradients"}


def habit(function):
    HABITS[function.__name__] = function
    return function


@habit
def keeps_outputs_and_gradients(s):
    yield s.steps(3)


@habit
def accumulates_gradients(s):
    for _ in range(3):
        total(s.model(s.batch())).backward()
    yield s.gradients()
    s.update()


@habit
def calls_twice_before_one_backward(s):
    total([s.model(s.batch()), s.model(s.batch())]).backward()
    yield s.gradients()
    s.update()


@habit
def mixes_eager_and_compiled_calls_in_one_backward(s):
    total([s.model(s.batch(5)), s.model(s.batch()), s.model(s.batch(3))]).backward()
    yield s.gradients()
    s.update()


@habit
def calls_backward_twice(s):
    out = s.model(s.batch())
    yield torch.autograd.grad(total(out), s.model.last.weight, retain_graph=True)
    out.sum().backward(retain_graph=True)
    out.sin().sum().backward()
    yield s.gradients()
    s.update()


@habit
def takes_second_derivatives(s):
    for _ in range(2):
        loss = total(s.model(s.batch()))
        slopes = torch.autograd.grad(loss, [p for p in s.model.parameters() if p.requires_grad], create_graph=True)
        (loss + total(slopes)).backward()
        yield slopes, s.gradients()
        s.update()


@habit
def takes_batched_gradients(s):
    out = s.model(s.batch()).sum(0)
    yield torch.autograd.grad(out, s.model.norm.weight, torch.eye(4, device=s.device), is_grads_batched=True)


@habit
def adds_hooks(s):
    seen = []
    for add in (
        lambda: s.model.norm.register_forward_hook(lambda module, args, out: seen.append(out.detach()) or out + 1),
        lambda: s.model.last.register_forward_pre_hook(lambda module, args: (2 * args[0],)),
        lambda: s.model.last.register_full_backward_hook(lambda module, ins, outs: seen.append(outs[0])),
        lambda: s.model.register_forward_hook(lambda module, args, out: -out),
        lambda: s.model.last.weight.register_hook(lambda gradient: 3 * gradient),
        lambda: nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.append(out.shape)),
    ):
        with add():
            yield s.step()
    yield seen, s.step()


@habit
def unfreezes_and_freezes(s):
    s.model.first.requires_grad_(True)
    yield s.step()
    s.model.first.requires_grad_(False)
    s.model.last.bias.requires_grad = False
    yield s.step()
    s.model.last.bias.requires_grad = True


@habit
def replaces_weights(s):
    s.model.last.weight.data = s.model.last.weight.data * 0.5
    yield s.step()
    s.model.last.weight = nn.Parameter(s.model.last.weight.detach().flip(0))
    yield s.step()
    kept = s.model.last.weight.data
    s.model.last.weight.data = kept.T.contiguous().T  # Its strides change.
    yield s.step()
    s.model.last.weight.data = kept
    s.model.last = nn.Linear(16, 4).to(s.device)
    yield s.step()


@habit
def patches_a_method(s):
    s.model.norm.forward = torch.sin
    yield s.step()
    del s.model.norm.forward
    yield s.step()


@habit
def changes_a_number(s):
    for step in range(3):
        s.model.scale = 1 + step / 7
        yield s.step()
    s.model.scale = 1.5


@habit
def evaluates(s):
    s.model.eval()
    with torch.no_grad():
        yield s.model(s.batch())
    with torch.inference_mode():
        yield s.model(s.batch())
    s.model.train().norm.eval()
    yield s.step()
    s.model.train()


@habit
def has_a_short_batch(s):
    yield s.step(2), s.step()


@habit
def checkpoints_the_model(s):
    for is_reentrant in (True, False):
        x = s.batch().requires_grad_()
        total(checkpoint(s.model, x, use_reentrant=is_reentrant)).backward()
        yield x.grad, s.gradients()
        s.update()


@habit
def saves_copies_and_pickles(s):
    torch.save(s.model, file := io.BytesIO())
    assert b"hwsel" not in pickle.dumps(s.model) and type(s.model) is Net
    copies = [copy.deepcopy(s.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    state = copy.deepcopy(s.model.state_dict())
    yield s.step()
    yield [other(s.batch()) for other in copies]
    s.model.load_state_dict(state)
    yield s.step()


@habit
def changes_its_tensors_in_place(s):
    out = s.model(x := s.batch())
    x.zero_()  # The frozen first layer has not saved it.
    out.mul_(2)[0] = 0
    total(out).backward()
    yield out, s.gradients()
    s.update()


@habit
def transforms_and_counts(s):
    s.model.eval()
    yield torch.func.vmap(s.model)(s.batch().view(2, 3, 8))
    yield torch.func.jvp(s.model, (s.batch(),), (s.batch(),))
    s.model.train()
    with FlopCounterMode(display=False) as counter:
        yield s.step()
    yield counter.get_total_flops()
    weights = {name: 2 * value for name, value in s.model.named_parameters()}
    yield torch.func.functional_call(s.model, weights, s.batch())


@habit
def makes_a_mistake(s):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        s.model(torch.ones(6, 9, device=s.device))
    yield s.step()


@pytest.mark.parametrize("name", HABITS)
def test_habit(name, device):
    compare(Net, HABITS[name], device, falls_back=STAY_EAGER.get(name))


@pytest.mark.versions
@pytest.mark.parametrize("seed", range(2))
def test_habits_in_a_random_order(seed, device):
    def script(s):
        # A kind that has met one of these stays eager, so they come last.
        last = [*STAY_EAGER]
        for name in random.Random(seed).sample(sorted(HABITS.keys() - last), 10) + last[seed % 2 :]:
            yield from HABITS[name](s)

    compare(Net, script, device, falls_back=[*STAY_EAGER.values()][seed % 2])


@pytest.mark.usefixtures("without_inductor")
class TestWhenItLasts:
    """The habit goes on until the model is compiled again."""

    def test_a_hook(self, device):
        def script(s):
            seen = []
            s.model.norm.register_forward_hook(lambda module, args, out: seen.append(out) or out.retain_grad())
            s.model.last.register_full_backward_hook(lambda module, ins, outs: seen.append(outs[0]))
            yield s.steps(7), seen, [t.grad for t in seen if t.requires_grad]

        compare(Net, script, device)

    @pytest.mark.versions
    def test_a_hook_that_comes_to_take_keywords(self, device):
        def hook(module, args, *rest):
            return rest[-1] * len(rest)

        def script(s):
            for with_kwargs in (False, True):
                with s.model.norm.register_forward_hook(hook, with_kwargs=with_kwargs):
                    yield s.steps(7)
            with s.model.last.register_forward_pre_hook(lambda module, a, k: ((-a[0],), k), with_kwargs=True):
                yield s.step()

        compare(Net, script, device)

    def test_an_unfrozen_layer(self, device):
        def script(s):
            s.model.requires_grad_(True)
            yield s.steps(8)

        assert report(compare(Net, script, device)).kinds[0].reasons == ()

    def test_a_changing_float_is_compiled_once_more(self, device, compiles):
        def script(s):
            for step in range(30):
                s.model.scale = 1 + step / 31
                yield s.step()

        (kind,) = report(compare(Net, script, device)).kinds
        assert kind.route != "eager" and "ran eagerly" not in str(kind) and compiles() == 2

    def test_a_new_length_each_step_is_compiled_once(self, device, compiles):
        def script(s):
            yield [s.step(size) for size in range(9, 30)]

        (kind,) = report(compare(Net, script, device, warms_up=False)).kinds
        assert "varying" in kind.description and kind.route != "eager" and compiles() == 1

    def test_evaluation(self, device):
        def script(s):
            for mode in (torch.no_grad, torch.inference_mode):
                for _ in range(8):
                    with mode():
                        yield s.model.eval()(s.batch())
                    s.model.train()
                    yield s.step()

        assert "eager" not in [kind.route for kind in report(compare(Net, script, device)).kinds]
