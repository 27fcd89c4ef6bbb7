"""Classify a photograph with a pretrained ResNet-50, and check the answer against PyTorch.

    pip install ".[examples]"
    python examples/classify.py [PHOTO]

The weights come from the Hugging Face hub on the first run.
"""

import sys

import skimage.data
import timm
import torch
from PIL import Image

import stridewise as sw


def main() -> int:
    photo = Image.open(sys.argv[1]) if sys.argv[1:] else Image.fromarray(skimage.data.chelsea())
    net = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    x = prepare(photo.convert("RGB"))[None]

    model = sw.compile(net, x)
    ours = model(x)[0].softmax(0).topk(5)

    with torch.inference_mode():
        theirs = net(x)[0].softmax(0).topk(5)
    describe = timm.data.ImageNetInfo().index_to_description
    for share, label in zip(ours.values.tolist(), ours.indices.tolist(), strict=True):
        print(f"{share:6.1%}  {describe(label)}")
    agree = torch.equal(ours.indices, theirs.indices)
    print(f"PyTorch's top five are {'the same' if agree else 'DIFFERENT'}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
