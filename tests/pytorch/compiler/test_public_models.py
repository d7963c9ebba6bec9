"""Models that others wrote, unchanged."""

import copy

import pytest
import torch
import torch.nn.functional as F

import triton_conv as tc
from tests.helpers import DEVICE
from tests.pytorch.compiler.test_backend import pytestmark  # noqa: F401
from triton_conv.bench.networks import as_if_trained
from triton_conv.runtime.internals import tree_leaves


def resnet18(x, weights):
    """timm's model, written out, since timm needs a torchvision that is built for this torch."""

    def layer(x, conv, norm, stride=1):
        w, names = weights[f"{conv}.weight"], ("running_mean", "running_var", "weight", "bias")
        y = F.conv2d(x, w, None, stride, w.shape[-1] // 2)
        return F.batch_norm(y, *(weights[f"{norm}.{it}"] for it in names))

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        halves = f"{at}.downsample.0.weight" in weights
        y = layer(x, f"{at}.conv1", f"{at}.bn1", 1 + halves).relu()
        y = layer(y, f"{at}.conv2", f"{at}.bn2")
        x = (y + (layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if halves else x)).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@torch.no_grad()
def test_a_trained_resnet_on_a_photograph(plans_run):
    hub, safetensors = map(pytest.importorskip, ("huggingface_hub", "safetensors.torch"))
    try:
        path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the weights are not in the cache, and the model hub cannot be reached")
    weights = safetensors.load_file(path, DEVICE)
    weights = {name: it.half() for name, it in weights.items()}
    x = photograph(64).half()

    y = tc.compile(resnet18, fullgraph=True)(x, weights)
    exact = resnet18(x.double(), {name: it.double() for name, it in weights.items()})
    assert (y - exact).norm() <= 1.25 * (resnet18(x, weights) - exact).norm()
    assert y.topk(3).indices.equal(exact.topk(3).indices)
    assert len(plans_run) == 20 and all(it.problem.has_norm for it in plans_run)


def photograph(side):
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")), device=DEVICE)
    return (F.interpolate(pixels.permute(2, 0, 1)[None] / 255, side, mode="area") - 0.45) / 0.226


TIMM = (
    "resnet18", "resnext26ts", "densenet121", "mobilenetv3_small_050", "tf_efficientnet_lite0",
    "regnetx_002", "convnext_atto", "cs3darknet_s", "repvgg_a0", "ghostnet_050", "vgg11",
    "nf_resnet26", "mobilevit_xxs", "resnet50_gn", "inception_next_atto",
)  # fmt: skip
AUDIO = {"num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 4}
TRANSFORMERS = {  # a model's class, its config, and the shape of its input
    "Wav2Vec2Model": (AUDIO, (2, 8000)),
    "SpeechT5HifiGan": ({"upsample_initial_channel": 128, "initializer_range": 0.05}, (2, 20, 80)),
    "SegformerModel": ({"depths": [1, 1, 1, 1]}, (2, 3, 128, 128)),
    "ViTModel": (AUDIO, (2, 3, 224, 224)),
    "VideoMAEModel": (AUDIO | {"image_size": 64, "num_frames": 4}, (2, 4, 3, 64, 64)),
    "PoolFormerModel": ({"depths": [1, 1, 1, 1]}, (2, 3, 128, 128)),
}


def build(name):
    torch.manual_seed(0)
    if name in TIMM:
        model, shape = pytest.importorskip("timm").create_model(name), (4, 3, 128, 128)
    else:
        kind, (config, shape) = (
            getattr(pytest.importorskip("transformers"), name),
            TRANSFORMERS[name],
        )
        model = kind(kind.config_class(**config))
    return as_if_trained(model.to(DEVICE), shape[1:]), torch.randn(shape, device=DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*TIMM, *TRANSFORMERS])
@torch.no_grad()
def test_an_architecture_compiles_and_agrees(name):
    torch.compiler.reset()
    model, x = (it.half() for it in build(name))
    exact = tree_leaves(copy.deepcopy(model).double()(x.double()))[0]
    compiled = tc.compile(model)
    ours, torchs = (tree_leaves(it(x))[0] for it in (compiled, model))
    errors = [float((it - exact).norm() / exact.norm()) for it in (ours, torchs)]
    rows = tc.explain(compiled, x)
    print(name, len(rows), errors)
    assert errors[0] <= 1.25 * errors[1] < 0.1 and ours.stride() == torchs.stride()
    assert rows and all(row.kernel != "torch" for row in rows)
