"""The models that the compile benchmark times. Their weights are random: speed is the same."""

import torch
from torch import nn

import prunus

MODELS = ["resnet18", "resnet50", "mobilenet_v3_large", "convnext_tiny", "bert", "vit", "unet"]
MODELS += ["resnet50_uneven", "bert_uneven"]


class FirstOutput(nn.Module):
    """Tensors in and one tensor out, which is the form that every contender accepts."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs, return_dict=False)[0]


def build(name, batch):
    """A model in eval mode and its positional inputs."""
    if name.endswith("_uneven"):
        return _uneven(*build(name.removesuffix("_uneven"), batch))
    torch.manual_seed(0)
    images = (torch.randn(batch, 3, 224, 224),)
    if name == "bert":
        from transformers import BertConfig, BertModel

        model = FirstOutput(BertModel(BertConfig(), add_pooling_layer=False))
        inputs = torch.randint(30000, (batch, 128)), torch.ones(batch, 128, dtype=torch.long)
    elif name == "vit":
        from transformers import ViTConfig, ViTForImageClassification

        model, inputs = FirstOutput(ViTForImageClassification(ViTConfig(num_labels=1000))), images
    elif name == "unet":
        from diffusers import UNet2DConditionModel

        unet = UNet2DConditionModel(
            block_out_channels=(128, 256, 256),
            down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            attention_head_dim=4,
            cross_attention_dim=768,
        )
        model = FirstOutput(unet)
        inputs = torch.randn(batch, 4, 32, 32), torch.tensor([500.0]), torch.randn(batch, 77, 768)
    else:
        import torchvision

        model, inputs = torchvision.models.get_model(name), images
        _settle_batch_norms(model)
    return model.eval(), inputs


def _uneven(model, inputs):
    """Each group loses between 10% and 60%, and no width is rounded."""
    example = tuple(tensor[:1] for tensor in inputs)
    groups = [g for g in prunus.analyze(model, example).groups if g.kind in ("hidden", "heads")]
    ratios = {group.name: 0.1 + 0.5 * torch.rand(()).item() for group in groups}
    prunus.prune(model, example, ratio=ratios, round_to=1)
    return model, inputs


def _settle_batch_norms(model):
    """With their initial statistics, activations vanish and the output hides wrong results."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
