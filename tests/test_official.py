"""Each baseline's step beside its official code, from equal weights, views and random draws.

Run with `-rP` to see how close they come.
"""

import copy
import importlib.util
import random
import sys
from unittest import mock

import pytest
import torch
from support import checkout

from semalign.config.files import read_settings
from semalign.methods import Batch, find_method
from semalign.setup.build import build_backbone
from semalign.setup.resolve import build_config
from semalign.training.optim import Optimizers

CASES = {
    "FixMatch": ("ssdg-benchmark", "stylematch.StyleMatch", "StyleMatch/ssdg_pacs_v4"),
    "StyleMatch": ("ssdg-benchmark", "stylematch.StyleMatch", "StyleMatch/ssdg_pacs_v1"),
    "StyleMatch v2": ("ssdg-benchmark", "stylematch.StyleMatch", "StyleMatch/ssdg_pacs_v2"),
    "StyleMatch v3": ("ssdg-benchmark", "stylematch.StyleMatch", "StyleMatch/ssdg_pacs_v3"),
    "FBCSA": ("FBC-SA", "FBCSA.FBCSA", "FBCSA/ssdg_pacs"),
    "DGWM": ("DGWM", "DGWM.DGWM", "DGWM/ssdg_pacs"),
    "UPCSC": ("UPCSC", "UPCSC.UPCSC", "UPCSC/20epoch_v4"),
    "UPCSC on StyleMatch": ("UPCSC", "UPCSC.UPCSC", "UPCSC/20epoch_v1"),
}
LOSS_NAMES = {
    "loss_x": "supervised",
    "loss_u_aug": "unsupervised",
    "loss_u_sty": "style",
    "loss_u_FBC": "conformity",
    "loss_SA": "alignment",
    "loss_upcsc": "contrastive",
}
OUR_NAMES = {
    "G.backbone.": "backbone.network.",
    "C.linear.": "head.",
    "C.mu": "head.weight",
    "C.sigma": "head.rho",
    "C.w": "head.weight",
    **{f"C.p{number + 1}.": f"head.encoder.{2 * number}." for number in range(3)},
    **{f"C.p{number + 4}.": f"head.decoder.{2 * number}." for number in range(2)},
    "C.h1.": "head.to_columns.",
    "C.h2.": "head.to_rows.",
    "fP.": "project_features.",
    "cP.": "project_weights.",
}
CLASSES, SHARE, SIDE = 7, 7, 48


@pytest.fixture(params=[torch.float64, torch.float32], ids=["fp64", "fp32"])
def dtype(request):
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(torch.float32)


def official_trainer(peer, name, file, folder):
    """Built by its own code from its own file, on random weights and with no data loader."""
    root = checkout(peer)
    from dassl.config import get_cfg_default
    from dassl.engine import TRAINER_REGISTRY

    with mock.patch.dict(sys.modules), mock.patch.object(TRAINER_REGISTRY, "_obj_map", {}):
        spec = importlib.util.spec_from_file_location("official", root / "trainers/__init__.py")
        sys.modules["official"] = importlib.util.module_from_spec(spec)
        module = importlib.import_module(f"official.{name.partition('.')[0]}")
        adain = sys.modules.get("official.adain.net")
    weights = {"ADAIN_VGG": str(folder / "vgg.pth"), "ADAIN_DECODER": str(folder / "decoder.pth")}
    for network, path in zip([adain.vgg, adain.decoder], weights.values(), strict=True) if adain else []:
        for layer in network[:31]:
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
        torch.save(network.state_dict(), path)

    cfg = get_cfg_default()
    for node in ("STYLEMATCH", "FBASA", "DGWM", "UPCSC"):
        cfg.TRAINER[node] = type(cfg)({"C_OPTIM": cfg.OPTIM.clone(), "P_OPTIM": cfg.OPTIM.clone()}, new_allowed=True)
        cfg.TRAINER[node].update(CONF_THRE=0.95, N_ENSEMBLE=10, SAVE_SIGMA=False)
    cfg.merge_from_file(min(root.glob("configs/datasets/ssdg_pacs*.yaml")))
    cfg.merge_from_file(root / f"configs/trainers/{file}.yaml")
    cfg.merge_from_list(["MODEL.BACKBONE.PRETRAINED", False, "USE_CUDA", False])
    cfg.TRAINER.STYLEMATCH.update(weights)

    class WithoutData(getattr(module, name.partition(".")[2])):
        def build_data_loader(self):
            self.num_classes, self.num_source_domains, self.lab2cname = CLASSES, 3, {}
            self.batch_idx, self.num_batches = 0, 100

    return WithoutData(cfg), {f"TRAINER.STYLEMATCH.{key}": path for key, path in weights.items()}


