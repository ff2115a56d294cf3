"""Calls that do not come through `model(...)`: other methods, blocks, pipelines, and `hwsel run --compile`."""

import copy
import io
import pickle
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.compiler import report as reports

from ..children import python
from .scripts import STEPS, Script, assert_same, fastest_route, report, total

pytestmark = pytest.mark.usefixtures("without_inductor")


def block(out=8):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, out))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.a, self.b = block(3), block(1), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.critic(self.decode(x))

    def get_action_and_value(self, x):
        chances = torch.distributions.Categorical(logits=self.actor(x))
        return chances.log_prob(chances.sample()), self.critic(x)

    def decode(self, z, shift=0.0):
        """Of layers alone."""
        return torch.sigmoid(self.b(F.silu(self.a(z)) + shift))

    def fit(self, batches):
        for x in batches:
            yield self.critic(self.a(x))


def beside_eager(device, step, count=STEPS):
    torch.manual_seed(0)
    model = Agent().to(device)
    models, seen = [hw.compile(copy.deepcopy(model)), model], []
    for each in models:
        torch.manual_seed(1)
        script, results = Script(each, device), []
        for _ in range(count):
            total(outputs := step(each, script.batch())).backward()
            results.append((outputs, script.gradients()))
            script.update()
        seen.append(results)
    assert_same(*seen)
    return models[0]


def routes(model):
    return {kind.description.partition(",")[0]: kind.route for kind in report(model).kinds}


def test_a_methods_blocks_are_entries(device):
    model = beside_eager(device, lambda model, x: model.get_action_and_value(x))
    assert routes(model) == dict.fromkeys(["actor", "critic"], fastest_route(device))


@pytest.mark.versions
def test_a_method_of_layers_is_one_entry_and_forward_still_traces_it(device, compiles):
    model = beside_eager(device, lambda model, x: (model.decode(x, shift=0.5), model(x)), STEPS + 1)
    assert [*routes(model).values()] == [fastest_route(device)] * 2 and "decode" in routes(model), str(report(model))
    assert compiles() == 2


def test_forward_called_directly_and_a_method_with_a_loop_leave_it_to_their_blocks(device):
    model = beside_eager(device, lambda model, x: [*model.fit([x, -x])])
    assert routes(model).keys() == {"critic"}
    model = beside_eager(device, lambda model, x: model.forward(x), STEPS + 1)
    assert routes(model) == dict.fromkeys(["decode", "critic"], fastest_route(device))


def test_blocks_inside_the_models_own_call_or_a_recomputation_are_no_entries(device):
    model = beside_eager(device, lambda model, x: model(x) + checkpoint(model.critic, x, use_reentrant=False))
    assert [*routes(model)] == [f"training on {device}"]


def test_a_method_stays_its_own_for_the_class_for_copies_and_for_other_tools(device, monkeypatch):
    model, x = beside_eager(device, lambda model, x: model.decode(x)), torch.ones(2, 8, device=device)
    assert type(Agent.decode) is type(Agent.forward) and model.decode.__doc__ == "Of layers alone."
    assert b"hwsel" not in pickle.dumps(model)
    calls, expected = report(model).kinds[0].calls, Agent.decode(model, x)
    for other in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.decode.__func__ is Agent.decode
        assert_same(other.decode(x), expected)
    if device.type != "wgpu":
        if hasattr(torch.jit, "trace"):  # gone from torch 2.16
            with warnings.catch_warnings(action="ignore"):
                torch.jit.save(torch.jit.trace(model, x), io.BytesIO())
        assert_same(torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)(x), model.critic(expected))
    assert report(model).kinds[0].calls == calls
    monkeypatch.setattr(Agent, "decode", lambda self, z: -z)
    assert_same(model.decode(x), -x)


def test_switching_off_leaves_nothing_on_any_module_but_those_compiled_by_themselves():
    model = Agent()
    hw.compile(model.actor)
    hw.compile(hw.compile(model), enabled=False)
    marked = [name for name, each in model.named_modules() if "_compiled_call_impl" in vars(each)]
    assert marked == ["actor", "actor.0", "actor.2", "actor.4"]


def test_a_block_outlives_its_model(device):
    actor, x = hw.compile(Agent().to(device)).actor, torch.ones(8, device=device)
    assert_same([actor(x) for _ in range(STEPS)][-1], copy.deepcopy(actor)(x))


def test_the_model_warns_once_however_many_entries_it_has(monkeypatch):
    monkeypatch.setattr(reports, "MANY_CALLS", 2)
    model = hw.compile(Agent())
    with pytest.warns(hw.HwselWarning, match="Agent.actor") as caught:
        [model.get_action_and_value(torch.ones(8)) for _ in range(3)]
    assert len(caught) == 1


@pytest.mark.slow
def test_lightning(device):
    lightning = pytest.importorskip("lightning")
    if device.type == "wgpu":
        pytest.skip("tests/wgpu/libraries.py has Lightning's accelerator")

    class AutoEncoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder, self.head = block(), block(), nn.Linear(8, 8)

        def training_step(self, x, index):
            self.log("loss", loss := F.mse_loss(self.head(self.decoder(self.encoder(x))), x))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    start, batches = AutoEncoder(), [*torch.randn(STEPS + 1, 4, 8)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    for model in (models := (hw.compile(copy.deepcopy(start)), start)):
        trainer = lightning.Trainer(max_epochs=1, accelerator=device.type, devices=1, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(batches, None))
    assert_same(*([*model.parameters()] for model in models))
    assert routes(models[0]) == dict.fromkeys(["encoder", "decoder"], fastest_route(device))


@pytest.mark.slow
def test_a_diffusers_pipeline(device):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    small = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "attention_head_dim": 4}
    unet, vqvae = diffusers.UNet2DModel(4, **small, **blocks).eval(), diffusers.VQModel(**small).eval()
    pipe = diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()).to(device)
    pipe.set_progress_bar_config(disable=True)

    def images():
        options = {"num_inference_steps": 2, "output_type": "np"}
        return [torch.tensor(pipe(generator=torch.manual_seed(n), **options).images) for n in range(STEPS)]

    expected = images()
    assert hw.compile(pipe) is pipe
    assert_same(images(), expected, 2e-3)
    assert [*routes(unet).values()] == [routes(vqvae)["decoder"]] == [fastest_route(device)], str(hw.acceleration())


@pytest.mark.slow
def test_sentence_transformers(device, tmp_path):
    sentence_transformers, transformers = map(pytest.importorskip, ("sentence_transformers", "transformers"))
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c".split()
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device=str(device))
    sentences = [" ".join("abc"[i * n % 3] for i in range(1 + n % 2 * 3)) for n in range(2 * STEPS + 2)]

    def encode():
        return [model.encode(sentences[n : n + 2], convert_to_tensor=True) for n in range(0, len(sentences), 2)]

    expected = encode()
    hw.compile(model)
    assert_same(encode(), expected)
    assert report(model).compiled_share > 0.7, str(report(model))


SCRIPT = """
import sys, torch
from tests.compiler.test_entries import Agent, block
from tests.compiler.generating import build, prompts
from tests.compiler.scripts import BACKENDS, STEPS, interpreted, timing
from tests.compiler.graphs_on_cpu import GraphPool
BACKENDS["cpu"], timing.CLOSE = BACKENDS["cpu"]._replace(compile=interpreted, graph_pool=GraphPool), 1e9

def main():
    net = block()
    return [round(torch.nn.MSELoss()(net(x), x).item(), 4) for x in torch.randn(STEPS, 2, 8)]

torch.manual_seed(0)
agent = Agent()
print(main(), [round(agent.get_action_and_value(x)[1].item(), 4) for x in torch.randn(STEPS, 8)])
print(build("cpu").generate(**prompts("cpu"), max_new_tokens=20).tolist(), sys.modules["sitecustomize"].__file__)
sys.exit(3)
"""


@pytest.mark.slow
def test_hwsel_run_compiles_a_script_and_reports_at_exit():
    pytest.importorskip("transformers")
    ours, eager = (
        python("-m", "torch_hwsel", "run", "--prefer=cpu", *flags, "--", sys.executable, "-c", SCRIPT, check=False)
        for flags in (["--compile"], [])
    )
    assert (ours.returncode, ours.stdout) == (3, eager.stdout) and "hwsel: " not in eager.stderr, ours.stderr
    told = [line for line in ours.stderr.splitlines() if line.startswith("hwsel: ")]
    assert sorted(line.split(":")[1].strip() for line in told) == ["Agent", "LlamaForCausalLM", "Sequential"]
    assert all("100% of the work is compiled" in line for line in told), ours.stderr