def under_our_names(trainer):
    tensors = {}
    for part, model in trainer._models.items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            start = next(start for start in OUR_NAMES if f"{part}.{name}".startswith(start))
            tensors[f"{part}.{name}".replace(start, OUR_NAMES[start], 1)] = tensor
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


def distance(ours, theirs):
    ours, theirs = (torch.cat([tensor.detach().flatten() for tensor in each]) for each in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_new_weights(case, dtype, tmp_path):
    peer, _, file = CASES[case]
    torch.manual_seed(0)
    official, adain = official_trainer(*CASES[case], tmp_path)
    settings = {"TRAINER.NAME": case.split()[0], "MODEL.BACKBONE.PRETRAINED": False, "INPUT.SIZE": SIDE}
    cfg = build_config(read_settings(checkout(peer) / f"configs/trainers/{file}.yaml"), settings, adain)
    method = find_method(cfg.TRAINER.NAME)(build_backbone(cfg), list("tuvwxyz"), cfg)
    theirs = under_our_names(official)
    method.load_state_dict(theirs, strict=False)
    ours = method.state_dict(keep_vars=True)

    coarse = 255 * torch.rand(3 * 3 * 2 * SHARE, 3, 4, 4)
    views = torch.nn.functional.interpolate(coarse, SIDE, mode="bilinear").byte().unflatten(0, (3, 3, -1))
    batch = Batch(torch.arange(CLASSES).repeat(3, 1), 3, *views)
    probe = copy.deepcopy(method)
    confidence = probe.pseudo_label(probe.features(batch.weak)).probabilities.amax(-1)
    official.conf_thre = method.settings["CONF_THRE"] = confidence.quantile(0.5).item()  # keeps half

    def their_batch(part):
        images = {key: part(view).flatten(0, 1) for key, view in zip(["img", "img2", "img0"], views, strict=True)}
        images = {key: method.backbone.standardize(pixels) for key, pixels in images.items()}
        return images | {"label": batch.labels.flatten(), "domain": torch.arange(3).repeat_interleave(SHARE)}

    official.train_loader_x = [their_batch(batch.labeled)]
    official.before_epoch()
    random.seed(1), torch.manual_seed(1)
    summary = official.forward_backward(their_batch(batch.labeled), their_batch(batch.unlabeled))

    method.before_epoch([Batch(batch.labels, 3, plain=batch.labeled(batch.plain))])
    random.seed(1), torch.manual_seed(1)
    optimizers = Optimizers(method, cfg.OPTIM)
    losses = method.step(batch).losses
    with mock.patch.object(torch.optim.Optimizer, "zero_grad"):
        optimizers.minimize(sum(losses.values()))
    trained = [name for name, tensor in theirs.items() if tensor.requires_grad]
    gradients = [ours[name].grad for name in trained]

    expected = {LOSS_NAMES[name]: value for name, value in summary.items() if name in LOSS_NAMES}
    assert expected.keys() == losses.keys()
    statistics = [name for name in theirs if "running" in name]
    distances = {
        "losses": max(abs(losses[name].item() / value - 1) for name, value in expected.items()),
        "gradients": distance(gradients, [theirs[name].grad for name in trained]),
        "weights": distance([ours[name] for name in trained], [theirs[name] for name in trained]),
        "statistics": distance([ours[name] for name in statistics], [theirs[name] for name in statistics]),
    }
    print(f"Relative distance, {case}, {dtype}:", ", ".join(f"{name} {value:.0e}" for name, value in distances.items()))
    # fp64 shows that the steps are the same. In fp32, rounding alone moves such a network's gradient by 1e-3.
    assert max(distances.values()) < (1e-11 if dtype == torch.float64 else 2e-2)
    assert distances["losses"] < 1e-4
